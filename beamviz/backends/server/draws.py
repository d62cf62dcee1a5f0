"""The texts that a server writes for a search with one beam. It writes each in one request, with its own sampler."""

import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from beamviz.backends.protocol import Draws
from beamviz.backends.server.api import no_server
from beamviz.backends.server.completion import LOST_BYTE, Completion
from beamviz.backends.server.endings import likeliest_endings
from beamviz.backends.server.prefixes import PrefixCache
from beamviz.backends.server.splitting import split
from beamviz.record.entries import End
from beamviz.record.record import Prompt
from beamviz.record.settings import PENALTIES, SAMPLER_OFF, Settings
from beamviz.record.vocabulary import Ids


class ServerDraws(Draws):
    """See `Draws` for its members. `ends` tells how each text that the server wrote has ended.

    `has_guessed_an_ending` says that a text of the user's own request may have ended otherwise.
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
            longer = [other.text for other in completions if len(other.text) > len(completion.text)]
            self._follow(row, completion, is_continued=any(text.startswith(completion.text) for text in longer))

    def _follow(self, row: int, completion: Completion, *, is_continued: bool) -> None:
        """Make one row write its text. `is_continued` says that another sample begins with that text and is longer."""
        api, tokens = self._cache.api, completion.tokens or ()
        # llama-server leaves out a token that ends inside a character, and gives its bytes to the next.
        if api.vocab_size is not None and (completion.length != len(tokens) or any(each.id is None for each in tokens)):
            completion = replace(completion, tokens=None)
        may_have_stopped = completion.has_ended and bool(self._settings.stops)
        is_repeatable = not self._settings.do_sample or self._settings["seed"].origin == "caller"
        if (
            is_repeatable
            and self._cache.connection
            and not (completion.tokens and len(tokens[0].top) >= api.top_logprobs)
        ):
            again = self._complete(row, (), 0)  # one request may give all that would otherwise take one for each token
            if self._tells_more(again, completion.text):
                completion, may_have_stopped = again, False
        text = self._read((), completion)
        if may_have_stopped and self._cache.vocabulary.special.isdisjoint(text[-1:]):
            text = self._with_likeliest_ending(text, len(completion.tokens or ()), is_continued)
        else:
            text = self._with_end((), text, completion)
        self._keep(row, (), text, 0)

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

    def _read(self, before: Ids, completion: Completion) -> Ids:
        """Give the tokens of a text that the server wrote, after those that it went on from."""
        text = before + self._cache.add_text(self._prompt, before, completion)
        return text + self._tokens_of(before, completion.text) if completion.tokens is None else text

    def _keep(self, row: int, before: Ids, text: Ids, attempt: int) -> None:
        for length in range(len(before), len(text)):
            self._next[row, attempt if length == len(before) else 0, text[:length]] = text[length]

    def _with_end(self, before: Ids, text: Ids, completion: Completion) -> Ids:
        """Note how a text ended that no stop string can have ended, and add its end token if the server left it out."""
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

    def _with_likeliest_ending(self, text: Ids, told: int, is_continued: bool) -> Ids:
        """End a text that either a stop string or an end token has ended. The server reported `told` of its tokens."""
        vocabulary, stops = self._cache.vocabulary, self._settings.stops
        if any(stop in vocabulary.text(text) for stop in stops):
            return text
        # An end at these tokens would leave no step, or would end the other row too.
        needs_more_tokens = not text or is_continued

        def as_shown(ending: Ids) -> Ids:
            stop_begins_a_token = ending[: len(text)] == text and ending[-1] not in vocabulary.eos
            return text if stop_begins_a_token and not needs_more_tokens else ending

        endings = list(map(as_shown, likeliest_endings(text, told, stops, vocabulary.eos, vocabulary, self._top_after)))
        if not endings or (self._settings.do_sample and len(set(endings)) > 1):
            self.has_guessed_an_ending = True
        shown = endings[0] if endings else as_shown(text + self._tokens_of(text, stops[0]))
        if shown == text:
            self.ends[text] = End.STOP_STRING
        return shown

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
