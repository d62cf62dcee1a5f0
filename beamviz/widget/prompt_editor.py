"""The fields in which the user edits the prompt: a line in the top row, and every turn in the Settings tab."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets as w

from beamviz.record.record import Record
from beamviz.record.vocabulary import Vocabulary
from beamviz.render.prompt_places import message_texts
from beamviz.text.html import text_html
from beamviz.widget import panels
from beamviz.widget.controls import RunAction, button, row, set_class, set_shown, styled

Message = dict[str, Any]

_EMPTY: list[Message] = [{"content": ""}]
_CHARACTERS_PER_ROW = 48  # a guess, for browsers that do not fit a field to its text


class PromptEditor:
    """Holds the user's draft of the prompt as a list of messages. A plain text is one message without a role.

    `field` has the text of the last message, and `widget` has a field for each. `on_edit` is called when the draft
    changes.
    """

    def __init__(self, run_action: RunAction, on_edit: Callable[[], None]) -> None:
        self._run_action = run_action
        self._on_edit = on_edit
        self._original = self._draft = _EMPTY
        self._owner: object = None
        self._put_aside: dict[object, tuple[list[Message], list[Message], Vocabulary | None]] = {}
        # It is set if the text already holds the tokenizer's special tokens, which must then not be added again.
        self._exact_vocabulary: Vocabulary | None = None
        self._turns: list[w.Textarea] | None = None  # they are built only while the editor is shown
        self.field = styled(w.Textarea(rows=1, continuous_update=False, placeholder="prompt"), "bv-grow", "bv-setting")
        self.field.observe(lambda change: self._set_text(len(self._draft) - 1, change["new"]), "value")
        self._list = styled(w.VBox(), "bv-turns")
        self._refusal = w.HTML()
        self._add_turn = button("Add a turn", run_action, self._append_turn)
        self._add_system = button("Add a system message", run_action, self._prepend_system_message)
        self._buttons = row(self._add_turn, self._add_system)
        self.widget = styled(w.VBox([self._refusal, self._list, self._buttons]), "bv-editor")

    @property
    def is_edited(self) -> bool:
        return self._draft != self._original

    def read(self) -> str | list[Message] | dict[str, list[int]]:
        """Give the draft as the ``prompt`` of `Search.fork`."""
        if _is_chat(self._draft):
            return list(self._draft)
        text, vocabulary = self._draft[0]["content"], self._exact_vocabulary
        if vocabulary is None or not text.strip():
            return text
        ids = vocabulary.encode(f" {text}" if vocabulary.trims else text, start=False)
        return {"input_ids": ids, "attention_mask": [1] * len(ids)}

    def fill(self, record: Record, has_model: bool, owner: object = None) -> None:
        """Show another prompt. An edit that has not been applied is kept, if it could be applied to this one.

        An edit belongs to its `owner`, such as one row of a capture, and comes back when that is shown again.
        """
        if owner is not self._owner:
            self._put_aside[self._owner] = self._original, self._draft, self._exact_vocabulary
            self._original, self._draft, self._exact_vocabulary = self._put_aside.pop(owner, (_EMPTY, _EMPTY, None))
            self._owner = owner
        prompt = record.prompt
        messages = prompt.messages or [{"content": prompt.text}]
        is_text = prompt.is_all_text or (bool(prompt.messages) and all(map(_is_all_text, messages)))
        refusal = "" if is_text else "A prompt that holds more than text cannot be edited here."
        if not has_model:
            refusal = "This search was opened without its model, so its prompt cannot be edited."
        keeps_draft = self.is_edited and not refusal and _is_chat(messages) == _is_chat(self._draft)
        self._original = messages
        if not keeps_draft:
            self._exact_vocabulary = record.vocabulary if _shows_special_tokens(record) else None
        self.field.disabled = bool(refusal)
        self._refusal.value = panels.block("bv-facts", refusal)
        set_shown(self._buttons, not refusal)
        self._set_draft(self._draft if keeps_draft else messages)

    def accept(self) -> None:
        """Note that the draft has been applied."""
        self._original = self._draft

    def undo(self) -> None:
        """Drop the draft."""
        self._set_draft(self._original)

    def show_turns(self) -> None:
        """Build the fields of all the turns. A short text needs none, since the top row shows all of it."""
        if self._turns is None:
            self._build_turns()
        text = _text(self._draft[-1])
        set_shown(self._list, _is_chat(self._draft) or len(text) > _CHARACTERS_PER_ROW or "\n" in text)

    def _set_draft(self, messages: list[Message]) -> None:
        self._draft = messages
        self._turns = None
        self.field.value = _text(messages[-1])
        self._mark_edits()

    def _set_text(self, index: int, text: str) -> None:
        """Take in an edit of one message, and copy it to the other field that shows that message."""
        message = self._draft[index]
        if text == _text(message):
            return
        content = [{"type": "text", "text": text}] if isinstance(message.get("content"), list | tuple) else text
        self._draft = [*self._draft[:index], message | {"content": content}, *self._draft[index + 1 :]]
        self.field.value = _text(self._draft[-1])
        if self._turns is not None:
            self._turns[index].value = text
        self._mark_edits()

    def _mark_edits(self) -> None:
        set_class(self.field, "bv-edited", self.is_edited)
        for field, message in zip(self._turns or (), self._draft, strict=False):
            set_class(field, "bv-edited", message not in self._original)
        self._on_edit()

    def _build_turns(self) -> None:
        is_chat = _is_chat(self._draft)
        self._turns, children = [], []
        for index, message in enumerate(self._draft):
            text = _text(message)
            rows = 1 + text.count("\n") + len(text) // _CHARACTERS_PER_ROW
            field = w.Textarea(text, rows=rows, continuous_update=False, disabled=self.field.disabled)
            field.observe(lambda change, index=index: self._set_text(index, change["new"]), "value")
            self._turns.append(styled(field, "bv-setting"))
            if is_chat:
                children.append(self._heading(index, message))
            children.append(field)
        self._list.children = children
        set_shown(self._add_turn, is_chat)
        set_shown(self._add_system, is_chat and self._draft[0]["role"] != "system")
        self._mark_edits()

    def _heading(self, index: int, message: Message) -> w.HBox:
        role = f"{message['role']}, with a tool call" if message.get("tool_calls") else str(message["role"])
        children = [styled(w.HTML(text_html(role, "bv-facts")), "bv-grow")]
        if len(self._draft) > 1 and not self.field.disabled:
            children.append(
                button("Remove", self._run_action, functools.partial(self._remove, index), "Remove this turn")
            )
        return row(*children)

    def _remove(self, index: int) -> None:
        self._set_draft(self._draft[:index] + self._draft[index + 1 :])

    def _append_turn(self) -> None:
        role = "assistant" if self._draft[-1]["role"] == "user" else "user"
        self._set_draft([*self._draft, {"role": role, "content": ""}])

    def _prepend_system_message(self) -> None:
        self._set_draft([{"role": "system", "content": ""}, *self._draft])


def _shows_special_tokens(record: Record) -> bool:
    """Whether the prompt's text was decoded from ids, and starts or ends with a special token."""
    text, vocabulary = record.prompt.text, record.vocabulary
    if record.prompt.kind != "ids" or "input_ids" not in record.prompt.inputs:
        return False
    special = vocabulary.special.intersection(record.prompt.inputs["input_ids"][0].tolist())
    names = tuple(map(vocabulary.name, special))
    return text.startswith(names) or text.endswith(names)


def _is_chat(messages: list[Message]) -> bool:
    return "role" in messages[0]


def _is_all_text(message: Message) -> bool:
    content = message.get("content")
    if isinstance(content, list | tuple):
        return all(isinstance(part, Mapping) and part.get("type") == "text" for part in content)
    return True


def _text(message: Message) -> str:
    return "".join(message_texts(message))
