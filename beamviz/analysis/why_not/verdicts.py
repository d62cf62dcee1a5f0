"""Give a first verdict on a sequence of tokens, from its scores and the record. This takes no rerun."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from beamviz.analysis.tracing import measured_trace, recorded_trace, result_rank
from beamviz.analysis.why_not.evidence import ChosenToken, Evidence, Obstacle
from beamviz.answers.explanation import Explanation
from beamviz.record.entries import SURVIVING, End, final_score
from beamviz.record.record import Record
from beamviz.search import Branch, Overrides, ScoredText, endings, score, start_rerun


async def judge(branch: Branch, tokens: tuple[int, ...], text: str, whole: bool) -> Evidence:
    """Judge `tokens` against a finished search, as a whole output or as a beginning."""
    record = branch.record
    evidence = Evidence(Explanation("unreachable", text=text, tokens=tokens), whole)
    if obstacle := await _obstacle(branch, tokens, whole):
        return replace(evidence, obstacle=obstacle)

    scored = await score(branch, tokens)
    bounds = {index + 1: scored.log_probs[index] for index in scored.bounded}
    evidence = replace(evidence, bounds=bounds).with_answer(is_bound=bool(bounds))
    rival_is_winner, best_score = _rival(record, len(tokens), whole)
    has_rules = any(branch.branch_at(step.number).chain.names for step in record.steps)
    evidence = replace(evidence, rival_is_winner=rival_is_winner, has_rules=has_rules)
    evidence = evidence.with_answer(sums=tuple(scored.sums), best_score=best_score)
    if len(scored.sums) < len(tokens):
        return _ruled_out(record, evidence, scored)

    evidence = evidence.with_answer(log_prob=sum(scored.log_probs), shares=scored.shares)
    requirement = branch.stepper.traits.requirement
    if whole and requirement and not requirement.met_by(tokens):
        return replace(evidence, obstacle=Obstacle("lacks_word")).with_answer(
            verdict="banned", rule=requirement.setting
        )

    trace = await measured_trace(branch, tokens, scored)
    text_score = float(final_score(np.float32(scored.sums[-1]), len(tokens), record.settings.length_penalty))
    evidence = replace(evidence, trace=trace).with_answer(score=text_score, outcome=trace.outcome)
    if rank := result_rank(record, tokens, whole):
        return evidence.with_answer(verdict="found", result_rank=rank)
    if trace.outcome in ("pruned", "eos_ranked_low") and trace.step:
        evidence = _falling_at(evidence, scored, trace.step).with_answer(rank=trace.rank, margin=trace.margin)
        evidence = replace(evidence, chosen=_chosen_token(branch, scored, trace.step))
    if branch.session.draws is not None and not branch.session.draws.is_plain:
        return evidence.with_answer(verdict="undecided")  # the server's sampler may have removed it, or only missed it
    if record.settings.is_plain_sampling and trace.outcome != "dropped":
        return evidence.with_answer(verdict="unlucky_draw", chance=math.exp(min(0.0, scored.sums[-1])))
    return evidence.with_answer(verdict=verdict_by_score(text_score, best_score))


def verdict_by_score(text_score: float, best_score: float | None) -> str:
    """A text that was not returned is a search error if it outscores the last that was, and otherwise a model error."""
    return "search_error" if best_score is None or text_score > best_score else "model_error"


async def score_with_beams(branch: Branch, tokens: Sequence[int]) -> float | None:
    """Give the score that a text would have in a beam search, or None if it would have none.

    A greedy search normalizes its scores after the rules, so there a token that a constraint forces costs nothing.
    """
    try:
        sums = (await score(start_rerun(branch, Overrides({"num_beams": 2})), tokens)).sums
    except ValueError:  # some processors refuse beams
        return None
    if len(sums) < len(tokens):
        return None
    return float(final_score(np.float32(sums[-1]), len(tokens), branch.record.settings.length_penalty))


async def _obstacle(branch: Branch, tokens: tuple[int, ...], whole: bool) -> Obstacle | None:
    if len(tokens) > branch.plan.max_steps:
        return Obstacle("too_long")
    ends = await endings(branch, tokens)
    for step, end in enumerate(ends[:-1], 1):
        if end not in (End.NONE, End.LENGTH):
            return Obstacle("ends_early", step)
    if whole and not any(ends[-1:]):
        return Obstacle("no_eos")
    return None


def _rival(record: Record, length: int, whole: bool) -> tuple[bool, float | None]:
    """Tell whether a text is compared with the last result or with the best beam of its length, and give that score."""
    if not whole and not record.settings.is_ranked_list:
        peers = [step.entries[np.isin(step.entries["fate"], SURVIVING)] for step in record.steps_at(length)]
        if any(map(len, peers)):
            best_sum = np.concatenate(peers)["score"].max()
            return False, float(final_score(best_sum, length, record.settings.length_penalty))
    return True, record.score_to_beat()


def _falling_at(evidence: Evidence, scored: ScoredText, step: int) -> Evidence:
    """Note the step at which a text is pruned or banned, with its token there and that token's probability."""
    log_prob, token = scored.log_probs[step - 1], evidence.answer.tokens[step - 1]
    return replace(evidence, token_log_prob=log_prob).with_answer(
        step=step, token=token, probability=math.exp(log_prob)
    )


def _chosen_token(branch: Branch, scored: ScoredText, step: int) -> ChosenToken | None:
    """Find the token that a greedy step took. The wanted text was the search's only path up to that step."""
    record = branch.record
    if not record.settings_at(step).is_greedy:
        return None
    token = record.tree.tokens(record.leader(step))[-1]
    logits = scored.logits[step - 1].float()
    total = 0.0 if branch.setup.processors.is_normalized else float(logits.logsumexp(0))
    return ChosenToken(token, float(logits[token]) - total) if logits[token].isfinite() else None


def _ruled_out(record: Record, evidence: Evidence, scored: ScoredText) -> Evidence:
    """Judge a text with a token that a rule removes, or that the model itself gives no chance."""
    step, tokens = len(scored.log_probs), evidence.answer.tokens
    evidence = _falling_at(evidence, scored, step)
    if scored.banned_by is None:
        return evidence
    evidence = replace(evidence, trace=recorded_trace(record, tokens[: step - 1]))
    return evidence.with_answer(verdict="banned", rule=scored.banned_by)
