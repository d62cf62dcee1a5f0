"""Look for a broken set-up, such as padding on the wrong side, before the model or the search is blamed."""

from dataclasses import replace

from beamviz.analysis.diagnose.case import Case
from beamviz.analysis.diagnose.investigate import investigate
from beamviz.analysis.diagnose.kinds import Symptom
from beamviz.analysis.diagnose.suspect import Stage
from beamviz.analysis.expected import Judge
from beamviz.analysis.why_not.evidence import BrokenSetUp, Evidence
from beamviz.search import Branch

_BLAMES_MODEL_OR_SEARCH = ("model_error", "search_error", "unlucky_draw", "undecided")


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
