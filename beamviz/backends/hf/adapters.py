"""Inspect what a user may have added to a model: forward hooks and PEFT adapters.

PEFT is an optional dependency, so its modules are recognized by their attributes, without importing it.
"""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

TEMPORARY_HOOKS = "it hooks into the model only while its own generate runs, so it cannot be stepped."


def foreign_hooks(model: nn.Module) -> list[tuple[nn.Module, Callable[..., Any]]]:
    """Return a ``(module, hook)`` pair for each forward hook that ``transformers`` did not install itself.

    A global hook, which torch runs on every module, is paired with the model. torch has no public list of hooks.
    """
    registry = nn.modules.module
    tables = [(model, registry._global_forward_hooks), (model, registry._global_forward_pre_hooks)]
    for module in model.modules():
        tables += [(module, module._forward_hooks), (module, module._forward_pre_hooks)]
    return [(module, hook) for module, hooks in tables for hook in hooks.values() if _is_foreign(hook)]


def remove_foreign_hooks(model: nn.Module) -> None:
    """Take those hooks off the modules of a copy. A global hook stays."""
    for module in model.modules():
        for hooks in (module._forward_hooks, module._forward_pre_hooks):
            for key in [key for key, hook in hooks.items() if _is_foreign(hook)]:
                del hooks[key]


def _is_foreign(hook: Callable[..., Any]) -> bool:
    return not (getattr(hook, "__module__", None) or "").startswith("transformers.")


def refuse_temporary_hooks(model: PreTrainedModel) -> None:
    """Refuse the PEFT methods that hook into a model only while their own `generate` runs."""
    config = getattr(model, "active_peft_config", None)
    if config is None:
        return
    method = "aLoRA" if getattr(config, "alora_invocation_tokens", None) else config.peft_type.value
    if method in ("aLoRA", "XLORA", "POLY"):
        raise ValueError(f"PEFT's {method} is not supported: {TEMPORARY_HOOKS}")


def adapter_state(model: nn.Module) -> list[tuple]:
    """Return everything that decides which adapters act and how strongly, in a form that can be compared later."""
    state = []
    for module in _adapter_modules(model):
        active = list(module.active_adapters)
        scaling = getattr(module, "scaling", None)
        scales = [scaling.get(name) for name in active] if isinstance(scaling, dict) else None
        flags = [getattr(module, name, None) for name in ("has_active_enabled_adapter", "disable_adapters", "merged")]
        state.append((active, scales, [flag for flag in flags if isinstance(flag, bool)]))
    return state


def acting_adapters(model: PreTrainedModel) -> list[str]:
    """Name the adapters that are switched on."""
    if not getattr(model, "peft_config", None):
        return []
    if layers := adapter_layers(model):
        return sorted({name for layer in layers if not layer.disable_adapters for name in layer.active_adapters})
    return sorted(model.active_adapters) if getattr(model, "has_active_enabled_adapter", True) else []


def idle_adapters(model: nn.Module) -> set[str]:
    """The names of the adapters that are loaded and not in use."""
    loaded = set(getattr(model, "peft_config", ()))
    if not loaded:
        return set()
    return loaded - {name for module in _adapter_modules(model) for name in module.active_adapters}


def adapter_layers(model: nn.Module) -> list[Any]:
    """List the layers whose adapters can be switched off. Prompt and prefix tuning have none."""
    return [module for module in _peft_modules(model) if type(getattr(module, "disable_adapters", None)) is bool]


def _adapter_modules(model: nn.Module) -> list[Any]:
    """List the layers and the wrappers around the model that know which adapters are active."""
    return [module for module in _peft_modules(model) if isinstance(getattr(module, "active_adapters", None), list)]


def _peft_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if type(module).__module__.startswith("peft.")]
