"""What beamviz asks of a server. Each kind of server has a subclass that knows its endpoints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from beamviz.backends.server.completion import Completion, Token, is_whole
from beamviz.record.record import Prompt
from beamviz.record.settings import SAMPLER_OFF


@dataclass(frozen=True, eq=False)
class Prefix:
    """A prompt and what has been written after it, as ids and as bytes."""

    prompt: Prompt
    tokens: tuple[int, ...]
    data: bytes


class ServerApi:
    """The endpoints of one served model. This base class has none, and stands for the server behind a log."""

    model: str
    #: A text that changes when the server is given another model under the same name.
    version = ""
    #: What to call the server in a message.
    kind = "a logged server"
    #: How many of the likeliest tokens a reply lists.
    top_logprobs = 20
    #: The size of the vocabulary, if the server takes and gives token ids.
    vocab_size: int | None = None
    #: The settings of `SAMPLER_OFF` that the server has.
    samplers: Sequence[str] = tuple(SAMPLER_OFF)
    #: The values of those settings, and any ``stop_strings``, where a request gives none. None if it does not tell.
    defaults: Mapping[str, Any] | None = None
    #: Whether ``top_p`` and ``min_p`` act before the temperature, where transformers applies the temperature first.
    applies_temperature_last = False
    #: Whether `render` gives the prompt, so that messages can be sent as a text or as ids.
    shows_template = False
    #: Whether the log-probabilities are the model's own at any temperature.
    gives_own_log_probs = True
    #: Whether a token that ends inside a character is given as an empty text. Other servers give EOS so.
    hides_partial_tokens = False
    #: The penalties that it may apply by default without telling, and that a request can switch off.
    hidden_penalties: Sequence[str] = ()
    #: The fields of its OpenAI endpoints that have another name than the setting in transformers.
    field_names: Mapping[str, str] = MappingProxyType({})
    #: The fields that its OpenAI endpoints accept and ignore.
    ignored_fields: frozenset[str] = frozenset()
    #: The tokens that end a text, and the texts of all special tokens, as far as the server tells them.
    end_tokens: Sequence[Token] = ()
    special_pieces: frozenset[bytes] = frozenset()

    def __init__(self, model: str) -> None:
        self.model = model

    def render(self, messages: list[dict], keywords: Mapping[str, Any]) -> str | None:
        """Apply the server's chat template. The result is None if the server does not show it."""
        return None

    def tokenize(self, text: str, *, is_prompt: bool) -> list[Token] | None:
        """Split a text as the server does. The result is None if it has no endpoint for that."""
        return None

    def detokenize(self, ids: Sequence[int]) -> str:
        """Give the text of some ids, special ones included. Only a server with a `vocab_size` is asked."""
        raise NotImplementedError

    def context(self) -> int | None:
        """How many tokens fit into the server's context, if it tells."""
        return None

    def next_token(self, prefix: Prefix, wanted: int | None = None) -> Completion:
        """Ask for one token, for the sake of its `Token.top`. A server that takes ids writes the `wanted` one."""
        raise no_server()

    def complete(self, prefix: Prefix, sampler: Mapping[str, float], seed: int | None, limit: int) -> Completion:
        """Have the server write up to `limit` tokens. A temperature of 0 asks for greedy decoding."""
        raise no_server()

    def score(self, prefix: Prefix, text: str) -> Completion | None:
        """Have the server split a text that follows a prefix, and give all its log-probabilities in one request.

        The result is None if it cannot.
        """
        return None

    def as_understood(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Rewrite a user's request to an OpenAI endpoint as this server understands it."""
        return {name: value for name, value in request.items() if name not in self.ignored_fields}

    def how_to_set(self, name: str, value: Any) -> str:
        """Tell the user how to change a setting. It is empty if a request to the OpenAI endpoints can do that."""
        return ""

    def text_of(self, prefix: Prefix) -> str:
        """Give what has been written as text, for a server that takes no ids."""
        if not is_whole(prefix.data):
            raise ValueError(
                f"Token {len(prefix.tokens)} of a text ends inside a character, and {self.kind} takes only whole "
                "characters, so it cannot go on from there. It can with num_beams=1, where it writes the whole text."
            )
        return prefix.data.decode()


def template_fields(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Turn a prompt's template keywords into the fields of a chat request."""
    others = dict(keywords)
    fields = {"tools": others.pop("tools")} if "tools" in others else {}
    for name in ("chat_template", "add_generation_prompt", "continue_final_message", "truncation", "max_length"):
        if name in others:
            raise ValueError(f"chat_template_kwargs cannot hold {name!r} for a server. Give the prompt as a text.")
    return fields | ({"chat_template_kwargs": others} if others else {})


def no_server() -> ValueError:
    """Make the error for a question about a logged run that its response cannot answer."""
    return ValueError(
        "That needs a model, and this run has only its response. Capture the call while its server runs, or pass "
        "model= to read_log: a local model or a Server."
    )
