"""The settings of a search: their values, where each value came from, and the checks that need no model."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from beamviz.text.code import Unsaved, brief, describe_code

MAX_BEAMS = 1024
MAX_SAMPLES = 4096
MAX_STEPS = 16_384
MAX_NODE_BUDGET = 1_000_000
STRATEGIES = ("beam", "stochastic", "exact")

#: The settings that beamviz implements itself, because `generate` never had them or has dropped them.
OWN = (
    "choices",
    "strategy",
    "seed",
    "fast",
    "candidates_per_beam",
    "node_budget",
    "force_words",
    "force_words_ids",
    "num_beam_groups",
    "diversity_penalty",
)
#: The settings of `generate` that act only when it samples.
WARPERS = ("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
#: The settings of a server's sampler, under their names in transformers, and the value that switches each off.
SAMPLER_OFF: dict[str, float] = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "typical_p": 1.0,
    "top_n_sigma": -1.0,
    "xtc_probability": 0.0,
    "dynatemp_range": 0.0,
    "mirostat": 0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "dry_multiplier": 0.0,
}
#: Those of them that act even when nothing is sampled.
PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty", "dry_multiplier")
#: Settings that hold Python code.
CODE = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")


@dataclass(frozen=True)
class Setting:
    """The value of one setting, and where it came from.

    `origin` is ``caller``, ``generation_config``, ``pipeline``, ``model``, ``server``, ``default`` or ``beamviz``.
    """

    value: Any
    origin: str

    @property
    def is_default(self) -> bool:
        """Whether nobody chose the value: neither the user, nor a pipeline, nor the model's config."""
        return self.origin in ("default", "beamviz")


Value = TypeVar("Value")


class _Field(Generic[Value]):
    """A setting read as a typed attribute, with the value that it has when nothing sets it."""

    def __init__(self, unset: Value) -> None:
        self._unset = unset

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, settings: "Settings", owner: type | None = None) -> Value:
        return self._unset if settings is None else settings.value(self._name, self._unset)


class Settings(Mapping[str, Setting]):
    """The effective settings of a search.

    ``settings[name]`` is a `Setting`, with a value and an origin. The settings that beamviz itself acts on can also be
    read as typed attributes, such as ``settings.num_beams``.
    """

    num_beams = _Field(1)
    num_beam_groups = _Field(1)
    diversity_penalty = _Field(0.0)
    candidates_per_beam = _Field[int | None](None)
    strategy = _Field[str | Callable[..., Any]]("beam")
    choices = _Field[Any](None)
    force_words = _Field[str | Sequence[Any]](())
    force_words_ids = _Field[Sequence[Any]](())
    do_sample = _Field(False)
    seed = _Field[int | None](None)
    temperature = _Field(1.0)
    top_k = _Field(0)
    length_penalty = _Field(1.0)
    early_stopping = _Field[bool | str](False)
    max_new_tokens = _Field[int | None](None)
    max_length = _Field[int | None](None)
    min_new_tokens = _Field(0)
    bos_token_id = _Field[int | None](None)
    pad_token_id = _Field[int | None](None)
    eos_token_id = _Field[int | Sequence[int]](())
    forced_bos_token_id = _Field[int | None](None)
    bad_words_ids = _Field[Sequence[Sequence[int]]](())
    sequence_bias = _Field[Mapping[Any, float] | Sequence[Any]](())
    stop_strings = _Field[str | Sequence[str]](())
    logits_processor = _Field[Sequence[Any]](())
    cache_implementation = _Field[str | None](None)
    fast = _Field[bool | None](None)

    def __init__(self, settings: Mapping[str, Setting]) -> None:
        self._settings = dict(settings)

    def __getitem__(self, name: str) -> Setting:
        return self._settings[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._settings)

    def __len__(self) -> int:
        return len(self._settings)

    def value(self, name: str, default: Any = None) -> Any:
        """A setting's value, or `default` if it is unset."""
        setting = self._settings.get(name)
        return default if setting is None or setting.value is None else setting.value

    @property
    def eos(self) -> tuple[int, ...]:
        """The ids that end a text."""
        return (self.eos_token_id,) if isinstance(self.eos_token_id, int) else tuple(self.eos_token_id)

    @property
    def stops(self) -> Sequence[str]:
        """The stop strings as a list, even if there is only one."""
        return [self.stop_strings] if isinstance(self.stop_strings, str) else self.stop_strings

    @property
    def limit(self) -> str:
        """The name of the setting that bounds the length."""
        return "max_length" if self.max_new_tokens is None else "max_new_tokens"

    @property
    def returns(self) -> int | None:
        """How many results the user asked for."""
        return self.chosen().get("num_return_sequences")

    @property
    def result_count(self) -> int:
        """How many texts the call returns. A beam search may have finished more, which its caller never gets."""
        return self.value("num_return_sequences", 1)

    @property
    def is_ranked_list(self) -> bool:
        """Whether the call returns several texts in the order of their scores, and not independent samples."""
        return self.result_count > 1 and not self.is_plain_sampling

    @property
    def node_budget(self) -> int:
        """How many prefixes exact search may expand. Under `choices` they are finite, so by default it takes all."""
        return self.value("node_budget", 2000 if self.choices is None else MAX_NODE_BUDGET)

    @property
    def is_plain_sampling(self) -> bool:
        """Whether each token is one draw from the model, so that a text's chance is the product of its tokens'."""
        return self.do_sample and self.num_beams == 1 and self.strategy == "beam"

    @property
    def is_greedy(self) -> bool:
        """Whether each token is the one with the best score, so that there is one text and no beams."""
        return not self.do_sample and self.num_beams == 1 and self.strategy == "beam"

    @property
    def user_rules(self) -> dict[str, Any]:
        """The user's logits processors, `prefix_allowed_tokens_fn` and `choices`, by their names as rules."""
        processors = () if isinstance(self.logits_processor, Unsaved) else self.logits_processor
        rules = {describe_code(code): code for code in processors}
        constraints = ("prefix_allowed_tokens_fn", "choices")
        return rules | {name: self.value(name) for name in constraints if self.value(name) is not None}

    @property
    def samples(self) -> int:
        """How many independent samples are drawn side by side; 1 for any other search."""
        return self.value("num_return_sequences", 1) if self.is_plain_sampling else 1

    @property
    def shows_scores(self) -> bool:
        """Whether stopping criteria get the scores, as they do in `generate` when it is asked to return them."""
        return False not in (self.chosen().get("output_scores"), self.chosen().get("return_dict_in_generate"))

    def before_stop(self, text: str) -> str:
        """Cut a text where its first stop string begins, as a server does and transformers does not."""
        for stop in self.stops:
            text = text.partition(stop)[0]
        return text

    def same_as(self, other: "Settings") -> bool:
        """Whether the values are equal, wherever they came from."""
        return self is other or all(self.value(name) == other.value(name) for name in {*self, *other})

    def chosen(self) -> dict[str, Any]:
        """What the user asked for, as opposed to what was inherited."""
        return {
            name: setting.value
            for name, setting in self.items()
            if setting.origin in ("caller", "generation_config", "pipeline")
        }

    def carried(self) -> dict[str, Any]:
        """The keywords that give these settings again: the user's, plus the width and the seed whoever set them."""
        return self.chosen() | {name: self.value(name) for name in ("num_beams", "seed") if name in self}

    @property
    def has_code(self) -> bool:
        """Whether any of the user's own processors, criteria or functions is among them."""
        return any(self.value(name) for name in CODE)

    def with_origin(self, origin: str) -> dict[str, Any]:
        """The values of the settings that have the given origin."""
        return {name: setting.value for name, setting in self.items() if setting.origin == origin}

    def __repr__(self) -> str:
        return "\n".join(f"{name} = {brief(setting.value)}  ({setting.origin})" for name, setting in self.items())


#: A test that a value must pass, and what the error message says that the value must be.
_Check = tuple[Callable[[Any], bool], str]


def _whole_number(low: int, high: float = math.inf) -> _Check:
    wanted = f"a whole number from {low}" + (f" to {high:,}" if high < math.inf else " up")
    return lambda value: type(value) is int and low <= value <= high, wanted


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _are_callables(value: object) -> bool:
    return isinstance(value, list | tuple) and all(map(callable, value))


def _are_texts(value: object) -> bool:
    texts = value if isinstance(value, list | tuple) else [value]
    return bool(texts) and all(isinstance(text, str) and text for text in texts)


_FLAG = (lambda value: isinstance(value, bool), "True or False")
_POSITIVE = (lambda value: _is_number(value) and value > 0, "a number above 0")
_FRACTION = (lambda value: _is_number(value) and 0 <= value <= 1, "a number from 0 to 1")
_CHECKS: dict[str, _Check] = {
    "num_beams": _whole_number(1, MAX_BEAMS),
    "num_return_sequences": _whole_number(1, MAX_SAMPLES),
    "num_beam_groups": _whole_number(1, MAX_BEAMS),
    "max_new_tokens": _whole_number(1, MAX_STEPS),
    "max_length": _whole_number(1),
    "min_length": _whole_number(0),
    "min_new_tokens": _whole_number(0),
    "no_repeat_ngram_size": _whole_number(0),
    "encoder_no_repeat_ngram_size": _whole_number(0),
    "top_k": _whole_number(0),
    "seed": _whole_number(0, 2**63 - 1),
    "candidates_per_beam": _whole_number(1),
    "node_budget": _whole_number(1, MAX_NODE_BUDGET),
    "length_penalty": (lambda value: _is_number(value) and abs(value) <= 8, "a number from -8 to 8"),
    "diversity_penalty": (lambda value: _is_number(value) and value >= 0, "a number from 0 up"),
    "temperature": (lambda value: _is_number(value) and value >= 0, "a number from 0 up"),
    "guidance_scale": (_is_number, "a number"),
    "repetition_penalty": _POSITIVE,
    "encoder_repetition_penalty": _POSITIVE,
    **dict.fromkeys(("top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"), _FRACTION),
    **dict.fromkeys(("do_sample", "fast", "use_cache", "renormalize_logits", "remove_invalid_values"), _FLAG),
    "early_stopping": (lambda value: isinstance(value, bool) or value == "never", 'True, False or "never"'),
    "stop_strings": (_are_texts, "a text or a list of texts, none empty"),
    "strategy": (lambda value: value in STRATEGIES or callable(value), f"one of {STRATEGIES}, or a strategy class"),
    "logits_processor": (_are_callables, "a list of logits processors"),
    "stopping_criteria": (_are_callables, "a list of stopping criteria"),
    "prefix_allowed_tokens_fn": (callable, "a function"),
}
_FLOATS = ("length_penalty", "diversity_penalty", "temperature", "repetition_penalty", "encoder_repetition_penalty")


def check_values(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse values that no model could take, and turn arrays and NumPy numbers into plain Python."""
    checked = {}
    for name, value in settings.items():
        value = value.tolist() if hasattr(value, "tolist") else value
        if value is not None and name in _CHECKS:
            is_valid, expected = _CHECKS[name]
            if not is_valid(value):
                raise ValueError(f"{name} must be {expected}, not {brief(value)}.")
        checked[name] = float(value) if name in _FLOATS and value is not None else value
    return checked
