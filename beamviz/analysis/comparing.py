"""Where two searches of one prompt part, and what each did with the other's winner."""

from dataclasses import dataclass

import numpy as np

from beamviz.analysis.following import Course, course, measured_course, score_text
from beamviz.analysis.narrate import token_words
from beamviz.record.entries import SURVIVING, best_first
from beamviz.record.record import Record
from beamviz.record.settings import brief
from beamviz.record.step import Hypothesis
from beamviz.record.vocabulary import quote
from beamviz.search.engine import Engine
from beamviz.search.scorer import Scorer

_SIDES = ("A", "B")


@dataclass(frozen=True)
class Parting:
    """The facts of a comparison; see `beamviz.Comparison`."""

    step: int | None
    margin: float | None
    results: tuple[list[Hypothesis], list[Hypothesis]]
    dropped: tuple[Course | None, Course | None]
    labels: tuple[str, str]
    sentence: str


def compare(a: Engine, b: Engine) -> Parting:
    """Finish both searches and compare them."""
    _check_comparable(a.record, b.record)
    engines = [a.complete(), b.complete()]
    first, second = (engine.record.results(len(engine.record.steps)) for engine in engines)
    labels = _labels(a.record, b.record)
    lines = [
        f"{side} ({label}) returns {_outcome(found)}."
        for side, label, found in zip(_SIDES, labels, (first, second), strict=True)
    ]
    step, margin, words = _first_difference(engines)
    lines.append(words)
    dropped: list[Course | None] = []
    for side, (engine, own, other) in enumerate(((a, first, second), (b, second, first))):
        differs = bool(other) and (not own or own[0].tokens != other[0].tokens)
        fate = _course(engine, other[0].tokens) if differs else None
        dropped.append(fate)
        if fate is not None and fate.outcome is not None:
            words = _fate_words(engine.record, other[0].tokens, fate)
            lines.append(f"In {_SIDES[side]}, the winner of {_SIDES[1 - side]} {words}.")
    return Parting(step, margin, (first, second), (dropped[0], dropped[1]), labels, " ".join(lines))


def _check_comparable(a: Record, b: Record) -> None:
    shared = a.vocabulary.pieces.keys() & b.vocabulary.pieces.keys() | set(a.prompt.start)
    named = all(record.vocabulary.piece((*record.prompt.start, 0)[0]) and record.vocabulary.pieces for record in (a, b))
    if named and any(a.vocabulary.piece(token) != b.vocabulary.piece(token) for token in shared):
        raise ValueError("The two searches use different tokenizers, so their tokens cannot be compared.")
    if a.root != b.root:
        raise ValueError("The two searches start from different tokens; compare needs one prompt and one tokenizer.")


def _labels(a: Record, b: Record) -> tuple[str, str]:
    """What sets each search apart from the other."""
    parts: tuple[list[str], list[str]] = ([], [])
    for record, other, own in ((a, b, parts[0]), (b, a, parts[1])):
        own += [
            value
            for name in ("model", "dtype")
            if (value := getattr(record.execution, name)) != getattr(other.execution, name)
        ]
        for name in record.settings:
            if (value := brief(record.settings.value(name))) != brief(other.settings.value(name)):
                own.append(f"{name}={value}")
        if record.steering != other.steering and (record.steering.force or record.steering.bans):
            own[:] = [record.name]
    return ", ".join(parts[0][:3]) or a.name, ", ".join(parts[1][:3]) or b.name


def _outcome(results: list[Hypothesis]) -> str:
    if not results:
        return "nothing"
    return f"{quote(results[0].text)}, with a sum of {results[0].log_prob:.3f} and a score of {results[0].score:.4f}"


def _course(engine: Engine, tokens: tuple[int, ...]) -> Course:
    known = course(engine.record, tokens)
    if known.outcome != "pruned" or known.step is None or known.rank is not None or not engine.has_model:
        return known
    if max(tokens) >= Scorer(engine).vocab_size:
        return known
    scores = score_text(engine, tokens[: known.step])
    if len(scores.sums) < known.step:
        rule = {None: "the model", "ban": "a fork", "force": "a fork's forced text"}.get(scores.rule, scores.rule)
        return Course(f"banned by {rule}", known.step)
    return measured_course(engine, tokens, scores)


def _fate_words(record: Record, tokens: tuple[int, ...], fate: Course) -> str:
    if fate.step is None or fate.outcome == "evicted":
        return {
            "finished": "finished but did not win",
            "evicted": f"finished and was evicted at step {fate.step}",
        }.get(fate.outcome or "", "was still live when the search stopped")
    how = fate.outcome if str(fate.outcome).startswith("banned") else "dropped"
    words = f"was {how} at step {fate.step}, at {token_words(record, tokens[: fate.step])}"
    return words if fate.margin is None or fate.margin < 0 else f"{words}, {fate.margin:.3f} below the cut"


def survivors(record: Record, depth: int) -> np.ndarray:
    """The candidates of one length that outlived their step, best first."""
    entries = [step.entries[np.isin(step.entries["fate"], SURVIVING)] for step in record.steps_at(depth)]
    return best_first(np.concatenate([record.frontier(0).pool, *entries]))


def _first_difference(engines: list[Engine]) -> tuple[int | None, float | None, str]:
    """The first step at which one search drops a beam that the other ranks high enough for both to hold.

    A wider search always keeps more, so only its best are counted, as many as the narrower one has.
    """
    records = [engine.record for engine in engines]
    width = min(record.settings.num_beams for record in records)
    depths = [max((step.depth for step in record.steps), default=0) for record in records]
    for depth in range(1, min(depths) + 1):
        kept = [survivors(record, depth) for record in records]
        for keeper in (0, 1):
            lost = kept[keeper][:width][~np.isin(kept[keeper]["key"][:width], kept[1 - keeper]["key"])]
            if len(lost):
                tokens = records[keeper].tree.tokens(int(lost["key"][0]))
                fate = _course(engines[1 - keeper], tokens)
                margin = fate.margin
                if fate.step != depth and len(kept[1 - keeper]):
                    # Its parent was beyond the narrower width, so the margin is its lead over the last beam there.
                    margin = float(lost["score"][0] - kept[1 - keeper]["score"][-1])
                by = "" if margin is None else f", by a margin of {abs(margin):.3f}"
                text = quote(records[keeper].vocabulary.spell(tokens))
                words = (
                    f"They part at step {depth}: {_SIDES[keeper]} keeps {text} and {_SIDES[1 - keeper]} does not{by}."
                )
                return depth, None if margin is None else abs(margin), words
    if depths[0] != depths[1]:
        return (
            min(depths) + 1,
            None,
            f"They keep the same best beams until {_SIDES[depths[1] < depths[0]]} stops, after step {min(depths)}.",
        )
    return None, None, "They keep the same best beams at every step."
