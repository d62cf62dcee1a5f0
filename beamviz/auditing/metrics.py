"""Scores of a test set's outputs, in a form that can be resampled: numbers for each row, and a score of their sums."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Metric:
    """`counts` takes an output and its reference. `sign` is -1 where less is better."""

    name: str
    counts: Callable[[str, str], Sequence[float]]
    score: Callable[[Sequence[float]], float]
    sign: int = 1


def read_metric(metric: str | Callable[[str, str], float]) -> Metric:
    """``chrf``, ``bleu`` or ``wer``; or a function of an output and its reference, whose mean is to be high."""
    if callable(metric):
        name = getattr(metric, "__name__", "metric")
        return Metric(name, lambda output, reference: (float(metric(output, reference)), 1), _ratio)
    name = str(metric).lower()
    if name == "wer":
        jiwer = _library("jiwer")

        def errors(output: str, reference: str) -> tuple[int, int]:
            found = jiwer.process_words(reference, output)
            missed = found.substitutions + found.deletions
            return 100 * (missed + found.insertions), missed + found.hits

        return Metric("WER", errors, _ratio, -1)
    if name not in ("chrf", "bleu"):
        raise ValueError(f"metric must be 'chrf', 'bleu', 'wer' or a function, not {metric!r}.")
    scorer = getattr(_library("sacrebleu"), name.upper())()
    # Nothing public gives a row's counts, and a corpus score is not the mean of its rows' scores.
    return Metric(
        {"chrf": "chrF", "bleu": "BLEU"}[name],
        lambda output, reference: scorer._extract_corpus_statistics([output], [[reference]])[0],
        lambda sums: scorer._compute_score_from_stats([round(total) for total in sums]).score,
    )


def _ratio(sums: Sequence[float]) -> float:
    return sums[0] / sums[1]


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ValueError(f"This metric needs a library that is not installed: pip install {name}") from None
