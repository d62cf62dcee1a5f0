"""Beam search with forced words, by dynamic beam allocation (Post and Vilar, 2018), as transformers 4 does it.

Candidates are grouped by how much of the forced words they have written. The paper calls such a group a bank. The beam
is shared among the banks, so that a candidate that has made progress survives even if its score is low.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from beamviz.record.entries import Fate, Frontier, distinct
from beamviz.strategies import classic
from beamviz.strategies.protocol import Decision, Plan, Requirement, Traits, Turn, padded

#: Token sequences, any one of which satisfies the constraint.
Constraint = tuple[tuple[int, ...], ...]
#: transformers 4 sorts the candidates by ``bank * 100 + score``, in float32.
_BANK_WEIGHT = np.float32(100)


@dataclass(frozen=True)
class ConstraintState:
    """How far a text has come in meeting the constraints.

    Attributes
    ----------
    pending
        The constraints that it has not begun.
    current
        The constraint that it is in the middle of, or an empty tuple.
    matched
        The tokens of `current` that it has written so far.
    """

    pending: tuple[Constraint, ...]
    current: Constraint = ()
    matched: tuple[int, ...] = ()

    @property
    def complete(self) -> bool:
        """Whether every constraint is met."""
        return not self.pending and not self.current

    def advancing_tokens(self) -> list[int]:
        """List the tokens that would continue the current constraint or, if there is none, begin a pending one."""
        phrases = self.current or [phrase for constraint in self.pending for phrase in constraint]
        position = len(self.matched)
        return list(dict.fromkeys(phrase[position] for phrase in phrases if phrase[:position] == self.matched))

    def after(self, tokens: Iterable[int]) -> "ConstraintState":
        """Return the progress after `tokens` have been added to the text."""
        state = self
        for token in tokens:
            state = state._advance(token)
        return state

    def _advance(self, token: int) -> "ConstraintState":
        if token not in self.advancing_tokens():
            # A constraint that is broken off has to be begun again.
            return ConstraintState((*self.pending, self.current)) if self.current else self
        pending, current = self.pending, self.current
        if not current:
            index = next(i for i, constraint in enumerate(pending) if any(phrase[0] == token for phrase in constraint))
            current = pending[index]
            pending = pending[:index] + pending[index + 1 :]
        matched = (*self.matched, token)
        if matched in current:
            return ConstraintState(pending)
        return ConstraintState(pending, current, matched)


class ForcedWords:
    """Shares the beam among the banks, so that some beams are always working on the constraints.

    `setting` is the name of the setting that the `constraints` came from, for use in messages.
    """

    rules_on_logits = False

    def __init__(self, plan: Plan, constraints: Sequence[Constraint], setting: str) -> None:
        self.plan = plan
        self.prompt_progress = ConstraintState(tuple(constraints)).after(plan.prompt)
        unmet = len(self.prompt_progress.pending)
        if self.prompt_progress.current:
            unmet += 1
        met_by_prompt = unmet < len(constraints)
        self.traits = Traits(
            requirement=Requirement(setting, lambda tokens: self.prompt_progress.after(tokens).complete),
            notices=("The prompt already holds a forced word, so the output need not.",) if met_by_prompt else (),
        )
        self._constraint_count = len(constraints)
        self._longest_phrase = max(len(phrase) for constraint in constraints for phrase in constraint)
        self._progress_by_key: dict[int, ConstraintState] = {}  # for the candidates of the last step

    def start(self, live: np.ndarray, finished: np.ndarray) -> Frontier:
        """Drop any inherited finished texts, since they were not written under the constraints."""
        return Frontier(padded(live, self.plan.width), finished[:0])

    def select(self, turn: Turn) -> dict[str, Tensor]:
        """Take the best candidates by score, followed by every token that would advance the constraints of a beam."""
        totals = (turn.scores + turn.sums[:, None]).view(-1)
        vocab = turn.scores.shape[1]
        advancing = []
        for row, progress in enumerate(self._row_progress(turn)):
            advancing += [row * vocab + token for token in progress.advancing_tokens()]
        best = totals.topk(self._best_count(turn)).indices
        flat = torch.cat([best, turn.tensor(np.array(advancing, np.int64))])
        return turn.pick(flat, totals[flat])

    def settle(self, turn: Turn, entries: np.ndarray, picks: dict[str, np.ndarray]) -> Decision:
        """Share the beam among the banks, and let only the candidates that meet every constraint finish."""
        plan = self.plan
        row_progress = self._row_progress(turn)
        rows_and_tokens = zip(picks["row"], picks["token"].tolist(), strict=True)
        progress = [row_progress[row].after([token]) for row, token in rows_and_tokens]
        kept = self._next_beams(entries, progress, self._best_count(turn))

        allowed = np.array([state.complete for state in progress])
        pool, done = classic.finish(plan, plan.width, entries, kept, turn.frontier.pool, allowed)
        entries["fate"][(entries["end"] > 0) & ~allowed] = Fate.PRUNED
        self._progress_by_key = dict(zip(entries["key"].tolist(), progress, strict=True))
        frontier = Frontier(classic.next_rows(entries, kept, plan.width), pool)
        stop = classic.stop_reason(plan, turn.depth, done, pool)
        if stop and not len(frontier.finished):
            stop += " None of them held all the forced words, so there is no result."
        return Decision(self._distinct(entries), frontier, stop, by_score=False)

    def _next_beams(self, entries: np.ndarray, progress: list[ConstraintState], best_count: int) -> np.ndarray:
        """Return the indices of the candidates to keep. The first `best_count` entries were chosen by score."""
        best = classic.best_unended(entries[:best_count], self.plan.width).tolist()
        seen = set(entries["key"][best].tolist())
        advancing = []
        for index, key in enumerate(entries["key"].tolist()[best_count:], best_count):
            if key not in seen and not classic.ends_itself(entries[index : index + 1])[0]:
                seen.add(key)
                advancing.append(index)
        contenders = np.array(best + advancing, int)
        if not advancing:
            return contenders
        order = self._allocate(entries["score"][contenders], [progress[index] for index in contenders])
        return contenders[order[: self.plan.width]]

    def _best_count(self, turn: Turn) -> int:
        return min(self.plan.per_beam * self.plan.width, turn.scores.numel())

    def _row_progress(self, turn: Turn) -> list[ConstraintState]:
        """Return the progress of each row. It is cached from the last step, or else computed from its tokens."""
        return [
            self._progress_by_key.get(key) or self.prompt_progress.after(turn.tokens[row].tolist())
            for row, key in enumerate(turn.frontier.rows["key"].tolist())
        ]

    def _allocate(self, scores: np.ndarray, progress: list[ConstraintState]) -> np.ndarray:
        """Order the candidates for the beam: the best of each bank, then the second best of each, and so on."""
        banks = np.array([self._bank(state) for state in progress])
        order = np.argsort(-(banks.astype(np.float32) * _BANK_WEIGHT + scores), kind="stable")
        starts_bank = np.append(True, np.diff(banks[order]) != 0)
        positions = np.arange(len(order))
        rank_in_bank = positions - np.maximum.accumulate(positions * starts_bank)
        return order[np.argsort(rank_in_bank, kind="stable")]

    def _bank(self, state: ConstraintState) -> int:
        """Number the bank of a candidate. More progress gives a higher number."""
        missing = max(map(len, state.current)) - len(state.matched) if state.current else 0
        return (self._constraint_count - len(state.pending)) * self._longest_phrase - missing

    @staticmethod
    def _distinct(entries: np.ndarray) -> np.ndarray:
        """Sort the entries by score and keep one for each node, preferring one that was not pruned."""
        entries = entries[np.lexsort((entries["fate"] == Fate.PRUNED, -entries["score"]))]
        entries = distinct(entries)
        entries["rank"] = np.arange(1, len(entries) + 1)
        return entries
