"""Measure what is wrong with one output. A symptom says nothing about its cause."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from beamviz.analysis.diagnose.kinds import Symptom

_SHORTEST_LOOP = 12  # tokens, in all rounds together
_LONG_ROUND = 16  # tokens; a round this long need come only twice
_ROUNDS_IF_ENDED = 10  # a text that ended by itself may have had a refrain, or have been asked to repeat
_SHORTEST_ADDITION = 6  # tokens that a text goes on for, after the model wanted to end it
_NGRAM, _REPEATED_SHARE, _SHORTEST_NEAR_LOOP = 8, 0.75, 64

# Gibberish is measured in the model's own mean surprise, in nats per token. Plain samples of small models stay under
# 6, even without top_k. A high temperature under top_k=50 reaches only 4 to 5, but there the rules have also raised
# the chosen tokens by 0.7 or more, where top_k and top_p alone raise them by about 0.3.
_SHORTEST_GIBBERISH = 8
_SURPRISE_ALONE, _SURPRISE_IF_RAISED, _RAISED_BY = 6.5, 3.7, 0.55
_FORCED_NONSENSE = -13.0  # the log-probability, about two in a million, of a token that a rule made the only choice
_UNLIKELY_END = -4.6  # the log-probability, 1%, of an EOS that the model did not mean


#: These are about which texts a list holds. Doing without its beams or its constraint only hides them.
OF_THE_LIST = frozenset({Symptom.FILLER, Symptom.MASKED, Symptom.NOT_A_CHOICE, Symptom.REPEATS})


@dataclass(frozen=True)
class Output:
    """One returned text.

    `finish_reason` is as in `Hypothesis`, or None if it is unknown. `log_probs` and `after_rules` have each token's
    log-probability from the model and after the rules. They are empty where only the text is known.
    """

    tokens: tuple[int, ...]
    text: str
    finish_reason: str | None
    log_probs: tuple[float, ...] = ()
    after_rules: tuple[float, ...] = ()

    @property
    def was_cut_off(self) -> bool:
        return self.finish_reason == "length"

    def raised_by(self, start: int = 0) -> float:
        """How far the rules raised the log-probabilities of the tokens from index `start` on, on average."""
        return fmean(self.after_rules[start:]) - fmean(self.log_probs[start:]) if self.log_probs[start:] else 0.0


class Loop(NamedTuple):
    """A text ends in `rounds` repetitions of `period` tokens, the first of which begins at index `start`."""

    start: int
    period: int
    rounds: int


def find_loop(tokens: Sequence[int]) -> Loop | None:
    """Find the exact repetition that a text ends in, if it is long enough to be no accident."""
    ids = np.array(tokens)
    for period in range(1, len(ids) // 2 + 1):
        breaks = np.flatnonzero(ids[period:] != ids[:-period])
        start = int(breaks[-1]) + 1 if len(breaks) else 0
        rounds = (len(ids) - start) // period
        if len(ids) - start >= _SHORTEST_LOOP and rounds >= (2 if period >= _LONG_ROUND else 3):
            return Loop(start, period, rounds)
    return None


def loop_in(output: Output) -> Loop | None:
    """The exact repetition that an output ends in, apart from its EOS."""
    return find_loop(output.tokens[:-1] if output.finish_reason == "eos" else output.tokens)


def is_looping(output: Output) -> bool:
    """Whether an output repeats itself without end, exactly or with small changes."""
    loop = loop_in(output)
    if output.finish_reason not in ("length", None):
        return loop is not None and loop.rounds >= _ROUNDS_IF_ENDED and loop.rounds * loop.period >= 32
    return loop is not None or repeated_share(output.tokens) >= _REPEATED_SHARE


def repeated_share(tokens: Sequence[int]) -> float:
    """The share of a long text's second half that repeats runs of eight tokens from earlier in the text."""
    if len(tokens) < _SHORTEST_NEAR_LOOP:
        return 0.0
    seen, repeats = set(), []
    for end in range(_NGRAM, len(tokens) + 1):
        ngram = tuple(tokens[end - _NGRAM : end])
        if end > len(tokens) // 2:
            repeats.append(ngram in seen)
        seen.add(ngram)
    return fmean(repeats)


def adds_nothing(tokens: Sequence[int], length: int) -> bool:
    """Whether a text goes on after its first `length` tokens, nearly all in tokens that it has used before."""
    rest = range(length, len(tokens))
    return (
        len(rest) >= _SHORTEST_ADDITION and fmean(tokens[index] in tokens[:index] for index in rest) >= _REPEATED_SHARE
    )


def is_gibberish(output: Output, *, is_constrained: bool) -> bool:
    """Whether the model itself finds its text far less likely than anything that it would write.

    A text that `is_constrained` to a format or to some choices is often unlikely on purpose, so it is not judged by
    its mean.
    """
    if len(output.log_probs) < _SHORTEST_GIBBERISH or is_constrained:
        return False
    surprise = -fmean(output.log_probs)
    return surprise > _SURPRISE_ALONE or (surprise > _SURPRISE_IF_RAISED and output.raised_by() > _RAISED_BY)


def begins_with_nonsense(output: Output) -> bool:
    """Whether the first token is one that the model gives next to no chance, so that a rule must have forced it."""
    return bool(output.log_probs) and output.log_probs[0] < _FORCED_NONSENSE


def ended_early(output: Output) -> bool:
    """Whether the text ends with an EOS that the model found unlikely and that a rule raised."""
    if output.finish_reason != "eos" or not output.log_probs:
        return False
    return output.log_probs[-1] < _UNLIKELY_END and output.raised_by(len(output.tokens) - 1) > 2
