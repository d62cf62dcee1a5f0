"""Check a first verdict by reruns. The model is blamed only when neither the settings nor the set-up explain it."""

from collections.abc import Sequence
from dataclasses import replace

from beamviz.analysis.diagnose.case import Case
from beamviz.analysis.diagnose.investigate import investigate
from beamviz.analysis.diagnose.kinds import Symptom
from beamviz.analysis.diagnose.suspect import Stage
from beamviz.analysis.expected import Judge
from beamviz.analysis.remedies import switches
from beamviz.analysis.tracing import recorded_trace
from beamviz.analysis.why_not.evidence import BrokenSetUp, Evidence
from beamviz.analysis.why_not.verdicts import judge, score_with_beams, verdict_by_score
from beamviz.answers.explanation import Explanation
from beamviz.experiments import Call, Change, Experiment, Goal, minimize
from beamviz.processors.choices import choices_of
from beamviz.processors.grammars import is_grammar
from beamviz.search import Branch, Overrides, RerunFailed, gather, rerun, score

_MOST_RERUNS = 16
_NOT_THE_MODEL = ("found", "search_error")

_BLAMES_MODEL_OR_SEARCH = ("model_error", "search_error", "unlucky_draw", "undecided")


async def with_reruns(branch: Branch, evidence: Evidence) -> Evidence:
    """Complete a beginning, and then try the text without each setting that the user or the model chose."""
    evidence = _as_far_as_known(await _as_whole_texts(branch, evidence))
    answer = evidence.answer
    # A penalty that a server applies shows in no score, so it is the cause only if a rerun without it returns the text.
    may_be_a_penalty = answer.verdict == "undecided" and branch.record.settings.is_greedy
    if answer.verdict != "model_error" and not may_be_a_penalty:
        return evidence
    proving_verdicts = ("found",) if may_be_a_penalty else _NOT_THE_MODEL

    answers: dict[Branch, Explanation] = {}

    async def faults(reruns: Sequence[Branch], changes: Sequence[Change]) -> set[str]:
        if reruns[0] not in answers:
            answers[reruns[0]] = await _answer_in(reruns[0], evidence)
        return {answers[reruns[0]].verdict} - set(proving_verdicts)

    changes = [Change(name, keywords) for name, keywords in switches(branch).items()]
    changes.sort(key=lambda change: answer.shares.get(change.name, 0))  # those that took most from its score first
    outcome = await minimize(Experiment([Call(branch)], Goal(faults), _MOST_RERUNS), [changes], every=True)
    if outcome.is_unrepeatable:
        return replace(evidence, is_unrepeatable=True).with_answer(verdict="undecided")
    if not outcome.fixes:
        alone = [trial for trial in outcome.trials if len(trial.changes) == 1]
        cleared = tuple(trial.names[0] for trial in alone if trial.faults)
        return replace(
            evidence, cleared=cleared, not_rerun=tuple(trial.names[0] for trial in alone if not trial.faults)
        )
    # It is better that the text is returned than that it only outscores the output.
    best = min(outcome.fixes, key=lambda trial: answers[trial.reruns[0]].verdict != "found")

    was_first_choice = False
    if len(answer.tokens) == 1:
        scored = await score(branch, answer.tokens, with_rules=False)
        was_first_choice = int(scored.logits[0].argmax()) == answer.tokens[0]
    evidence = replace(
        evidence, rules=best.names, without_rule=answers[best.reruns[0]], was_first_choice=was_first_choice
    )
    return evidence.with_answer(verdict="setting_error", rule=best.names[0])


async def _as_whole_texts(branch: Branch, evidence: Evidence) -> Evidence:
    """Compare the text and the output as a better search would: both whole, and both scored as beams are."""
    if evidence.answer.verdict not in ("search_error", "model_error"):
        return evidence
    record, tokens = branch.record, evidence.answer.tokens
    text_score, best_score = evidence.answer.score, record.score_to_beat()
    if not evidence.whole:  # a beginning is completed with the same settings
        try:
            completion = (await rerun(branch, Overrides(force=tokens))).record.best_result()
        except RerunFailed as error:
            return replace(evidence, continuation_problem=str(error))
        if completion is None:
            return replace(evidence, dead_end=True).with_answer(verdict="unreachable")
        tokens, text_score = completion.tokens, completion.score
        trace = recorded_trace(record, tokens)
        evidence = replace(evidence, continuation=completion.text, continuation_trace=trace, rival_is_winner=True)
    constraint = choices_of(record.settings) or record.settings.value("prefix_allowed_tokens_fn")
    # A grammar forces a format, whose tokens say nothing of what the model prefers.
    if record.settings.is_greedy and constraint and not is_grammar(constraint) and best_score is not None:
        scores = await gather(score_with_beams(branch, text) for text in (tokens, record.winner))
        if None not in scores:
            text_score, best_score = scores
    assert text_score is not None
    verdict = verdict_by_score(text_score, best_score)
    return evidence.with_answer(verdict=verdict, score=text_score, best_score=best_score)


async def _answer_in(changed: Branch, evidence: Evidence) -> Explanation:
    judged = await judge(changed, evidence.answer.tokens, evidence.answer.text, evidence.whole)
    return _as_far_as_known(await _as_whole_texts(changed, judged)).answer


def _as_far_as_known(evidence: Evidence) -> Evidence:
    """An upper bound can show that the model prefers the output, but never that it prefers the wanted text."""
    if evidence.bounds and evidence.answer.verdict == "search_error":
        return evidence.with_answer(verdict="undecided")
    return evidence


async def with_set_up(branch: Branch, evidence: Evidence) -> Evidence:
    """Run the checks of the set-up. If they prove a mistake that bears on the wanted text, it becomes the verdict."""
    answer = evidence.answer
    if answer.verdict not in _BLAMES_MODEL_OR_SEARCH:
        return evidence
    wanted = branch.record.vocabulary.text(answer.tokens).strip()

    def is_wanted(output: str) -> bool:
        # Texts are compared, and not tokens, since another prompt or tokenizer may split the same text otherwise.
        text = output.strip()
        return text == wanted if evidence.whole or not wanted else text.startswith(wanted)

    # A mistake that only keeps a text from ending matters only if the wanted text was lost at its end.
    fell_at_its_end = answer.token in branch.plan.eos
    relevant = {Symptom.UNEXPECTED, Symptom.CUT_OFF} if fell_at_its_end else {Symptom.UNEXPECTED}
    case = Case.of(branch, may_run=True, expected=Judge(is_wanted))
    diagnosis = await investigate(case, Stage.SET_UP, runs_longer=fell_at_its_end)
    returns_it = diagnosis.fixed is not None and any(is_wanted(output.text) for output in diagnosis.fixed.outputs)
    for cause in diagnosis.causes:
        if (cause.rerun is not None) if returns_it else (cause.suspect.explains & relevant):
            set_up = BrokenSetUp(diagnosis, cause, answer.verdict, returns_it)
            return replace(evidence, set_up=set_up).with_answer(verdict="setting_error", rule=cause.suspect.kind)
    return evidence
