"""What a search knows of the model that made it, and how two such models differ."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from beamviz.record.answer import Answer
from beamviz.text.code import brief
from beamviz.text.html import literal

#: Entries by their names. The name of a nested one has dots, as in ``rope_parameters.rope_theta``.
Entries = dict[str, Any]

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
    return f"There are {len(differences):,} differences from {differences[0].source}: {listed(differences)}."


def as_table(differences: Sequence[Difference]) -> str:
    """Show differences as HTML: what differs, both values, and whether it mattered."""
    if not differences:
        return ""
    rows = [("th", ("What differs", "In this call", "In the reference", "Reference", "Effect"))]
    for each in differences[:_MOST_ROWS]:
        rows.append(("td", (listed([each]), *each.shown_values, each.source, each.effect)))
    lines = (
        "".join(f'<{tag} style="text-align: left">{literal(cell)}</{tag}>' for cell in cells) for tag, cells in rows
    )
    more = f"<p>… and {len(differences) - _MOST_ROWS:,} more.</p>" if len(differences) > _MOST_ROWS else ""
    return f'<table class="bv-differences"><tr>{"</tr><tr>".join(lines)}</tr></table>{more}'


@dataclass(frozen=True)
class ModelDescription:
    """Enough about a ``transformers`` model to tell later how another differs from it. It holds no weights.

    Attributes
    ----------
    model
        Its ``dtype``, ``attention``, ``quantization``, and the ``adapters`` that act.
    tokenizer
        Its ``chat_template``, its special tokens, and a ``checksum`` of its vocabulary.
    version
        The version of each library.
    tied
        For each tensor that is the very same as an earlier one, the name of that one.
    checksums
        The checksum of each tensor. Names are those of the bare model, whatever adapter is wrapped around it.
    """

    model: Entries
    config: Entries
    adapter_config: Entries
    tied: dict[str, str]
    checksums: dict[str, str]
    generation_config: Entries = field(default_factory=dict)
    tokenizer: Entries = field(default_factory=dict)
    version: Entries = field(default_factory=dict)

    def entry_differences(self, reference: "ModelDescription", source: str) -> list[Difference]:
        """List the entries that differ. A part that only one side has, such as an adapter's config, is passed over."""
        found = []
        for part in ("config", "adapter_config", "model", "tokenizer", "version"):
            own, other = getattr(self, part), getattr(reference, part)
            for name in own | other if own and other else ():
                if own.get(name) != other.get(name):
                    found.append(Difference(part, name, own.get(name), other.get(name), source))
        other_kind = [each for each in found if each.name == "model_type"]
        return other_kind or found  # two kinds of model have no entry in common

    def checksum_differences(self, reference: "ModelDescription", source: str) -> list[Difference]:
        """List the tensors whose checksums differ. In another dtype all do, which tells nothing, so none is listed."""
        if not self.has_checksums_like(reference):
            return []
        return [
            Difference("tensor", name, self._checksum_words(name), reference._checksum_words(name), source)
            for name, checksum in self.checksums.items()
            if reference.checksums.get(name, checksum) != checksum
            and (name not in self.tied or self.tied[name] != reference.tied.get(name))
        ]

    def has_checksums_like(self, other: "ModelDescription") -> bool:
        """Whether equal weights would have equal checksums in both."""
        is_stored_alike = all(self.model.get(name) == other.model.get(name) for name in ("dtype", "quantization"))
        return is_stored_alike and self.config.get("model_type") == other.config.get("model_type")

    def _checksum_words(self, name: str) -> str:
        return f"the checksum {self.checksums[name][:8]}" + self.tie_words(name)

    def tie_words(self, name: str) -> str:
        """Say to which tensor another is tied, if to any."""
        return f" (tied to {self.tied[name]})" if name in self.tied else ""
