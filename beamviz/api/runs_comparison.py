"""`RunsComparison`, which `compare` returns for two sets of runs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING

from beamviz.analysis.compare import tokens
from beamviz.analysis.compare.runs import RowPair, match_rows, rate_change, row_verdicts
from beamviz.analysis.expected import Expected, read_expected_rows
from beamviz.answers.base import Answer
from beamviz.answers.finding import Findings
from beamviz.api.causes import causes_between
from beamviz.api.runs import Runs
from beamviz.backends.server.connection import ServerError
from beamviz.render.sentences.causes import grouped_causes
from beamviz.render.sentences.compare import missing_kl
from beamviz.render.sentences.runs import runs_text, uncompared_rows
from beamviz.text.words import listed_rows

if TYPE_CHECKING:
    import pandas as pd

_MOST_EXPLAINED = 16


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
    _pairs: list[RowPair]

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

    def _kl(self, pair: RowPair) -> tuple[float | None, str]:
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
            verdicts = None if judge is None else (row_verdicts(line_a, judge), row_verdicts(line_b, judge))
            pairs.append(_with_divergence(RowPair((row_a, row_b), (line_a, line_b), verdicts), a, b))
    pairs.sort(key=RowPair.severity, reverse=True)

    pass_results = [pair.passed for pair in pairs if pair.passed is not None]
    change = rate_change(pass_results) if pass_results else None
    regressions = [pair.rows[0] for pair in pairs if pair.is_regression]
    changed = [pair for pair in pairs if pair.changed]
    rows_a, rows_b = zip(*matched, strict=True)
    gaps = [*uncompared_rows("A", lines_a, rows_a, a.notices), *uncompared_rows("B", lines_b, rows_b, b.notices)]
    comparison = RunsComparison(runs_text(pairs, change, gaps))
    comparison._runs, comparison._pairs, comparison.regressions = (a, b), pairs, regressions
    comparison.changed = [pair.rows[0] for pair in changed]
    comparison.ok = not (gaps or regressions or any(pair.verdicts is None for pair in changed))
    comparison.difference = None if change is None else (change.passed_b - change.passed_a) / change.rows
    comparison.interval = None if change is None else change.interval
    return comparison


def _with_divergence(pair: RowPair, a: Runs, b: Runs) -> RowPair:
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
