"""Stochastic beam search (Kool, van Hoof and Welling, 2019), which samples whole sequences without replacement."""

import numpy as np
import torch
from torch import Tensor

from beamviz.record.entries import RULED_OUT, Fate, Frontier, is_real
from beamviz.strategies.protocol import Decision, Plan, Traits, Turn, mark_ended, padded


class StochasticSearch:
    """Adds Gumbel noise to the log-probability of each prefix, and keeps the prefixes with the highest results.

    The perturbed log-probability is stored as the entry's `priority`. A finished text keeps its priority and goes on
    competing with the live beams, so that there are at most `Plan.width` of both together.
    """

    rules_on_logits = True
    traits = Traits()

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def start(self, live: np.ndarray, finished: np.ndarray) -> Frontier:
        """Beams from another strategy have no priority, so use their scores instead, and drop its finished texts."""
        rows = padded(live, self.plan.width, -np.inf)
        if not live["priority"].any():
            rows["priority"] = rows["score"]
            finished = finished[:0]
        return Frontier(rows, finished)

    def select(self, turn: Turn) -> dict[str, Tensor]:
        """Perturb the sum of every continuation, and take those with the highest priorities."""
        totals = turn.scores + turn.sums[:, None]
        noise = torch.empty_like(totals).exponential_(generator=turn.generator).clamp_(min=1e-30)
        count = self.plan.per_beam * self.plan.width
        perturbed, tokens = (totals - noise.log_()).topk(min(count, totals.shape[1]))  # [beams, children]
        # Shift the children of each beam so that the best of them has the beam's priority. This is the numerically
        # stable form from the paper's appendix.
        parent = turn.tensor(turn.frontier.rows["priority"])[:, None]
        gap = parent - perturbed + torch.log(-torch.expm1(perturbed - perturbed[:, :1]))
        shifted = (parent - torch.nn.functional.softplus(gap)).masked_fill_(perturbed < RULED_OUT / 2, -torch.inf)
        priority, indices = shifted.view(-1).topk(min(count, shifted.numel()))
        rows = indices // tokens.shape[1]
        flat = rows * totals.shape[1] + tokens.view(-1)[indices]
        return turn.pick(flat, totals.view(-1)[flat]) | {"priority": priority}

    def settle(self, turn: Turn, entries: np.ndarray, picks: dict[str, np.ndarray]) -> Decision:
        """Keep the `Plan.width` highest priorities among the finished texts and the candidates together."""
        width = self.plan.width
        old_pool = turn.frontier.pool
        priorities = np.concatenate([old_pool["priority"], entries["priority"]])
        survives = np.zeros(len(priorities), bool)
        survives[np.argsort(-priorities, kind="stable")[:width]] = True
        chosen = survives[len(old_pool) :] & is_real(entries)
        finishes = chosen & (entries["end"] > 0)
        entries["fate"][chosen] = Fate.KEPT
        mark_ended(entries, finishes, finishes)
        pool = np.concatenate([old_pool[survives[: len(old_pool)]], entries[finishes]])
        frontier = Frontier(padded(entries[chosen & ~finishes], width, -np.inf), pool)
        stop = self.plan.limit_reached if (entries["fate"] == Fate.CUT_OFF).any() else None
        return Decision(entries, frontier, stop, by_score=False)
