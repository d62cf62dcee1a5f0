"""Find the tokens at which the odds of an outcome change most.

The idea is from Bigelow et al., "Forking Paths in Neural Text Generation".
"""

import math
from collections import Counter
from collections.abc import Callable

from beamviz.analysis.odds.estimator import Estimate, estimate
from beamviz.analysis.odds.expansion import sampled
from beamviz.answers.odds import TurningPoint
from beamviz.record.characters import group_tokens
from beamviz.record.vocabulary import Ids
from beamviz.search import Branch, Overrides, gather, rerun, run

MOST_CANDIDATES = 6
_LEAST_CHANGE = 0.15


def turning_points(
    branch: Branch, passes: Callable[[Ids], bool], overall: Estimate, rollouts: int, advance: Callable[[int], object]
) -> list[TurningPoint]:
    """Find the turning points of a finished sampling search, the most important first.

    The search's own samples only suggest candidates. Each candidate is then tested with `rollouts` fresh samples from
    just before its token, and as many from just after it. The odds before the first token are the search's `overall`
    ones. `advance` is called with 1 after each set of samples.
    """
    record = branch.record
    chances, counts = sampled(record)
    candidates = _candidate_prefixes(counts, passes)
    estimates: dict[Ids, Estimate] = {record.steering.force: overall}
    for tokens in candidates:
        if tokens in chances:  # a finished text, whose outcome is certain
            value = float(passes(tokens))
            estimates[tokens] = Estimate(value, (value, value), (value, value))

    async def roll_out(index: int, prefix: Ids) -> None:
        changes = {"num_return_sequences": rollouts, "seed": ((record.settings.seed or 0) + 1 + index) % 2**63}
        forced = await rerun(branch, Overrides(changes, force=max(prefix, record.steering.force, key=len)))
        new_chances, new_counts = sampled(forced.record)
        estimates[prefix] = estimate(new_chances, new_counts, set(filter(passes, new_chances)), rollouts)
        advance(1)

    prefixes = dict.fromkeys(
        prefix for tokens in candidates for prefix in (tokens[:-1], tokens) if prefix not in estimates
    )
    run(gather(roll_out(index, prefix) for index, prefix in enumerate(prefixes)))
    points = [
        _turning_point(branch, tokens, estimates[tokens[:-1]].value, estimates[tokens].value)
        for tokens in candidates
        if _differ(estimates[tokens[:-1]], estimates[tokens])
    ]
    return sorted(points, key=lambda point: -point.chance * abs(point.after - point.before))


def _candidate_prefixes(counts: Counter[Ids], passes: Callable[[Ids], bool]) -> list[Ids]:
    """Find the prefixes whose last token explains the most variance of the outcome among the samples."""
    reached, passed = Counter[Ids](), Counter[Ids]()
    level = [(tokens, count, passes(tokens)) for tokens, count in counts.items()]
    depth = 0
    while level:  # a prefix that only one text has is not followed further, since its outcome cannot change
        texts = Counter(tokens[:depth] for tokens, _, _ in level)
        for tokens, count, is_pass in level:
            reached[tokens[:depth]] += count
            passed[tokens[:depth]] += count * is_pass
        level = [
            (tokens, count, is_pass)
            for tokens, count, is_pass in level
            if len(tokens) > depth and texts[tokens[:depth]] > 1
        ]
        depth += 1
    changes = {key: passed[key] / reached[key] - passed[key[:-1]] / reached[key[:-1]] for key in reached if key}
    large = [key for key, change in changes.items() if abs(change) >= _LEAST_CHANGE]
    return sorted(large, key=lambda key: -reached[key] * changes[key] ** 2)[:MOST_CANDIDATES]


def _differ(a: Estimate, b: Estimate) -> bool:
    is_apart = a.interval[1] < b.interval[0] or b.interval[1] < a.interval[0]
    return is_apart and abs(a.value - b.value) >= _LEAST_CHANGE


def _turning_point(branch: Branch, tokens: Ids, before: float, after: float) -> TurningPoint:
    record = branch.record
    keys = record.tree.keys_along(record.root, tokens)
    entries = (record.entry(key, depth) for depth, key in enumerate(keys, 1) if depth > len(record.steering.force))
    chance = math.exp(sum(float(entry[1]["gain"]) for entry in entries if entry))
    if record.execution.is_served:
        _, counts = sampled(record)
        chance = sum(count for text, count in counts.items() if text[: len(tokens)] == tokens) / counts.total()
    character = group_tokens(record.vocabulary, tokens)[-1]
    prefix = record.vocabulary.spell(tokens[: -len(character)])
    if len(character) == 1:
        token = record.vocabulary.name(tokens[-1])
    else:
        token = record.vocabulary.spell(character, start=False)
    return TurningPoint(prefix, token, len(tokens), before, after, chance, keys[-1])
