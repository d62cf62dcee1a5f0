"""Name a token in a sentence, even if it holds only some of a character's bytes."""

from collections.abc import Sequence

from beamviz.record.characters import unfinished_bytes
from beamviz.record.record import Record
from beamviz.search.phrases import token_words
from beamviz.text.words import decode_bytes, quote, with_base

_MOST_MISSING_BYTES = 3  # a UTF-8 character has up to four


def token_at(record: Record, text: Sequence[int], step: int | None = None) -> str:
    """Name the token that `text` has at `step`, which counts from 1. The default is its last token.

    A token that leaves a character unfinished is named after that character, if the text goes on to finish it. A text
    that stops at `step` is taken to go on as the search's output does, if that starts with it.
    """
    written = tuple(text[:step])
    vocabulary, context = record.vocabulary, record.prompt.start + written
    begun = unfinished_bytes(vocabulary, context)
    if not begun:
        return token_words(record, written)

    if len(text) == len(written) and record.winner[: len(written)] == written:
        text = record.winner
    data = vocabulary.piece(written[-1])
    if vocabulary.continues_character(written[-1]):
        data = unfinished_bytes(vocabulary, context[:-1]) + data
    following = b"".join(map(vocabulary.piece, text[len(written) :][:_MOST_MISSING_BYTES]))
    character = (begun + following).decode("utf-8", "replace")[0]
    if character != "\N{REPLACEMENT CHARACTER}":
        return f"the start of {quote(with_base(decode_bytes(data.removesuffix(begun)) + character))}"
    if data == begun:
        return f"a character that starts with {begun.hex(' ').upper()}"
    return quote(decode_bytes(data))
