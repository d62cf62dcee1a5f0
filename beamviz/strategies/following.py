"""Greedy search and sampling that follow a captured call.

A prompt that is run alone can score a little differently than it did in the user's batch. These strategies always write
the tokens that the call wrote, and report a `Departure` wherever the scores would have led to something else.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from beamviz.record.entries import RULED_OUT, End, is_real
from beamviz.strategies.protocol import Decision, Departure, DepartureKind, Plan, Turn, draw
from beamviz.strategies.samples import Samples
from beamviz.strategies.single import SingleBeam

#: One sequence that the call returned, without the prompt or the decoder's first tokens, and with its padding.
Target = Sequence[int]
#: The padding of a logged text that was cut off, and that this tokenizer splits into fewer tokens than another sample.
CUT_OFF_HERE = -1


def lift_bans(turn: Turn, rows: Tensor, tokens: Tensor) -> tuple[Turn, Tensor]:
    """Give the model's log-probability back to those of the ``[k]`` (row, token) pairs that a rule has removed.

    Returns a copy of `turn` with the changed scores, and a ``[k]`` mask of the pairs that had been removed.
    """
    scores = turn.scores.clone()
    banned = scores[rows, tokens] <= RULED_OUT / 2
    scores[rows, tokens] = torch.where(banned, turn.raw[rows, tokens], scores[rows, tokens])
    return replace(turn, scores=scores), banned


def target_end(target: Target, depth: int, end_alone: int, padding: int | None) -> tuple[int, Departure | None]:
    """Return the `End` that `target` has after `depth` tokens, and a departure if the call disagrees with `end_alone`.

    `end_alone` is the `End` that the stopping criteria give the text at this token when the prompt is run alone.
    """
    token = target[depth - 1]
    rest = target[depth:]
    if not rest and not end_alone:
        return End.STOPPING_CRITERIA, Departure(DepartureKind.ENDS_HERE, token)
    if end_alone and any(later != padding for later in rest):
        return End.NONE, Departure(DepartureKind.GOES_ON, token)
    return end_alone, None


class _Follower:
    """A mixin that makes row i of a strategy write target i. It must come before that strategy in the base classes."""

    plan: Plan

    def __init__(self, plan: Plan, targets: Sequence[Target]) -> None:
        super().__init__(plan)  # type: ignore[call-arg]
        self._targets = targets

    def select(self, turn: Turn) -> dict[str, Tensor]:
        """Pick each target's next token, and note for `settle` which token each row scores highest."""
        if self.plan.do_sample:
            # The sample is not used. It only advances the generator as the call did, so that a fork can go on.
            draw(turn.scores, 1, turn.generator, self.plan.place_in_batch)
        tokens = self._choose(turn)
        best = {"best_score": turn.scores.amax(1), "best_token": turn.scores.argmax(1)}
        turn, banned = lift_bans(turn, torch.arange(len(tokens), device=tokens.device), tokens)
        picks = super().select(turn)  # type: ignore[misc]
        return picks | best | {"banned": banned, "gain": turn.scores[picks["row"], picks["token"]]}

    def settle(self, turn: Turn, entries: np.ndarray, picks: dict[str, np.ndarray]) -> Decision:
        """Settle the step as the base strategy does, but end each text where the call ended it."""
        departure = self._follow_ends(turn, entries, picks)
        return replace(super().settle(turn, entries, picks), departure=departure)  # type: ignore[misc]

    def _choose(self, turn: Turn) -> Tensor:
        return turn.tensor([max(0, target[turn.depth - 1]) for target in self._targets])

    def _follow_ends(self, turn: Turn, entries: np.ndarray, picks: dict[str, np.ndarray]) -> Departure | None:
        """Give each row's entry the `End` that it had in the call, and return the first departure of any row."""
        departures = []
        for row in np.flatnonzero(is_real(turn.frontier.rows)).tolist():
            token = int(picks["token"][row])
            end, end_departure = target_end(self._targets[row], turn.depth, entries["end"][row], self.plan.pad)
            if not end and self._targets[row][turn.depth] == CUT_OFF_HERE:
                end = End.LENGTH
            entries["end"][row] = end
            if picks["banned"][row]:
                departures.append(Departure(DepartureKind.BANNED, token))
            elif not self.plan.do_sample and picks["best_token"][row] != token:
                margin = float(picks["best_score"][row] - picks["gain"][row])
                departures.append(Departure(DepartureKind.TOKEN, token, margin))
            elif end_departure:
                departures.append(end_departure)
        return departures[0] if departures else None


class FollowedText(_Follower, SingleBeam):
    """Follows a call that returned one greedy or sampled text for the prompt."""


class FollowedSamples(_Follower, Samples):
    """Follows a call that returned several independent samples for the prompt."""
