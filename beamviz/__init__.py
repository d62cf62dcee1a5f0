"""A debugger for decoding: find out why a language model wrote this text and not that one, and what to change."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from beamviz import hashing, strategies
    from beamviz.analysis.diagnose.checks import checks
    from beamviz.analysis.diagnose.suspect import Suspect
    from beamviz.answers.explanation import Explanation, Fix
    from beamviz.answers.finding import Finding
    from beamviz.answers.odds import Odds
    from beamviz.api import Comparison, NoticeWarning, Report, Runs, Search, capture, compare, load, read_log, run_all
    from beamviz.auditing import Audit, audit
    from beamviz.backends.server.connection import ServerError
    from beamviz.backends.server.server import Server
    from beamviz.processors.choices import Choices
    from beamviz.processors.stateful.per_prefix import per_prefix
    from beamviz.record.step import Candidate, Hypothesis, Step
    from beamviz.store.map import TensorDictMap
    from beamviz.widget import Explorer, explore

__version__ = "0.2.0"
__all__ = [
    "Audit",
    "Candidate",
    "Choices",
    "Comparison",
    "Explanation",
    "Explorer",
    "Finding",
    "Fix",
    "Hypothesis",
    "NoticeWarning",
    "Odds",
    "Report",
    "Runs",
    "Search",
    "Server",
    "ServerError",
    "Step",
    "Suspect",
    "TensorDictMap",
    "audit",
    "capture",
    "checks",
    "compare",
    "explore",
    "hashing",
    "load",
    "per_prefix",
    "read_log",
    "run_all",
    "strategies",
]

# Names load on first use, so that `import beamviz` and `beamviz --help` do not wait for torch.
_NAMES_BY_MODULE = {
    "api": (
        "Comparison",
        "NoticeWarning",
        "Report",
        "Runs",
        "Search",
        "capture",
        "compare",
        "load",
        "read_log",
        "run_all",
    ),
    "analysis.diagnose.checks": ("checks",),
    "analysis.diagnose.suspect": ("Suspect",),
    "answers.finding": ("Finding",),
    "auditing": ("Audit", "audit"),
    "backends.server.connection": ("ServerError",),
    "backends.server.server": ("Server",),
    "processors.choices": ("Choices",),
    "processors.stateful.per_prefix": ("per_prefix",),
    "answers.odds": ("Odds",),
    "answers.explanation": ("Explanation", "Fix"),
    "record.step": ("Candidate", "Hypothesis", "Step"),
    "store.map": ("TensorDictMap",),
    "widget": ("Explorer", "explore"),
}


def __getattr__(name: str) -> Any:
    if name in ("hashing", "strategies"):
        return import_module(f"beamviz.{name}")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"beamviz.{module}"), name)
    raise AttributeError(f"module 'beamviz' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
