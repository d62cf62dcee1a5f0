"""One way in which a call differs from a reference, and how several such differences are shown."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from beamviz.answers.base import Answer
from beamviz.text.code import brief
from beamviz.text.html import table

#: What a `Difference` was found to do.
CAUSE, CHANGES_TEXT, NO_EFFECT, NOT_TRIED = "cause", "changes the text", "none", "not tried"
_MOST_NAMED, _MOST_ROWS = 4, 20


@dataclass(frozen=True, repr=False)
class Difference(Answer):
    """One way in which a call differs from a reference, such as its model's own files or a run that was good.

    Attributes
    ----------
    part
        Where it is: ``config``, ``adapter_config``, ``generation_config``, ``tensor``, ``buffer``, ``attribute``,
        ``model``, ``tokenizer``, ``version``, ``setting`` or ``prompt``.
    name
        The name of the entry, the tensor or the setting.
    value, reference
        What the call has, and what the reference has.
    source
        What the reference is, in words.
    effect
        ``cause``; ``changes the text``, although it was not shown to be a cause; ``none``; or ``not tried``.
    """

    part: str
    name: str
    value: Any = field(default=None, hash=False)
    reference: Any = field(default=None, hash=False)
    source: str = ""
    effect: str = NOT_TRIED
    #: What a back end needs in order to put the reference's value back. It is None if that cannot be done.
    _undo: Any = field(default=None, compare=False)

    @property
    def what(self) -> str:
        """Its part and its name, as a table shows them."""
        return self.name if self.part in ("model", "setting", "prompt") else f"{self.part} {self.name}"

    @property
    def shown_values(self) -> tuple[str, str]:
        """Both values as text. Those of tensors and prompts are words already."""
        are_words = self.part in ("tensor", "buffer", "prompt")
        return (self.value, self.reference) if are_words else (brief(self.value), brief(self.reference))

    def __repr__(self) -> str:
        value, reference = self.shown_values
        if self.part == "prompt":
            return f"The prompt has {value} {self.name}, against {reference} in {self.source}."
        if self.name == "hooks":
            return f"The model has forward hooks on {', '.join(self.value[:_MOST_NAMED])}."
        verb = "has" if self.part in ("tensor", "buffer") else "are" if self.name == "adapters" else "is"
        what = self.name if self.part == "setting" else f"The {self.what}"
        return f"{what} {verb} {value}, against {reference} in {self.source}."


def with_effects(effects: Mapping[Difference, str]) -> list[Difference]:
    """Give each difference its effect, and let go of its tensors. Those that mattered come first."""
    return merged(replace(difference, effect=effect, _undo=None) for difference, effect in effects.items())


def merged(differences: Iterable[Difference]) -> list[Difference]:
    """Sort differences by their effect, and keep the first of those that several rows have."""
    order = (CAUSE, CHANGES_TEXT, NO_EFFECT, NOT_TRIED)
    first: dict[str, Difference] = {}
    for each in sorted(differences, key=lambda each: order.index(each.effect)):
        first.setdefault(repr(each), each)
    return list(first.values())


def listed(differences: Sequence[Difference]) -> str:
    """Name a few differences."""
    names = [f"the prompt {each.name}" if each.part == "prompt" else each.what for each in differences[:_MOST_NAMED]]
    more = len(differences) - _MOST_NAMED
    return ", ".join(names) + (f" and {more:,} more" if more > 0 else "")


def described(differences: Sequence[Difference]) -> str:
    """Give both values of some differences from one reference or, if there are many, only their names."""
    if len(differences) <= _MOST_NAMED:
        return " ".join(map(repr, differences))
    return f"These {len(differences):,} things differ from {differences[0].source}: {listed(differences)}."


def as_table(differences: Sequence[Difference]) -> str:
    """Show differences as HTML: what differs, both values, and whether it mattered."""
    if not differences:
        return ""
    header = ("What differs", "In this call", "In the reference", "Reference", "Effect")
    rows = [(listed([each]), *each.shown_values, each.source, each.effect) for each in differences[:_MOST_ROWS]]
    more = f"<p>… and {len(differences) - _MOST_ROWS:,} more.</p>" if len(differences) > _MOST_ROWS else ""
    return table(header, rows, "bv-differences") + more
