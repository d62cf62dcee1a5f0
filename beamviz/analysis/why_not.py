"""Answer "why not this text?": read the wanted text, judge it, and check whether its spelling matters."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

from beamviz.analysis.following import course
from beamviz.analysis.verdicts import is_returned, judge
from beamviz.models.inputs import kind_of_prompt
from beamviz.record.entries import End
from beamviz.record.explanation import VERDICTS, Explanation
from beamviz.record.settings import MAX_BEAMS
from beamviz.record.vocabulary import quote
from beamviz.search.engine import Engine
from beamviz.search.forest import Task, finishing, foreseeing, grow
from beamviz.search.forking import opening_tokens, read_tokens
from beamviz.search.scorer import Scorer

_WIDTHS_AT_ONCE = 12  # a forest of them costs little more than its widest, but the search may stop after any wave


def why_not(engine: Engine, wanted: Any, complete: bool | None = None) -> Explanation:
    """Explain a text or ids. `complete` says whether it is a whole output or a beginning."""
    engine.require_model()
    record = engine.record
    whole = record.prompt.encoder_decoder if complete is None else complete
    if isinstance(wanted, str) and (missing := record.vocabulary.unwritable(wanted)):
        lacking = " or ".join(map(quote, missing[:5]))
        sentence = f"The model cannot write {quote(wanted)}: its tokenizer has no token for {lacking}."
        return Explanation("unreachable", text=wanted, sentence=sentence)
    if isinstance(wanted, str):
        tokens = () if whole and not wanted else read_tokens(engine, wanted, "The wanted text", start=True)
        return _explain_text(engine.complete(), wanted, tokens, whole)
    tokens = read_tokens(engine, wanted, "The wanted text", start=True)
    explanation = _explain(engine.complete(), tokens, record.vocabulary.text(tokens), whole)
    start = record.prompt.start
    if record.prompt.encoder_decoder and tokens[: len(start)] == start and explanation.verdict != "found":
        hint = f"If these ids are a row of generate's output, leave out the decoder's start, {list(start)}."
        return replace(explanation, sentence=f"{explanation} {hint}")
    return explanation


def with_smallest_width(
    engine: Engine, explanation: Explanation, cap: int, progress: Callable[[range], Iterable[int]] = iter
) -> Explanation:
    """Rerun the search at every width up to `cap`: a wider beam can lose what a narrower one finds."""
    if type(cap) is not int or not 1 <= cap <= MAX_BEAMS:
        raise ValueError(f"max_width must be a whole number from 1 to {MAX_BEAMS:,}, not {cap!r}.")
    if explanation.verdict in ("banned", "unreachable"):
        return replace(explanation, sentence=f"{explanation} No width can change that.")
    settings, tokens = engine.record.settings, explanation.tokens
    start = engine.record.fork_at  # a fork's settings govern only its own steps
    since = f" after step {start}" if start else ""
    groups = settings.num_beam_groups
    needs_two = bool(settings.force_words or settings.force_words_ids or settings.candidates_per_beam)
    found: list[int] = []

    def rerun(width: int) -> Task:
        changes = {"num_beams": width, "num_return_sequences": None}
        branch = engine.branch(start, changes, engine.record.steering, "rerun")
        yield from finishing(branch)
        found.extend([width] if is_returned(branch.record, tokens, whole=False) else [])

    widths = iter(progress(range(max(groups, 1 + needs_two), cap + 1, groups)))
    while not found and (wave := list(islice(widths, _WIDTHS_AT_ONCE))):
        grow(map(rerun, wave))
    if found:
        words = f"The smallest width{since} that returns it is {min(found)}."
        return replace(explanation, width=min(found), sentence=f"{explanation} {words}")
    return replace(explanation, sentence=f"{explanation} No width up to {cap}{since} returns it.")


def preparing(engine: Engine, wanted: Any) -> Task:
    """The task of running, in a forest's passes, what `why_not` will most likely ask of the model."""
    try:
        tokens = read_tokens(engine, wanted, "The wanted text", start=True)
    except ValueError:  # why_not has words for that
        return
    tokens = _as_output(engine, wanted, tokens) if isinstance(wanted, str) else tokens
    plan = Scorer(engine).plan
    if len(tokens) <= plan.max_steps:
        fate = course(engine.record, (*tokens, *plan.eos[:1]))
        is_unranked = fate.outcome == "pruned" and fate.rank is None
        yield from foreseeing(engine, tokens[: plan.max_steps - 1], fate.step if is_unranked else None)


def _explain(engine: Engine, tokens: tuple[int, ...], text: str, whole: bool) -> Explanation:
    """Judge tokens; a whole output gets whichever EOS serves it best."""
    scorer = Scorer(engine)
    plan = scorer.plan
    if len(tokens) > plan.max_steps:
        return judge(engine, tokens, text, whole)
    if tokens and (end := scorer.endings(tokens, len(tokens) - 1)[0]):
        return judge(engine, tokens, text, whole or end != End.LENGTH)
    if not whole or not plan.eos:
        return judge(engine, tokens, text, whole)
    options = [judge(engine, (*tokens, eos), text, True) for eos in plan.eos]
    return min(options, key=lambda option: (VERDICTS.index(option.verdict), -(option.score or 0)))


def _opening(engine: Engine) -> tuple[int, ...]:
    """Outputs open as the model's own do: with BART's ``<s>``, for one."""
    record, opening = engine.record, opening_tokens(engine)
    for best in record.results(len(record.steps))[:1] if record.prompt.encoder_decoder and not opening else ():
        if best.tokens[0] in record.vocabulary.special and best.tokens[0] not in Scorer(engine).plan.eos:
            return best.tokens[:1]
    return opening


def _as_output(engine: Engine, text: str, tokens: tuple[int, ...]) -> tuple[int, ...]:
    record, opening = engine.record, _opening(engine)
    for best in record.results(len(record.steps))[:1] if record.prompt.encoder_decoder else ():
        tokens = kind_of_prompt(record.prompt).wanted(record.vocabulary, text, tokens, best)
    return tokens if tokens[: len(opening)] == opening else opening + tokens


def _explain_text(engine: Engine, text: str, tokens: tuple[int, ...], whole: bool) -> Explanation:
    record, opening, tokens = engine.record, _opening(engine), _as_output(engine, text, tokens)
    vocabulary, results = record.vocabulary, record.results(len(record.steps))
    explanation = _explain(engine, tokens, text, whole)
    if explanation.verdict == "found":
        return explanation

    # The search may have written the same characters with other tokens.
    spelled = vocabulary.text(tokens)
    for result in results:
        if own := _spelling(engine, result.tokens, spelled, whole):
            other = explanation if own == explanation.tokens else _explain(engine, own, text, whole)
            if other.tokens != explanation.tokens and (other.verdict == "found" or explanation.outcome == "pruned"):
                note = f"The search wrote it with other tokens; the tokenizer's own give {explanation.verdict}."
                return replace(other, sentence=f"{other} {note}")
            break

    is_spaced = vocabulary.trims or spelled.startswith(" ") or kind_of_prompt(record.prompt).listens
    if text[:1].strip() and not is_spaced:
        spaced = opening + tuple(vocabulary.encode(" " + text))
        other = _explain(engine, spaced, " " + text, whole) if spaced != tokens else explanation
        if other is not explanation and _fares_better(other, explanation):
            return replace(explanation, sentence=f"{explanation} A leading space changes the answer: {other}")
    return explanation


def _fares_better(other: Explanation, explanation: Explanation) -> bool:
    """Whether another spelling is the likelier one, judged by its first token."""
    return other.verdict == "found" or not explanation.sums or not other.sums or other.sums[0] > explanation.sums[0]


def _spelling(engine: Engine, result: tuple[int, ...], text: str, whole: bool) -> tuple[int, ...] | None:
    """The tokens of `result`, or of a beginning of it, that spell `text`."""
    vocabulary = engine.record.vocabulary
    if whole:
        return result if vocabulary.text(result) == text else None
    if not vocabulary.text(result).startswith(text):
        return None
    return next((result[:end] for end in range(1, len(result) + 1) if vocabulary.text(result[:end]) == text), None)
