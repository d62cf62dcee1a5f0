"""Sweeps, which run an audit under every combination of some settings.

This module reads the grid of settings, and compares their scores by a paired bootstrap over the rows (Koehn, 2004).
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from beamviz.auditing.journal import output_texts
from beamviz.auditing.metrics import Metric, words
from beamviz.auditing.ranking import has_ranks
from beamviz.backends.hf.resolve import check_names
from beamviz.record.settings import check_values
from beamviz.text.words import count

MAX_POINTS = 256
_RESAMPLES = 1000
_MIN_ROWS = 20  # with fewer, a bootstrap's intervals are too narrow


def read_grid(grid: Mapping[str, Any] | None) -> tuple[dict[str, Any], ...]:
    """Check a grid, and list every combination of its values. The first combination has each setting's first value."""
    if grid is None:
        return ({},)
    if not isinstance(grid, Mapping):
        raise TypeError(f"grid must map settings to lists of values, not be a {type(grid).__name__}.")
    check_names(grid)
    choices = {name: values.tolist() if hasattr(values, "tolist") else values for name, values in grid.items()}
    for name, values in choices.items():
        if not isinstance(values, list | tuple | range) or not values:
            raise ValueError(f"The grid's {name} must be a list of values to try, not {values!r}.")
    size = np.prod([float(len(values)) for values in choices.values()])
    if size > MAX_POINTS:
        raise ValueError(f"The grid has {size:,.0f} combinations, and the limit is {MAX_POINTS}.")
    combinations = itertools.product(*choices.values())
    return tuple(check_values(dict(zip(choices, values, strict=True))) for values in combinations)


def compare_settings(entries: Iterable[dict[str, Any]], names: Sequence[str], metric: Metric) -> dict[str, Any]:
    """Score each setting, and compare it with the first. A row that has an error under any setting is left out.

    Every sample of a row is scored. The bootstrap draws whole rows, since a row's samples are not independent of it.

    Parameters
    ----------
    entries
        The journal's entries, each with one result for each setting.
    names
        The label of each setting.
    metric
        What to score the outputs with.

    Returns
    -------
    dict
        ``metric`` is its name, ``note`` says how it splits words, and ``rows`` is the number of rows that were scored.
        ``settings`` has, for each setting, its ``score``, its ``difference`` from the first, the 95% ``interval`` of
        that difference, the number of ``outputs`` that were scored, and their mean ``distinct_2``, which is None
        unless rows have several samples. ``best`` is the label of the best setting, or None if none is clearly best,
        and ``advice`` says so in a sentence.
    """
    row_counts = []
    outputs = [0] * len(names)
    diversities: list[list[float]] = [[] for _ in names]
    for entry in entries:
        if any(result["error"] for result in entry["results"]) or (metric.depth and not has_ranks(entry)):
            continue
        reference = metric_text(entry["reference"])
        by_setting = []
        for index, result in enumerate(entry["results"]):
            texts = [metric_text(text) for text in output_texts(result) or [""]]
            arguments = [(result["result_rank"],)] if metric.depth else [(text, reference) for text in texts]
            by_setting.append(np.sum([metric.counts(*each) for each in arguments], 0))
            outputs[index] += len(texts)
            if len(texts) > 1:
                diversities[index].append(_distinct_2(texts))
        row_counts.append(np.array(by_setting))
    counts = np.array(row_counts, float)  # [rows, settings, counts]
    report: dict[str, Any] = {
        "metric": metric.name,
        "note": metric.note,
        "rows": len(counts),
        "settings": [],
        "best": None,
    }
    if not len(counts):
        return report | {"advice": "No row could be scored."}
    scores = np.array([metric.score(sums) for sums in counts.sum(0)])
    resampled = _bootstrap_scores(counts, metric)
    intervals = np.percentile(resampled - resampled[:, :1], [2.5, 97.5], 0).T.tolist()
    report["settings"] = [
        {
            "setting": name,
            "score": scores[index].item(),
            "difference": (scores[index] - scores[0]).item(),
            "interval": intervals[index],
            "outputs": outputs[index],
            "distinct_2": fmean(diversities[index]) if diversities[index] else None,
        }
        for index, name in enumerate(names)
    ]
    return report | _conclusion(counts, metric.sign * scores, metric.sign * resampled, names)


def _distinct_2(samples: Sequence[str]) -> float:
    """The share of the pairs of neighbouring words in some samples that are distinct (Li et al., 2016).

    The start and the end of a text count as words, so that answers of one word can be compared too.
    """
    pairs = [pair for text in samples for pair in itertools.pairwise(["", *words(text), ""])]
    return len(set(pairs)) / len(pairs)


def _bootstrap_scores(counts: np.ndarray, metric: Metric) -> np.ndarray:
    """Score every setting on the same resamples of the rows, and return ``[resamples, settings]``."""
    generator = np.random.default_rng(0)
    probabilities = np.full(len(counts), 1 / len(counts))
    scores = []
    for _ in range(_RESAMPLES):
        times_drawn = generator.multinomial(len(counts), probabilities)
        scores.append([metric.score(sums) for sums in np.tensordot(times_drawn, counts, 1)])
    return np.array(scores)


def metric_text(text: str | list[int]) -> str:
    """Return an output or a reference as text for a metric. Token ids count as words."""
    return " ".join(map(str, text)) if isinstance(text, list) else text.strip()


def _conclusion(counts: np.ndarray, scores: np.ndarray, resampled: np.ndarray, names: Sequence[str]) -> dict[str, str]:
    """Decide whether one setting is clearly the best. Higher is better in both `scores` and `resampled`."""
    best = int(scores.argmax())
    rivals = [index for index in range(len(names)) if not np.array_equal(counts[:, index], counts[:, best])]
    if not rivals:
        return {"advice": "Every setting scores the same on every row." if len(names) > 1 else ""}
    if len(counts) < _MIN_ROWS:
        needed = f"{_MIN_ROWS} rows are needed to call a setting best"
        return {"advice": f"Too few rows to choose: {names[best]} leads on {count(len(counts), 'row')}, but {needed}."}
    # The more settings there are, the more often one leads by luck. So the 5% is divided among the comparisons.
    smallest_leads = np.percentile(resampled[:, [best]] - resampled[:, rivals], 2.5 / len(rivals), 0)
    close = [names[index] for index, lead in zip(rivals, smallest_leads, strict=True) if lead <= 0]
    if not close:
        return {"best": names[best], "advice": f"{names[best]} is best, by more than the choice of rows explains."}
    others = "; ".join(close[:3])
    if len(close) > 3:
        others += f"; and {len(close) - 3} more"
    rows = count(len(counts), "row")
    return {"advice": f"Too few rows to choose: {names[best]} leads, but {rows} cannot tell it from {others}."}
