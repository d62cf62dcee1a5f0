"""Where each candidate stands: a column per length, and rows by parent and then rank, so that edges never cross."""

import weakref
from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from beamviz.record.entries import Fate
from beamviz.record.record import Record
from beamviz.record.step import Step


class Cell(NamedTuple):
    """A candidate in its place. `place` is its index in the entries of `step`."""

    row: int
    parent_row: int
    key: int
    parent: int
    token: int
    log_prob: float
    score: float
    gain: float
    fate: int
    group: int
    step: int
    place: int


@dataclass(eq=False)
class Column:
    """The cells of one length, top to bottom; the other fields keep what drawing them has worked out."""

    cells: list[Cell]
    words: dict[int, tuple[str, str]] = field(default_factory=dict)  # row -> label and tooltip
    charted: list[Cell] | None = None

    def find(self, key: int) -> Cell | None:
        """The cell of a node; of several groups' cells, one that was not pruned."""
        return min((cell for cell in self.cells if cell.key == key), key=lambda c: c.fate == Fate.PRUNED, default=None)


# A step never changes, so neither does its column, and forks share both.
_columns: "weakref.WeakKeyDictionary[Step, Column]" = weakref.WeakKeyDictionary()


class Layout:
    """The columns of a record after `position` steps. Column 0 is the prompt."""

    def __init__(self, record: Record, position: int) -> None:
        self._record = record
        self._root = Column([Cell(0, 0, record.root, 0, -1, 0.0, 0.0, 0.0, Fate.KEPT, 0, 0, 0)])
        self._grown: list[Column] = []
        self.depth = position
        if not record.shape.by_depth:  # best-first search adds to any column at any time; its leader stays on top
            by_depth: dict[int, list[Step]] = {}
            for step in record.steps[:position]:
                by_depth.setdefault(step.depth, []).append(step)
            self._grown = [self._root]
            leading = set(record.tree.path(record.leader(position)))
            for depth in sorted(by_depth):
                self._grown.append(_arrange(by_depth[depth], self._grown[-1], leading))
            self.depth = len(by_depth)

    def column(self, depth: int) -> Column:
        """The column of one length, up to `self.depth`."""
        if not depth or self._grown:
            return self._grown[depth] if depth else self._root
        steps, known = self._record.steps, depth
        while known and steps[known - 1] not in _columns:
            known -= 1
        for number in range(known, depth):
            _columns[steps[number]] = _arrange([steps[number]], _columns[steps[number - 1]] if number else self._root)
        return _columns[steps[depth - 1]]


def _arrange(steps: list[Step], previous: Column, on_top: Container[int] = ()) -> Column:
    living = [cell for cell in previous.cells if cell.fate == Fate.KEPT]
    by_key = {cell.key: cell for cell in reversed(living)}
    by_group = {(cell.group, cell.key): cell for cell in living}
    entries = np.concatenate([step.entries for step in steps])
    nodes = steps[0].tree[entries["key"]]
    origins = [(step.number, place) for step in steps for place in range(len(step.entries))]
    facts = zip(*(nodes[name].tolist() for name in ("parent", "token", "log_prob")), strict=True)
    cells = []
    for (key, score, gain, fate, group), (parent, token, log_prob), origin in zip(
        entries[["key", "score", "gain", "fate", "group"]].tolist(), facts, origins, strict=True
    ):
        above = by_group.get((group, parent)) or by_key[parent]
        group = above.group if fate == Fate.BANNED else group
        cells.append(Cell(0, above.row, key, parent, token, log_prob, score, gain, fate, group, *origin))
    cells.sort(key=lambda cell: (cell.group, cell.parent_row, cell.key not in on_top, -cell.score))
    return Column([cell._replace(row=row) for row, cell in enumerate(cells)])
