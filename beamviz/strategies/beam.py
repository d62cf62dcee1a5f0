"""Beam search and beam sampling, with the same float32 arithmetic as `generate`, so that the results are equal."""

import numpy as np
import torch
from torch import Tensor

from beamviz.record.entries import ENTRY, RULED_OUT, End, Fate, Frontier, final_score, is_real
from beamviz.strategies.protocol import Decision, Plan, Traits, Turn, draw, mark_ended, padded
from beamviz.strategies.topk import chunking_pays, top_totals


def best_reachable(plan: Plan, total: float, depth: int) -> np.float32:
    """Estimate, as `generate` does, the best final score for a beam of `depth` tokens whose running sum is `total`."""
    uses_max_length = plan.early_stopping == "never" and plan.length_penalty > 0
    return final_score(np.float32(total), plan.max_steps if uses_max_length else depth, plan.length_penalty)


class BeamSearch:
    """Keeps the `Plan.width` best continuations of all beams at each step.

    As in `generate`, a row that holds no real beam is a filler with a score of -1e9. Fillers compete like any other
    row, so they can fill the pool of finished texts and end a search early, just as they do in `generate`.

    Parameters
    ----------
    plan
        The settings of the search.
    cap
        The most continuations that one beam may contribute. They are its best ones or, when sampling, sampled ones.
        By default there is no limit.
    """

    rules_on_logits = False
    traits = Traits()

    def __init__(self, plan: Plan, cap: int | None = None) -> None:
        self.plan, self.cap = plan, cap

    def start(self, live: np.ndarray, finished: np.ndarray) -> Frontier:
        """Pad both the beams and the pool with fillers, to `Plan.width` entries each."""
        width = self.plan.width
        rows = padded(live, width, RULED_OUT if self.cap is None else -np.inf)
        empty_pool = np.zeros(width, ENTRY)
        empty_pool["score"] = -np.inf
        empty_pool["final"] = RULED_OUT
        return Frontier(rows, np.concatenate([finished, empty_pool])[:width])

    def select(self, turn: Turn) -> dict[str, Tensor]:
        """Choose the candidates, and from them the next beams and the next pool.

        The top-k calls get the same inputs as in `generate`, so ties are broken in the same way.

        Returns
        -------
        dict
            The items of `Picks`, and four more of shape ``[width]``. ``kept`` has the indices of the candidates that
            become the next rows, and ``running`` their sums. ``pool`` has the indices of the next pool, counted over
            the old pool followed by the candidates, and ``pool_scores`` their final scores.
        """
        plan = self.plan
        count = min(plan.per_beam * plan.width, turn.scores.numel())
        picks = self._candidates(turn, count)
        ended = picks["end"] > 0
        running = picks["score"] + ended * RULED_OUT
        # A candidate may finish only if it is among the first `width`.
        eligible = ended & (torch.arange(count, device=ended.device) < plan.width)
        finals = final_score(picks["score"], turn.depth, plan.length_penalty) + ~eligible * RULED_OUT
        pool_scores, pool = torch.cat([turn.finals, finals]).topk(plan.width)
        running, kept = running.topk(plan.width)
        return picks | {"kept": kept, "running": running, "pool": pool, "pool_scores": pool_scores}

    def settle(self, turn: Turn, entries: np.ndarray, picks: dict[str, np.ndarray]) -> Decision:
        """Turn the choices of `select` into fates and the next frontier, and apply the stopping test."""
        width = self.plan.width
        kept = picks["kept"]
        goes_on = entries["end"][kept] == End.NONE
        entries["fate"][kept[goes_on]] = Fate.KEPT
        eligible = (entries["end"] > 0) & (np.arange(len(entries)) < width)
        in_pool = np.zeros(width + len(entries), bool)  # the old pool, followed by the candidates
        in_pool[picks["pool"]] = True
        mark_ended(entries, eligible, eligible & in_pool[width:])

        rows = entries[kept]
        rows["score"] = picks["running"]
        rows["end"] = End.NONE
        pool_candidates = entries.copy()
        pool_candidates["end"] *= eligible  # the others can enter the pool only as fillers, which have no end
        pool = np.concatenate([turn.frontier.pool, pool_candidates])[picks["pool"]]
        pool["final"] = picks["pool_scores"]
        frontier = Frontier(rows, pool)
        return Decision(entries, frontier, self._stop_reason(frontier, turn.depth), by_score=not self.plan.do_sample)

    def _candidates(self, turn: Turn, count: int) -> dict[str, Tensor]:
        """Take the best `count` continuations of all beams or, in beam sampling, sample that many."""
        scores = self._capped_scores(turn)
        is_sampled = self.plan.do_sample and self.cap is None
        if not is_sampled and not turn.exact_ties and chunking_pays(scores, count + 1):
            # The faster top-k gives the same answer unless there is a tie. One more candidate shows a tie at the cut.
            sums, flat = top_totals(scores, turn.sums, count + 1)
            return turn.pick(flat[:-1], sums[:-1]) | {"tied": (sums[1:] == sums[:-1]).any()}
        totals = (scores + turn.sums[:, None]).view(1, -1)  # [1, beams * vocab]
        if is_sampled:
            flat = draw(totals, count, turn.generator, self.plan.place_in_batch)
            if self.plan.sorts_draws:
                order = totals.gather(1, flat).sort(descending=True).indices
                flat = flat.gather(1, order)
        else:
            flat = totals.topk(count).indices
        return turn.pick(flat[0], totals[0, flat[0]])

    def _capped_scores(self, turn: Turn) -> Tensor:
        """Return the ``[beams, vocab]`` scores, with -inf for all but `cap` tokens of each beam."""
        if self.cap is None or self.cap >= turn.scores.shape[1]:
            return turn.scores
        if self.plan.do_sample:
            tokens = draw(turn.scores, self.cap, turn.generator)
        else:
            tokens = turn.scores.topk(self.cap).indices
        return torch.full_like(turn.scores, -torch.inf).scatter_(1, tokens, turn.scores.gather(1, tokens))

    def _stop_reason(self, frontier: Frontier, depth: int) -> str | None:
        plan, pool = self.plan, frontier.pool
        if depth >= plan.max_steps:
            return plan.limit_reached
        if not (pool["end"] > 0).all() or not is_real(frontier.rows).any():
            return None
        fillers = int((~is_real(pool)).sum())
        if plan.early_stopping is True:
            if fillers:
                return (
                    f"early_stopping=True ended the search, but {fillers} of the {plan.width} places in the pool hold "
                    "filler rows, which the rules left with no real candidate. Set early_stopping=False to go on."
                )
            return f"early_stopping=True ended the search as soon as {plan.width} texts had finished."
        best = best_reachable(plan, frontier.rows["score"][0], depth)
        worst = pool["final"].min()
        if best > worst:
            return None
        return (
            f"Under early_stopping={plan.early_stopping!r}, the search ended because the best live beam ({best:.4f}) "
            f"was not expected to beat the worst of the {plan.width} finished texts ({worst:.4f})."
        )
