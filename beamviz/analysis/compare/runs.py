"""Pair the rows of two sets of runs, and compare their pass rates."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import zip_longest
from statistics import fmean

from beamviz.analysis.compare.tokens import Divergence
from beamviz.analysis.expected import Judge
from beamviz.answers.line import Line

_Z = 1.96  # for a 95% interval

_MOST_COMPARED = 500  # characters, from which it is judged how much a text has changed


@dataclass(frozen=True)
class RateChange:
    """The pass rates of A and B on the same rows, with a 95% interval for B's rate minus A's."""

    rows: int
    passed_a: int
    passed_b: int
    interval: tuple[float, float]


def match_rows(*keys: tuple[Sequence[Hashable], Sequence[Hashable]]) -> list[tuple[int, int]]:
    """Pair the rows of A and B that are equal in the first of the `keys`, then the others by the next, and so on.

    A key has a value for each row of A and of B, and None equals nothing. The rows that are left at the end are paired
    in order, if both sides have equally many.
    """
    left_a, left_b = (list(range(len(side))) for side in keys[0])
    partners: dict[int, int] = {}
    for keys_a, keys_b in keys:
        waiting: dict[Hashable, list[int]] = {}
        for index in reversed(left_b):
            waiting.setdefault(keys_b[index], []).append(index)
        waiting.pop(None, None)
        partners |= {index: waiting[keys_a[index]].pop() for index in left_a if waiting.get(keys_a[index])}
        left_a = [index for index in left_a if index not in partners]
        left_b = sorted(set(left_b) - set(partners.values()))
    if len(left_a) == len(left_b):
        partners.update(zip(left_a, left_b, strict=True))
    return sorted(partners.items())


def rate_change(passed: Sequence[tuple[bool, bool]]) -> RateChange:
    """Estimate the change in the pass rate from pairs of outcomes, with the interval of Agresti and Min (2005).

    Only the rows whose outcome changed tell anything, so it is narrower than one for independent samples.
    """
    size = len(passed) + 2
    lost = sum(a and not b for a, b in passed) + 0.5
    gained = sum(b and not a for a, b in passed) + 0.5
    centre = (gained - lost) / size
    radius = _Z * math.sqrt(gained + lost - (gained - lost) ** 2 / size) / size
    interval = (max(-1.0, centre - radius), min(1.0, centre + radius))
    return RateChange(len(passed), sum(a for a, _ in passed), sum(b for _, b in passed), interval)


@dataclass(frozen=True)
class RowPair:
    """A row of A and its partner in B. Each tuple has A's value and B's.

    `verdicts` says for each of a row's outputs whether it is as expected. It is None if nothing was expected.
    """

    rows: tuple[int, int]
    lines: tuple[Line, Line]
    verdicts: tuple[list[bool], list[bool]] | None
    divergence: Divergence | None = None

    @property
    def difference(self) -> tuple[str, str, str] | None:
        """The first thing that the two callers received differently: which part it is, and its text on each side."""
        a, b = self.lines
        for index, (text_a, text_b) in enumerate(zip(a.received, b.received, strict=False)):
            if text_a != text_b:
                return f"in output {index + 1}, " if index else "", text_a, text_b
        if len(a.received) != len(b.received):
            return "in the number of outputs, ", str(len(a.received)), str(len(b.received))
        for text_a, text_b in zip_longest(a.reasoning, b.reasoning, fillvalue=""):
            if text_a != text_b:
                return "in the reasoning, ", text_a, text_b
        return None

    @property
    def changed(self) -> bool:
        return self.difference is not None

    @property
    def passed(self) -> tuple[bool, bool] | None:
        """Whether the first output of each side is as expected."""
        return None if self.verdicts is None else (self.verdicts[0][0], self.verdicts[1][0])

    @property
    def loss(self) -> float:
        """How far the share of outputs that are as expected has fallen."""
        return 0.0 if self.verdicts is None else fmean(self.verdicts[0]) - fmean(self.verdicts[1])

    @property
    def is_regression(self) -> bool:
        return self.passed == (True, False) or self.loss > 0

    @property
    def has_other_prompt(self) -> bool:
        a, b = self.lines
        if a.whole_prompt is None or b.whole_prompt is None:
            return a.prompt != b.prompt
        return a.whole_prompt != b.whole_prompt

    def severity(self) -> tuple[bool, float, float]:
        """Order the pairs: by whether they got worse, by how many outputs did, and by how much the text changed."""
        _, text_a, text_b = self.difference or ("", "", "")
        changed_share = 1 - SequenceMatcher(None, text_a[:_MOST_COMPARED], text_b[:_MOST_COMPARED]).ratio()
        return self.is_regression, max(self.loss, 0), changed_share + self.changed


def row_verdicts(line: Line, judge: Judge) -> list[bool]:
    """Judge each sample of a row. A ranked list is one output, which is as expected if any of its texts is."""
    verdicts = list(map(judge, line.received))
    return [any(verdicts)] if line.settings.get("num_beams", 1) > 1 else verdicts
