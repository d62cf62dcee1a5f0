"""The public classes and functions, which join the layers below."""

from beamviz.answers.finding import Finding
from beamviz.api.capturing import capture
from beamviz.api.comparison import Comparison, compare
from beamviz.api.loading import load
from beamviz.api.report import Report
from beamviz.api.run_all import run_all
from beamviz.api.runs import Runs
from beamviz.api.search import NoticeWarning, Search
from beamviz.api.served_runs import read_log

__all__ = [
    "Comparison",
    "Finding",
    "NoticeWarning",
    "Report",
    "Runs",
    "Search",
    "capture",
    "compare",
    "load",
    "read_log",
    "run_all",
]
