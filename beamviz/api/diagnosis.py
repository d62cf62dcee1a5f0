"""Turn a diagnosis into the `Findings` that the user gets, each with its words and its fixed search."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from beamviz.analysis.diagnose.findings import Conclusion, Diagnosis
from beamviz.analysis.diagnose.kinds import Symptom
from beamviz.answers.explanation import Fix
from beamviz.answers.finding import Finding, Findings
from beamviz.experiments import Change
from beamviz.render.sentences.diagnosis import (
    finding_sentence,
    fix_sentence,
    no_findings,
    other_differences,
    sampling_note,
    summary,
    symptom_sentence,
    worst_first,
)
from beamviz.search import Branch, run, start_rerun

#: Takes a function that makes a branch, and returns that branch as a `Search`.
Adopt = Callable[[Callable[[], Branch]], Any]


def findings_of(diagnosis: Diagnosis, adopt: Adopt | None) -> Findings:
    """Make the findings of a diagnosis. A symptom that nothing accounts for becomes a note of its own."""
    case = diagnosis.case
    findings = [_finding_of(diagnosis, conclusion, adopt) for conclusion in diagnosis.conclusions]
    symptoms = worst_first(case.symptoms)
    if not diagnosis.causes:
        skipped = {finding.kind for finding in findings} | {Symptom.CUT_OFF, Symptom.PAST_THE_END}
        for symptom in symptoms:
            if symptom not in skipped:
                findings.append(Finding(str(symptom), is_cause=False, sentence=symptom_sentence(case, symptom)))
    differences = diagnosis.differences
    opening = summary(diagnosis) if findings else no_findings(case)
    sentences = (opening, other_differences(differences), sampling_note(case))
    fix = None
    if case.call is not None and diagnosis.fix:
        fix = Fix(case.call.keywords(diagnosis.fix), fix_sentence(diagnosis))
    return Findings(
        findings, tuple(map(str, symptoms)), " ".join(filter(None, sentences)), fix, case.may_run, differences
    )


def _finding_of(
    diagnosis: Diagnosis, conclusion: Conclusion, adopt: Adopt | None, applied: tuple[Conclusion, ...] = ()
) -> Finding:
    """Make one finding, for the branch in which the causes that were `applied` are fixed already.

    A note has no fixed search, unless no rerun was made and so its change is still untested.
    """
    case, suspect = diagnosis.case, conclusion.suspect
    fixed = (*applied, conclusion)
    is_advised = conclusion.is_cause or conclusion.is_workaround
    can_rerun = case.call is not None and suspect.change is not None and case.call.can_rerun(_changes(fixed))
    has_fix = can_rerun and (not case.may_run or (is_advised and suspect not in diagnosis.not_tried))
    has_other_prompt = any(change.edit or change.prompt is not None for change in _changes(applied))
    return Finding(
        kind=suspect.kind,
        is_cause=conclusion.is_cause,
        sentence=finding_sentence(case, conclusion, is_whole_fix=len(diagnosis.causes) < 2),
        step=None if applied else suspect.step,
        setting=suspect.setting,
        symptoms=tuple(map(str, worst_first(conclusion.removed))) if is_advised else (),
        positions=() if has_other_prompt else tuple(suspect.positions),
        is_workaround=conclusion.is_workaround,
        _make_fixed=partial(_fixed_search, diagnosis, fixed, adopt) if has_fix and adopt else None,
    )


def _changes(conclusions: Iterable[Conclusion]) -> list[Change]:
    return [each.suspect.change for each in conclusions if each.suspect.change is not None]


def _fixed_search(diagnosis: Diagnosis, fixed: tuple[Conclusion, ...], adopt: Adopt) -> Any:
    """Rerun the call with some fixes. The causes that are left go into its answers, where their fixes add to these."""
    case, call = diagnosis.case, diagnosis.case.call
    suspects = [each.suspect for each in fixed]
    names = " and ".join(each.setting if each.subject and each.setting else each.kind for each in suspects)

    def make_branch() -> Branch:
        assert call is not None
        if case.may_run:
            branch = run(call.rerun(_changes(fixed), exact=call.confirms))
        else:
            branch = start_rerun(call.branch, call.overrides(_changes(fixed)))
        branch.record.name = f"{names} fixed"
        if left := [_finding_of(diagnosis, each, adopt, fixed) for each in diagnosis.causes if each not in fixed]:
            summary = f"These were found before {names} {'was' if len(fixed) == 1 else 'were'} fixed."
            branch.record.keep_answer(Findings(left, (), summary, has_reruns=case.may_run))
        return branch

    return adopt(make_branch)
