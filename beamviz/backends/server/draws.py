"""The texts that a server writes for a search with one beam. It writes each in one request, with its own sampler."""

import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from beamviz.backends.protocol import Draws
from beamviz.backends.server.api import no_server
from beamviz.backends.server.completion import LOST_BYTE, Completion
from beamviz.backends.server.prefixes import PrefixCache
from beamviz.backends.server.splitting import split
from beamviz.record.entries import End
from beamviz.record.record import Prompt
from beamviz.record.settings import PENALTIES, SAMPLER_OFF, Settings
from beamviz.record.vocabulary import Ids


class ServerDraws(Draws):
    """See `Draws` for its members. `ends` tells how each text that the server wrote has ended."""

    def __init__(self, cache: PrefixCache, prompt: Prompt, settings: Settings, max_steps: int) -> None:
        self._cache = cache
        self._prompt = prompt
        self._settings = settings
        self._max_steps = max_steps
        self._sampler = {name: settings.value(name, off) for name, off in SAMPLER_OFF.items() if name in settings}
        self.rules = tuple(name for name, value in self._sampler.items() if value != SAMPLER_OFF[name])
        if not settings.do_sample:
            self._sampler = {name: value for name, value in self._sampler.items() if name in PENALTIES}
            self.rules = tuple(name for name in self.rules if name in PENALTIES)
            self._sampler["temperature"] = 0
        self.knows_defaults = cache.api.defaults is not None
        self.is_plain = not self.rules and (self.knows_defaults or not settings.do_sample)
        self._next: dict[tuple[int, int, Ids], int] = {}  # by the row, the attempt and the prefix
        self.ends: dict[Ids, End] = {}

    def next_tokens(self, prefixes: Sequence[tuple[int, Ids]], attempt: int = 0) -> list[int]:
        def write(pair: tuple[int, Ids]) -> None:
            row, tokens = pair
            self._add(row, tokens, self._complete(row, tokens, attempt), attempt)

        if missing := [(row, tokens) for row, tokens in prefixes if (row, attempt, tokens) not in self._next]:
            if self._cache.connection is None:
                raise no_server()
            self._cache.connection.together(write, missing)
        return [self._next[row, attempt, tokens] for row, tokens in prefixes]

    def follow(self, row: int, completion: Completion, *, is_continued: bool) -> None:
        """Make a row write a text that the user's own request returned.

        `is_continued` says that another sample of the same reply begins with this text and is longer.
        """
        api, tokens = self._cache.api, completion.tokens or ()
        # llama-server leaves out a token that ends inside a character, and gives its bytes to the next.
        if api.vocab_size is not None and (completion.length != len(tokens) or any(each.id is None for each in tokens)):
            completion = replace(completion, tokens=None)
        is_repeatable = not self._settings.do_sample or self._settings["seed"].origin == "caller"
        if (
            is_repeatable
            and self._cache.connection
            and not (completion.tokens and len(tokens[0].top) >= api.top_logprobs)
        ):
            again = self._complete(row, (), 0)  # one request may give all that would otherwise take one for each token
            if self._tells_more(again, completion.text):
                completion = again
        self._add(row, (), completion, is_continued=is_continued)

    def _tells_more(self, again: Completion, received: str) -> bool:
        """Whether a repeat of the user's request, which has no stop strings, holds the tokens of the text received.

        A server cuts its text where a stop string begins, even inside a token. Only the repeat has that token.
        """
        if again.text.rstrip(LOST_BYTE.decode()).strip() == received.rstrip(LOST_BYTE.decode()).strip():
            return True
        token_ends = accumulate(len(token.piece) for token in again.tokens or ())
        is_same = self._settings.before_stop(again.text) == received
        return is_same and len(received.encode(errors="replace")) not in token_ends

    def has_drawn(self, tokens: Ids) -> bool:
        """Whether the server chose the last of some tokens for the first row, and no fork did."""
        return self._next.get((0, 0, tokens[:-1])) == tokens[-1]

    def _complete(self, row: int, before: Ids, attempt: int) -> Completion:
        limit = self._max_steps - len(before)
        return self._cache.complete(self._prompt, before, self._sampler, self._seed(row, attempt), limit)

    def _add(self, row: int, before: Ids, completion: Completion, attempt: int = 0, is_continued: bool = False) -> None:
        vocabulary = self._cache.vocabulary
        text = before + self._cache.add_text(self._prompt, before, completion)
        if completion.tokens is None:
            text += self._tokens_of(before, completion.text)

        if not completion.has_ended:
            if text == before:  # the cache refuses such a reply to its own request, so this one was the user's
                raise ValueError("The server reached the limit and returned no text.")
            self.ends[text] = End.LENGTH
        elif text != before and text[-1] in vocabulary.special:
            self.ends[text] = End.EOS
        elif end := self._unreported_end(text, is_needed=text == before):
            text += end
        elif is_continued:  # an end at these tokens would end the other row too
            text += self._tokens_of(text, self._likeliest_stop(text))
        else:
            self.ends[text] = End.STOP_STRING
        for length in range(len(before), len(text)):
            self._next[row, attempt if length == len(before) else 0, text[:length]] = text[length]

    def _tokens_of(self, before: Ids, text: str) -> Ids:
        if self._cache.vocabulary.has_tokenizer and text:
            return tuple(self._cache.vocabulary.encode(text, start=False))
        return split(self._cache, self._prompt, before, text)

    def _likeliest_stop(self, text: Ids) -> str:
        """Guess which stop string ended a text, from the first characters of the likeliest next tokens.

        A reply does not tell which one it was.
        """
        pieces = map(self._cache.vocabulary.name, self._cache.after(self._prompt, text).top)
        stops = self._settings.stops
        return next((stop for piece in pieces for stop in stops if stop[:1] == piece[:1]), stops[0])

    def _unreported_end(self, text: Ids, *, is_needed: bool) -> Ids:
        """Many servers leave out the token that ended a text. Find it, unless a stop string may have ended the text."""
        eos, known = self._cache.vocabulary.eos, self._cache.after(self._prompt, text)
        try:
            self._cache.fetch([(self._prompt, text)])
        except ValueError:  # the server cannot go on from a text
            known.is_unavailable = True
        listed = [token for token in known.top if token in eos]
        if self._settings.stop_strings and not is_needed and list(known.top)[:1] != listed[:1]:
            return ()
        return (listed[0] if listed else eos[0],)

    def _seed(self, row: int, attempt: int) -> int | None:
        """The first sample has the search's own seed, so a request with that seed writes the same text."""
        seed = self._settings.seed
        if seed is None or (row, attempt) == (0, 0):
            return seed
        return random.Random(f"{seed} {row} {attempt}").randrange(2**31)
