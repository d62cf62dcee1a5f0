"""Write probabilities as percentages, and scores with enough digits."""

import math
from collections.abc import Iterable

import numpy as np


def bounded_probability(bound: float) -> str:
    """Write an upper bound of a log-probability, such as ``below 0.3%``. A bound of 100% says nothing."""
    percentage = 100 * math.exp(bound)
    if percentage >= 99.95:
        return "unknown"
    return "below 0.000001%" if percentage < 1e-6 else f"below {probability(bound)}"


def probability(log_prob: float) -> str:
    """Write a log-probability as a percentage for a sentence, such as ``99%``, ``3.2%`` or ``0.0001%``.

    What is possible is never rounded to 0%, and nothing is rounded to 100%.
    """
    if log_prob == -math.inf:
        return "0%"
    percentage = 100 * math.exp(min(log_prob, 0.0))
    if percentage >= 99.95:
        return "over 99.9%"
    if percentage >= 99.5:
        return f"{percentage:.1f}%"
    if percentage < 1e-6:
        return "under 0.000001%"
    return np.format_float_positional(percentage, precision=2, fractional=False, trim="-") + "%"


def share(value: float) -> str:
    """Write a fraction from 0 to 1 as a percentage with one decimal."""
    return f"{100 * value:.1f}%"


def written_scores(scores: Iterable[float], decimals: int) -> dict[float, str]:
    """Write each score with so many `decimals`, or with more if it would look like zero or like a neighbour."""
    ordered = sorted(set(scores))
    written = {}
    for index, score in enumerate(ordered):
        neighbours = ordered[max(0, index - 1) : index] + ordered[index + 1 : index + 2]
        least = max(decimals, min(12, 1 - math.floor(math.log10(abs(score))))) if 0 < abs(score) < 1 else decimals
        options = range(least, least + 5)  # further digits would be rounding error
        telling = (n for n in options if all(round(score, n) != round(other, n) for other in neighbours))
        written[score] = f"{score:.{next(telling, options[-1])}f}"
    return written


def percent(log_prob: float) -> str:
    """Write a log-probability as a percentage of at most four characters."""
    percentage = 100 * math.exp(min(log_prob, 0.0))
    if 0 < percentage < 0.095:
        return "<.1%"
    return f"{percentage:.1f}%" if percentage < 9.95 else f"{percentage:.0f}%"


def finite(value: float) -> float:
    """Clamp a value, since infinities can be neither subtracted from each other nor saved as JSON."""
    return max(-1e9, min(1e9, value))
