"""Let `generate` prepare a search, and take over just before its first step.

`generate` accepts a function to run in place of its decoding loop, as ``custom_generate``. The one passed here raises
an exception that carries its arguments. That gives beamviz the very inputs, logits processors and stopping criteria
that `generate` would have used, for any architecture.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    GenerationMixin,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteriaList,
    StopStringCriteria,
)
from transformers.modeling_outputs import BaseModelOutput

from beamviz.backends.hf.adapters import TEMPORARY_HOOKS, foreign_hooks, refuse_temporary_hooks
from beamviz.backends.hf.compat import SORTS_DRAWS
from beamviz.backends.hf.inputs import modality_of
from beamviz.backends.hf.inputs.arrays import as_tensors
from beamviz.backends.hf.loaded_model import LoadedModel
from beamviz.backends.hf.model_kwargs import first_row
from beamviz.backends.hf.processor_names import AllowedTokensProxy, name_processors
from beamviz.backends.hf.resolve import generate_keywords
from beamviz.backends.not_captured import not_captured
from beamviz.backends.protocol import SearchSetup
from beamviz.processors.chain import ProcessorSetup
from beamviz.processors.criteria import Criterion
from beamviz.record.record import Prompt
from beamviz.record.settings import MAX_STEPS, Settings
from beamviz.store.modes import no_gradients

_ID_SETTINGS = (
    "eos_token_id",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "decoder_start_token_id",
    "bad_words_ids",
    "force_words_ids",
    "suppress_tokens",
    "begin_suppress_tokens",
    "prompt_ids",
    "negative_prompt_ids",
)

_locks: "weakref.WeakKeyDictionary[PreTrainedModel, threading.RLock]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class PreparedCall(SearchSetup):
    """A `SearchSetup`, with what a runner needs to call the model as `generate` would.

    Attributes
    ----------
    model
        The model that `generate`'s loop runs, inside any wrapper.
    prepare_inputs
        Its ``prepare_inputs_for_generation``, or the one that a PEFT wrapper puts in its place.
    model_kwargs
        The model's inputs other than the ids, for one row.
    first_batch_id
        The batch id under which ``prefix_allowed_tokens_fn`` knows this prompt.
    defers_encoder
        Whether the encoder's output in `model_kwargs` is empty, so that the runner must compute it.
    has_beams
        Whether `generate` would reorder the rows of the cache.
    """

    model: PreTrainedModel
    device: torch.device
    prepare_inputs: Callable[..., dict[str, Any]]
    model_kwargs: dict[str, Any]
    first_batch_id: int
    defers_encoder: bool = False
    has_beams: bool = False


class _LoopReached(Exception):
    """Carries the arguments of the decoding loop out of `generate`.

    They are raised and not returned, because Whisper would post-process anything that was returned.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        ids: Tensor,
        processors: LogitsProcessorList,
        criteria: StoppingCriteriaList,
        config: GenerationConfig,
        model_kwargs: dict[str, Any],
    ) -> None:
        self.model = model
        self.ids = ids
        self.processors = processors
        self.criteria = criteria
        self.config = config
        self.model_kwargs = model_kwargs
        self.prepare_inputs = model.prepare_inputs_for_generation  # PEFT replaces this method during the call only
        self.hooks = foreign_hooks(model)


def _interrupt(
    model: PreTrainedModel,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    **model_kwargs: Any,
) -> NoReturn:
    raise _LoopReached(model, input_ids, logits_processor, stopping_criteria, generation_config, model_kwargs)


def _run_to_the_loop(loaded: LoadedModel, model: PreTrainedModel, keywords: dict[str, Any]) -> _LoopReached:
    refuse_temporary_hooks(model)
    hooks_before = len(foreign_hooks(model))
    try:
        with internal_call(loaded):
            model.generate(custom_generate=_interrupt, **keywords)
    except _LoopReached as start:
        if len(start.hooks) > hooks_before:
            raise ValueError(f"{type(model).__name__} is not supported: {TEMPORARY_HOOKS}") from None
        return start.with_traceback(None)
    raise ValueError(f"{type(model).__name__}.generate ignores custom_generate, so it cannot be stepped.")


def call_keywords(loaded: LoadedModel, model: PreTrainedModel, prompt: Prompt, settings: Settings) -> dict[str, Any]:
    """Build all the keywords that `model.generate` needs for this search, including the prompt's tensors."""
    keywords = generate_keywords(settings)
    criteria = list(keywords.get("stopping_criteria", []))
    if stop_strings := settings.stop_strings:
        if loaded.tokenizer is None:
            raise ValueError("stop_strings needs a transformers tokenizer; pass tokenizer=, or use eos_token_id.")
        criteria.append(StopStringCriteria(loaded.tokenizer, stop_strings))
        keywords["stop_strings"] = None
    keywords["stopping_criteria"] = StoppingCriteriaList(criteria)
    keywords["logits_processor"] = LogitsProcessorList(keywords.get("logits_processor", []))
    # An inherited value must not bring in remote code, or a cache that is stored on the model.
    overrides = {
        "cache_implementation": None,
        "force_words_ids": None,
        "num_beam_groups": 1,
        "num_return_sequences": settings.samples,
    }
    keywords |= {name: value for name, value in overrides.items() if name in settings}
    modality = modality_of(loaded)
    keywords |= modality.limit_keywords(settings)
    limit = settings.get("max_new_tokens")
    if limit and limit.origin == "default":  # generate warns unless its default is passed explicitly
        context = context_length(model)
        room = limit.value if context is None else context - _start_length(prompt)
        keywords["max_new_tokens"] = min(limit.value, room)
    keywords = modality.with_tensor_settings(keywords, loaded.device)
    return keywords | as_tensors(prompt.inputs, model.dtype, loaded.device)


@no_gradients
def prepare(loaded: LoadedModel, prompt: Prompt, settings: Settings, *, defer_encoder: bool = False) -> PreparedCall:
    """Run `generate` up to its decoding loop, and return what the loop would have been given.

    The only part of the model that this runs is the encoder, if there is one. With `defer_encoder`, `generate` is given
    an empty encoder output, and the runner must compute the real one.
    """
    model = loaded.model
    head = model.get_output_embeddings()
    vocab_size = getattr(head, "out_features", None) or model.config.get_text_config(decoder=True).vocab_size
    _check_token_ids(settings, vocab_size)
    _check_lengths(model, prompt, settings)
    keywords = call_keywords(loaded, model, prompt, settings)
    if defer_encoder:
        empty = torch.zeros((*prompt.inputs["input_ids"].shape, 0), device=loaded.device)
        keywords["encoder_outputs"] = BaseModelOutput(last_hidden_state=empty)
    proxy = AllowedTokensProxy()
    if keywords.get("prefix_allowed_tokens_fn") or settings.choices is not None:
        keywords["prefix_allowed_tokens_fn"] = proxy
    start = _run_to_the_loop(loaded, model, keywords)
    ids, config, criteria = start.ids, start.config, start.criteria
    model_kwargs = first_row(start.model_kwargs, len(ids))
    if model_kwargs is None:  # the inputs of one row cannot be sliced out, so prepare again with a single row
        alone = _run_to_the_loop(loaded, model, keywords | {"num_beams": 1, "num_return_sequences": 1})
        model_kwargs = first_row(alone.model_kwargs, 1) or {}

    if prompt.captured and prompt.captured.sequences[0, : ids.shape[1]].tolist() != ids[0].tolist():
        raise ValueError("The call's output does not begin with its prompt, so its steps cannot be followed.")
    requested = generate_keywords(settings)
    for name in ("num_beams", "do_sample"):
        if name in requested and getattr(config, name) != requested[name]:
            raise ValueError(
                f"{type(model).__name__}.generate overrides {name}={requested[name]}. "
                "Whisper samples only with num_beams=1, do_sample=True and a temperature."
            )
    eos = () if config.eos_token_id is None else tuple(np.ravel(config.eos_token_id).tolist())
    max_steps = (criteria.max_length or config.max_length) - ids.shape[1]
    choices = None
    if settings.choices is not None:
        opening = int(settings.forced_bos_token_id is not None and ids.shape[1] == 1)  # such as BART's <s>
        limit = f"{settings.limit}={settings.value(settings.limit)}"
        choices = settings.choices.for_search(ids.shape[1] + opening, max_steps - opening, limit, eos, vocab_size)
    batch_index = prompt.captured.row if prompt.captured else 0
    processors = name_processors(start.processors, settings, proxy, batch_index, ids.shape[1], choices)
    return PreparedCall(
        model=start.model,
        device=loaded.device,
        prepare_inputs=start.prepare_inputs,
        prompt=replace(prompt, start=tuple(ids[0].tolist())),
        processors=ProcessorSetup(processors, list(map(Criterion.of, criteria)), ids.shape[1], settings.shows_scores),
        first_batch_id=proxy.first_id,
        model_kwargs=model_kwargs,
        max_steps=max_steps,
        eos=eos,
        pad=next(iter(eos), None) if config.pad_token_id is None else config.pad_token_id,
        vocab_size=vocab_size,
        context=context_length(start.model),
        sorts_draws=SORTS_DRAWS,
        defers_encoder=defer_encoder,
        has_beams=settings.num_beams > 1,
    )


def can_defer_encoder(loaded: LoadedModel, prompt: Prompt) -> bool:
    """Whether `generate` does no more with the encoder than to call it on ids, so that a runner can do that too."""
    if not prompt.encoder_decoder or prompt.inputs.keys() - {"attention_mask", "decoder_input_ids"} != {"input_ids"}:
        return False
    return getattr(type(loaded.model), "generate", None) is GenerationMixin.generate


def _check_token_ids(settings: Settings, size: int) -> None:
    def flatten(value: Any) -> list[Any]:
        return [leaf for item in value for leaf in flatten(item)] if isinstance(value, list | tuple) else [value]

    for name, value in settings.chosen().items():
        if name in _ID_SETTINGS and value is not None:
            for token in flatten(value):
                if type(token) is not int or not 0 <= token < size:
                    raise ValueError(f"{name} must hold token ids from 0 to {size - 1}, not {token!r}.")


def context_length(model: PreTrainedModel) -> int | None:
    """How many tokens the decoder can hold, if it has a limit."""
    config = model.config.get_text_config(decoder=True)
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "dynamic":
        return None  # it stretches to any length
    limits = (getattr(config, name, None) for name in ("max_position_embeddings", "max_target_positions"))
    return next((limit for limit in limits if limit and limit > 0), None)


def _start_length(prompt: Prompt) -> int:
    """How many tokens the decoder holds before the first step."""
    if prompt.encoder_decoder:
        return prompt.inputs.get("decoder_input_ids", np.zeros((1, 1))).shape[1]
    return _given_length(prompt)


def _given_length(prompt: Prompt) -> int:
    """How many tokens the user gave. For an encoder-decoder model, these go to the encoder."""
    return next((prompt.inputs[name].shape[1] for name in ("inputs_embeds", "input_ids") if name in prompt.inputs), 0)


def _check_lengths(model: PreTrainedModel, prompt: Prompt, settings: Settings) -> None:
    """Refuse a search that cannot fit, before the model does any work."""
    context, start = context_length(model), _start_length(prompt)
    given = _given_length(prompt)
    needed = given if prompt.encoder_decoder else given + 1  # a decoder needs room for at least one new token
    if context and needed > context and not prompt.captured:
        raise ValueError(f"The prompt has {given:,} tokens and the model's context holds {context:,}. Shorten it.")
    name = settings.limit
    steps = settings.value(name) - (start if name == "max_length" else 0)
    limit = f"{name}={settings.value(name)} ({settings[name].origin})"
    if steps < 1:
        raise ValueError(f"The prompt has {start:,} tokens, which leaves none under {limit}. Set max_new_tokens.")
    if steps > MAX_STEPS:
        raise ValueError(f"{limit} means {steps:,} steps, and the limit is {MAX_STEPS:,}. Set max_new_tokens.")
    # generate shortens a default limit by itself, and a captured call has already run, so neither is refused.
    if settings[name].origin in ("default", "pipeline") or prompt.captured:
        return
    if context and start + steps > context:
        raise ValueError(
            f"{limit} would run to {start + steps:,} tokens, and the model's context holds {context:,}. "
            f"Set max_new_tokens to {context - start:,} or less."
        )


@contextmanager
def internal_call(loaded: LoadedModel) -> Iterator[None]:
    """Wrap a call that beamviz makes to `generate`.

    It holds a lock for the model, because PEFT and a few architectures write to the model during a call.
    """
    lock = _locks.setdefault(loaded.model, threading.RLock())
    with lock, not_captured(), modality_of(loaded).generate_context():
        yield
