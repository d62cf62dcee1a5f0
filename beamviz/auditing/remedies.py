"""Find why a row's reference was not returned, and rerun the row with the obvious remedy."""

from collections.abc import Callable, Sequence
from typing import Any

from beamviz.analysis.remedies import remedies, suspected_setting
from beamviz.analysis.tracing import result_rank
from beamviz.analysis.why_not.evidence import Evidence
from beamviz.answers.explanation import Explanation
from beamviz.auditing.journal import returned_texts
from beamviz.experiments import Call, Change, Experiment, Goal, minimize
from beamviz.record.archive import encode_value
from beamviz.search import Branch


async def try_remedy(branch: Branch, evidence: Evidence, matches: Callable[[str], bool] | None) -> dict[str, Any]:
    """Rerun a row with the remedy for its likeliest cause, and return the fields that this adds to its result.

    They are the ``cause`` and, if there was a rerun, its ``tried_keywords`` and its ``gain``. The gain is ``found`` if
    the rerun returns the reference, ``better`` if it returns a better output than before, and otherwise ``none``. A
    broken set-up has a gain and no keywords, since its remedy is mostly another prompt or another model.

    If the audit has a ``match``, then `matches` is its test for this row, and ``found`` means that the rerun passes it.
    """
    answer = evidence.answer
    cause = suspected_setting(branch, answer)
    if evidence.set_up is not None:
        is_found, fixed = evidence.set_up.returns_it, evidence.set_up.diagnosis.fixed
        if matches and fixed:
            is_found = any(matches(output.text) for output in fixed.outputs)
        return {"cause": cause, "gain": "found" if is_found else "none"}
    if cause is None or cause == "model":
        return {"cause": cause}
    remedy = remedies(branch, answer).get(cause)
    if remedy is None:
        return {"cause": cause}

    async def faults(reruns: Sequence[Branch], changes: Sequence[Change]) -> set[str]:
        return {_gain(branch, reruns[0], answer, cause, matches)} & {"none"}

    call, change = Call(branch), Change(cause, remedy.best_single)
    outcome = await minimize(Experiment([call], Goal(faults), 1), [[change]])
    if outcome.trials[0].problem is not None:
        return {"cause": cause}
    gain = _gain(branch, outcome.fixes[0].reruns[0], answer, cause, matches) if outcome.fixes else "none"
    keywords = {name: encode_value(value) for name, value in call.keywords([change]).items()}
    return {"cause": cause, "tried_keywords": keywords, "gain": gain}


def _gain(
    branch: Branch, changed: Branch, answer: Explanation, cause: str, matches: Callable[[str], bool] | None
) -> str:
    if matches:
        is_found = any(matches(output.text) for output in returned_texts(changed.record))
    else:
        is_found = result_rank(changed.record, answer.tokens, whole=False) is not None
    if is_found:
        return "found"
    old, new = branch.record.best_result(), changed.record.best_result()
    if old is None or new is None:
        return "none"
    if cause == "num_beams":  # any other remedy changes the rules, and then scores cannot be compared
        is_better = new.tokens != old.tokens and new.score > old.score
    else:
        was_cut_off = len(old.tokens) >= branch.plan.max_steps
        is_better = cause == "max_new_tokens" and was_cut_off and len(new.tokens) > len(old.tokens)
    return "better" if is_better else "none"
