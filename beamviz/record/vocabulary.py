"""The bytes of each token, from which a record spells its texts without a tokenizer."""

import re
from collections.abc import Iterable, Sequence

from beamviz.text.words import decode_bytes, quote, visible, with_base

#: A sequence of token ids.
Ids = tuple[int, ...]


class Vocabulary:
    """The bytes of each token. This base class has no tokenizer, and shows a token that it does not know as its id.

    Parameters
    ----------
    pieces
        Bytes by token id.
    special
        The ids that `text` leaves out.
    trims
        Whether a space at the start of an output is an artefact of the tokenizer.
    texts
        Texts that a tokenizer decoded earlier, by their tokens. They take precedence over joining pieces.
    """

    def __init__(
        self,
        pieces: dict[int, bytes] | None = None,
        special: Iterable[int] = (),
        trims: bool = True,
        texts: dict[tuple[int, ...], str] | None = None,
    ) -> None:
        self.pieces = pieces or {}
        self.special = frozenset(special)
        self.trims = trims
        self.texts = texts or {}

    def piece(self, token: int) -> bytes:
        """A token's bytes."""
        return self.pieces.get(token, f" {token}".encode())

    def name(self, token: int) -> str:
        """The text of a single token, or its id if it is unknown."""
        return decode_bytes(self.piece(token)) if token in self.pieces else str(token)

    def label(self, token: int, before: Sequence[int] = ()) -> str:
        """The text that a figure shows for a token.

        If the token completes a UTF-8 character that the tokens `before` it began, the whole character is shown.
        """
        if self.continues_character(token):
            earlier = b"".join(map(self.piece, before[-3:])).decode("utf-8", "surrogateescape")
            if begun := re.search("[\udc80-\udcff]{1,3}$", earlier):
                whole = decode_bytes(begun[0].encode("utf-8", "surrogateescape") + self.piece(token))
                if not whole.startswith("‹"):
                    return visible(with_base(whole))
        name = self.name(token)
        return visible(with_base(name), spaces="‹" not in name) or "∅"

    def continues_character(self, token: int) -> bool:
        """Whether the token starts in the middle of a UTF-8 character."""
        return b"\x80" <= self.piece(token)[:1] <= b"\xbf"

    def spell(self, tokens: Iterable[int], *, start: bool = True) -> str:
        """The text of every token, special ones included. `start` says that they begin an output."""
        text = decode_bytes(b"".join(map(self.piece, tokens)))
        return text.removeprefix(" ") if start and self.trims else text

    def text(self, tokens: Sequence[int]) -> str:
        """An output as a user would decode it."""
        known = self.texts.get(tuple(tokens))
        return self.spell(token for token in tokens if token not in self.special) if known is None else known

    def encode(self, text: str, *, start: bool = True) -> list[int]:
        """Convert generated text into ids. `start` says that the text begins an output."""
        if not re.fullmatch(r"[\d\s,]*", text, re.ASCII):
            raise ValueError(f"There is no tokenizer to read {quote(text)}; give token ids, or pass tokenizer=.")
        return [int(word) for word in text.replace(",", " ").split()]

    def unwritable(self, text: str) -> list[str]:
        """The parts of `text` for which there is no token."""
        return []


class WordList(Vocabulary):
    """A hand-made vocabulary: token ``i`` is ``words[i]``, and spaces separate tokens."""

    def __init__(self, words: Sequence[str]) -> None:
        if not all(isinstance(word, str) for word in words) or len(set(words)) < len(words):
            raise ValueError("A list given as tokenizer must hold one distinct string per token id.")
        super().__init__({token: f" {word}".encode() for token, word in enumerate(words)})
        self.words = words
        self._ids = {word: token for token, word in enumerate(words)}

    def encode(self, text: str, *, start: bool = True) -> list[int]:
        if missing := self.unwritable(text):
            raise ValueError(f"{quote(missing[0])} is not in the word list given as tokenizer.")
        return [self._ids[word] for word in text.split()]

    def unwritable(self, text: str) -> list[str]:
        return [word for word in text.split() if word not in self._ids]
