"""Line up the characters of a typed text with a sequence of tokens.

Many sequences of tokens spell one text, and one sequence is decoded to many texts: with or without its special tokens,
and in any Unicode form. So a text cannot be compared with an output by tokenizing it. Texts are compared here in
Unicode's decomposed form, NFD, in which every character has one spelling. All positions count characters of that form.
"""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from beamviz.record.vocabulary import Vocabulary

_REPLACEMENT = "\ufffd"  # what a tokenizer decodes the bytes of an incomplete character to


def normalize(text: str) -> str:
    """Put a text into Unicode's composed form, NFC, so that texts that look the same are equal."""
    return unicodedata.normalize("NFC", text)


def decompose(text: str) -> str:
    """Put a text into the form in which it is aligned."""
    return unicodedata.normalize("NFD", text)


def text_after(text: str, position: int) -> str:
    """Cut off the first `position` decomposed characters, and leave the rest in the form in which it was typed."""
    starts = [0, *accumulate(len(decompose(character)) for character in text)]
    return text[starts.index(position) :] if position in starts else decompose(text)[position:]


class Chunk(NamedTuple):
    """One token, or the few that together spell whole characters with their accents.

    `end` is the number of tokens up to and including these. `data` holds their bytes, and `text` is decomposed.
    """

    end: int
    data: bytes
    text: str
    is_special: bool


def chunks(vocabulary: Vocabulary, tokens: Sequence[int]) -> Iterator[Chunk]:
    """Group tokens into chunks. It is lazy, since a comparison with a long prompt mostly fails at its first word."""
    held = None
    for chunk in _whole_characters(vocabulary, tokens):
        if held and not held.is_special and chunk.text and unicodedata.combining(chunk.text[0]):
            held = Chunk(chunk.end, held.data + chunk.data, decompose(held.text + chunk.text), False)
            continue
        if held:
            yield held
        held = chunk
    if held:
        yield held


def _whole_characters(vocabulary: Vocabulary, tokens: Sequence[int]) -> Iterator[Chunk]:
    data = b""
    for end, token in enumerate(tokens, 1):
        data += vocabulary.piece(token)
        is_special = token in vocabulary.special
        if is_special or end == len(tokens) or not vocabulary.continues_character(tokens[end]):
            yield Chunk(end, data, decompose(data.decode("utf-8", "replace")), is_special)
            data = b""


@dataclass(frozen=True)
class Alignment:
    """How far a text agrees with some tokens.

    `boundaries` maps each position at which a token ends to the number of tokens that spell the text up to there.
    `is_exhausted` says that only special tokens are left after the last of those positions.
    """

    boundaries: dict[int, int]
    is_exhausted: bool

    @property
    def position(self) -> int:
        """How many characters the tokens spell."""
        return max(self.boundaries)

    @property
    def length(self) -> int:
        """How many tokens spell them."""
        return self.boundaries[self.position]


def align(text: str, output: Sequence[Chunk], *, trims: bool = False) -> Alignment:
    """Follow an output along a decomposed text for as long as they agree.

    A special token that the text does not spell is skipped. One space more or less does not count next to a special
    token or, with `trims`, at the start, since tokenizers add and drop spaces there as they decode.
    """
    alignment = _align(text, output, trims, per_byte=False)
    if _REPLACEMENT in text and any(_REPLACEMENT in chunk.text for chunk in output):
        # SentencePiece replaces every byte in a run of byte tokens if any character of the run is incomplete.
        return max(alignment, _align(text, output, trims, per_byte=True), key=lambda each: (each.position, each.length))
    return alignment


def _align(text: str, output: Sequence[Chunk], trims: bool, per_byte: bool) -> Alignment:
    boundaries, position, start = {0: 0}, 0, 0
    is_space_optional = trims
    for chunk in output:
        spellings = [chunk.text]
        if per_byte and len(chunk.data) == chunk.end - start:
            spellings.insert(0, _REPLACEMENT * len(chunk.data))
        if is_space_optional or chunk.is_special:
            spellings += [" " + chunk.text, chunk.text.removeprefix(" ")]
        start = chunk.end
        spelling = next((each for each in spellings if text.startswith(each, position)), None)
        if spelling is not None:
            position += len(spelling)
            boundaries.setdefault(position, chunk.end)
            is_space_optional = chunk.is_special
        elif not chunk.is_special:
            return Alignment(boundaries, False)
    return Alignment(boundaries, True)


def echo_end(text: str, prompt: Iterable[Chunk]) -> int | None:
    """Find where a decomposed text is done repeating a prompt. The result is None if it does not begin with it.

    Special tokens may be missing, and white space may differ as long as no two words are joined.
    """
    position = 0
    for chunk in prompt:
        if chunk.is_special:
            start = _skip_white_space(text, position)
            if text.startswith(chunk.text, start):
                position = start + len(chunk.text)
            continue
        for character in chunk.text:
            if text.startswith(character, position):
                position += 1
            elif not character.isspace():
                position = _skip_white_space(text, position) + 1
                if text[position - 1 : position] != character:
                    return None
            elif 0 < position < len(text) and text[position - 1 : position + 1].isalnum():
                return None
    return position


def _skip_white_space(text: str, position: int) -> int:
    while text[position : position + 1].isspace():
        position += 1
    return position
