"""Greedy search and plain sampling: what `generate` runs when there is one beam."""

import numpy as np
import torch
from torch import Tensor

from beamviz.record.entries import Fate, Frontier, no_entries
from beamviz.strategies.protocol import Decision, Plan, Traits, Turn, draw, mark_ended

# How many candidates a step records: the chosen token, and the best alternatives, which are only there to be shown.
_SHOWN = 4


class SingleBeam:
    """Takes one token at each step, and stops as soon as the text ends."""

    rules_on_logits = True
    traits = Traits(judged=1)

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def start(self, live: np.ndarray, finished: np.ndarray) -> Frontier:
        """Go on from the best live beam alone."""
        return Frontier(live[:1], no_entries())

    def select(self, turn: Turn) -> dict[str, Tensor]:
        """Return the chosen token, followed by the best alternatives. ``better`` counts the tokens that outscore it."""
        scores = turn.scores[0]
        chosen = self._choose(turn)
        other_scores, others = scores.index_fill(0, chosen, -torch.inf).topk(min(_SHOWN, len(scores)) - 1)
        picks = turn.pick(torch.cat([chosen, others]), torch.cat([scores[chosen], other_scores]) + turn.sums)
        return picks | {"better": (scores > scores[chosen]).sum(0, keepdim=True)}

    def settle(self, turn: Turn, entries: np.ndarray, picks: dict[str, np.ndarray]) -> Decision:
        """Keep or finish the chosen token, and leave the alternatives pruned."""
        # The chosen token comes first, but a sampled one need not be the best. Move it to its rank in the vocabulary.
        rank = picks["better"][0] + 1
        entries["rank"][entries["rank"] <= rank] -= 1
        entries["rank"][0] = rank
        finishes = (np.arange(len(entries)) == 0) & (entries["end"] > 0)
        entries["fate"][0] = Fate.KEPT
        mark_ended(entries, finishes, finishes)
        chosen = entries[:1].copy()
        frontier = Frontier(no_entries(), chosen) if finishes[0] else Frontier(chosen, no_entries())
        stop = self.plan.limit_reached if chosen["fate"][0] == Fate.CUT_OFF else None
        return Decision(entries[np.argsort(entries["rank"])], frontier, stop, by_score=not self.plan.do_sample)

    def _choose(self, turn: Turn) -> Tensor:
        """Return the next token, as a tensor of shape ``[1]``."""
        if turn.drawn is not None:
            return turn.tensor(turn.drawn)
        if self.plan.do_sample:
            return draw(turn.scores, 1, turn.generator, self.plan.place_in_batch)[0]
        return turn.scores.argmax(1)
