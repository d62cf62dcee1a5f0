"""Diverse beam search (Vijayakumar et al., 2016).

The beams are split into groups, which choose one after the other within a step. A token's score is lowered for each
time that an earlier group has chosen it in that step.
"""

import numpy as np
import torch
from torch import Tensor

from beamviz.record.entries import End, Frontier, is_real
from beamviz.strategies import classic
from beamviz.strategies.protocol import Decision, Plan, Traits, Turn, padded


class DiverseSearch:
    """Runs `groups` narrow beam searches side by side, with `penalty` as the `diversity_penalty`.

    Each group has a consecutive block of the frontier's rows. Once a group is done, all of its rows are fillers.
    """

    rules_on_logits = False
    traits = Traits(rule="diversity_penalty")

    def __init__(self, plan: Plan, groups: int, penalty: float) -> None:
        self.plan, self.groups, self.penalty = plan, groups, penalty
        self.group_size = plan.width // groups

    def start(self, live: np.ndarray, finished: np.ndarray) -> Frontier:
        """Hand the inherited beams and texts to the groups in turn. A group that gets no beam copies the best one."""
        blocks = []
        for group in range(self.groups):
            beams = live[group :: self.groups] if group < len(live) else live[:1]
            blocks.append(padded(beams, self.group_size))
        rows = np.concatenate(blocks)
        rows["group"] = np.arange(self.plan.width) // self.group_size
        pool = finished[: self.plan.width].copy()
        pool["group"] = np.arange(len(pool)) % self.groups
        return Frontier(rows, pool)

    def select(self, turn: Turn) -> dict[str, Tensor]:
        """Choose the candidates of each group in turn, and return those of all groups end to end."""
        vocab = turn.raw.shape[1]
        token_counts = torch.zeros(vocab, device=turn.raw.device)  # how often the earlier groups chose each token
        group_picks = []
        for group in range(self.groups):
            block = slice(group * self.group_size, (group + 1) * self.group_size)
            if not is_real(turn.frontier.rows[block]).any():
                # transformers 4 counts the padding that a finished group writes.
                if self.plan.pad is not None and 0 <= self.plan.pad < vocab:
                    token_counts[self.plan.pad] += self.group_size
                continue
            scores = turn.rescore(turn.raw - self.penalty * token_counts) if group else turn.scores
            totals = (scores[block] + turn.sums[block, None]).view(-1)
            sums, flat = totals.topk(min(self.plan.per_beam * self.group_size, len(totals)))
            picks = turn.pick(flat + block.start * vocab, sums)
            picks["gain"] = scores[picks["row"], picks["token"]]
            picks["penalised"] = token_counts[picks["token"]]
            goes_on = (picks["end"] == End.NONE) | (picks["end"] == End.LENGTH)
            is_kept = goes_on & (goes_on.cumsum(0) <= self.group_size)
            token_counts.index_add_(0, picks["token"], is_kept.float())
            group_picks.append(picks)
        return {name: torch.cat([picks[name] for picks in group_picks]) for name in group_picks[0]}

    def settle(self, turn: Turn, entries: np.ndarray, picks: dict[str, np.ndarray]) -> Decision:
        """Rank and finish the candidates within each group. The search stops when every group is done."""
        entries["group"] = picks["row"] // self.group_size
        rows, pools = [], []
        all_done = True
        for group in range(self.groups):
            pool = turn.frontier.pool[turn.frontier.pool["group"] == group]
            indices = np.flatnonzero(entries["group"] == group)
            next_beams = indices[:0]
            if len(indices):  # a group that was already done has no candidates
                candidates = entries[indices]
                candidates["rank"] = np.arange(1, len(candidates) + 1)
                kept = classic.best_unended(candidates, self.group_size)
                allowed = np.ones(len(candidates), bool)
                pool, done = classic.finish(self.plan, self.group_size, candidates, kept, pool, allowed)
                entries[indices] = candidates
                if not done:
                    next_beams = indices[kept]
                    all_done = False
            rows.append(classic.next_rows(entries, next_beams, self.group_size))
            pools.append(pool)
        frontier = Frontier(np.concatenate(rows), np.concatenate(pools))
        stop = classic.stop_reason(self.plan, turn.depth, all_done, frontier.pool)
        return Decision(entries, frontier, stop, by_score=False)
