"""Diagnose one call: correct its plain mistakes, then explain its symptoms, and last why it does not end.

The checks name the changes, and `beamviz.experiments` decides which of them are causes.
"""

from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import replace

from beamviz.analysis.diagnose.case import Case
from beamviz.analysis.diagnose.checks import suspects_in
from beamviz.analysis.diagnose.findings import Conclusion, Diagnosis
from beamviz.analysis.diagnose.goal import goal_without
from beamviz.analysis.diagnose.kinds import Symptom
from beamviz.analysis.diagnose.suspect import Proof, Stage, Suspect, SuspectsByChange
from beamviz.experiments import Change, Experiment, Outcome, minimize
from beamviz.experiments.calls import writes_otherwise
from beamviz.search import RerunFailed

MOST_EXPERIMENTS = 32
_SEEN_IN_A_RERUN = "That was seen in a rerun without the other causes."


def without_reruns(case: Case, last_stage: Stage = Stage.WORKAROUND) -> Diagnosis:
    """Report what the checks see without an experiment. Only a mistake that leaves no other reading is then a cause."""
    suspects = suspects_in(case, last_stage=last_stage)
    return Diagnosis(case, {suspect: Conclusion(suspect, suspect.proof is Proof.MEASURED) for suspect in suspects})


async def investigate(case: Case, last_stage: Stage = Stage.WORKAROUND, *, runs_longer: bool = True) -> Diagnosis:
    """Run the checks, and find which of their suspects up to `last_stage` are causes.

    With `runs_longer`, a text that was cut off is first run with a higher limit, which costs several times the call.
    """
    diagnosis = None
    if runs_longer and case.symptoms - {Symptom.CUT_OFF} and any(each._undo is not None for each in case.differences):
        diagnosis = await _explain_symptoms(
            case, Stage.SET_UP, runs_longer=False
        )  # a damaged model needs no longer run
    if diagnosis is None or diagnosis.fixed is None or diagnosis.fixed.symptoms - {Symptom.CUT_OFF}:
        case = await _with_longer(case, ()) if runs_longer else case
        diagnosis = await _explain_symptoms(case, last_stage, runs_longer=runs_longer)
    corrected = await _corrected(diagnosis, runs_longer)
    if corrected.symptoms == {Symptom.CUT_OFF} and (diagnosis.fixed is None or _may_lie_in_the_limit(corrected)):
        await _explain(diagnosis, corrected, corrected.symptoms, last_stage)
    if last_stage is not Stage.SET_UP and not case.is_as_wanted and not diagnosis.fix:
        await _try_other_differences(diagnosis)
    return diagnosis


async def _explain_symptoms(case: Case, last_stage: Stage, *, runs_longer: bool) -> Diagnosis:
    """Correct a case's plain mistakes, and explain every symptom that is left but for being cut off."""
    diagnosis = without_reruns(case, last_stage)
    await _conclude_on_mistakes(diagnosis)
    corrected = await _corrected(diagnosis, runs_longer)
    if symptoms := corrected.symptoms - {Symptom.CUT_OFF}:
        await _explain(diagnosis, corrected, symptoms, last_stage)
    return diagnosis


async def _corrected(diagnosis: Diagnosis, runs_longer: bool) -> Case:
    """Give the call without the causes that are known so far."""
    fixed = diagnosis.fixed
    if fixed is not None and fixed.longer is None and runs_longer and _may_lie_in_the_limit(fixed):
        diagnosis.fixed = await _with_longer(fixed, diagnosis.fix)
    return diagnosis.fixed or diagnosis.case


async def _try_other_differences(diagnosis: Diagnosis) -> None:
    """Find which of the differences from a reference change the text, although none was shown to be a cause."""
    case, call = diagnosis.case, diagnosis.case.call
    assert call is not None
    seen = set()
    for suspect, known in list(diagnosis.by_suspect.items()):
        if not suspect.differences or suspect.change is None or suspect.change.name in seen:
            continue  # the later ones with a name are parts of the first
        seen.add(suspect.change.name)
        if suspect.stage is Stage.BROAD and known.rerun is None:
            continue  # a fine-tune is meant to change the text
        with suppress(RerunFailed):
            rerun = await call.rerun([suspect.change], exact=True)
            changes_text = await writes_otherwise(call.branch, rerun)
            if changes_text and case.prompt.captured is not None:  # it may have been the batch, or autocast
                changes_text = await writes_otherwise(await call.rerun([], exact=True), rerun)
            diagnosis.conclude(replace(known, rerun=case.of_rerun(rerun), changes_text=changes_text))


def _may_lie_in_the_limit(fixed: Case) -> bool:
    """Once other causes are known, a base model's text or a sample may be cut off, unless it is not as expected."""
    return Symptom.UNEXPECTED in fixed.symptoms or (fixed.should_end and not fixed.settings.do_sample)


async def _with_longer(case: Case, given: tuple[Change, ...]) -> Case:
    """Add the rerun with a higher limit to a case that was cut off."""
    assert case.call is not None
    if Symptom.CUT_OFF not in case.symptoms or case.longer_limit <= case.call.branch.plan.max_steps:
        return case
    if case.settings.do_sample and not case.should_end:
        return case  # a sample that goes on for long enough meets an EOS by chance, which shows nothing
    try:
        exact = case.call.confirms and case.call.branch.record.execution.is_half_precision
        return replace(case, longer=case.of_rerun(await case.call.rerun((*given, case.higher_limit), exact=exact)))
    except RerunFailed:
        return case


async def _conclude_on_mistakes(diagnosis: Diagnosis) -> None:
    """Rerun the call without all that is always a mistake, and conclude which of those mistakes are causes."""
    case = diagnosis.case
    assert case.call is not None
    # What the user expected has come out, so a mistake that merely changes the text has done no harm.
    proofs = (Proof.MEASURED,) if case.is_as_wanted else (Proof.MEASURED, Proof.CHANGES_OUTPUT)
    mistakes: dict[Change, Suspect] = {}
    for change, suspect in _by_change(each for each in diagnosis.by_suspect if each.proof in proofs).items():
        if case.call.can_rerun([change]) and all(map(change.combines_with, mistakes)):
            mistakes[change] = suspect
        elif suspect.proof is Proof.CHANGES_OUTPUT:
            diagnosis.not_tried[suspect] = "a rerun would change more than that"
    if not mistakes:
        return

    experiment = Experiment([case.call], goal_without(case, frozenset(), mistakes), MOST_EXPERIMENTS)
    corrected, matter = await experiment.try_without_mistakes(tuple(mistakes))
    _note_trials(diagnosis, experiment, mistakes)
    if corrected.problem is not None:
        diagnosis.not_tried |= dict.fromkeys(mistakes.values(), corrected.problem)
        return
    causes = [change for change, suspect in mistakes.items() if suspect.proof is Proof.MEASURED or change in matter]
    if causes and (trial := (await experiment.try_each([tuple(causes)]))[0]).problem is None:
        diagnosis.fixed = fixed = case.of_rerun(trial.reruns[0])
        for suspect in map(mistakes.__getitem__, causes):
            removed = frozenset() if case.settings.do_sample else (case.symptoms - fixed.symptoms) & suspect.explains
            diagnosis.conclude(Conclusion(suspect, True, fixed, frozenset(removed)))


async def _explain(diagnosis: Diagnosis, case: Case, symptoms: Set[Symptom], last_stage: Stage) -> None:
    """Find the causes of some `symptoms` of a case, which is the call without the causes that are known so far."""
    assert case.call is not None
    given = diagnosis.fix
    suspects = [suspect for suspect in _suspects_after_fix(diagnosis, case, last_stage) if suspect.explains & symptoms]
    on_trial = SuspectsByChange(
        (change, suspect)
        for change, suspect in _by_change(suspects).items()
        if suspect.proof in (Proof.REMOVES_SYMPTOM, Proof.THRESHOLD) and all(map(change.combines_with, given))
    )

    def of_stage(*stages: Stage) -> list[Change]:
        return [change for change, suspect in on_trial.items() if suspect.stage in stages]

    experiment = Experiment([case.call], goal_without(case, symptoms, on_trial), MOST_EXPERIMENTS, given)
    likeliest = of_stage(Stage.SET_UP, Stage.SETTING)
    outcome = await minimize(experiment, [likeliest, likeliest + of_stage(Stage.LIMIT)])
    # A report stops at the settings at first, and comes back for the limit, which may yet explain the failure.
    thresholds = [each for each in suspects if each.proof is Proof.THRESHOLD and last_stage is not Stage.SETTING]
    if thresholds and case.fails and await experiment.allows_thresholds(outcome):
        for suspect in thresholds:
            diagnosis.conclude(Conclusion(suspect, True))
    is_explained = any(cause.explained & symptoms for cause in diagnosis.causes)
    if outcome.leaves_unexplained and not is_explained and last_stage is Stage.WORKAROUND:
        outcome = await minimize(experiment, [of_stage(Stage.BROAD), *([each] for each in of_stage(Stage.WORKAROUND))])
        if not outcome.fixes and Symptom.CUT_OFF not in symptoms and await experiment.is_unrepeatable():
            outcome = replace(outcome, is_unrepeatable=True)

    _note_trials(diagnosis, experiment, on_trial)
    if outcome.is_unrepeatable:
        diagnosis.is_unrepeatable = not await _blame_the_batch(diagnosis, experiment, symptoms)
    else:
        _conclude(diagnosis, case, symptoms, outcome, on_trial)


def _suspects_after_fix(diagnosis: Diagnosis, case: Case, last_stage: Stage) -> list[Suspect]:
    """A corrected call writes another text, so its settings are looked at anew. Its set-up has been checked already."""
    if case is diagnosis.case:
        return list(diagnosis.by_suspect)
    set_up = [suspect for suspect in diagnosis.by_suspect if suspect.stage is Stage.SET_UP]
    seen_before = {"", *(suspect.evidence for suspect in diagnosis.by_suspect)}
    return set_up + [
        each if each.evidence in seen_before else replace(each, evidence=f"{each.evidence} {_SEEN_IN_A_RERUN}")
        for each in suspects_in(case, Stage.SETTING, last_stage)
    ]


def _conclude(
    diagnosis: Diagnosis, case: Case, symptoms: Set[Symptom], outcome: Outcome, suspects: Mapping[Change, Suspect]
) -> None:
    if improvement := outcome.improvement(symptoms):
        diagnosis.improved = tuple(map(suspects.__getitem__, improvement.changes)), case.of_rerun(improvement.reruns[0])
    if not outcome.fixes:
        return
    fix = outcome.fixes[0]
    fixed = case.of_rerun(fix.reruns[0])
    if outcome.causes:
        diagnosis.fixed = fixed
    removed = frozenset(symptoms | (case.symptoms - fixed.symptoms))
    for suspect in map(suspects.__getitem__, fix.changes):
        is_cause = bool(outcome.causes)
        diagnosis.conclude(Conclusion(suspect, is_cause, fixed, removed, fix.rates, is_workaround=not is_cause))


async def _blame_the_batch(diagnosis: Diagnosis, experiment: Experiment, symptoms: Set[Symptom]) -> bool:
    """A row of a batch is rerun alone, and that may be why it no longer fails. Return whether that can be shown."""
    suspect = next((each for each in diagnosis.by_suspect if each.kind == "rounding" and each.prompt is not None), None)
    if suspect is None or suspect.change is None or diagnosis.fix:
        return False
    alone = await experiment.try_outside_batch(suspect.change)
    if alone is None or (fixed := diagnosis.case.of_rerun(alone)).symptoms - {Symptom.CUT_OFF}:
        return False
    diagnosis.fixed = fixed
    diagnosis.conclude(Conclusion(suspect, True, fixed, frozenset(symptoms)))
    return True


def _note_trials(diagnosis: Diagnosis, experiment: Experiment, suspects: Mapping[Change, Suspect]) -> None:
    """Keep what was tried. A note gets the rerun with its own change, so that it can say what that did."""
    for trial in experiment.trials.values():
        involved = tuple(map(suspects.__getitem__, trial.changes))
        if trial.problem is None:
            diagnosis.tried.append(involved)
        if len(involved) > 1 or (known := diagnosis.by_suspect.get(involved[0])) is None or known.is_cause:
            continue
        if trial.problem is None:
            rerun = diagnosis.case.of_rerun(trial.reruns[0])
            is_other_text = (
                not rerun.settings.do_sample and rerun.output_ids != (diagnosis.fixed or diagnosis.case).output_ids
            )
            diagnosis.conclude(replace(known, rerun=rerun, changes_text=is_other_text))
        else:
            diagnosis.not_tried[involved[0]] = trial.problem


def _by_change(suspects: Iterable[Suspect]) -> dict[Change, Suspect]:
    found: dict[Change, Suspect] = {}
    for suspect in suspects:
        if suspect.change is not None:
            found.setdefault(suspect.change, suspect)
    return found
