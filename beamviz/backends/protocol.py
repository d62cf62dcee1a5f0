"""The boundary around a model. Searches and analyses know the types in this module, and no concrete back end.

A `Backend` is one model with its tokenizer. It opens a `Session` for each prompt and set of settings, whose `Runner`
answers requests for logits. A new back end subclasses all three, and `backends.loading` learns to choose it. Only the
methods whose body is ``...`` have to be written.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from beamviz.backends.chat_template import ChatTemplate
from beamviz.backends.inspector import Inspector
from beamviz.backends.requests import LogitsCache, Request
from beamviz.backends.user_call import Generated, PromptInput, UserCall
from beamviz.processors.chain import ProcessorSetup
from beamviz.processors.choices import Choices
from beamviz.record.description import ModelDescription
from beamviz.record.record import CapturedOutput, Execution, Prompt
from beamviz.record.settings import Settings
from beamviz.record.step import Hypothesis
from beamviz.record.vocabulary import Vocabulary
from beamviz.text.code import as_keywords

#: The logits that answer one request. Calling it gives them, or raises the error that the request met. A batch's
#: answers are read one at a time, so that they need not all be in memory together.
LazyLogits = Callable[[], Tensor]


class ModelChanged(ValueError):
    """The model is no longer the one that the search began with."""


@dataclass(frozen=True)
class Capabilities:
    """What a back end can do.

    Attributes
    ----------
    top_logprobs
        None if the back end gives logits for the whole vocabulary. Otherwise it gives the log-probabilities of only
        this many of the likeliest tokens, and -inf for the others. Those are unknown and not impossible: each is at
        most as likely as the least likely token that was given. Such rows are never normalized again.
    is_encoder_decoder
        Whether an output is a text of its own, and not a continuation of the prompt.
    is_audio
        Whether the model takes audio in place of a text prompt.
    returns_n_best
        Whether the model's own `generate` returns the n best texts when it is asked for n. Whisper's does not.
    is_recurrent
        Whether some of the model's layers keep a recurrent state in place of keys and values.
    has_tokenizer
        Whether the vocabulary can encode any text. If not, texts are read with `Session.split`.
    can_run
        Whether there is a model to run. A logged reply has only the scores that it holds.
    shows_template
        Whether the text of a chat prompt is what the model is given. Many servers do not tell that text.
    ignored_fields
        The fields of a captured request that its server accepted and ignored.
    """

    top_logprobs: int | None = None
    is_encoder_decoder: bool = False
    is_audio: bool = False
    returns_n_best: bool = True
    is_recurrent: bool = False
    has_tokenizer: bool = True
    can_run: bool = True
    shows_template: bool = True
    ignored_fields: tuple[str, ...] = ()


@dataclass(frozen=True)
class SpecialIds:
    """What a tokenizer says of its special tokens. A call's settings may name other ids for BOS, EOS and padding.

    Attributes
    ----------
    unknown
        Its ``unk_token_id``. It is None where that id also stands for BOS or EOS, as in GPT-2.
    added
        The ids of all the tokens that were added to its learned vocabulary.
    added_before, added_after
        What it puts around every text.
    max_length
        The length to which ``truncation=True`` cuts a text.
    size
        How many tokens it has. A model may have rows for more.
    """

    bos: int | None
    eos: int | None
    pad: int | None
    unknown: int | None
    added: frozenset[int]
    added_before: tuple[int, ...]
    added_after: tuple[int, ...]
    max_length: int
    size: int


@dataclass(frozen=True, eq=False)
class SearchSetup:
    """What `generate` would start its decoding loop with.

    Attributes
    ----------
    prompt
        The prompt, with its `start` filled in: the ids that the generated tokens follow.
    processors
        The logits processors and stopping criteria.
    max_steps
        How many tokens the length limit allows.
    eos, pad
        The ids that end a text, and the id that pads a finished one.
    context
        How many tokens the decoder can hold, if it has a limit.
    sorts_draws
        Whether beam sampling ranks its draws by score, and not in the order drawn.
    """

    prompt: Prompt
    processors: ProcessorSetup
    max_steps: int
    eos: tuple[int, ...]
    pad: int | None
    vocab_size: int
    context: int | None
    sorts_draws: bool


@dataclass(frozen=True)
class ServedPrompt:
    """A prompt as a server read it. What the server does not tell is None.

    Attributes
    ----------
    text, ids
        The prompt after the server's chat template, and its tokens.
    length, context
        How many tokens the server says that it read, and how many it has room for.
    dropped_messages
        How many of the first messages are missing from `text`.
    applies_temperature_last
        Whether its sampler applies ``top_p`` and ``min_p`` before the temperature.
    """

    text: str | None
    ids: tuple[int, ...] | None
    length: int | None
    context: int | None
    dropped_messages: int
    applies_temperature_last: bool

    @property
    def is_cut(self) -> bool:
        """Whether the prompt filled the whole context. A server that answers all the same has cut it."""
        return self.length is not None and self.context is not None and self.length >= self.context

    def is_filled_by(self, written: int) -> bool:
        """Whether a text of so many tokens takes up exactly the room that the prompt leaves."""
        return self.length is not None and self.length + written == self.context


class Draws(Protocol):
    """Chooses the tokens of a search with one beam, as a server does with a sampler that beamviz cannot look into."""

    #: The settings that the sampler applies. The scores on record stay the model's own.
    rules: tuple[str, ...]
    #: Whether the sampler is known to apply no rules, so that it chooses by the model's own probabilities.
    is_plain: bool
    #: Whether the sampler's defaults are known, so that a setting which is not listed is known to be off.
    knows_defaults: bool

    def next_tokens(self, prefixes: Sequence[tuple[int, tuple[int, ...]]], attempt: int = 0) -> list[int]:
        """Choose a token for each pair of a row and its generated tokens. Another `attempt` draws anew."""
        ...


class Fingerprint(Protocol):
    """Notices that the user has changed a model, so that a search never mixes the answers of two models."""

    #: The model, the function or the server that it watches.
    source: object

    def expire(self, *, thorough: bool = True) -> None:
        """Note that the user's code has run, so that the model is checked before it is next used."""
        ...

    def confirm(self, *, last: bool = False) -> None:
        """Raise `ModelChanged` if a check is pending and finds a change. `last` marks a search's last step."""
        ...

    def change(self, thorough: bool = True) -> str | None:
        """Check the model now, and say in words what has changed, if anything."""
        ...

    def share_check_with(self, other: "Fingerprint") -> bool:
        """If `other` is of the same model in the same state, spare it the check that this one has just passed."""
        ...


class Runner(Protocol):
    """Computes logits for one prompt, and holds its cache.

    Requests come in any order, since a search is rewound, forked and interrupted. A runner must therefore find what it
    has cached through `Request.paths`, and rebuild it from `Request.ids` when it is not there.
    """

    def next_logits(self, request: Request) -> Tensor:
        """``[keys, vocab]``: the logits after each of the prefixes in `Request.keys`."""
        ...

    def hidden_states(self, request: Request) -> Tensor:
        """``[n, hidden]``: what the output layer is given after each prefix. The prefixes must be distinct."""
        raise ValueError("This model has no hidden states; look-alike beams need a transformers model.")

    def can_answer(self, request: Request) -> bool:
        """Return False if the earlier steps must first be run again, in order, to get `generate`'s own numbers."""
        return True

    def batch_key(self, request: Request) -> Hashable | None:
        """Requests with equal keys go to `run_batch` together. A request whose key is None is answered alone."""
        return None

    def run_batch(self, batch: Sequence[tuple[Self, Request]]) -> Sequence[LazyLogits]:
        """Answer the requests of several runners of this class, in as few calls to the model as possible."""
        return [partial(runner.next_logits, request) for runner, request in batch]

    def prefix_scope(self) -> Hashable | None:
        """Runners with equal scopes give the same logits for a prefix, so one's answer can serve the others.

        It is None where the logits depend on the other rows of the request, or where no step may be skipped.
        """
        return None

    def release(self) -> None:
        """Free the cache. The runner still works afterwards."""


class Session(Protocol):
    """A model that has been made ready for one prompt and one set of settings."""

    backend: "Backend"
    setup: SearchSetup
    execution: Execution
    fingerprint: Fingerprint
    #: Where ids and logits live.
    device: torch.device
    #: A model that has no cache of its own, such as a function, keeps all its answers here.
    logits_cache: LogitsCache | None
    #: A server's sampler, if it chooses the tokens in place of the strategy.
    draws: Draws | None = None

    @property
    def runner(self) -> Runner:
        """What answers this session's requests."""
        ...

    def log_prob_beyond_top(self, before: tuple[int, ...], token: int) -> float | None:
        """Give the log-probability of a token that `Capabilities.top_logprobs` leaves out, if it can be had."""
        return None

    def split(self, before: tuple[int, ...], text: str, *, may_add_space: bool = False) -> tuple[int, ...]:
        """Split a text that follows the generated tokens `before`. A back end with no tokenizer overrides this."""
        return tuple(self.backend.vocabulary.encode(text, start=not before))

    def served_prompt(self) -> ServedPrompt | None:
        """Tell what a server made of the prompt. It is None for a model that runs in this process."""
        return None

    def fastest(self) -> "Session":
        """Give the fastest session for the same search, even if its rounding can change the text.

        Experiments and known texts use it, and its forks are as fast. If there is no faster one, it is this session.
        """
        return self

    def memory_share(self, request: Request) -> float:
        """Estimate how much of the memory for concurrent searches this one takes, where 1 is all of it."""
        return 0.0

    def release(self) -> None:
        """Free all that the session has cached. It still works afterwards."""

    def notices(self) -> list[str]:
        """Sentences about the prompt or the model that the user should read before the first step."""
        return []

    def result_notice(self, best: Hypothesis) -> str | None:
        """A sentence that the user should read about a search that returned `best`."""
        return None

    def describe(self) -> ModelDescription | None:
        """Describe the model as it was when the search began. A function or a server has no description."""
        return None

    def generate(self, call: UserCall, settings: Settings, captured: CapturedOutput | None) -> Generated:
        """Make the user's call without beamviz, as `Search.verify` needs. Any failure becomes a `ValueError`."""
        raise ValueError(f"{self.backend.name} has no generate method to verify against.")


class ModelCall(NamedTuple):
    """A request, and the session that is to answer it."""

    session: Session
    request: Request

    def alone(self) -> Tensor:
        """Answer the request outside any batch."""
        self.session.fingerprint.confirm()
        return self.session.runner.next_logits(self.request)


class Backend(Protocol):
    """A model with its tokenizer. It is the only way from a search or an analysis to a model."""

    name: str
    vocabulary: Vocabulary
    capabilities: Capabilities

    @property
    def special_ids(self) -> SpecialIds | None:
        """The tokenizer's special tokens. It is None if a list of words or bare ids stand in for a tokenizer."""
        return None

    @property
    def chat_template(self) -> ChatTemplate | None:
        """What the chat template puts around a turn, if there is a template."""
        return None

    @property
    def inspector(self) -> Inspector | None:
        """The object that measures and copies the model for a diagnosis. It is None if the weights cannot be read."""
        return None

    def resolve_settings(self, keywords: Mapping[str, Any]) -> Settings:
        """Layer `generate`'s keywords over the model's defaults, and refuse by name what cannot be honoured."""
        ...

    def read_choices(self, choices: Any) -> Choices:
        """Turn the texts or ids that the user gave as ``choices`` into `Choices` for this model."""
        raise ValueError("choices is not supported on a server, which lists too few tokens to follow them.")

    def change_settings(self, settings: Settings, changes: Mapping[str, Any], prompt: Prompt) -> Settings:
        """Apply a fork's keywords to the settings of a search of `prompt`. The rest keep their values and origins."""
        ...

    def read_prompt(self, given: PromptInput, settings: Settings) -> Prompt:
        """Tokenize and check what the user gave as a prompt."""
        ...

    def take_fingerprint(self) -> Fingerprint:
        """Record the model's state. Searches may share the result if none of the user's code runs between them."""
        ...

    def open(self, prompt: Prompt, settings: Settings, fingerprint: Fingerprint, parent: Session | None) -> Session:
        """Make a session. A fork passes its `parent`, so that the two can share a cache."""
        ...

    def align_wanted(self, text: str, tokens: tuple[int, ...], best: Hypothesis) -> tuple[int, ...]:
        """Give a wanted text's tokens the form of outputs such as `best`, as by adding Whisper's timestamps."""
        return tokens

    def as_typed(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Translate keywords of `generate` to those of the client that made the call, as advice must."""
        return dict(settings)

    def advice(self, settings: Mapping[str, Any]) -> str:
        """Tell the user how to make the call with some keywords of `generate` changed."""
        return f"Pass {as_keywords(self.as_typed(settings))}."

    def identity(self) -> dict[str, str]:
        """The model's ``dtype`` and a hash of its ``weights``, by which a resumed audit knows it again."""
        ...
