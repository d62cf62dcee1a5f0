"""`compare` and its result."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from beamviz.analysis import comparing
from beamviz.api.search import Path, Search
from beamviz.figures import image, page, plot
from beamviz.figures.scene import Rival, View
from beamviz.record.atomic import replacing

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
    searches, labels
        The two searches, and what sets each apart from the other.
    """

    def __init__(self, a: Search, b: Search) -> None:
        self.searches = a, b
        self._parting = parting = comparing.compare(a._engine, b._engine)
        self.labels = parting.labels
        self.step, self.margin, self.results, self.dropped = (
            parting.step,
            parting.margin,
            parting.results,
            parting.dropped,
        )

    def __repr__(self) -> str:
        return self._parting.sentence

    def figure(self, *, first_step: int | None = None, width: int = 1100) -> "go.Figure":
        """Both searches' best texts as one tree, in a window around the step where they part."""
        return plot.figure(self.searches[0].record, View(rival=self._rival), first_step, None, width)

    def to_image(
        self, path: Path, *, steps: Sequence[int] | None = None, chart: bool = True, font_size: float = 11
    ) -> None:
        """Write that tree as ``.svg``, ``.pdf`` or ``.png``; see `Search.to_image`."""
        record, suffix = self.searches[0].record, os.path.splitext(path)[1]
        with replacing(path) as file:
            file.write(image.image(record, View(rival=self._rival), suffix, steps, chart, font_size, str(self)))

    def to_html(self, path: Path) -> None:
        """Write one offline page with the comparison and every branch of both searches."""
        records = dict.fromkeys(branch.record for search in self.searches for branch in search.branches)
        with replacing(path) as file:
            file.write(page.render(list(records), self.searches[0].record, self._rival, str(self)).encode())

    @property
    def _rival(self) -> Rival:
        return Rival(self.searches[1].record, self.labels, self.step)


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
