"""Decide whether a search may take the shared-prefix path, which is silently wrong on models that it does not suit."""

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from beamviz.models.alterations import foreign_hooks
from beamviz.models.compat import cache_in
from beamviz.models.fast.kernels import allowed_kernels
from beamviz.models.fast.runner import SharedPrefixRunner
from beamviz.models.fast.shadow import FAMILIES, Shadow
from beamviz.models.model_inputs import rope_changes_with_length, tolerance
from beamviz.models.prepare import Prepared
from beamviz.models.runner import Request
from beamviz.store.modes import no_gradients

_PLAIN_INPUTS = {"use_cache", "logits_to_keep", "position_ids", "encoder_outputs", "attention_mask"}


@dataclass(frozen=True)
class _Check:
    """A model's structure and weights at its first-use check, and its shadow or why it has none."""

    structure: Any
    shadow: Shadow | None
    failure: str = ""


_checked: "weakref.WeakKeyDictionary[Any, _Check]" = weakref.WeakKeyDictionary()


class Unsuited(Exception):
    """Says why a search takes the reference path."""


def shared_prefix_runner(prepared: Prepared, fast: bool | None, digest: Any) -> SharedPrefixRunner:
    """A runner for the shared-prefix path, or `Unsuited`. `digest` is that of the model's weights."""
    model = prepared.model
    if fast is False:
        raise Unsuited("fast=False")
    if objection := _config_objection(model) or _input_objection(prepared) or _module_objection(model):
        raise Unsuited(objection)
    if model.dtype != torch.float32 and not fast:
        raise Unsuited("outside float32, rounding alone can change the beams; fast=True opts in")
    structure, check = (_structure(model), digest), _checked.get(model)
    if check is None or check.structure != structure:
        del check  # so that the old packed weights are freed before new ones are made
        _checked.pop(model, None)
        try:
            check = _Check(structure, _checked_shadow(prepared))
        except Unsuited as failure:
            check = _Check(structure, None, str(failure))
        _checked[model] = check
    if check.shadow is None:
        raise Unsuited(check.failure)
    return SharedPrefixRunner(check.shadow, len(prepared.prompt.start), prepared)


def _config_objection(model: Any) -> str | None:
    """What a short check could not see."""
    config = model.config
    if config.model_type not in FAMILIES:
        return f"the {config.model_type} architecture is not known to suit a shared cache"
    if getattr(config, "sliding_window", None) or set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
        return "the model has a sliding window"
    if rope_changes_with_length(config):
        return "the model's position encoding changes with the length"
    if getattr(config, "quantization_config", None):
        return "the model is quantized"
    if model.training:
        return "the model is in training mode"
    return None


def _input_objection(prepared: Prepared) -> str | None:
    inputs = prepared.model_kwargs
    if not inputs.get("use_cache"):
        return "use_cache is off"
    if extra := inputs.keys() - _PLAIN_INPUTS - cache_in(inputs).keys():
        return f"the prompt comes with {', '.join(sorted(extra))}"
    if "attention_mask" in inputs and not inputs["attention_mask"].all():
        return "the prompt is padded"
    if "position_ids" in prepared.prompt.inputs:
        return "the prompt comes with position_ids"
    if getattr(prepared.prepare_inputs, "__self__", None) is not prepared.model:
        return "an adapter adds to the model's inputs"
    if torch.is_autocast_enabled(prepared.device.type):
        return "autocast is on"
    return None


def _module_objection(model: Any) -> str | None:
    if len({weight.device for weight in model.parameters()}) > 1:
        return "the model spans several devices"
    for module in model.modules():
        if not type(module).__module__.startswith(("torch.nn.modules", "transformers.")) or "forward" in vars(module):
            return f"the model holds code of its own, in {type(module).__name__}"
    if hooks := foreign_hooks(model):  # a user's hook expects one row per beam
        return f"the model has a forward hook, on {type(hooks[0][0]).__name__}"
    return None


def _structure(model: Any) -> Any:
    """Changes when a module, a tensor or the config is replaced."""
    tensors = [(tensor.data_ptr(), tensor.dtype) for tensor in (*model.parameters(), *model.buffers())]
    return [id(module) for module in model.modules()], tensors, repr(vars(model.config)), allowed_kernels()


@no_gradients
def _checked_shadow(prepared: Prepared) -> Shadow:
    """Build the shadow, and compare it with the model on a small tree whose branches cross between rows."""
    model, encoded = prepared.model, prepared.model_kwargs.get("encoder_outputs")
    ids = torch.tensor([[3, 7, 5, 9], [3, 7, 8, 4], [3, 7, 5, 6]], device=model.device) % prepared.vocab_size
    paths = np.array([[1, 2, 4], [1, 3, 5], [1, 2, 6]])
    try:
        shadow = Shadow(model)
        runner = SharedPrefixRunner(shadow, 2, prepared)
        runner.run(Request(ids[:, :3], paths[:, :2]))
        got = runner.run(Request(ids, paths)).float().log_softmax(-1)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # whatever went wrong, the reference path does not share it
        raise Unsuited(f"its first-use check raised {type(error).__name__}: {error}") from error
    inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if encoded is not None:
        inputs = {"decoder_input_ids": ids, "encoder_outputs": (encoded.last_hidden_state.expand(len(ids), -1, -1),)}
    expected = model(**inputs, use_cache=False, return_dict=True).logits[:, -1].float()
    gap = float((got - expected.log_softmax(-1)).abs().max())
    if not gap <= tolerance(model, expected):
        raise Unsuited(f"its first-use check differed from the reference path by {gap:.2g}")
    return shadow
