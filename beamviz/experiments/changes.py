"""One thing that can be changed in a call, and how several such changes are combined."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from beamviz.answers.difference import Difference
from beamviz.record.record import Record
from beamviz.record.settings import Settings
from beamviz.text.code import as_keywords


class Edit(NamedTuple):
    """The prompt's ``input_ids`` lose those at the positions `removed`, and get others `before` and `after` them.

    The ids that are `inserted` go before the position `at`.
    """

    removed: tuple[int, ...] = ()
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    inserted: tuple[int, ...] = ()
    at: int = 0


@dataclass(frozen=True, eq=False)
class Change:
    """One difference between a call and its rerun. Changes are equal if they do the same.

    Attributes
    ----------
    name
        What it changes. Two changes with one name are alternatives, such as two widths, and are never combined.
    settings
        Keywords of `generate`. None switches a setting off.
    edit, prompt
        A correction of the prompt's ids, which combines with others, or a whole new prompt, which does not.
    variant, backend
        What is undone in a copy of the model, which combines with others; or a whole other model, which does not.
    difference
        The difference from a reference that it undoes, if it comes from one.
    parts, is_divisible
        The changes that it consists of, such as one for each tensor, and whether fewer of them are worth looking for.
    lifted_bans
        The bans of a fork that no longer apply.
    is_workaround
        Whether it would only hide a fault, as a ban on repetition hides a loop.
    by_call
        Where it takes another form in each of several calls, that form. A call that is not listed stays as it is.
    """

    name: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    edit: Edit | None = None
    prompt: Any = None
    variant: Difference | None = None
    lifted_bans: tuple[tuple[int, ...], ...] = ()
    is_workaround: bool = False
    by_call: Mapping[Any, "Change"] | None = None
    backend: Any = None
    difference: Difference | None = None
    parts: tuple["Change", ...] = ()
    is_divisible: bool = True

    @classmethod
    def undoing(cls, difference: Difference) -> "Change":
        """Make the change that undoes a difference in a copy of the model."""
        return cls(difference.what, variant=difference, difference=difference)

    @cached_property
    def _value(self) -> Hashable:
        prompt = repr(self.prompt) if isinstance(self.prompt, str | list) else id(self.prompt)
        model = (self.variant, id(self.backend))
        return self.name, as_keywords(self.settings), self.edit, prompt, model, self.lifted_bans, self.parts

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Change) and self._value == other._value and self.by_call == other.by_call

    def __hash__(self) -> int:
        return hash(self._value)

    def combines_with(self, other: "Change") -> bool:
        """Whether one rerun can have both changes."""
        replace_the_prompt = self.prompt is not None and other.prompt is not None
        return not (self.name == other.name or replace_the_prompt)


def combined_settings(original: Settings, changes: Sequence[Change]) -> dict[str, Any]:
    """Join the keywords of some changes. Each may take out or add other logits processors, and all of that holds."""
    settings = {name: value for change in changes for name, value in change.settings.items()}
    lists = [change.settings["logits_processor"] or () for change in changes if "logits_processor" in change.settings]
    if len(lists) > 1:
        given = {id(code) for code in original.logits_processor}
        removed = {key for each in lists for key in given - set(map(id, each))}
        kept = {id(code): code for each in lists for code in each if id(code) not in removed}
        settings["logits_processor"] = list(kept.values()) or None
    return settings


def edited_prompt(record: Record, edits: Sequence[Edit]) -> Any:
    """Apply some edits to a prompt. The result is a list of ids or, if it still holds padding, ids with a mask."""
    removed = {position for edit in edits for position in edit.removed}
    ids = record.prompt.inputs["input_ids"][0].tolist()
    kept = []
    for position, pair in enumerate([*zip(ids, record.attention_mask, strict=True), None]):
        kept += [(token, True) for edit in edits if edit.at == position for token in edit.inserted]
        if pair is not None and position not in removed:
            kept.append(pair)
    # Masked padding has an effect only at the end of a decoder's prompt, where the model goes on from it.
    padding = []
    while kept and not kept[-1][1] and not record.prompt.encoder_decoder:
        padding.append(kept.pop()[0])
    text = [token for edit in edits for token in edit.before]
    text += [token for token, is_seen in kept if is_seen]
    text += [token for edit in edits for token in edit.after]
    if not padding and record.settings.pad_token_id not in text:
        return text
    return {"input_ids": text + padding, "attention_mask": [1] * len(text) + [0] * len(padding)}
