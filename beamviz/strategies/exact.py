"""Exact search, which finds the k texts with the best scores by a best-first search (Stahlberg and Byrne, 2019).

A token's score is never above 0, so the running sum of a prefix is an upper bound on the sum of every text that starts
with it. Applying the length penalty at the most favourable length turns this into a bound on the final score, for any
length penalty. A prefix whose bound is below the k-th best text found so far need not be expanded.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from beamviz.record.entries import Fate, Frontier, best_first, final_score, is_real, no_entries
from beamviz.record.record import TreeShape
from beamviz.record.step import Step
from beamviz.strategies.protocol import Decision, Plan, Traits, Turn, mark_ended, padded

#: How the stop reason begins if the budget has run out.
NOT_PROVED = "Not proved"
_FEWEST_CHILDREN = 4
_ROUNDING = 1e-4  # the relative error that is allowed for in the baseline's score


class OpenPrefixes:
    """The prefixes that may still be expanded, in one priority queue for each depth.

    Attributes
    ----------
    heaps
        For each depth, a heap of (negated bound, key). The bound is the best sum that an unrecorded child can have.
    entries
        The entry of each prefix by its key, as an array of length 1.
    recorded_children
        For the key of each prefix that was expanded, the tokens that are already recorded after it.
    expanded
        The number of expansions so far.
    children
        How many children one expansion records. The parent is then opened again, in case the rest are needed.
    """

    def __init__(self, children: int) -> None:
        self.children = children
        self.heaps: dict[int, list[tuple[float, int]]] = defaultdict(list)
        self.entries: dict[int, np.ndarray] = {}
        self.recorded_children: dict[int, list[int]] = defaultdict(list)
        self.expanded = 0

    def add_step(self, rows: np.ndarray, entries: np.ndarray, parents: np.ndarray, tokens: np.ndarray) -> None:
        """Open the candidates that a step kept, and open again those of its `rows` that may have more children.

        `parents` and `tokens` give the parent's key and the last token for each of `entries`.
        """
        for index in np.flatnonzero(entries["fate"] == Fate.KEPT):
            self._push(entries[index : index + 1], entries["score"][index])
        for index in np.flatnonzero(is_real(rows)):
            key = rows["key"][index]
            is_child = (parents == key) & is_real(entries)
            self.recorded_children[int(key)] += tokens[is_child].tolist()
            self.expanded += 1
            if is_child.sum() == self.children:
                self._push(rows[index : index + 1], entries["score"][is_child].min())

    def _push(self, entry: np.ndarray, best_sum: float) -> None:
        key = int(entry["key"][0])
        self.entries[key] = entry
        heapq.heappush(self.heaps[int(entry["depth"][0])], (-float(best_sum), key))


class ExactSearch:
    """Expands, at each step, the most promising open prefix and up to ``Plan.width - 1`` others of the same length.

    The open prefixes are not in the frontier. After a rewind or a load, they are rebuilt from the recorded steps.

    Parameters
    ----------
    budget
        The greatest number of expansions. If it runs out, the result is not proved to be the best.
    count
        How many texts to return.
    """

    rules_on_logits = False
    # Nothing below the baseline need be explored.
    traits = Traits(TreeShape(by_depth=False), needs_baseline=True, needs_falling_sums=True)

    def __init__(self, plan: Plan, budget: int, count: int) -> None:
        self.plan, self.budget, self.count = plan, budget, count
        self._baseline = no_entries()
        self._open_prefixes = OpenPrefixes(max(_FEWEST_CHILDREN, count))
        self._steps_added = 0

    def start(self, live: np.ndarray, finished: np.ndarray) -> Frontier:
        """Start from the first entry alone, with an empty pool."""
        return Frontier(padded(live[:1], self.plan.width, -np.inf), no_entries())

    def select(self, turn: Turn) -> dict[str, Tensor]:
        """Take the best few children of each row that are not yet recorded, and sort all of them by their sums."""
        self._baseline = turn.baseline
        if self._steps_added != len(turn.steps):
            self._replay(turn.steps)
        self._steps_added = -1  # forces a replay if this step is interrupted before the end of `settle`
        totals = turn.scores + turn.sums[:, None]
        vocab = totals.shape[1]
        recorded = []
        for row, key in enumerate(turn.frontier.rows["key"].tolist()):
            recorded += [row * vocab + token for token in self._open_prefixes.recorded_children.get(key, ())]
        totals.view(-1).index_fill_(0, turn.tensor(np.array(recorded, np.int64)), -torch.inf)
        sums, tokens = totals.topk(min(self._open_prefixes.children, vocab))
        sums, order = sums.view(-1).sort(descending=True, stable=True)
        rows = order // tokens.shape[1]
        return turn.pick(rows * vocab + tokens.view(-1)[order], sums)

    def settle(self, turn: Turn, entries: np.ndarray, picks: dict[str, np.ndarray]) -> Decision:
        """Keep the candidates that could still be among the best texts, and choose the prefixes to expand next."""
        ended = (entries["end"] > 0) & is_real(entries)
        best = self._best_texts(turn.frontier.pool, entries[ended])
        promising = self._bound(entries["score"], turn.depth) > self._score_to_beat(best)
        entries["fate"][promising & is_real(entries)] = Fate.KEPT
        winner = ended & np.isin(entries["key"], best["key"])
        mark_ended(entries, winner, winner)
        entries["fate"][ended & ~winner] = Fate.PRUNED
        pool = self._best_texts(turn.frontier.pool, entries[winner])  # taken again, now that the winner has its fate

        rows = turn.frontier.rows
        self._open_prefixes.add_step(rows, entries, rows["key"][picks["row"]], picks["token"])
        next_rows, open_bound = self._pop_next_rows(pool)
        stop = None
        if not len(next_rows):
            other_baseline = self._baseline[~np.isin(self._baseline["key"], pool["key"])]
            pool = self._best_texts(pool, other_baseline)
            stop = self._stop_reason(pool, open_bound)
        self._steps_added = len(turn.steps) + 1
        return Decision(entries, Frontier(padded(next_rows, self.plan.width, -np.inf), pool), stop, by_score=False)

    def _bound(self, sums: np.ndarray | float, depth: int) -> np.ndarray | float:
        """Return an upper bound on the final score of any text that extends a prefix with this sum and depth."""
        penalty = self.plan.length_penalty
        return final_score(sums, self.plan.max_steps if penalty > 0 else depth + 1, penalty)

    def _score_to_beat(self, pool: np.ndarray) -> float:
        """Return the final score that the bound of a prefix must exceed for the prefix to be worth expanding."""
        # The baseline counts for a little less than its score, so that the search reaches that text if it is the best.
        last = slice(self.count - 1, self.count)  # it is empty while there are too few texts
        lowered = [score - _ROUNDING * max(1.0, abs(score)) for score in self._baseline["final"][last].tolist()]
        return max([-np.inf, *pool["final"][last].tolist(), *lowered])

    def _pop_next_rows(self, pool: np.ndarray) -> tuple[np.ndarray, float | None]:
        """Pop the prefixes to expand next, and return them with the best bound of any open prefix.

        The bound is None if no open prefix can beat the best text, which is then proved to be the best.
        """
        prefixes = self._open_prefixes
        to_beat = self._score_to_beat(pool)
        bounds = [(float(self._bound(-heap[0][0], depth)), depth) for depth, heap in prefixes.heaps.items() if heap]
        bound, depth = max(bounds, default=(-np.inf, 0))
        heap = prefixes.heaps[depth]
        max_rows = min(self.plan.width, self.budget - prefixes.expanded)
        rows: list[np.ndarray] = []
        while heap and len(rows) < max_rows and self._bound(-heap[0][0], depth) > to_beat:
            _, key = heapq.heappop(heap)
            rows.append(prefixes.entries[key])
        open_bound = bound if bound > to_beat else None
        return np.concatenate([no_entries(), *rows]), open_bound

    def _replay(self, steps: Sequence[Step]) -> None:
        """Rebuild the open prefixes as they were after `steps`."""
        self._open_prefixes = OpenPrefixes(self._open_prefixes.children)
        for step in steps:
            entries = step.entries[step.entries["fate"] != Fate.BANNED]
            nodes = step.tree[entries["key"]]
            if step is steps[0]:  # it expanded only the root
                rows = np.zeros(1, entries.dtype)
                rows["key"] = nodes["parent"][0]
            self._open_prefixes.add_step(rows, entries, nodes["parent"].numpy(), nodes["token"].numpy())
            rows = self._pop_next_rows(step.frontier.pool)[0]

    def _stop_reason(self, pool: np.ndarray, open_bound: float | None) -> str | None:
        if open_bound is not None:
            reason = (
                f"{NOT_PROVED}: node_budget={self.budget} ran out "
                f"while a text scoring up to {open_bound:.4f} could exist."
            )
        elif len(pool):
            reason = f"Proved best after expanding {self._open_prefixes.expanded} nodes."
        else:
            return None
        if not len(self._baseline):
            return f"{reason} Beam search with num_beams={self.plan.width} finds no text."
        beam_search = f"{reason} Beam search with num_beams={self.plan.width}"
        if self.count > 1:
            shared = np.isin(pool["key"], self._baseline["key"][: self.count]).sum()
            return f"{beam_search} returns {shared} of these {len(pool)} texts."
        beam, best = self._baseline["final"][0], pool["final"][0]
        if pool["key"][0] == self._baseline["key"][0]:
            return f"{beam_search} finds the same text, at {best:.4f}."
        return f"{beam_search} falls short by {best - beam:.4f}: {beam:.4f} against {best:.4f}."

    def _best_texts(self, pool: np.ndarray, finished: np.ndarray) -> np.ndarray:
        """Return the entries with the best final scores in both arrays, as many as the search returns."""
        return best_first(np.concatenate([pool, finished]), "final")[: self.count]
