"""What can be wrong with the list that a beam search returns: filler rows, and results that a mask failed to stop."""

import numpy as np

from beamviz.record.entries import RULED_OUT
from beamviz.record.record import Record
from beamviz.record.step import Hypothesis
from beamviz.text.words import count, quote

#: A rule that adds less than this to a score is meant to rule its token out.
MASKED = -1000.0


def filler_count(record: Record) -> int:
    """Count the rows that `generate` fills up, since the finished search has fewer results than it was asked for."""
    settings = record.settings
    if not (record.complete and settings.is_ranked_list and settings.strategy == "beam") or record.steering.force:
        return 0
    return max(0, settings.result_count - len(record.returned(len(record.steps))))


def filler_rows(record: Record) -> list[Hypothesis]:
    """Give the filler rows that a captured call returned after its results, without their padding."""
    if record.following is None or not (missing := filler_count(record)):
        return []
    rows = []
    for row in record.following.sequences[-missing:, len(record.prompt.start) :].tolist():
        length = next((index + 1 for index, token in enumerate(row) if token in record.settings.eos), len(row))
        tokens = tuple(token for token in row[:length] if token >= 0)
        text = record.vocabulary.text(tokens)
        rows.append(Hypothesis(record.key_of(tokens), tokens, text, RULED_OUT, RULED_OUT, "filler"))
    return rows


def masked_results(record: Record) -> dict[tuple[int, ...], str]:
    """Give each returned text that has a token which a rule meant to rule out, and the name of that rule."""
    returned = record.returned(len(record.steps))[: record.settings.result_count]
    found = {}
    for tokens in record.sequences(returned[returned["score"] < MASKED]):
        for depth, key in enumerate(record.tree.keys_along(record.root, tokens), 1):
            step, entry = record.entry(key, depth) or (None, np.void(0))
            if step and entry["gain"] < MASKED and (rule := step.rule_name(int(entry["rule"]))):
                found[tokens] = rule
    return found


def filler_sentence(record: Record) -> str | None:
    """Say how many of the returned rows are filler, if any are."""
    if not (missing := filler_count(record)):
        return None
    asked = record.settings.result_count
    sentence = f"The search finds only {count(asked - missing, 'result')}, and num_return_sequences is {asked}. "
    if rows := filler_rows(record):
        return f"{sentence}The call returned filler in the rest of its rows, such as {quote(rows[0].text)}."
    return f"{sentence}generate fills the rest of its rows with repeats and with texts that the rules forbid."


def masked_sentence(record: Record) -> str | None:
    """Say how many of the results got through a finite mask, if any did."""
    if not (masked := masked_results(record)):
        return None
    tokens, rule = next(iter(masked.items()))
    return (
        f"{rule} lowers scores by a finite amount, and so lets through {count(len(masked), 'result')} that it should "
        f"rule out, such as {quote(record.vocabulary.text(tokens))}."
    )
