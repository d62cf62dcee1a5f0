"""`compare` and its result."""

from typing import TYPE_CHECKING

from beamviz.analysis import comparing
from beamviz.api.search import Search
from beamviz.figures import overlay

if TYPE_CHECKING:
    import plotly.graph_objects as go


class Comparison:
    """Two searches side by side; made by `compare`. ``str()`` tells it in plain words.

    Attributes
    ----------
    step
        The first step at which one search keeps a beam that the other drops, counting only as many of the best
        beams as the narrower search holds. None if there is no such step.
    margin
        The difference in running sum that decided it, if one did.
    results
        Both lists of results.
    dropped
        What each search did with the other's winner: its ``outcome``, ``step``, ``rank`` and ``margin``. None where
        they have the same winner.
    """

    def __init__(self, a: Search, b: Search) -> None:
        self._records = a._record, b._record
        self._parting = parting = comparing.compare(a._engine, b._engine)
        self.step, self.margin, self.results, self.dropped = (
            parting.step,
            parting.margin,
            parting.results,
            parting.dropped,
        )

    def __repr__(self) -> str:
        return self._parting.sentence

    def figure(self, *, first_step: int | None = None, width: int = 1100) -> "go.Figure":
        """Both searches' surviving beams as one tree, in a window around the step where they part."""
        return overlay.standalone(self._records, self._parting, first_step, width)


def compare(a: Search, b: Search) -> Comparison:
    """Compare two searches of one prompt, under any settings, dtypes, or models with one tokenizer.

    Both are recorded to their ends; their cursors stay.
    """
    if not (isinstance(a, Search) and isinstance(b, Search)):
        raise TypeError(f"compare takes two Search objects, not {type(a).__name__} and {type(b).__name__}.")
    first, second = sorted((a, b), key=lambda search: id(search._engine.lock))  # one order of locking
    with first._working(), second._working():
        comparison = Comparison(a, b)
    a._notify()
    b._notify()
    return comparison
