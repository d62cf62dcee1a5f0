"""The texts that a server writes for a search with one beam. It writes each in one request, with its own sampler."""

import random
from collections.abc import Sequence
from dataclasses import replace

from beamviz.backends.protocol import Draws
from beamviz.backends.server.api import no_server
from beamviz.backends.server.completion import LOST_BYTE, Completion, Token
from beamviz.backends.server.endings import likeliest_endings
from beamviz.backends.server.prefixes import PrefixCache
from beamviz.backends.server.splitting import split
from beamviz.record.entries import End
from beamviz.record.record import Prompt
from beamviz.record.settings import PENALTIES, SAMPLER_OFF, Settings
from beamviz.record.vocabulary import Ids


class ServerDraws(Draws):
    """See `Draws` for its members. `ends` has the texts that the server ended at a limit or with a special token.

    `has_guessed_an_ending` says that the ending shown for a reply to the user's own request is a guess.
    """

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
        self.has_guessed_an_ending = False

    def next_tokens(self, prefixes: Sequence[tuple[int, Ids]], attempt: int = 0) -> list[int]:
        def write(pair: tuple[int, Ids]) -> None:
            row, tokens = pair
            completion = self._complete(row, tokens, attempt)
            self._keep(row, tokens, self._with_end(tokens, self._read(tokens, completion), completion), attempt)

        if missing := [(row, tokens) for row, tokens in prefixes if (row, attempt, tokens) not in self._next]:
            if self._cache.connection is None:
                raise no_server()
            self._cache.connection.together(write, missing)
        return [self._next[row, attempt, tokens] for row, tokens in prefixes]

    def follow(self, completions: Sequence[Completion]) -> None:
        """Make the rows write the texts that the user's own request returned."""
        for row, completion in enumerate(completions):
            self._follow(row, completion)

    def _follow(self, row: int, completion: Completion) -> None:
        api, tokens = self._cache.api, completion.tokens or ()
        # llama-server leaves out a token that ends inside a character, and gives its bytes to the next.
        if api.vocab_size is not None and (completion.length != len(tokens) or any(each.id is None for each in tokens)):
            completion = replace(completion, tokens=None)
        elif api.vocab_size is not None and self._settings.stops:
            # A stream holds back text that may begin a stop string, and reports it as part of a later token.
            completion = replace(completion, tokens=tuple(Token(b"", id=each.id) for each in tokens))
        may_have_stopped = completion.has_ended and bool(self._settings.stops)
        is_repeatable = not self._settings.do_sample or self._settings["seed"].origin == "caller"
        if (
            is_repeatable
            and self._cache.connection
            and not (completion.tokens and len(tokens[0].top) >= api.top_logprobs)
        ):
            # One request may give all that would otherwise take one for each token, and the stop string's tokens too.
            again = self._complete(row, (), 0)
            if _comparable(self._settings.before_stop(again.text)) == _comparable(completion.text):
                completion, may_have_stopped = again, False
        text = self._read((), completion)
        if may_have_stopped and self._cache.vocabulary.special.isdisjoint(text[-1:]):
            text = self._with_likeliest_ending(text, completion)
        else:
            text = self._with_end((), text, completion)
        self._keep(row, (), text, 0)

    def has_drawn(self, tokens: Ids) -> bool:
        """Whether the server chose the last of some tokens for the first row, and no fork did."""
        return self._next.get((0, 0, tokens[:-1])) == tokens[-1]

    def _complete(self, row: int, before: Ids, attempt: int) -> Completion:
        limit = self._max_steps - len(before)
        return self._cache.complete(self._prompt, before, self._sampler, self._seed(row, attempt), limit)

    def _read(self, before: Ids, completion: Completion) -> Ids:
        """Give the tokens of a text that the server wrote, after those that it went on from."""
        text = before + self._cache.add_text(self._prompt, before, completion)
        return text + self._tokens_of(before, completion.text) if completion.tokens is None else text

    def _keep(self, row: int, before: Ids, text: Ids, attempt: int) -> None:
        for length in range(len(before), len(text)):
            self._next[row, attempt if length == len(before) else 0, text[:length]] = text[length]

    def _with_end(self, before: Ids, text: Ids, completion: Completion) -> Ids:
        """End a text at the limit or with an end token, which is added if the server left it out."""
        vocabulary = self._cache.vocabulary
        if not completion.has_ended:
            if text == before:  # the cache refuses such a reply to its own request, so this one was the user's
                raise ValueError("The server reached the limit and returned no text.")
            self.ends[text] = End.LENGTH
        elif text != before and text[-1] in vocabulary.special:
            self.ends[text] = End.EOS
        else:
            text += (next((token for token in self._top_after(text) if token in vocabulary.eos), vocabulary.eos[0]),)
        return text

    def _with_likeliest_ending(self, text: Ids, completion: Completion) -> Ids:
        """End a text that either a stop string or an end token has ended."""
        vocabulary, stops = self._cache.vocabulary, self._settings.stops
        if any(stop in vocabulary.text(text) for stop in stops):
            return text
        told = len(completion.tokens or ())
        endings = likeliest_endings(text, told, stops, vocabulary.eos, vocabulary, self._top_after)
        if not endings or (self._settings.do_sample and len(endings) > 1):
            self.has_guessed_an_ending = True
        return endings[0] if endings else self._with_end((), text, completion)

    def _tokens_of(self, before: Ids, text: str) -> Ids:
        if self._cache.vocabulary.has_tokenizer and text:
            return tuple(self._cache.vocabulary.encode(text, start=False))
        return split(self._cache, self._prompt, before, text)

    def _top_after(self, text: Ids) -> dict[int, float]:
        known = self._cache.after(self._prompt, text)
        try:
            self._cache.fetch([(self._prompt, text)])
        except ValueError:  # the server cannot go on from a text
            known.is_unavailable = True
        return known.top

    def _seed(self, row: int, attempt: int) -> int | None:
        """The first sample has the search's own seed, so a request with that seed writes the same text."""
        seed = self._settings.seed
        if seed is None or (row, attempt) == (0, 0):
            return seed
        return random.Random(f"{seed} {row} {attempt}").randrange(2**31)


def _comparable(text: str) -> str:
    """Leave out what two replies with the same tokens may differ in: outer white space, and half a last character."""
    return text.rstrip(LOST_BYTE.decode()).strip()
