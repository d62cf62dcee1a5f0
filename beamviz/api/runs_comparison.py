"""`RunsComparison`, which `compare` returns for two sets of runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cached_property
from itertools import zip_longest
from statistics import fmean
from typing import TYPE_CHECKING

from beamviz.analysis.compare import tokens
from beamviz.analysis.compare.runs import match_rows, rate_change
from beamviz.analysis.expected import Expected, Judge, read_expected_rows
from beamviz.answers.base import Answer
from beamviz.answers.finding import Findings
from beamviz.answers.line import Line
from beamviz.api.causes import causes_between
from beamviz.api.runs import Runs
from beamviz.backends.server.connection import ServerError
from beamviz.render.sentences.causes import grouped_causes
from beamviz.render.sentences.compare import divergence_words, missing_kl, rate_change_words
from beamviz.text.words import count, listed_rows, quote

if TYPE_CHECKING:
    import pandas as pd

_MOST_LISTED = 10
_MOST_EXPLAINED = 16
_MOST_COMPARED = 500  # characters, from which it is judged how much a text has changed


@dataclass(frozen=True)
class _Pair:
    """A row of A and its partner in B. Each tuple has A's value and B's.

    `verdicts` says for each of a row's outputs whether it is as expected. It is None if nothing was expected.
    """

    rows: tuple[int, int]
    lines: tuple[Line, Line]
    verdicts: tuple[list[bool], list[bool]] | None
    divergence: tokens.Divergence | None = None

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


class RunsComparison(str, Answer):
    """What changed between two sets of runs; made by `compare`. Like a `Report`, it is a subclass of `str`.

    All that a caller received is compared: every output, with any tool calls and reasoning.

    Attributes
    ----------
    ok
        Whether every row of both sides has a partner and an output, and no row got worse. A row of which nothing is
        expected must not have changed.
    changed, regressions
        The numbers, in A, of the rows that changed and of those that got worse, the worst first.
    difference, interval
        B's pass rate minus A's, and its 95% interval. They are None if nothing was expected.
    """

    _fields = ("ok", "changed", "regressions", "difference", "interval")

    ok: bool
    changed: list[int]
    regressions: list[int]
    difference: float | None
    interval: tuple[float, float] | None
    _runs: tuple[Runs, Runs]
    _pairs: list[_Pair]

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return str(self)

    @cached_property
    def causes(self) -> Findings:
        """Why the rows that changed did so, as `Comparison.causes` finds it, grouped. Each cause has its ``rows`` of A.

        The reruns are made for the 16 rows that changed most, and they send requests to any server that allows them.
        """
        changed = [pair for pair in self._pairs if pair.changed]
        by_row = {}
        for pair in changed[:_MOST_EXPLAINED]:
            try:
                good, bad = (runs._rows.open_or_read(row) for runs, row in zip(self._runs, pair.rows, strict=True))
                by_row[pair.rows[0]] = causes_between(good, bad)
            except (ValueError, ServerError) as error:
                by_row[pair.rows[0]] = Findings([], (), f"No cause was looked for. {error.__cause__ or error}")
        rest = sorted(pair.rows[0] for pair in changed[_MOST_EXPLAINED:])
        notes = [f"No rerun was made for {listed_rows(rest)}."] if rest else []
        return grouped_causes(by_row, notes if changed else ["No output changed."])

    def to_dataframe(self) -> "pd.DataFrame":
        """A row per pair, with the regressions first and then the other changes. The index is the row's number in A.

        It has the ``prompt``, ``output_a``, ``output_b``, ``changed``, ``passed_a`` and ``passed_b``. Where the first
        outputs part, it has the ``step``, each side's token and the probability that its own model gave it. ``kl`` is
        the mean divergence from A to B along A's output, for the rows that changed, and ``note`` says why it is
        missing. ``row_b`` and ``prompt_b`` are the partner's.
        """
        import pandas as pd  # slow to import

        table = {}
        for pair in self._pairs:
            divergence = pair.divergence or tokens.Divergence((0, 0), (None, None), (None, None))
            chances = [None if log_prob is None else math.exp(log_prob) for log_prob in divergence.log_probs]
            a, b = pair.lines
            outcome = (a.prompt, a.received[0], b.received[0], pair.changed, *(pair.passed or (None, None)))
            scores = (divergence.steps[0] or None, *divergence.tokens, *chances, *self._kl(pair))
            table[pair.rows[0]] = (*outcome, *scores, pair.rows[1], b.prompt)
        columns = ["prompt", "output_a", "output_b", "changed", "passed_a", "passed_b", "step", "token_a", "token_b"]
        numbers = ["probability_a", "probability_b", "kl"]
        frame = pd.DataFrame.from_dict(table, orient="index", columns=[*columns, *numbers, "note", "row_b", "prompt_b"])
        return frame.astype({"step": "Int64"} | dict.fromkeys(numbers, float))

    def _kl(self, pair: _Pair) -> tuple[float | None, str]:
        if not pair.changed:
            return None, "kl is computed only where the output changed."
        try:
            a, b = (runs._rows.open_without_requests(row) for runs, row in zip(self._runs, pair.rows, strict=True))
        except ValueError as error:
            return None, str(error)
        with a._working(), b._working():
            if obstacle := tokens.kl_obstacle(a._branch, b._branch):
                return None, missing_kl(obstacle)
            known = [value for value in tokens.rescore(a._branch, b._branch, ("A", "B")).kl if value is not None]
        return (fmean(known), "") if known else (None, "A's output has no token that both models can score.")


def compare_runs(a: Runs, b: Runs, expected: Expected | Sequence[Expected | None] | None) -> RunsComparison:
    """Pair the rows of two sets of runs, and compare each pair. `expected` goes by the rows of `a`."""
    lines_a, lines_b = a.lines, b.lines
    judges = read_expected_rows(expected, len(lines_a))
    whole_prompts = ([line.whole_prompt for line in lines_a], [line.whole_prompt for line in lines_b])
    matched = match_rows(whole_prompts, ([line.prompt for line in lines_a], [line.prompt for line in lines_b]))
    if not matched:
        raise ValueError(f"No rows can be paired: A has {len(a)} and B has {len(b)}, and they share no prompt.")
    pairs = []
    for row_a, row_b in matched:
        line_a, line_b, judge = lines_a[row_a], lines_b[row_b], judges[row_a]
        if line_a.received and line_b.received:
            verdicts = None if judge is None else (_verdicts(line_a, judge), _verdicts(line_b, judge))
            pairs.append(_with_divergence(_Pair((row_a, row_b), (line_a, line_b), verdicts), a, b))
    pairs.sort(key=_Pair.severity, reverse=True)

    pass_results = [pair.passed for pair in pairs if pair.passed is not None]
    change = rate_change(pass_results) if pass_results else None
    regressions = [pair.rows[0] for pair in pairs if pair.is_regression]
    changed = [pair for pair in pairs if pair.changed]
    summary = f"The output changed in {len(changed)} of {count(len(pairs), 'row')}"
    lines = [f"{summary}, and {len(regressions)} got worse. {rate_change_words(change)}" if change else f"{summary}."]
    if other_prompts := sorted(pair.rows[0] for pair in pairs if pair.has_other_prompt):
        lines.append(f"The prompts differ between A and B in {listed_rows(other_prompts)} of A.")
    rows_a, rows_b = zip(*matched, strict=True)
    gaps = [*_gaps("A", lines_a, rows_a, a.notices), *_gaps("B", lines_b, rows_b, b.notices)]
    lines += [*gaps, *map(_line, changed[:_MOST_LISTED])]
    if len(changed) > _MOST_LISTED:
        lines.append(f"to_dataframe() lists the other {len(changed) - _MOST_LISTED}.")

    comparison = RunsComparison("\n".join(lines))
    comparison._runs, comparison._pairs, comparison.regressions = (a, b), pairs, regressions
    comparison.changed = [pair.rows[0] for pair in changed]
    comparison.ok = not (gaps or regressions or any(pair.verdicts is None for pair in changed))
    comparison.difference = None if change is None else (change.passed_b - change.passed_a) / change.rows
    comparison.interval = None if change is None else change.interval
    return comparison


def _verdicts(line: Line, judge: Judge) -> list[bool]:
    """Judge each sample of a row. A ranked list is one output, which is as expected if any of its texts is."""
    verdicts = list(map(judge, line.received))
    return [any(verdicts)] if line.settings.get("num_beams", 1) > 1 else verdicts


def _gaps(side: str, lines: Sequence[Line], paired: Sequence[int], notices: Sequence[str]) -> list[str]:
    """Say which rows of one side could not be compared."""
    gaps = [f"In {side}: {notice}" for notice in notices]
    if alone := sorted(set(range(len(lines))) - set(paired)):
        gaps.append(f"In {side}, no partner was found for {listed_rows(alone)}.")
    if unread := sorted(row for row in paired if not lines[row].received):
        gaps.append(f"In {side}, no output can be read for {listed_rows(unread)}. {lines[unread[0]].problem}")
    return gaps


def _with_divergence(pair: _Pair, a: Runs, b: Runs) -> _Pair:
    """Find where the first outputs part, if they do and their tokens can be had without a request."""
    if pair.lines[0].received[0] == pair.lines[1].received[0]:
        return pair
    try:
        records = (
            a._rows.open_without_requests(pair.rows[0]).record,
            b._rows.open_without_requests(pair.rows[1]).record,
        )
    except ValueError:
        return pair
    first_a, first_b = (record.best_result() for record in records)
    if first_a is None or first_b is None:
        return pair
    return replace(pair, divergence=tokens.divergence(*records, first_a.tokens, first_b.tokens))


def _line(pair: _Pair) -> str:
    assert pair.difference is not None
    part, text_a, text_b = pair.difference
    state = "got worse" if pair.is_regression else "got better" if pair.loss < 0 else "changed"
    partner = "" if pair.rows[0] == pair.rows[1] else f" (row {pair.rows[1]} of B)"
    words = f"Row {pair.rows[0]}{partner} {state}: {part}{quote(text_a, 50)} became {quote(text_b, 50)}."
    if pair.has_other_prompt and (prompts := [line.shown_prompt(50) for line in pair.lines])[0] != prompts[1]:
        words += f" Its prompt is “{prompts[0]}” in A, and “{prompts[1]}” in B."
    return f"{words} {divergence_words(pair.divergence)}" if pair.divergence else words
