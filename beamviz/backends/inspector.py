"""What a diagnosis can learn from inside a model. A back end that cannot see the weights has no `Inspector`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from beamviz.answers.difference import Difference
from beamviz.record.description import ModelDescription
from beamviz.record.record import Prompt

# A *variant* is a copy of a model in which some differences are undone. These need no reference to say how.
FLOAT32 = Difference("model", "dtype", reference="float32", _undo={})
EAGER = Difference("model", "attention", reference="eager", _undo={})
EVAL_MODE = Difference("model", "training", reference=False, _undo={})
NO_ADAPTER = Difference("model", "adapters", reference=[], _undo={})
OWN_TOKENIZER = Difference("tokenizer", "files", _undo={})  # the one that is stored with the model


class NoVariant(ValueError):
    """A variant of this model cannot be made. The message says why."""


class RewrittenPrompt(NamedTuple):
    """The `ids` of a prompt as the tokenizer in a model's files writes it, and the text of each of those tokens."""

    ids: list[int]
    texts: list[str]
    has_other_template: bool


@dataclass(frozen=True)
class SpeechScores:
    """What a speech model makes of a clip before it writes anything.

    `no_speech` is the probability that the clip holds no speech. `languages` has the probability of each language,
    and `language_ids` its token, both by a code such as ``en``.
    """

    no_speech: float
    languages: dict[str, float]
    language_ids: dict[str, int]


class Inspector(Protocol):
    """Measures a model, and leaves it as it is."""

    @property
    def is_training(self) -> bool:
        """Whether the model is in training mode now."""
        ...

    def has_dropout(self) -> bool:
        """Whether training mode would make the model's answers random."""
        ...

    def has_adapter(self) -> bool:
        """Whether an adapter is switched on."""
        ...

    def zero_lora_matrices(self) -> int:
        """Count the ``lora_B`` matrices of the active adapters if all are zero, as before training. Else return 0."""
        ...

    def invalid_weight(self) -> str | None:
        """The name of the first weight that holds NaN or infinity."""
        ...

    def untrained_tokens(self, tokens: Collection[int]) -> list[int]:
        """List the `tokens` whose embeddings look as they do before any training."""
        ...

    def first_invalid_layer(self, prompt: Prompt, tokens: tuple[int, ...]) -> str | None:
        """Run a prompt and generated tokens, and name the first layer whose output holds NaN or infinity."""
        ...

    def speech_scores(self, prompt: Prompt) -> SpeechScores | None:
        """Measure a clip, if the model has tokens for silence and for languages."""
        ...

    def plain_log_probs(self, prompt: Sequence[int], start: Sequence[int], tokens: Sequence[int]) -> list[float]:
        """Score generated `tokens` in one pass with no cache and no padding. `start` begins a decoder of its own."""
        ...

    def differences_from_files(self, fingerprint: Any) -> list[Difference]:
        """Compare the model with the files on disk that it came from, and with a newly built one."""
        ...

    def differences_from_base(self, fingerprint: Any) -> tuple[str, list[Difference] | None] | None:
        """If the adapter names another model as its base, give that name and, if it is on disk, how it differs."""
        ...

    def differences_from(
        self, own: ModelDescription, reference: ModelDescription, other: "Inspector | None", source: str
    ) -> list[Difference]:
        """Compare the model with the one of another run. If that is still at hand, `other` is its inspector."""
        ...

    def prompt_as_in_files(self, prompt: Prompt, ids: list[int]) -> RewrittenPrompt | None:
        """Write the prompt that has these unmasked `ids` with the tokenizer of the files, if that can be done."""
        ...

    def variant(self, undone: Collection[Difference], fingerprint: Any) -> Any:
        """Make the `Backend` of a copy of the model with some differences undone, or raise `NoVariant`."""
        ...
