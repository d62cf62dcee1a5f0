"""The goal of a diagnosis: a rerun that has lost the call's symptoms, and has gained no other."""

from collections.abc import Mapping, Sequence, Set

from beamviz.analysis.diagnose.case import Case
from beamviz.analysis.diagnose.kinds import Symptom
from beamviz.analysis.diagnose.suspect import Suspect
from beamviz.analysis.diagnose.symptoms import loop_in
from beamviz.experiments import Change, Goal
from beamviz.search import Branch

_RAISED_BY_A_RULE = 0.5  # in log-probability, on average over the tokens of a loop


def goal_without(case: Case, symptoms: Set[Symptom], suspects: Mapping[Change, Suspect]) -> Goal:
    """Make the goal of losing some of a case's `symptoms`. Being cut off counts only if it is among them."""

    async def faults(reruns: Sequence[Branch], changes: Sequence[Change]) -> set[Symptom]:
        rerun, on_trial = case.of_rerun(reruns[0]), [suspects[change] for change in changes]
        found = set(rerun.symptoms) - ({Symptom.CUT_OFF} - symptoms)
        if not on_trial:  # this is the control, which must repeat the call's own failure
            return found & symptoms
        # Any change may remove a symptom by luck, so it gets credit only for those that it can bring about.
        found |= symptoms - {symptom for suspect in on_trial for symptom in suspect.explains}
        if Symptom.LOOP in symptoms and Symptom.LOOP in rerun.symptoms and _loops_otherwise(case, rerun):
            found.remove(Symptom.LOOP)
        if Symptom.LOOP in symptoms and Symptom.CUT_OFF in rerun.symptoms and all(each.must_end for each in on_trial):
            found.add(Symptom.LOOP)
        distinct = len({output.tokens for output in rerun.outputs})
        if Symptom.IDENTICAL_SAMPLES in symptoms and distinct <= max(1, len(rerun.outputs) // 2):
            found.add(Symptom.IDENTICAL_SAMPLES)
        return found

    # That all samples are the same is a fault of the call's samples together, and has no rate.
    if not case.settings.do_sample or Symptom.IDENTICAL_SAMPLES in symptoms:
        return Goal(faults)
    return Goal(faults, lambda drawn: case.of_rerun(drawn).count_failures(symptoms))


def _loops_otherwise(case: Case, rerun: Case) -> bool:
    """Whether a rule forced the call's loop on the model, and the rerun falls only later into a loop of its own."""
    forced, own = loop_in(case.output), loop_in(rerun.output)
    if forced is None or own is None or case.output.raised_by(forced.start) < _RAISED_BY_A_RULE:
        return False
    return rerun.output.raised_by(own.start) < _RAISED_BY_A_RULE and own.start > forced.start
