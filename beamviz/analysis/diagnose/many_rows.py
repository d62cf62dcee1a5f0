"""Diagnose many calls together, group them by cause, and see what the complete fix does to all of them."""

import random
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest

from beamviz.analysis.diagnose.case import Case
from beamviz.analysis.diagnose.findings import Conclusion, Diagnosis
from beamviz.analysis.diagnose.investigate import investigate
from beamviz.analysis.diagnose.suspect import Proof, Stage, Suspect
from beamviz.experiments import Call, Change, Experiment, Goal
from beamviz.search import Branch, gather
from beamviz.text.code import as_keywords

#: The most rows on which experiments are made at a time.
MOST_ROWS = 64
_MOST_CONFIRMATIONS = 3  # rows that are tried for one cause
_MOST_SETS = 16  # of causes, that are tried on all the rows


@dataclass(eq=False)
class SharedCause:
    """One cause, with the rows that have it.

    Attributes
    ----------
    conclusions
        Each of those rows' own conclusion, by row number. The first is the one whose evidence is shown.
    is_refuted
        Whether its fix did not hold when it was run as `generate` would run it.
    harmed
        If its fix harms as many rows as it helps, so that it only reshuffles the texts, the number of the former.
    """

    conclusions: dict[int, Conclusion]
    is_refuted: bool = False
    harmed: int = 0

    @property
    def first_row(self) -> int:
        return next(iter(self.conclusions))

    @property
    def suspect(self) -> Suspect:
        return self.conclusions[self.first_row].suspect

    @property
    def is_dismissed(self) -> bool:
        return self.is_refuted or bool(self.harmed)


@dataclass(frozen=True)
class CompleteFix:
    """The `causes` whose fixes were made together, and what that did to the `rows` on which it was tried.

    `passing` has the rows with nothing wrong afterwards, and `worse` those that got a new symptom. `others_changed`
    says whether it was tried on any row that has none of the causes.
    """

    causes: list[SharedCause]
    rows: list[int]
    passing: set[int]
    worse: list[int] = field(default_factory=list)
    others_changed: bool = False


def sample_rows(quick: Mapping[int, Diagnosis]) -> list[int]:
    """Choose the rows for experiments. Rows that look different take turns, so that a rare problem is among them."""
    if len(quick) <= MOST_ROWS:
        return list(quick)
    alike: dict[Hashable, list[int]] = {}
    for number in random.Random(0).sample(list(quick), len(quick)):
        diagnosis = quick[number]
        kinds = frozenset(conclusion.suspect.kind for conclusion in diagnosis.conclusions)
        alike.setdefault((diagnosis.case.symptoms, kinds), []).append(number)
    in_turns = [number for number in chain.from_iterable(zip_longest(*alike.values())) if number is not None]
    return sorted(in_turns[:MOST_ROWS])


async def diagnose_rows(cases: Mapping[int, Case], deliver: Callable[[int, Diagnosis | Exception], None]) -> None:
    """Investigate all the cases in shared passes, and give each row's diagnosis to `deliver` as soon as it is known.

    A rerun with a higher limit costs several times the call, so it is made only if the set-up and the settings have
    explained nothing. If the model cannot be run for a row, as when memory runs out, the error is delivered instead.
    """

    async def diagnose(number: int, case: Case) -> None:
        assert case.call is not None
        case.call.confirms = False  # `complete_fix` does that for one row of each cause
        try:
            diagnosis = await _investigate_row(case)
        except (RuntimeError, MemoryError) as error:
            deliver(number, error)
        else:
            deliver(number, diagnosis)

    await gather(diagnose(number, case) for number, case in cases.items())


async def _investigate_row(case: Case) -> Diagnosis:
    assert case.call is not None
    diagnosis = await investigate(case, Stage.SETTING, runs_longer=False)
    if (diagnosis.fixed or case).problems or (case.symptoms and not diagnosis.causes):
        diagnosis = await investigate(case)
    case.call.release()
    return diagnosis


def group_by_cause(diagnoses: Mapping[int, Diagnosis]) -> list[SharedCause]:
    """Group the rows' causes, the one that affects most rows first. In each, the commonest fix comes first."""
    groups: dict[Hashable, dict[int, Conclusion]] = {}
    for number, diagnosis in sorted(diagnoses.items()):
        for conclusion in diagnosis.causes:
            groups.setdefault(_cause_key(diagnosis.case, conclusion.suspect), {}).setdefault(number, conclusion)
    causes = []
    for conclusions in groups.values():
        fixes = Counter(_fix_key(each.suspect) for each in conclusions.values())
        kinds = Counter(each.suspect.kind for each in conclusions.values())
        order = {
            number: (each.rerun is None, -fixes[_fix_key(each.suspect)], -kinds[each.suspect.kind])
            for number, each in conclusions.items()
        }
        causes.append(SharedCause({number: conclusions[number] for number in sorted(order, key=order.__getitem__)}))
    return sorted(causes, key=lambda cause: (-len(cause.conclusions), cause.suspect.stage))


async def complete_fix(causes: Sequence[SharedCause], diagnoses: Mapping[int, Diagnosis]) -> CompleteFix | None:
    """Confirm each cause on one row, then make all their fixes on all the rows, and dismiss any that is not needed.

    The result is None if no cause has a fix that could be run.
    """
    for cause in causes:
        await _diagnose_one_row_exactly(cause, diagnoses)
    fixable = [each for each in causes if not each.is_refuted and each.conclusions[each.first_row].rerun is not None]
    by_change: dict[Change, SharedCause] = {}
    for cause in sorted(fixable, key=lambda cause: cause.suspect.stage is Stage.LIMIT):
        by_change[_on_all_rows(cause, diagnoses, list(by_change))] = cause
    if not by_change:
        return None
    # A plain mistake stays one whatever its fix does to other rows. So does what a rate has shown.
    given = tuple(
        change
        for change, cause in by_change.items()
        if cause.suspect.proof is not Proof.REMOVES_SYMPTOM or diagnoses[cause.first_row].case.settings.do_sample
    )

    def harmed_rows(reruns: Sequence[Branch]) -> list[int]:
        pairs = zip(diagnoses.items(), reruns, strict=True)
        return [number for (number, diagnosis), rerun in pairs if _is_worse(rerun, diagnosis)]

    async def failing_rows(reruns: Sequence[Branch], changes: Sequence[Change]) -> set[int]:
        left_in = (cause for change, cause in by_change.items() if change not in (*given, *changes))
        return {*harmed_rows(reruns), *(number for cause in left_in for number in cause.conclusions)}

    calls = [_call(diagnosis) for diagnosis in diagnoses.values()]
    experiment = Experiment(calls, Goal(failing_rows), _MOST_SETS, given)
    [whole] = await experiment.try_each([tuple(change for change in by_change if change not in given)])
    trial = whole if whole.meets_goal or whole.problem else await experiment.shrink(whole)
    for call in calls:
        call.release()
    if whole.problem:
        return None
    for change in set(whole.changes) - set(trial.changes):
        by_change.pop(change).harmed = len(whole.faults)

    reruns = dict(zip(diagnoses, trial.reruns, strict=True))
    passing = {number for number, rerun in reruns.items() if not _case_after(rerun, diagnoses[number]).problems}
    with_cause = {number for cause in by_change.values() for number in cause.conclusions}
    changed = {number for number, rerun in reruns.items() if rerun is not diagnoses[number].case.branch}
    worse = harmed_rows(trial.reruns)
    return CompleteFix(list(by_change.values()), list(diagnoses), passing, worse, bool(changed - with_cause))


async def _diagnose_one_row_exactly(cause: SharedCause, diagnoses: Mapping[int, Diagnosis]) -> None:
    """Find a row whose cause holds as `generate` would run it, and put it first. Drop those where it does not."""
    refuted: list[int] = []
    shown = [number for number, each in cause.conclusions.items() if number in diagnoses and each.rerun is not None]
    for number in shown[:_MOST_CONFIRMATIONS]:
        diagnosis = diagnoses[number]
        _call(diagnosis).confirms = True
        again = await _investigate_row(replace(diagnosis.case, longer=None))
        _call(diagnosis).confirms = False
        wanted = _cause_key(diagnosis.case, cause.conclusions[number].suspect)
        if any(_cause_key(diagnosis.case, each.suspect) == wanted for each in again.causes):
            vars(diagnosis).update(vars(again))
            for failed in refuted:
                diagnoses[failed].dismiss(cause.conclusions.pop(failed))
            del cause.conclusions[number]
            [confirmed, *_] = [each for each in again.causes if _cause_key(diagnosis.case, each.suspect) == wanted]
            cause.conclusions = {number: confirmed} | cause.conclusions
            return
        refuted.append(number)
    cause.is_refuted = bool(refuted)


def _on_all_rows(cause: SharedCause, diagnoses: Mapping[int, Diagnosis], earlier: Sequence[Change]) -> Change:
    """Make one change that gives each row its own form of a cause's fix, such as its own corrected prompt.

    A higher limit cannot harm a text. So among the other rows it goes only to those to which an `earlier` change
    gives a text that is not known yet, and that may need the room.
    """
    fix, by_call = cause.suspect, {}
    wanted = (_cause_key(diagnoses[cause.first_row].case, fix), _fix_key(fix))
    is_general = fix.prompt is None and fix.edit is None and fix.subject is None and not fix.parts
    for number, diagnosis in diagnoses.items():
        case = diagnosis.case
        alike = (each for each in diagnosis.by_suspect if (_cause_key(case, each), _fix_key(each)) == wanted)
        own = cause.conclusions[number].suspect if number in cause.conclusions else None
        if fix.stage is Stage.LIMIT:
            suspect = own or (fix if diagnosis.fixed is None and _call(diagnosis).own(earlier) else None)
        else:
            suspect = next(alike, own or (fix if is_general else None))
        if suspect is not None and suspect.change is not None and _call(diagnosis).can_rerun([suspect.change]):
            by_call[_call(diagnosis)] = suspect.change
    return Change(f"cause {len(earlier)}", by_call=by_call)


def _case_after(rerun: Branch, diagnosis: Diagnosis) -> Case:
    """Give the case of a row's rerun. If that is known already, it knows too whether its text was whole."""
    known = (case for case in (diagnosis.fixed, diagnosis.case) if case is not None and case.branch is rerun)
    return next(known, None) or diagnosis.case.of_rerun(rerun)


def _is_worse(rerun: Branch, diagnosis: Diagnosis) -> bool:
    """Whether a rerun has a problem that neither the row nor its own fix had. A refrain counts alike in all three."""
    case = diagnosis.case
    earlier = [each.branch for each in (case, diagnosis.fixed) if each is not None and each.branch is not None]
    if rerun in earlier:
        return False
    return bool(case.of_rerun(rerun).problems.difference(*(case.of_rerun(branch).problems for branch in earlier)))


def _call(diagnosis: Diagnosis) -> Call:
    assert diagnosis.case.call is not None
    return diagnosis.case.call


def _cause_key(case: Case, suspect: Suspect) -> Hashable:
    """One value of one setting is one cause, whether a row reports it as ``setting`` or as ``rule_pressure``."""
    if suspect.subject is None or suspect.setting is None:
        return suspect.kind, suspect.setting
    return suspect.subject, as_keywords({suspect.setting: case.settings.value(suspect.setting)})


def _fix_key(suspect: Suspect) -> Hashable:
    return as_keywords(suspect.settings), suspect.variant, suspect.prompt is None
