"""What an audit says of ranked lists: hit@k and NDCG@k at each width, and the hits that the search loses."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from beamviz.auditing.journal import all_results

#: What a row adds to each metric if its one reference has a certain rank.
GAINS: dict[str, Callable[[int], float]] = {"hit": lambda rank: 1.0, "ndcg": lambda rank: 1 / math.log2(rank + 1)}


def has_ranks(entry: dict[str, Any]) -> bool:
    """Whether a row of a journal has the ranks of its reference, which versions before 4 did not write."""
    return "result_rank" in entry["results"][0]


def summarise_ranking(entries: Iterable[dict[str, Any]], widths: Sequence[int], k: int) -> dict[str, Any]:
    """Build ``Audit.summary["ranking"]`` from the rows that could be judged at every width.

    A hit is lost if the exact ranking has it and the search does not. Where that ranking is not known, every search
    error counts, since its reference may be among the true best. A width below `k` returns a shorter list, so there a
    reference that scores below the last result counts too.
    """
    ranks: dict[int | str, Counter[int]] = defaultdict(Counter)
    lost: dict[int, Counter[int | None]] = {width: Counter() for width in widths}
    rows = unproved = 0
    for entry in entries:
        if not has_ranks(entry) or any(result["error"] for result in all_results(entry)):
            continue
        rows += 1
        if exact := entry.get("exact", {}):
            ranks["exact"][exact["result_rank"]] += 1
            unproved += not exact["is_proved"]
        for width, result in zip(widths, entry["results"], strict=False):  # those of the first setting in a grid
            ranks[width][result["result_rank"]] += 1
            in_doubt = ("search_error",) if width >= k else ("search_error", "model_error", "setting_error")
            is_a_hit = exact["result_rank"] if exact.get("is_proved") else result["verdict"] in in_doubt
            if is_a_hit and not result["result_rank"]:
                lost[width][result["step"]] += 1

    def metrics(counts: Counter[int]) -> dict[str, float]:
        hits = [(rank, number) for rank, number in counts.items() if rank]
        return {name: sum(gain(rank) * number for rank, number in hits) / max(1, rows) for name, gain in GAINS.items()}

    by_width = {
        width: metrics(ranks[width])
        | {"lost": steps.total(), "lost_at_step": {step: n for step, n in steps.most_common() if step}}
        for width, steps in lost.items()
    }
    return {
        "k": k,
        "rows": rows,
        "widths": by_width,
        "exact": metrics(ranks["exact"]) | {"unproved": unproved} if "exact" in ranks else None,
        "smallest_width": next((width for width in widths if rows and not lost[width]), None),
    }
