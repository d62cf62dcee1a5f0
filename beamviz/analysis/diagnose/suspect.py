"""What a check reports: a fact about a call, one thing to change, and what would prove it guilty."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum, auto
from functools import cached_property
from typing import Any

from beamviz.analysis.diagnose.kinds import Symptom
from beamviz.answers.difference import Difference
from beamviz.experiments import Change, Edit

ANY_SYMPTOM = frozenset(Symptom)
#: Nearly every continuation is cut off, and any change may let it end by luck, so that symptom alone proves little.
NOT_CUT_OFF = ANY_SYMPTOM - {Symptom.CUT_OFF}


class Proof(Enum):
    """The evidence that makes a suspect a cause. `beamviz.experiments.minimize` has the rules."""

    REMOVES_SYMPTOM = auto()  # its change is among the fewest that put the output right
    CHANGES_OUTPUT = auto()  # it is always a mistake, like attended padding, and a rerun without it writes other text
    MEASURED = auto()  # the check has seen a mistake that leaves no other reading, such as an adapter of zeros
    THRESHOLD = auto()  # a loss or a norm looks wrong, the output fails, and no experiment explains that
    UNCHECKED = auto()  # a check or a rerun that was needed could not be made, so the row does not pass
    NONE = auto()  # it is only ever a note


class Stage(IntEnum):
    """When a suspect is tried. Once the symptoms have a cause, the stages after LIMIT are skipped."""

    SET_UP = auto()  # the prompt, the tokenizer or the model looks wrong
    SETTING = auto()  # one setting, processor or criterion
    LIMIT = auto()
    BROAD = auto()  # changes that alter every step: sampling, beams, the adapter, the dtype, the batch
    WORKAROUND = auto()  # changes that hide a symptom, whatever its cause


@dataclass(frozen=True, eq=False)
class Suspect:
    """Something that may be why a call went wrong. A check yields these; see `beamviz.checks`.

    beamviz reruns the call with `settings` or `prompt` changed. If that is needed to put the output right, the suspect
    is a cause, and its `advice` is shown. Otherwise it is a note, and only its `evidence` is shown.

    Attributes
    ----------
    kind
        A short name, which becomes `Finding.kind`.
    evidence
        What was seen, as whole sentences.
    advice
        What the user should change, as a whole sentence.
    settings
        The keywords of `generate` to change in the rerun.
    prompt
        The prompt of the rerun, if it is another: a text, chat messages or token ids.
    step, setting
        Where in the output it shows, and the name of the setting at fault.
    variant
        What is undone in the copy of the model on which the rerun is made.
    subject
        What was changed, as the subject of a sentence. With it, a cause begins by saying what that did to the text.
    proof, stage
        What would show that it is a cause, and when it is tried.
    explains
        The symptoms that it can be the cause of.
    is_notable
        Whether it is shown as a note if it turns out not to be a cause.
    must_end
        Whether a loop counts as removed only if the rerun ends by itself. A change that has nothing to do with a loop
        often just delays it until after the limit.
    positions
        Where in the prompt it is, as indices into the ``input_ids``.
    edit
        A correction of the prompt's ids. Unlike a whole `prompt`, it can be combined with others.
    parts, is_divisible
        As in `Change`. They undo differences from a reference, which the finding then lists before its `evidence`.
    """

    kind: str
    evidence: str
    advice: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    prompt: Any = None
    step: int | None = None
    setting: str | None = None
    variant: Difference | None = None
    subject: str | None = None
    proof: Proof = Proof.REMOVES_SYMPTOM
    stage: Stage = Stage.SET_UP
    explains: Set[Symptom] = NOT_CUT_OFF
    is_notable: bool = True
    must_end: bool = False
    positions: Sequence[int] = ()
    edit: Edit | None = None
    parts: tuple[Change, ...] = ()
    is_divisible: bool = True

    @property
    def differences(self) -> list[Difference]:
        """The differences from a reference that its change undoes."""
        return [part.difference for part in self.parts if part.difference is not None]

    @cached_property
    def change(self) -> Change | None:
        """What to rerun, if there is anything."""
        if not (self.settings or self.prompt is not None or self.variant or self.edit or self.parts):
            return None
        name, is_workaround = self.setting or self.kind, self.stage is Stage.WORKAROUND
        change = Change(name, self.settings, self.edit, self.prompt, self.variant, is_workaround=is_workaround)
        return replace(change, parts=self.parts, is_divisible=self.is_divisible)


class SuspectsByChange(dict[Change, Suspect]):
    """The suspect that named each change. An experiment may narrow a group, and then its suspect is narrowed too."""

    def __missing__(self, change: Change) -> Suspect:
        whole = next(suspect for known, suspect in self.items() if known.name == change.name)
        return replace(whole, parts=change.parts)
