"""What a server wrote, in one form for all the kinds of reply."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

#: What some servers send in place of a byte that is only part of a character.
LOST_BYTE = "\ufffd".encode()


@dataclass(frozen=True)
class Token:
    """A token as a server reports it. `top` holds the likeliest tokens at its place. What is not told is None."""

    piece: bytes
    log_prob: float | None = None
    id: int | None = None
    top: tuple["Token", ...] = ()

    @property
    def likeliest(self) -> tuple["Token", ...]:
        """The part of `top` that no other token is likelier than.

        vLLM lists the token that it wrote first, however unlikely it is, in place of the last of the likeliest.
        """
        if not self.top or self.top[0] != replace(self, top=()) or self.log_prob is None:
            return self.top
        others = [each.log_prob for each in self.top[1:] if each.log_prob is not None]
        return self.top[1:] if self.log_prob < min(others, default=math.log(0.5)) else self.top


@dataclass(frozen=True)
class Completion:
    """One text that a server wrote.

    Attributes
    ----------
    tokens
        Its tokens, or None if the reply does not have them. The token that ended it may be missing.
    has_ended
        Whether it ended before the limit.
    prompt_length, length
        How many tokens the server says that it read and wrote.
    """

    text: str
    tokens: tuple[Token, ...] | None
    has_ended: bool
    prompt_length: int | None = None
    length: int | None = None


def is_whole(data: bytes) -> bool:
    """Whether some bytes are whole characters, none of which was lost."""
    return "\ufffd" not in data.decode("utf-8", "replace")


def read_token(entry: Mapping[str, Any]) -> Token:
    """Read an entry of ``logprobs``, whose form llama-server and Ollama share with OpenAI's chat endpoint."""
    piece = entry["token"].encode("utf-8", "replace") if entry.get("bytes") is None else bytes(list(entry["bytes"]))
    token_id = None if entry.get("id") is None else int(entry["id"])
    top = tuple(map(read_token, entry.get("top_logprobs") or ()))
    return Token(piece, _read_log_prob(entry["logprob"]), token_id, top)


def read_logprobs(logprobs: Mapping[str, Any] | None) -> list[Token]:
    """Read the ``logprobs`` of a choice, in the form of the chat endpoint or in the older one of completions."""
    if not logprobs:
        return []
    if logprobs.get("tokens") is None:  # model_dump() writes the fields of both forms
        return list(map(read_token, logprobs.get("content") or ()))
    tops = logprobs.get("top_logprobs") or [None] * len(logprobs["tokens"])
    tokens = []
    for text, log_prob, top in zip(logprobs["tokens"], logprobs["token_logprobs"], tops, strict=True):
        rivals = [{"token": rival, "logprob": value} for rival, value in (top or {}).items()]
        tokens.append(read_token({"token": text, "logprob": log_prob, "top_logprobs": rivals}))
    return tokens


def read_choices(reply: Mapping[str, Any]) -> list[Completion]:
    """Read a reply of ``/v1/chat/completions`` or ``/v1/completions``."""
    usage = reply.get("usage") or {}
    prompt_length, length = (usage.get(name) and int(usage[name]) for name in ("prompt_tokens", "completion_tokens"))
    completions = []
    for choice in reply["choices"]:
        text = (choice["message"].get("content") if "message" in choice else choice["text"]) or ""
        tokens = tokens_of_text(read_logprobs(choice.get("logprobs")), text)
        has_ended = choice.get("finish_reason") not in ("length", "content_filter")
        completions.append(
            Completion(text, tokens, has_ended, prompt_length, length if len(reply["choices"]) == 1 else None)
        )
    if not completions:
        raise ValueError("it has no choices")
    return completions


def tokens_of_text(tokens: Sequence[Token], text: str) -> tuple[Token, ...] | None:
    """Give lost bytes back to the tokens, from the text that they spell. Return None if they do not spell it."""
    data = text.encode("utf-8", "replace")
    restored, offset = [], 0
    for token in _with_partial_characters(tokens):
        length = len(token.piece.replace(LOST_BYTE, b"?"))
        if LOST_BYTE in token.piece and not data.startswith(token.piece, offset) and offset + length <= len(data):
            token = _with_piece(token, data[offset : offset + length])
        restored.append(token)
        offset += len(token.piece)
    # The tokens may hold more than the text does: a stop string, the token that ended it, or the model's thoughts.
    spells_the_text = bool(restored) and data.strip() in b"".join(token.piece for token in restored)
    return tuple(restored) if spells_the_text else None


def _with_partial_characters(tokens: Sequence[Token]) -> list[Token]:
    """vLLM gives a token that ends inside a character as an empty text, and the whole character to the next token.

    How the character's bytes were divided is not told, so each empty token gets one of them.
    """
    divided: list[Token] = []
    for token in tokens:
        first = len(divided)
        while first and not divided[first - 1].piece and divided[first - 1].id is None:
            first -= 1
        empty = divided[first:]
        if empty and len(empty) < len(token.piece) and not token.piece[: len(empty) + 1].isascii():
            divided[first:] = [_with_piece(each, bytes([byte])) for each, byte in zip(empty, token.piece, strict=False)]
            token = _with_piece(token, token.piece[len(empty) :])
        divided.append(token)
    return divided


def _with_piece(token: Token, piece: bytes) -> Token:
    """Give a token its true bytes, among its `top` too. Where one token's bytes were lost, an empty rival's were."""
    top = []
    for rival in token.top:
        is_itself = rival == replace(token, top=())
        top.append(replace(rival, piece=piece if is_itself else rival.piece or LOST_BYTE))
    return replace(token, piece=piece, top=tuple(top))


def _read_log_prob(value: Any) -> float | None:
    """OpenAI writes -9999 for a token that is not among its top 20, which is no measurement."""
    if value is None or value == -9999:
        return None
    if math.isnan(value) or value > 0.01:
        raise ValueError(f"{value} is not a log-probability")
    return min(float(value), 0.0)
