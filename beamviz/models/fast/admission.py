"""Decide whether a search may take the shared-prefix path, which is silently wrong on models that it does not suit."""

import weakref
from typing import Any

import numpy as np
import torch

from beamviz.models.compat import cache_in
from beamviz.models.fast.kernels import allowed_kernels
from beamviz.models.fast.runner import SharedPrefixRunner
from beamviz.models.fast.shadow import FAMILIES, Shadow
from beamviz.models.prepare import Prepared

_PLAIN_INPUTS = {"use_cache", "logits_to_keep", "position_ids", "encoder_outputs", "attention_mask"}

#: Model -> (its structure when checked, its shadow or why it has none).
_checked: "weakref.WeakKeyDictionary[Any, tuple[Any, Shadow | str]]" = weakref.WeakKeyDictionary()


def shared_prefix_runner(prepared: Prepared, fast: bool | None) -> SharedPrefixRunner | str:
    """A runner for the shared-prefix path, or the reason for taking the reference path."""
    model = prepared.model
    if fast is False:
        return "fast=False"
    if objection := _config_objection(model) or _input_objection(prepared) or _module_objection(model):
        return objection
    if model.dtype != torch.float32 and not fast:
        return "outside float32, rounding alone can change the beams; fast=True opts in"
    encoded = prepared.model_kwargs.get("encoder_outputs")
    structure = _structure(model)
    known, shadow = _checked.get(model, (None, ""))
    if known != structure or (isinstance(shadow, Shadow) and not shadow.tuner.is_current()):
        _checked.pop(model, None)
        shadow = _checked_shadow(model, encoded, prepared.vocab_size)
        _checked[model] = structure, shadow
    return shadow if isinstance(shadow, str) else SharedPrefixRunner(shadow, len(prepared.prompt.start), encoded)


def _config_objection(model: Any) -> str | None:
    """What a short check could not see."""
    config = model.config
    if config.model_type not in FAMILIES:
        return f"the {config.model_type} architecture is not known to suit a shared cache"
    if getattr(config, "sliding_window", None) or set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
        return "the model has a sliding window"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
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
    if torch.is_autocast_enabled(prepared.model.device.type):
        return "autocast is on"
    return None


def _module_objection(model: Any) -> str | None:
    if len({weight.device for weight in model.parameters()}) > 1:
        return "the model spans several devices"
    for module in model.modules():
        if not type(module).__module__.startswith(("torch.nn.modules", "transformers.")) or "forward" in vars(module):
            return f"the model holds code of its own, in {type(module).__name__}"
        # torch has no public way to list hooks. A user's hook expects one row per beam.
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        if any(not (getattr(hook, "__module__", None) or "").startswith("transformers.") for hook in hooks):
            return f"the model has a forward hook, on {type(module).__name__}"
    return None


def _structure(model: Any) -> Any:
    """Changes when a module, a tensor or the config is replaced."""
    tensors = [(tensor.data_ptr(), tensor.dtype) for tensor in (*model.parameters(), *model.buffers())]
    return [id(module) for module in model.modules()], tensors, repr(vars(model.config)), allowed_kernels()


def _checked_shadow(model: Any, encoded: Any, vocab_size: int) -> Shadow | str:
    """Build the shadow, and compare it with the model on a small tree whose branches cross between rows."""
    ids = torch.tensor([[3, 7, 5, 9], [3, 7, 8, 4], [3, 7, 5, 6]], device=model.device) % vocab_size
    paths = np.array([[1, 2, 4], [1, 3, 5], [1, 2, 6]])
    try:
        shadow = Shadow(model)
        runner = SharedPrefixRunner(shadow, 2, encoded)
        runner.next_logits(ids[:, :3], paths[:, :2])
        got = runner.next_logits(ids, paths).float().log_softmax(-1)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # whatever went wrong, the reference path does not share it
        return f"its first-use check raised {type(error).__name__}: {error}"
    inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if encoded is not None:
        inputs = {"decoder_input_ids": ids, "encoder_outputs": (encoded.last_hidden_state.expand(len(ids), -1, -1),)}
    with torch.no_grad():
        expected = model(**inputs, use_cache=False, return_dict=True).logits[:, -1].float()
    gap = float((got - expected.log_softmax(-1)).abs().max())
    tolerance = max(1e-4, 16 * torch.finfo(model.dtype).eps) * max(1.0, float(expected.abs().max()))
    return shadow if gap <= tolerance else f"its first-use check differed from the reference path by {gap:.2g}"
