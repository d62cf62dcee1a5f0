"""What a server has said about each prefix. All searches on one `Server` share it, so no prefix is asked for twice."""

import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from beamviz.backends.server.api import Prefix, ServerApi
from beamviz.backends.server.completion import Completion, Token, is_whole
from beamviz.backends.server.connection import Connection, ServerError
from beamviz.backends.server.vocabulary import ServedVocabulary
from beamviz.record.record import Prompt
from beamviz.record.vocabulary import Ids


@dataclass
class NextTokens:
    """The log-probabilities after one prefix: those of the `top` tokens, and of any `others` that are known.

    `was_split_otherwise` says that the server took the prefix as text, and did not split it into these tokens.
    `is_unavailable` says that it ended a text here, and cannot be asked with what probability.
    """

    top: dict[int, float] = field(default_factory=dict)
    others: dict[int, float | None] = field(default_factory=dict)
    was_split_otherwise: bool = False
    is_unavailable: bool = False


class PrefixCache:
    """Asks for the likeliest tokens after prefixes, and keeps the answers. `connection` is None for a log.

    `check_model` raises `ModelChanged` if the server has another model by now. It is called before the first request
    after `may_have_changed` is set.
    """

    def __init__(
        self,
        api: ServerApi,
        vocabulary: ServedVocabulary,
        connection: Connection | None,
        check_model: Callable[[], None] = lambda: None,
    ) -> None:
        self.may_have_changed = False
        self._check_model = check_model
        self._checking = threading.Lock()
        self.api = api
        self.vocabulary = vocabulary
        self.connection = connection
        self._known: dict[tuple[Ids, Ids], NextTokens] = {}
        self._prompt_lengths: dict[Ids, int | None] = {}
        self._completions: dict[Hashable, Completion] = {}
        self._continues_answers = False  # whether the server has been seen to go on from a begun answer

    def after(self, prompt: Prompt, tokens: Ids) -> NextTokens:
        """What is known so far. This makes no request."""
        return self._known.setdefault((prompt.start, tokens), NextTokens())

    def fetch(self, wanted: Iterable[tuple[Prompt, Ids]]) -> None:
        """Ask for those prefixes whose top tokens are not known yet, all at once."""
        missing = {}
        for prompt, tokens in wanted:
            known = self.after(prompt, tokens)
            if not known.top and not known.is_unavailable:
                missing[prompt.start, tokens] = (prompt, tokens)
        if self.connection is None or not missing:
            return
        # Where the prefixes lie along one text, the server may be able to score all of them in one request.
        parents = {(start, tokens[:-1]) for start, tokens in missing if tokens}
        for key, (prompt, tokens) in missing.items():
            if key not in parents and tokens and (prompt.start, tokens[:-1]) in missing:
                self.score(prompt, (), b"".join(map(self.vocabulary.piece, tokens)))
        left = [pair for pair in missing.values() if not self.after(*pair).top]
        self.connection.together(lambda pair: self._fetch(*pair), left)

    def score(self, prompt: Prompt, before: Ids, text: bytes) -> Ids | None:
        """Have the server split and score a text in one request, and return its ids, or None if it cannot."""
        if self.connection is None or not is_whole(text):
            return None
        completion = self.api.score(self._prefix_to_send(prompt, before), text.decode())
        return None if completion is None else self.add_text(prompt, before, completion)

    def complete(
        self, prompt: Prompt, before: Ids, sampler: Mapping[str, float], seed: int | None, limit: int
    ) -> Completion:
        """Have the server write a text after a prefix, unless it has answered that very request before."""
        key = (prompt.start, before, frozenset(sampler.items()), seed, limit)
        if key not in self._completions:
            completion = self.api.complete(self._prefix_to_send(prompt, before), sampler, seed, limit)
            if not (completion.text or completion.tokens or completion.has_ended):
                raise ServerError(f"The server wrote nothing at step {len(before) + 1}, and did not end the text.")
            self._completions[key] = completion
        return self._completions[key]

    def log_prob(self, prompt: Prompt, before: Ids, token: int) -> float | None:
        """Give a token's own log-probability, if a reply has it or the server can be made to write that token."""
        known = self.after(prompt, before)
        if token in known.top or token in known.others:
            return known.top.get(token, known.others.get(token))
        if self.api.vocab_size is None:
            self.score(prompt, before, self.vocabulary.piece(token))
        else:
            self.vocabulary.learn_ids([token])
            # llama-server reports nothing where it writes part of a character, or even fails.
            if is_whole(self.vocabulary.piece(token)):
                written = self.api.next_token(self._prefix_to_send(prompt, before), token).tokens or ()
                known.others[token] = next((each.log_prob for each in written if each.id == token), None)
        return known.others.get(token)

    def prompt_length(self, prompt: Prompt) -> int | None:
        """How many tokens the server says that it read of a prompt."""
        if prompt.start not in self._prompt_lengths and self.connection is not None:
            self._fetch(prompt, ())
        return self._prompt_lengths.get(prompt.start)

    def _prefix_to_send(self, prompt: Prompt, tokens: Ids) -> Prefix:
        """Make the prefix of a new request, whose answer must come from the same model as the earlier ones."""
        with self._checking:
            if self.may_have_changed:
                self._check_model()
                self.may_have_changed = False
        return Prefix(prompt, tokens, b"".join(map(self.vocabulary.piece, tokens)))

    def add_text(self, prompt: Prompt, before: Ids, completion: Completion) -> Ids:
        """Keep the log-probabilities along a text that the server wrote after a prefix, and return its tokens' ids."""
        self._check_length(prompt, before, completion)
        tokens = completion.tokens or ()
        if unseen := [token.id for token in tokens if token.log_prob is None and token.id is not None]:
            self.vocabulary.learn_ids(unseen)
        ids = before
        for token in tokens:
            token_id = self.vocabulary.id_of(token)
            if self.api.gives_own_log_probs and token.log_prob is not None:
                self.after(prompt, ids).others[token_id] = token.log_prob
                # A user's own request may have asked for fewer tokens than a beam search needs.
                if len(token.top) >= self.api.top_logprobs or self.connection is None:
                    self._add_top(prompt, ids, token.likeliest)
            ids = (*ids, token_id)
        return ids[len(before) :]

    def _fetch(self, prompt: Prompt, tokens: Ids) -> None:
        completion = self.api.next_token(self._prefix_to_send(prompt, tokens))
        if not completion.tokens or not completion.tokens[0].top:
            raise ServerError(f"The reply of {self.api.kind} at step {len(tokens) + 1} has no top log-probabilities.")
        self._check_length(prompt, tokens, completion)
        self._add_top(prompt, tokens, completion.tokens[0].likeliest)

    def _add_top(self, prompt: Prompt, tokens: Ids, listed: Sequence[Token]) -> None:
        known = self.after(prompt, tokens)
        if known.top:
            return
        top: dict[int, float] = {}
        for rank, token in enumerate(listed):
            if token.log_prob is not None:
                top.setdefault(self.vocabulary.id_of(token, rank), token.log_prob)
        known.top = top

    def _check_length(self, prompt: Prompt, tokens: Ids, completion: Completion) -> None:
        """Check by the server's own count that it read the prompt and then exactly these tokens."""
        if not tokens:
            self._prompt_lengths[prompt.start] = completion.prompt_length
        if not tokens or self.api.vocab_size is not None:
            return
        prompt_length = self.prompt_length(prompt)
        surplus = None
        if prompt_length is not None and completion.prompt_length is not None:
            surplus = completion.prompt_length - prompt_length - len(tokens)
        if prompt.messages and not self.api.shows_template and (surplus is None or surplus > 1):
            self._require_continuing(prompt, tokens)
        self.after(prompt, tokens).was_split_otherwise = bool(surplus)

    def _require_continuing(self, prompt: Prompt, tokens: Ids) -> None:
        """A server read more tokens than expected. It may have closed the turn, or only split the text otherwise.

        An answer that is one of its own listed tokens tells the two apart.
        """
        if self._continues_answers:
            return
        self.fetch([(prompt, ())])
        listed = [token for token in self.after(prompt, ()).top if self.vocabulary.piece(token).isalnum()]
        if not listed or tokens == (listed[0],):
            raise ValueError(
                "This server cannot be shown to go on from a begun answer: by its count of tokens, it may close that "
                "as a finished turn. Use num_beams=1 without a fork, or give the prompt as a text."
            )
        self._fetch(prompt, (listed[0],))
        self._continues_answers = True
