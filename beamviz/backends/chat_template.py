"""What a tokenizer's chat template puts around a turn, found by rendering a few made-up conversations."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from beamviz.text.words import shared_length

#: A mark is a control token of a template, such as ``<|im_start|>`` or ``[/INST]``.
MARK = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_MARK_OR_CHARACTER = re.compile(f"{MARK.pattern}|.", re.DOTALL)
_THINKING_MARK = re.compile(r"</?\w*:?think\w*>", re.IGNORECASE)
_CHAT_NAME = re.compile(r"instruct|chat|-it\b", re.IGNORECASE)
_QUESTION, _ANSWER, _NEXT_QUESTION = "qqqqq", "zzzzz", "xxxxx"


@dataclass(frozen=True)
class ChatTemplate:
    """The fixed texts of a chat template. The examples are ChatML's.

    Attributes
    ----------
    user_opening
        What opens a user's turn: ``<|im_start|>user\\n``.
    system_opening
        All that comes before a system message. It is empty if the template takes none.
    turn_closing
        What closes a user's turn: ``<|im_end|>\\n``. Some templates have nothing here.
    answer_opening
        What then opens the assistant's turn: ``<|im_start|>assistant\\n``.
    ending_with, ending_without
        All that follows the last question, with and without ``add_generation_prompt=True``.
    answer_closing
        The tokens that follow an answer.
    end_ids
        The marks among those tokens, any of which may be meant to end the assistant's turn.
    opening_ids
        The marks in `user_opening`. A template that closes no turn stops generating at these.
    marks
        The marks and phrases by which a text that went through the template is known.
    """

    user_opening: str
    system_opening: str
    turn_closing: str
    answer_opening: str
    ending_with: str
    ending_without: str
    answer_closing: tuple[int, ...]
    end_ids: tuple[int, ...]
    opening_ids: tuple[int, ...]
    marks: tuple[str, ...]

    def was_applied_to(self, text: str) -> bool:
        """Whether a text has been through the template, or imitates it."""
        return any(mark in text for mark in self.marks)

    def is_for_chat(self, model_name: str, eos: Sequence[int]) -> bool:
        """Whether the model was tuned to chat. Some base models ship a template too, but do not stop at its marks."""
        stops_at_a_turn = not set(eos).isdisjoint(self.end_ids or self.opening_ids)
        return stops_at_a_turn or bool(_CHAT_NAME.search(model_name.rpartition("/")[2]))


def read_chat_template(tokenizer: Any) -> ChatTemplate | None:
    """Take a tokenizer's template apart. Return None if it has none that takes a plain conversation."""
    if not getattr(tokenizer, "chat_template", None):
        return None
    turns = [("user", _QUESTION), ("assistant", _ANSWER), ("user", _NEXT_QUESTION)]
    messages = [{"role": role, "content": content} for role, content in turns]

    def render(count: int, add_generation_prompt: bool = False) -> str:
        return tokenizer.apply_chat_template(
            messages[:count], tokenize=False, add_generation_prompt=add_generation_prompt
        )

    try:
        before_question, ending_without = render(1).split(_QUESTION)
        _, ending_with = render(1, add_generation_prompt=True).split(_QUESTION)
        before_answer, after_answer = render(2).split(_QUESTION)[1].split(_ANSWER)
        between_turns, _ = render(3).split(_ANSWER)[1].split(_NEXT_QUESTION)
    except Exception:  # a template may raise any type of exception
        return None

    system_opening = ""
    with suppress(Exception):
        with_system = tokenizer.apply_chat_template(
            [{"role": "system", "content": _ANSWER}, messages[0]], tokenize=False
        )
        system_opening = with_system[: with_system.index(_ANSWER)]

    turn_closing = _common_start(ending_with, ending_without)
    answer_opening = _common_start(ending_with, before_answer).removeprefix(turn_closing)
    # Before the first question there may be a system turn, whose closing is no part of the user's opening.
    user_opening = _common_end(before_question, between_turns).lstrip()
    for closing in (turn_closing, after_answer):
        user_opening = user_opening.removeprefix(closing.strip()).lstrip()

    def marks_among(ids: Sequence[int]) -> tuple[int, ...]:
        return tuple(token for token in ids if token in tokenizer.added_tokens_decoder)

    answer_closing = tokenizer.encode(after_answer, add_special_tokens=False)
    added_by_tokenizer = tokenizer.convert_ids_to_tokens(tokenizer.encode(""))
    marks = [
        mark
        for mark in MARK.findall(user_opening + turn_closing + answer_opening)
        if mark not in added_by_tokenizer and not _THINKING_MARK.fullmatch(mark)
    ]
    phrases = [text.strip() for text in (user_opening, answer_opening) if text.strip()]
    return ChatTemplate(
        user_opening=user_opening,
        system_opening=system_opening,
        turn_closing=turn_closing,
        answer_opening=answer_opening,
        ending_with=ending_with,
        ending_without=ending_without,
        answer_closing=tuple(answer_closing),
        end_ids=marks_among(answer_closing),
        opening_ids=marks_among(tokenizer.encode(user_opening, add_special_tokens=False)),
        marks=(*marks, *phrases),
    )


def _common_start(a: str, b: str) -> str:
    """The beginning that two texts share, without cutting a mark in two."""
    pieces = _MARK_OR_CHARACTER.findall(a)
    return "".join(pieces[: shared_length(pieces, _MARK_OR_CHARACTER.findall(b))])


def _common_end(a: str, b: str) -> str:
    """The ending that two texts share, without cutting a mark in two."""
    pieces = _MARK_OR_CHARACTER.findall(a)
    length = shared_length(pieces[::-1], _MARK_OR_CHARACTER.findall(b)[::-1])
    return "".join(pieces[len(pieces) - length :])
