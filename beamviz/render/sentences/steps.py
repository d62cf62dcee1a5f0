"""Sentences and phrases about recorded steps and branches, shared by the widget, the page and the terminal."""

import math
from collections.abc import Sequence

import numpy as np

from beamviz.record.characters import readable
from beamviz.record.entries import End, Fate, final_score
from beamviz.record.record import Record
from beamviz.record.step import Hypothesis, Step
from beamviz.render.node_index import IndexedCandidate, node_index_of
from beamviz.search.phrases import rule_words
from beamviz.text.numbers import probability, written_scores
from beamviz.text.words import PART_MARK, count, quote

FATE_WORDS = {
    Fate.KEPT: "kept",
    Fate.PRUNED: "pruned",
    Fate.FINISHED: "finished",
    Fate.EOS_RANKED_LOW: "EOS ranked too low",
    Fate.EVICTED: "evicted",
    Fate.CUT_OFF: "cut off by the limit",
    Fate.BANNED: "banned",
}
END_WORDS = {
    End.EOS: "ended with EOS",
    End.STOP_STRING: "ended by a stop string",
    End.STOPPING_CRITERIA: "ended by a stopping criterion",
    End.LENGTH: "cut off by the limit",
}
CLOSE_CALL_WORDS = {"tie": "a tie", "rounding": "less than rounding error"}
#: A log-probability below this one is hard to read as a percentage.
LEAST_READABLE = math.log(0.0001)
_NAMED_TOKENS = 16


def by_count(record: Record, hypotheses: Sequence[Hypothesis]) -> list[Hypothesis]:
    """Prepare beams or results for listing. Independent samples are listed once each, the most frequent first."""
    if not record.shape.samples:
        return list(hypotheses)
    return sorted({entry.key: entry for entry in hypotheses}.values(), key=lambda entry: -entry.count)


def arithmetic(total: float, length: int, penalty: float) -> str:
    """Write out how a sum of log-probabilities and the length penalty give the final score."""
    score = final_score(total, length, penalty)
    return f"{total:.3f} / {length}^{penalty:g} = {score:{'.4g' if 0 < abs(score) < 0.1 else '.4f'}}"


def steering_words(record: Record) -> list[tuple[str, str]]:
    """List what a branch forces and bans, as pairs of ``forced`` or ``banned`` and the quoted text."""
    steering = record.steering
    spell = record.vocabulary.spell
    words = []
    for start, stop in steering.chosen_spans:
        after = f" after {quote(spell(steering.force[:start]), 40)}" if start else ""
        words.append(("forced", quote(spell(steering.force[start:stop], start=False)) + after))
    for banned in steering.bans:
        words.append(("banned", quote(spell(banned, start=False)) + steering.from_step(banned)))
    return words


def step_sentence(record: Record, position: int) -> str:
    """Say what step `position` did or, if it was the last, why the search stopped."""
    if not position:
        return "Nothing is written yet: the first step scores every token that could come next."
    step = record.steps[position - 1]
    if step.stop_reason:
        return step.stop_reason
    tally = np.bincount(step.entries["fate"], minlength=len(Fate))
    done = [f"kept {count(tally[Fate.KEPT], record.shape.row)}"]
    if tally[Fate.FINISHED]:
        done.append(f"finished {count(tally[Fate.FINISHED], 'text')}")
    if step.evicted:
        done.append(f"pushed out {count(len(step.evicted), 'earlier text')}")
    if dropped := tally[Fate.PRUNED] + tally[Fate.EOS_RANKED_LOW]:
        done.append(f"dropped {dropped}")
    listed = " and ".join([", ".join(done[:-1]), done[-1]]) if len(done) > 1 else done[0]
    return f"Step {position} {listed}.{_remark(record, step)}"


def _remark(record: Record, step: Step) -> str:
    """A sentence on the most notable thing in a step: a close call, else a ban, else the best dropped candidate."""
    if step.close_call:
        return f" The cut was decided by {CLOSE_CALL_WORDS.get(step.close_call)}."
    candidates = node_index_of(record).steps[step.number - 1]
    if banned := next((each for each in candidates if each.fate == Fate.BANNED), None):
        return f" {_named(record, banned)} is banned by {rule_words(record, str(banned.rule), banned.tokens())}."
    if step.margin is None or step.cut is None or step.margin < 0:
        return ""
    below = [each for each in candidates if each.fate in (Fate.PRUNED, Fate.EOS_RANKED_LOW) and each.score <= step.cut]
    dropped = max(below, key=lambda each: each.score)
    own, last = probability(dropped.score), probability(step.cut)
    if own == last or dropped.score < LEAST_READABLE:
        written = written_scores([dropped.score, step.cut], 2)
        own, last = f"a log-probability of {written[dropped.score]}", written[step.cut]
    return f" {_named(record, dropped)} is dropped: it has {own}, and the last {record.shape.row} kept has {last}."


def _named(record: Record, candidate: IndexedCandidate) -> str:
    """Quote a candidate's text, or the end of a long one. A character that is only begun is written as a sign."""
    tokens = [each.token for each in candidate.last(_NAMED_TOKENS)]
    text = readable(b"".join(map(record.vocabulary.piece, tokens))).removeprefix(" ")
    return quote(text if candidate.depth == len(tokens) else f"…{text.lstrip(PART_MARK)}", 120)


def close_calls(record: Record, most: int = 8) -> list[int]:
    """The numbers of the steps in which a pruned candidate came closest to being kept, in ascending order.

    They are the closest quarter of the steps that pruned anything, but at least one and at most `most`.
    """
    margins = sorted((step.margin, step.number) for step in record.steps if step.margin is not None)
    return sorted(number for _, number in margins[: min(most, max(1, len(margins) // 4))])
