"""Build a model anew without its weights, to learn what its config makes of its modules.

Modules read their config when they are built, so an entry cannot be put back by setting it. Two skeletons are built
instead, with the entry and without it, and whatever sets them apart is carried over to a copy of the user's model. All
else in that copy stays as it was, including any other damage.
"""

import copy
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from beamviz.backends.hf.adapters import acting_adapters, adapter_layers
from beamviz.backends.inspector import NoVariant
from beamviz.record.description import Entries
from beamviz.text.code import is_plain


def build_skeleton(model: Any, config_entries: Entries, adapter_entries: Entries) -> nn.Module:
    """Build a bare model's class with some entries of its configs replaced. Only the buffers take memory."""
    thread = threading.current_thread()

    def on_meta(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        is_ours = threading.current_thread() is thread and not weight.is_meta  # the hook is global
        return nn.Parameter(weight.to("meta"), weight.requires_grad) if is_ours else None

    try:
        config = _with_entries(model.config, config_entries)
        config._attn_implementation = "eager"  # another kernel might be fetched
        with nn.modules.module.register_module_parameter_registration_hook(on_meta), torch.random.fork_rng(devices=[]):
            skeleton = type(model)(config)
            for name in acting_adapters(model) if adapter_layers(model) else ():
                import peft

                adapter_config = _with_entries(model.peft_config[name], adapter_entries)
                if isinstance(getattr(adapter_config, "init_lora_weights", None), str):
                    adapter_config.init_lora_weights = True  # the other ways need the weights
                peft.inject_adapter_in_model(adapter_config, skeleton, name)
    except Exception as error:  # a model's own code may raise anything
        raise NoVariant(f"no model can be built with that ({type(error).__name__})") from error
    return skeleton.eval()


def carry_over(module: nn.Module, before: nn.Module, after: nn.Module) -> None:
    """Change a module in all the ways in which one skeleton differs from another. New parameters have no values yet."""
    for name, value in vars(after).items():
        old: Any = vars(before).get(name)
        if isinstance(value, PreTrainedConfig) and isinstance(old, PreTrainedConfig):
            changed = {key: entry for key, entry in vars(value).items() if vars(old).get(key) != entry}
            vars(getattr(module, name)).update(changed)
        elif not name.startswith("_") and is_plain(value) and (not is_plain(old) or value != old):
            setattr(module, name, value)

    old_parts, new_parts, own_parts = _parts(before), _parts(after), _parts(module)
    for name in (old_parts.keys() - new_parts.keys()) & own_parts.keys():
        if isinstance(module, nn.ModuleList):
            delattr(module, name)
        else:
            setattr(module, name, None)
    for name, new in new_parts.items():
        old = old_parts.get(name)
        if isinstance(new, nn.Module) and type(new) is type(old):
            if name in own_parts:
                carry_over(own_parts[name], old, new)
        elif isinstance(new, nn.Module) or old is None or not _is_same_tensor(old, new):
            setattr(module, name, new)


def numbers_of(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield a module's own attributes that are numbers, such as a scale. PEFT keeps its numbers in a dict each."""
    for name, value in vars(module).items():
        items = [(f"{name}.{key}", item) for key, item in value.items()] if type(value) is dict else [(name, value)]
        if not name.startswith("_") and name not in ("training", "gradient_checkpointing"):
            yield from ((path, item) for path, item in items if isinstance(item, int | float))


def set_entry(owner: Any, path: str, value: Any) -> None:
    """Set an attribute or an item by a name with dots, such as ``rope_parameters.rope_theta``."""
    *parents, name = path.split(".")
    for parent in parents:
        if isinstance(owner, dict):
            owner = owner.setdefault(parent, {})
        else:
            if getattr(owner, parent, None) is None:
                setattr(owner, parent, {})
            owner = getattr(owner, parent)
    if not isinstance(owner, dict):
        setattr(owner, name, value)
    elif value is None:
        owner.pop(name, None)
    else:
        owner[name] = value


def _with_entries(config: Any, entries: Entries) -> Any:
    config = copy.deepcopy(config)
    for name, value in entries.items():
        set_entry(config, name, value)
    return config


def _parts(module: nn.Module) -> dict[str, Any]:
    own: dict[str, Any] = {"recurse": False, "remove_duplicate": False}
    return dict((*module.named_children(), *module.named_parameters(**own), *module.named_buffers(**own)))


def _is_same_tensor(old: torch.Tensor, new: torch.Tensor) -> bool:
    return old.shape == new.shape and (old.is_meta or new.is_meta or torch.equal(old, new))
