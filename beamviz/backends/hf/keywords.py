"""Sort the keywords of `generate` into settings and inputs, and learn those that a pipeline would give it."""

import copy
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from transformers import GenerationConfig, PreTrainedModel

from beamviz.record.settings import CODE

if TYPE_CHECKING:
    from transformers import Pipeline

CONFIG_NAMES = {name for name in GenerationConfig().to_dict() if not name.startswith("_")} - {"transformers_version"}
#: Keywords that say where the output goes or how it is reported.
_REPORTING_KEYWORDS = {"streamer", "tokenizer", "assistant_tokenizer", "trust_remote_code", "logits_to_keep"}
_REPORTING_KEYWORDS |= {"return_segments", "return_token_timestamps"}
_OTHER_SETTINGS = {*CODE, "negative_prompt_ids", "negative_prompt_attention_mask", "prompt_ids"}


def config_values(config: GenerationConfig | None) -> dict[str, Any]:
    """Return the values that a generation config sets. If `config` is None, the result is empty."""
    values = {name: getattr(config, name, None) for name in sorted(CONFIG_NAMES | {"language", "task"})}
    return {name: value for name, value in values.items() if value is not None}


def split_call(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a call's keywords into the model's inputs and the settings.

    The settings include those of a ``generation_config`` among the keywords, unless another keyword overrides them.
    """
    given = {name: value for name, value in keywords.items() if name not in _REPORTING_KEYWORDS}
    settings = config_values(given.pop("generation_config", None))
    inputs = {name: value for name, value in given.items() if hasattr(value, "shape")}
    inputs = {name: value for name, value in inputs.items() if name not in CONFIG_NAMES | _OTHER_SETTINGS}
    rest = {name: value for name, value in given.items() if name not in inputs}
    return inputs, settings | {name: value for name, value in rest.items() if value is not None or name in CONFIG_NAMES}


class _GenerateCalled(Exception):
    """Carries the keywords out of the pipeline."""


class _InterceptingModel:
    """Behaves like the model, except that `generate` raises `_GenerateCalled`."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def generate(self, **keywords: Any) -> NoReturn:
        raise _GenerateCalled(keywords)


def is_pipeline(model: object) -> bool:
    """Whether an object is a pipeline. The class is matched by its module, since importing it takes a second."""
    return any(cls.__module__ == "transformers.pipelines.base" for cls in type(model).__mro__)


def intercept_generate(
    pipeline: "Pipeline", call_pipeline: Callable[["Pipeline"], None]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Find the inputs and settings that a pipeline would pass to `generate`.

    `call_pipeline` is given a copy of the pipeline and must call it. The copy stops where it would call `generate`.
    """
    probe = copy.copy(pipeline)
    probe.model = _InterceptingModel(pipeline.model)
    try:
        with torch.random.fork_rng(devices=[]):  # a data loader draws a seed
            call_pipeline(probe)
    except _GenerateCalled as called:
        return split_call(called.args[0])
    raise TypeError(f"{type(pipeline).__name__} does not generate text.")
