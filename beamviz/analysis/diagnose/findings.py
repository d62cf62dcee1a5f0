"""What a diagnosis has found out, as facts. `investigate` fills them in."""

from dataclasses import dataclass, field, replace

from beamviz.analysis.diagnose.case import Case
from beamviz.analysis.diagnose.kinds import Symptom
from beamviz.analysis.diagnose.suspect import Suspect
from beamviz.answers.difference import CAUSE, CHANGES_TEXT, NO_EFFECT, NOT_TRIED, Difference, with_effects
from beamviz.experiments import Change
from beamviz.experiments.rates import Rates


@dataclass(frozen=True, eq=False)
class Conclusion:
    """What became of one suspect.

    Attributes
    ----------
    is_cause, is_workaround
        Whether it was shown to be a cause, or its change was shown to hide the fault. Otherwise it is a note.
    rerun
        The call with its change, and with any others that are needed with it.
    removed
        The symptoms that it was shown to cause, or to hide.
    rates
        For samples, how many failed with the change and without it.
    changes_text
        For a note, whether the rerun wrote another text.
    """

    suspect: Suspect
    is_cause: bool = False
    rerun: Case | None = None
    removed: frozenset[Symptom] = frozenset()
    rates: Rates | None = None
    is_workaround: bool = False
    changes_text: bool = False

    @property
    def explained(self) -> frozenset[Symptom]:
        """The symptoms that it accounts for. Without a rerun, those are all that it can bring about."""
        if not self.is_cause:
            return frozenset()
        return frozenset(self.suspect.explains) if self.rerun is None else self.removed


@dataclass(eq=False)
class Diagnosis:
    """All that was found out about a case.

    Attributes
    ----------
    by_suspect
        The conclusion on each thing that the checks suspected.
    fixed
        The call without all its causes, if such a rerun was made.
    tried
        The sets of suspects whose changes were rerun.
    not_tried
        The suspects whose change should have been rerun and could not be, each with the reason.
    improved
        If nothing put the output right: the suspects whose changes removed some of its symptoms, and that rerun.
    is_unrepeatable
        Whether the unchanged call did not repeat its failure.
    """

    case: Case
    by_suspect: dict[Suspect, Conclusion] = field(default_factory=dict)
    fixed: Case | None = None
    tried: list[tuple[Suspect, ...]] = field(default_factory=list)
    not_tried: dict[Suspect, str] = field(default_factory=dict)
    improved: tuple[tuple[Suspect, ...], Case] | None = None
    is_unrepeatable: bool = False

    @property
    def conclusions(self) -> list[Conclusion]:
        """The causes, the deepest first, then any workaround, and then the notable notes. None is given twice."""
        reported: dict[tuple[str, str | None], Conclusion] = {}
        for each in sorted(self.by_suspect.values(), key=_order):
            is_notable = each.suspect.is_notable or (each.changes_text and each.suspect.differences and not self.fix)
            if each.is_cause or each.is_workaround or is_notable:
                reported.setdefault((each.suspect.kind, each.suspect.setting), each)
        return list(reported.values())

    @property
    def causes(self) -> list[Conclusion]:
        return [conclusion for conclusion in self.conclusions if conclusion.is_cause]

    @property
    def fix(self) -> tuple[Change, ...]:
        """The changes of the causes, which together gave `fixed`."""
        shown = [each.suspect.change for each in self.by_suspect.values() if each.is_cause and each.rerun is not None]
        return tuple(change for change in shown if change is not None)

    @property
    def differences(self) -> list[Difference]:
        """Every difference from a reference, each with what it was found to do."""
        effects = dict.fromkeys(self.case.differences, NOT_TRIED)
        conclusions = sorted(self.by_suspect.values(), key=lambda each: (each.is_cause, -len(each.suspect.parts)))
        for each in conclusions:
            effect = CAUSE if each.is_cause else CHANGES_TEXT if each.changes_text else NO_EFFECT
            differences = each.suspect.differences
            # A group that holds the cause changes the text, whatever its other parts do.
            is_known = each.is_cause or (
                each.rerun is not None and not (each.changes_text and differences[1:] and self.causes)
            )
            effects |= dict.fromkeys(differences, effect if is_known else NOT_TRIED)
        return with_effects(effects)

    def conclude(self, conclusion: Conclusion) -> None:
        self.by_suspect[conclusion.suspect] = conclusion

    def dismiss(self, cause: Conclusion) -> None:
        """Turn a cause that further evidence speaks against into a note."""
        for own in self.causes:  # the diagnosis may have been made again since `cause` was taken from it
            if (own.suspect.kind, own.suspect.setting) == (cause.suspect.kind, cause.suspect.setting):
                self.conclude(replace(own, is_cause=False, rerun=None))


def _order(conclusion: Conclusion) -> tuple[int, ...]:
    if conclusion.is_cause:  # one that can explain no symptom has spoiled nothing, so it comes after the others
        return 0, not conclusion.suspect.explains, conclusion.suspect.stage
    return (1 if conclusion.is_workaround else 2,)
