"""Split a text into tokens without a tokenizer, by asking the server which tokens it finds likely at each place."""

import math
import re

from beamviz.backends.server.completion import is_whole
from beamviz.backends.server.prefixes import PrefixCache
from beamviz.record.record import Prompt
from beamviz.record.vocabulary import Ids

_WORD = re.compile(r"\s*[^\W\u2e80-\u9fff]+|\s*\S|\s+")


def split(cache: PrefixCache, prompt: Prompt, before: Ids, text: str) -> Ids:
    """Have the server split the text or, if it cannot, take the longest listed token that fits, again and again.

    Where none fits, a word stands for a token.
    """
    if text and (ids := cache.score(prompt, before, text.encode())) is not None:
        return ids
    tokens, rest = before, text.encode()
    while rest:
        token, _ = _longest_fit(cache, prompt, tokens, rest)
        if token is None:
            word = _WORD.findall(rest.decode())[0].encode()
            token = cache.vocabulary.made_up_id(word, word)
        tokens, rest = (*tokens, token), rest.removeprefix(cache.vocabulary.piece(token))
    return tokens[len(before) :]


def with_likelier_start(cache: PrefixCache, prompt: Prompt, text: str) -> str:
    """Put a space before a text that continues a prompt, unless the model is likelier to write it without one."""
    if not text[:1].strip() or prompt.messages or prompt.text[-1].isspace():
        return text
    (_, plain), (_, spaced) = (_longest_fit(cache, prompt, (), each.encode()) for each in (text, f" {text}"))
    return text if plain > spaced else f" {text}"


def _longest_fit(cache: PrefixCache, prompt: Prompt, before: Ids, text: bytes) -> tuple[int | None, float]:
    """Find the longest listed token that begins a text, and its log-probability."""
    cache.fetch([(prompt, before)])
    listed = cache.after(prompt, before).top
    pieces = {token: cache.vocabulary.piece(token) for token in listed}
    # A lone space begins every word, but tokenizers put it alone only before a digit or a rare character.
    is_word = re.match(rb" [A-Za-z]", text) is not None
    fitting = [
        token
        for token, piece in pieces.items()
        if text.startswith(piece) and is_whole(piece) and not (is_word and piece == b" ")
    ]
    if not fitting:
        return None, -math.inf
    longest = max(fitting, key=lambda token: len(pieces[token]))
    return longest, listed[longest]
