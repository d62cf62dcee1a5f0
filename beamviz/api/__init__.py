"""The public classes and functions, which join the layers below."""

from beamviz.api.comparison import Comparison, compare
from beamviz.api.loading import load
from beamviz.api.search import NoticeWarning, Search

__all__ = ["Comparison", "NoticeWarning", "Search", "compare", "load"]
