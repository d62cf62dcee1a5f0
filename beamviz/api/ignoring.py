"""Read the ``ignore`` argument of a report, and tell what it covers."""

from collections.abc import Collection, Iterable, Set

from beamviz.analysis.diagnose.checks import has_users_checks
from beamviz.analysis.diagnose.findings import Conclusion
from beamviz.analysis.diagnose.kinds import OWN_NAMES, Symptom, refuse_misspelled, unknown_name
from beamviz.analysis.diagnose.suspect import Proof
from beamviz.answers.line import Line
from beamviz.backends.hf.resolve import check_names
from beamviz.record.settings import CODE, SAMPLER_OFF


def read_ignored(ignore: Collection[str], lines: Iterable[Line]) -> frozenset[str]:
    """Check that each name is one that a report on these rows could use."""
    names = frozenset({ignore} if isinstance(ignore, str) else ignore)
    known = {*OWN_NAMES, *SAMPLER_OFF}
    for line in lines:
        for setting in CODE:
            if isinstance(code := line.settings.get(setting), dict):
                known |= set(code["code"].split(", "))
    for name in sorted(names - known):
        refuse_misspelled(name)
        try:
            check_names({name: None})
        except (ValueError, TypeError):
            if not has_users_checks():  # their kinds are known only once they have been found
                raise unknown_name(name, known) from None
    return names


def is_ignored(conclusion: Conclusion, ignored: Set[str]) -> bool:
    """Whether a suspect is ignored by its kind or its setting, or because all that it was shown to cause is."""
    suspect = conclusion.suspect
    if suspect.kind in ignored or suspect.setting in ignored:
        return True
    is_by_symptom = conclusion.is_cause and suspect.proof is Proof.REMOVES_SYMPTOM
    return is_by_symptom and not without_ignored(conclusion.removed, ignored)


def without_ignored(symptoms: Set[Symptom], ignored: Set[str]) -> set[Symptom]:
    """Leave out the ignored symptoms. A loop runs into the limit, so ignoring it covers that too."""
    left = {symptom for symptom in symptoms if symptom not in ignored}
    return left - {Symptom.CUT_OFF} if Symptom.LOOP in symptoms and Symptom.LOOP in ignored else left
