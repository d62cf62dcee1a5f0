"""Put into words what changed between two sets of runs, A and B."""

from collections.abc import Sequence

from beamviz.analysis.compare.runs import RateChange, RowPair
from beamviz.analysis.compare.tokens import Divergence
from beamviz.answers.line import Line
from beamviz.text.numbers import probability, share
from beamviz.text.words import count, listed_rows, quote

_MOST_LISTED = 10


def runs_text(pairs: Sequence[RowPair], change: RateChange | None, gaps: Sequence[str]) -> str:
    """Give the totals, the `gaps` that `uncompared_rows` found, and a line for each of the first rows that changed."""
    changed = [pair for pair in pairs if pair.changed]
    summary = f"The output changed in {len(changed)} of {count(len(pairs), 'row')}"
    worse = sum(pair.is_regression for pair in pairs)
    lines = [f"{summary}, and {worse} got worse. {_rate_change_words(change)}" if change else f"{summary}."]
    if other_prompts := sorted(pair.rows[0] for pair in pairs if pair.has_other_prompt):
        lines.append(f"The prompts differ between A and B in {listed_rows(other_prompts)} of A.")
    lines += [*gaps, *map(_line, changed[:_MOST_LISTED])]
    if len(changed) > _MOST_LISTED:
        lines.append(f"to_dataframe() lists the other {len(changed) - _MOST_LISTED}.")
    return "\n".join(lines)


def uncompared_rows(side: str, lines: Sequence[Line], paired: Sequence[int], notices: Sequence[str]) -> list[str]:
    """Say which rows of one side could not be compared."""
    gaps = [f"In {side}: {notice}" for notice in notices]
    if alone := sorted(set(range(len(lines))) - set(paired)):
        gaps.append(f"In {side}, no partner was found for {listed_rows(alone)}.")
    if unread := sorted(row for row in paired if not lines[row].received):
        gaps.append(f"In {side}, no output can be read for {listed_rows(unread)}. {lines[unread[0]].problem}")
    return gaps


def _line(pair: RowPair) -> str:
    assert pair.difference is not None
    part, text_a, text_b = pair.difference
    state = "got worse" if pair.is_regression else "got better" if pair.loss < 0 else "changed"
    partner = "" if pair.rows[0] == pair.rows[1] else f" (row {pair.rows[1]} of B)"
    words = f"Row {pair.rows[0]}{partner} {state}: {part}{quote(text_a, 50)} became {quote(text_b, 50)}."
    if pair.has_other_prompt and (prompts := [line.shown_prompt(50) for line in pair.lines])[0] != prompts[1]:
        words += f" Its prompt is “{prompts[0]}” in A, and “{prompts[1]}” in B."
    return f"{words} {_divergence_words(pair.divergence)}" if pair.divergence else words


def _divergence_words(divergence: Divergence) -> str:
    """Say what each side wrote where two outputs part, and how likely its own model found that."""
    sides = [
        f"{side} had ended"
        if token is None or log_prob is None
        else f"{side} wrote {quote(token)} ({probability(log_prob)})"
        for side, token, log_prob in zip("AB", divergence.tokens, divergence.log_probs, strict=True)
    ]
    return f"At step {divergence.steps[0]}, {' and '.join(sides)}."


def _rate_change_words(change: RateChange) -> str:
    """Give both pass rates, and their difference with its interval."""
    rate_a, rate_b = change.passed_a / change.rows, change.passed_b / change.rows
    low, high = change.interval
    words = f"The pass rate went from {share(rate_a)} to {share(rate_b)}, by {100 * (rate_b - rate_a):+.1f} points"
    words += f" (95% interval {100 * low:+.1f} to {100 * high:+.1f})."
    return words + (" So few rows cannot tell that from chance." if low <= 0 <= high and rate_a != rate_b else "")
