"""Answer "why not this text?". The wanted text is read into tokens, judged by its scores, and settled by reruns."""

from dataclasses import replace

from beamviz.analysis.wanted import UnwritableText, Wanted, read_wanted
from beamviz.analysis.why_not.causes import with_reruns, with_set_up
from beamviz.analysis.why_not.evidence import Evidence, GrammarChoice, Obstacle
from beamviz.analysis.why_not.replacing import measure_place
from beamviz.analysis.why_not.verdicts import judge
from beamviz.answers.explanation import Explanation
from beamviz.processors.choices import choices_of
from beamviz.processors.grammars import is_grammar
from beamviz.record.entries import End
from beamviz.search import Branch, endings
from beamviz.search.nodes import allowed_tokens
from beamviz.text.words import shared_length

_BEST_VERDICT_FIRST = ("found", "search_error", "unlucky_draw", "undecided", "model_error", "banned", "unreachable")


async def why_not(branch: Branch, given: object, complete: bool | None, instead_of: str | None = None) -> Evidence:
    """Explain a text or token ids. `complete` says whether they are a whole output or a beginning."""
    evidence = await first_verdict(branch, given, complete, instead_of)
    return await with_set_up(branch, await with_reruns(branch, evidence))


async def first_verdict(
    branch: Branch, given: object, complete: bool | None, instead_of: str | None = None
) -> Evidence:
    """Read a text and judge it by its scores, which takes no rerun."""
    branch.require_model()
    record, choices = branch.record, choices_of(branch.record.settings)
    whole = record.prompt.encoder_decoder if complete is None else complete
    await branch.finish()
    branch.require_valid_scores()
    place = None
    try:
        if instead_of is not None:
            if complete:
                raise ValueError("With instead_of the search goes on from the text, so complete cannot be True.")
            place, whole = await measure_place(branch, given, instead_of), False
            wanted = Wanted(place.tokens, record.vocabulary.text(place.tokens))
        else:
            wanted = await read_wanted(branch, given, whole)
    except UnwritableText as error:
        obstacle = Obstacle("no_token", characters=error.characters)
        return Evidence(Explanation("unreachable", text=str(given)), whole, obstacle=obstacle)
    is_choice = choices is not None and choices.includes(wanted.tokens, record.settings)
    if complete is None and is_choice:
        whole = True  # a longer choice may begin with it
    evidence = replace(await _judge_with_best_eos(branch, wanted, whole), adjustments=wanted.adjustments)
    holds_stop = isinstance(given, str) and record.settings.before_stop(wanted.text) != wanted.text
    if holds_stop and record.omits_stop_string and evidence.obstacle is None:
        return Evidence(Explanation("unreachable", text=wanted.text), whole, obstacle=Obstacle("holds_stop"))
    is_ruled_out = evidence.answer.verdict in ("banned", "unreachable")
    if choices is not None and is_ruled_out and not is_choice and (whole or not any(choices.tree.after(wanted.tokens))):
        rule = next(name for name, code in record.settings.user_rules.items() if code is choices)
        nearest = tuple(map(record.vocabulary.spell, choices.nearest(wanted.tokens, record.vocabulary)))
        evidence = replace(evidence, nearest=nearest).with_answer(verdict="banned", rule=rule)
    elif place is not None:
        evidence = replace(evidence, place=place).with_answer(instead_of=instead_of, probabilities=place.probabilities)
    elif choices is None:
        evidence = replace(evidence, choices=await _grammar_choices(branch, evidence))
    return evidence


async def _judge_with_best_eos(branch: Branch, wanted: Wanted, whole: bool) -> Evidence:
    """Judge a text. A whole output that does not end yet is given whichever EOS token serves it best."""
    tokens, text, eos_ids = wanted.tokens, wanted.text, branch.plan.eos
    end = End.NONE
    if 0 < len(tokens) <= branch.plan.max_steps:
        [end] = await endings(branch, tokens, len(tokens) - 1)
    if end:
        return await judge(branch, tokens, text, whole or end != End.LENGTH)
    if not whole or not eos_ids or (tokens and tokens[-1] in eos_ids):
        return await judge(branch, tokens, text, whole)
    options = [await judge(branch, (*tokens, eos), text, True) for eos in eos_ids]
    return min(options, key=lambda each: (_BEST_VERDICT_FIRST.index(each.answer.verdict), -(each.answer.score or 0)))


async def _grammar_choices(branch: Branch, evidence: Evidence) -> tuple[GrammarChoice, ...]:
    """Find what a grammar allows where the text first differs from the output, and where the grammar bans it."""
    record, answer = branch.record, evidence.answer
    if answer.verdict == "found" or evidence.obstacle or not record.settings.user_rules:
        return ()
    outputs = record.outputs() or [record.winner]
    nearest = max(outputs, key=lambda output: shared_length(output, answer.tokens))
    first_difference = shared_length(nearest, answer.tokens)
    indices = [first_difference] if first_difference < min(len(nearest), len(answer.tokens)) else []
    if answer.verdict == "banned" and answer.rule in record.settings.user_rules and len(answer.sums) > first_difference:
        indices.append(len(answer.sums))

    choices = []
    for index in indices:
        allowed = await allowed_tokens(branch, answer.tokens[:index])
        if allowed and (allowed.is_narrow or is_grammar(record.settings.user_rules.get(allowed.rule))):
            written = nearest[index] if index == first_difference else None
            log_probs = allowed.likeliest(also=[answer.tokens[index], written])
            choices.append(GrammarChoice(index + 1, allowed.rule, allowed.count, log_probs, written))
    return tuple(choices)
