"""Estimate the probability of an outcome from samples whose own probabilities are known.

Counting the samples that pass would waste information: the probability of every text that was seen is known exactly, so
only the unseen texts need an estimate. Each sample gives one estimate, in which the texts of all the other samples
count exactly. If the sample's own text is not among those, it represents the unseen texts.

The mean of these estimates is unbiased, as in Good and Turing's estimate of unseen mass. The pass rate of the other
texts that were seen only once serves as a control variate.
"""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass

from beamviz.record.vocabulary import Ids

_Z = 1.96  # for a 95% interval


@dataclass(frozen=True)
class Estimate:
    """An estimated probability, its 95% interval, and the bounds between which it certainly lies."""

    value: float
    interval: tuple[float, float]
    bounds: tuple[float, float]


def estimate(chances: Mapping[Ids, float], counts: Mapping[Ids, int], passes: Set[Ids], samples: int) -> Estimate:
    """Estimate the probability that a sampled text passes.

    Parameters
    ----------
    chances
        The probability of every known text, whether it was sampled or found by expanding prefixes. If all are 0,
        they are unknown, and the samples are only counted.
    counts
        How often each text was sampled, for the texts that only sampling found.
    passes
        The known texts that have the outcome.
    samples
        The number of samples that were drawn.
    """
    if not any(chances.values()):
        return _by_counting(sum(count for text, count in counts.items() if text in passes), samples)
    low = min(1.0, math.fsum(chance for text, chance in chances.items() if text in passes))
    unseen = max(0.0, 1 - math.fsum(chances.values()))
    high = min(1.0, low + unseen)
    seen_once = [text for text, count in counts.items() if count == 1]
    passed = sum(text in passes for text in seen_once)

    def rate(passing: int, texts: int) -> float:
        return (passing + 1) / (texts + 2)

    pass_rate = rate(passed, len(seen_once))
    total = (samples - sum(counts.values())) * (low + pass_rate * unseen)
    # Start as if two more new texts had passed and two had failed, so that a few texts cannot give a narrow interval.
    variance = 1.0
    for text, count in counts.items():
        is_pass = text in passes
        chance = chances[text]
        if count == 1:
            others = rate(passed - is_pass, len(seen_once) - 1)
            total += low - is_pass * chance + others * (unseen + chance) + is_pass - others
        elif count == 2:  # without this sample, the text would have been seen once
            total += count * (low + unseen * rate(passed + is_pass, len(seen_once) + 1))
        else:
            total += count * (low + unseen * pass_rate)
        if count <= 2:
            variance += count * (is_pass - pass_rate) ** 2  # Esty (1983)
    value = min(high, max(low, total / samples))
    half_width = _Z * math.sqrt(variance) / samples
    return Estimate(value, (max(low, value - half_width), min(high, value + half_width)), (low, high))


def _by_counting(passed: int, samples: int) -> Estimate:
    """Give the share of samples that passed, with Wilson's interval."""
    middle = (passed + _Z**2 / 2) / (samples + _Z**2)
    half_width = _Z * math.sqrt(passed * (samples - passed) / samples + _Z**2 / 4) / (samples + _Z**2)
    return Estimate(passed / samples, (max(0.0, middle - half_width), min(1.0, middle + half_width)), (0.0, 1.0))
