"""Find where chat messages and the parts of an attribution are in the text that a prompt's tokens spell.

Tokenizers and templates add and drop white space, so every offset here is in a text without any.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from beamviz.answers.attribution import Attribution
from beamviz.backends.chat_template import MARK


def squeezed(text: str) -> str:
    """Remove all white space."""
    return "".join(text.split())


def message_texts(message: Mapping[str, Any]) -> list[str]:
    """The text of a chat message, or that of each of its parts that has one."""
    content = message.get("content")
    if isinstance(content, list | tuple):
        return [str(part["text"]) for part in content if isinstance(part, Mapping) and "text" in part]
    return [content] if isinstance(content, str) else []


def message_spans(messages: Sequence[Mapping[str, Any]], text: str) -> list[range] | None:
    """Find the texts of the messages in a squeezed prompt. Return None if one is missing or has no certain place."""
    contents = [squeezed(each) for message in messages for each in message_texts(message)]
    contents = [content for content in contents if content]
    candidates = [_occurrences(content, text) for content in contents]
    # The places are certain if going forward from the start and going backward from the end both choose the same.
    forward: list[range] = []
    for spans in candidates:
        limit = forward[-1].stop if forward else 0
        forward += [span for span in spans if span.start >= limit][:1]
    backward: list[range] = []
    for spans in reversed(candidates):
        limit = backward[-1].start if backward else len(text)
        backward += [span for span in spans if span.stop <= limit][-1:]
    return forward if len(forward) == len(contents) and forward == backward[::-1] else None


def attribution_parts(
    attribution: Attribution, messages: Sequence[Mapping[str, Any]] | None, text: str
) -> dict[int, int] | None:
    """Map offsets in a squeezed prompt to the indices of an attribution's pieces. Return None if they do not fit."""
    pieces = list(map(squeezed, attribution.pieces))
    piece_at = [index for index, piece in enumerate(pieces) for _ in piece]
    attributed = "".join(pieces)
    if not messages:
        start = text.find(attributed)
        return None if start < 0 else dict(enumerate(piece_at, start))

    in_prompt = message_spans(messages, text)
    if in_prompt is None:
        return None
    # An attribution has each message after its role, and no template.
    in_messages: list[int] = []
    offset = 0
    for message in messages:
        offset += len(squeezed(f"{message['role']}:"))
        length = len(squeezed("".join(message_texts(message))))
        in_messages += piece_at[offset : offset + length]
        offset += length
    if offset != len(attributed):
        return None
    return dict(zip((offset for span in in_prompt for offset in span), in_messages, strict=True))


def _occurrences(content: str, text: str) -> list[range]:
    """Find every place where a message's text occurs. If some of them end a turn, return only those."""
    spans = []
    start = text.find(content)
    while start >= 0:
        spans.append(range(start, start + len(content)))
        start = text.find(content, start + 1)
    return [span for span in spans if span.stop == len(text) or MARK.match(text, span.stop)] or spans
