"""Collect finished texts with their exact probabilities: from the samples, and by expanding likely prefixes."""

import heapq
import math
from collections import Counter
from collections.abc import Callable

from beamviz.record.record import Record
from beamviz.record.vocabulary import Ids
from beamviz.search import Branch, gather, nodes
from beamviz.search.scoring import check_repeatable

_MOST_CHILDREN = 256  # of one node; any others count as unseen
_NODES_PER_ROUND = 64


def sampled(record: Record) -> tuple[dict[Ids, float], Counter[Ids]]:
    """Return each distinct sample's probability, given any text that the search forces, and how often it was drawn."""
    results = record.hypotheses(record.returned(len(record.steps)))
    forced = record.steering.force
    start = record.entry(record.key_of(forced), len(forced)) if forced else None
    forced_log_prob = 0.0 if start is None else float(start[1]["score"])
    chances = {result.tokens: math.exp(min(0.0, result.log_prob - forced_log_prob)) for result in results}
    if record.execution.is_served:  # its scores are the model's own, and not those that its sampler drew from
        chances = dict.fromkeys(chances, 0.0)
    return chances, Counter(result.tokens for result in results)


async def expanded(branch: Branch, budget: int, advance: Callable[[int], object]) -> dict[Ids, float]:
    """Expand the `budget` likeliest prefixes, and return the probability of each text that ends after one of them.

    This is the best-first expansion of BEAVER (arXiv 2512.05439). It ignores the samples, so that they stay independent
    of it. `advance` is called with the number of prefixes that each round expands.
    """
    if branch.record.execution.is_served:
        raise ValueError("A server does not show the probabilities that its sampler draws from; pass budget=0.")
    await check_repeatable(branch)  # which code keeps state is known only once it has run
    if stateful := next((code for code in branch.chain.snapshots if code.variables), None):
        raise ValueError(f"{stateful.name} {stateful.state_words()}, so only samples can be followed; pass budget=0.")
    finished: dict[Ids, float] = {}
    heap: list[tuple[float, Ids]] = [(-1.0, ())]  # probabilities are negated, so that the likeliest pops first
    while heap and budget:
        levels: dict[int, list[tuple[float, Ids]]] = {}
        # A prefix that is far less likely than the best must wait, since this round's children may well beat it.
        cutoff = heap[0][0] / 50
        taken = 0
        while heap and taken < min(budget, _NODES_PER_ROUND) and heap[0][0] <= cutoff:
            levels.setdefault(len(heap[0][1]), []).append(heapq.heappop(heap))
            taken += 1
        by_level = await gather(
            nodes.children(branch, [tokens for _, tokens in level], _MOST_CHILDREN) for level in levels.values()
        )
        for level, children in zip(levels.values(), by_level, strict=True):
            for row, token, chance, ends in children:
                parent_weight, prefix = level[row]
                weight = parent_weight * chance
                tokens = (*prefix, token)
                if ends:
                    finished[tokens] = -weight
                else:
                    heapq.heappush(heap, (weight, tokens))
        budget -= taken
        if len(heap) > 4 * budget:  # the rest can never be reached within the budget
            heap = heapq.nsmallest(budget, heap)
        advance(taken)
    return finished
