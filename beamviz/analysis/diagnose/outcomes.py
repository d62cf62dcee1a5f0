"""Decide whether a row of a report passed, failed or was not checked. What could not be checked never passes."""

from collections.abc import Set
from dataclasses import dataclass

from beamviz.analysis.diagnose.findings import Conclusion, Diagnosis
from beamviz.analysis.diagnose.kinds import Symptom
from beamviz.analysis.diagnose.many_rows import SharedCause
from beamviz.analysis.diagnose.suspect import Proof, Suspect
from beamviz.analysis.expected import Judge


def _is_ignored(conclusion: Conclusion, ignored: Set[str]) -> bool:
    """Whether a suspect is ignored by its kind or its setting, or because all that it was shown to cause is."""
    suspect = conclusion.suspect
    if suspect.kind in ignored or suspect.setting in ignored:
        return True
    is_by_symptom = conclusion.is_cause and suspect.proof is Proof.REMOVES_SYMPTOM
    return is_by_symptom and not _without_ignored(conclusion.removed, ignored)


def _without_ignored(symptoms: Set[Symptom], ignored: Set[str]) -> set[Symptom]:
    """Leave out the ignored symptoms. A loop runs into the limit, so ignoring it covers that too."""
    left = {symptom for symptom in symptoms if symptom not in ignored}
    return left - {Symptom.CUT_OFF} if Symptom.LOOP in symptoms and Symptom.LOOP in ignored else left


@dataclass(eq=False)
class Row:
    """One row of a report, with all that is known of it so far.

    Attributes
    ----------
    ignored
        The kinds of cause, the settings and the symptoms that do not count.
    diagnosis
        At first it holds what the output alone shows. That of the search replaces it, and then that of the experiments.
    failure
        Why the row cannot pass, if something that it needed could not be done.
    no_reruns
        Why no experiment was made. That keeps the row from passing only if a check suspects it.
    """

    number: int
    judge: Judge | None
    ignored: Set[str]
    diagnosis: Diagnosis | None = None
    is_investigated: bool = False
    failure: str | None = None
    no_reruns: str | None = None

    @property
    def problems(self) -> set[Symptom]:
        """The symptoms that count against the row, apart from those that are ignored or have an ignored cause."""
        if self.diagnosis is None:
            return set()
        problems = _without_ignored(self.diagnosis.case.problems, self.ignored)
        for cause in self.diagnosis.causes:
            if _is_ignored(cause, self.ignored):
                problems -= cause.explained
        return problems

    @property
    def untried(self) -> list[tuple[Suspect, str]]:
        """The suspects whose rerun or check might have shown a fault and could not be made, each with the reason."""
        if self.diagnosis is None:
            return []
        untried = list(self.diagnosis.not_tried.items())
        untried += [(each, each.evidence) for each in self.diagnosis.by_suspect if each.proof is Proof.UNCHECKED]
        if not self.is_investigated:
            mistakes = [each for each in self.diagnosis.by_suspect if each.proof is Proof.CHANGES_OUTPUT]
            untried += [(suspect, self.no_reruns or "") for suspect in mistakes]
        return [pair for pair in untried if not _is_ignored(Conclusion(pair[0]), self.ignored)]

    @property
    def notes(self) -> list[str]:
        """The kinds of the row's findings that are neither causes nor ignored, apart from ``cut_off``."""
        conclusions = () if self.diagnosis is None else self.diagnosis.conclusions
        kinds = {each.suspect.kind for each in conclusions if not each.is_cause and not _is_ignored(each, self.ignored)}
        return sorted(kinds - {"cut_off"})

    def status(self, has_cause: bool) -> str:
        """Give the row's outcome. `has_cause` says whether the report counts a cause in it."""
        if has_cause or self.problems:
            return "failed"
        return "passed" if self.failure is None and not self.untried else "not checked"


def is_ignored_cause(cause: SharedCause, ignored: Set[str]) -> bool:
    """Rows may report one setting under different kinds, and any of those ignores it."""
    conclusions = cause.conclusions.values()
    is_named = any(ignored & {each.suspect.kind, each.suspect.setting} for each in conclusions)
    return is_named or all(_is_ignored(each, ignored) for each in conclusions)
