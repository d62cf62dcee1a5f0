"""Copy a model with some differences undone. The user's model is never edited, and the copy shares all that it can."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from beamviz.answers.difference import Difference
from beamviz.backends.hf.adapters import adapter_layers, remove_foreign_hooks
from beamviz.backends.hf.description import bare_model, plain_name, tied_names
from beamviz.backends.hf.skeleton import build_skeleton, carry_over, set_entry
from beamviz.backends.hf.tree_attention.tuning import free_memory
from beamviz.backends.inspector import NoVariant

#: A function that reads each of some tensors, by its `plain_name`. This is the ``_undo`` of a `Difference` here.
Readers = Mapping[str, Callable[[], Tensor]]


def sharing_weights(model: Any) -> Any:
    """Copy the modules. Each weight gets a new wrapper, since PEFT sets ``requires_grad`` when it switches."""
    shared: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    for weight in model.parameters():
        is_plain = type(weight) is nn.Parameter
        shared[id(weight)] = nn.Parameter(weight.data, requires_grad=False) if is_plain else weight
    try:
        return copy.deepcopy(model, shared)
    except Exception as error:  # a hook or a wrapper may hold anything
        raise NoVariant(f"the model cannot be copied ({type(error).__name__})") from error


def with_undone(model: Any, device: torch.device, differences: Collection[Difference], stored: Readers) -> Any:
    """Make a copy of a model that has the reference's value in each of some differences, or raise `NoVariant`.

    `stored` reads the tensors in the model's files, from which a copy in another dtype takes what rounding has lost.
    """
    facts = {each.name: each.reference for each in differences if each.part == "model"}
    copied = sharing_weights(model)
    bare = bare_model(copied)
    attention = facts.get("attention", bare.config._attn_implementation)
    try:
        for each in differences:
            if each.part == "attribute":
                set_entry(bare, each.name, each.reference)
        # The tensors are put back before the configs, which may rebuild a buffer, and after, for any new module.
        _put_back_tensors(bare, differences)
        if entries := [each for each in differences if each.part in ("config", "adapter_config")]:
            _put_back_entries(bare, entries, device)
            _put_back_tensors(bare, [each for each in differences if each.part == "tensor"])
        if "dtype" in facts:
            of_reference = next(each._undo for each in differences if each.name == "dtype" and each.part == "model")
            _convert(copied, getattr(torch, facts["dtype"]), device, of_reference or stored)
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise NoVariant("the copy does not fit into memory") from error
    for module in bare.modules() if entries or "attention" in facts else ():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            config._attn_implementation = attention
    if "hooks" in facts:
        remove_foreign_hooks(copied)
    if "training" in facts:
        copied.eval()
    return _with_adapters(copied, facts["adapters"]) if "adapters" in facts else copied


def require_memory(needed: int, device: torch.device, what: str) -> None:
    """Raise `NoVariant` unless so many bytes, which `what` takes, fit well into a device's free memory."""
    if device.type in ("cpu", "mps"):  # an Apple GPU uses the host's memory
        free = free_memory()
    elif (measure := getattr(torch.get_device_module(device), "mem_get_info", None)) is not None:
        free = int(measure(device)[0])
    else:
        raise NoVariant(f"the free memory of {device.type} is not known")
    if 1.25 * needed > free:
        raise NoVariant(f"{what} takes {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")


def named_tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    """List a model's parameters and buffers under every name that they have."""
    return [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]


def _put_back_tensors(model: nn.Module, differences: Collection[Difference]) -> None:
    readers = {
        name: read for each in differences if each.part in ("tensor", "buffer") for name, read in each._undo.items()
    }
    for name, tensor in named_tensors(model) if readers else ():
        if (read := readers.get(plain_name(model, name))) is not None and (new := read()).shape == tensor.shape:
            _set_tensor(model, name, new)


def _put_back_entries(model: Any, entries: list[Difference], device: torch.device) -> None:
    """Rebuild what some entries of the configs decide. A new parameter takes the model's old value, if it has one."""
    config, adapter_config = (
        {each.name: each.reference for each in entries if each.part == part} for part in ("config", "adapter_config")
    )
    known = {plain_name(model, name): tensor for name, tensor in named_tensors(model)}
    readers: Readers = entries[0]._undo
    dtype, before, after = model.dtype, build_skeleton(model, {}, {}), build_skeleton(model, config, adapter_config)
    new_tensors = {id(tensor) for _, tensor in named_tensors(after)}
    carry_over(model, before, after)
    newly_tied = dict(tied_names(after).items() - tied_names(before).items())
    for name, tensor in named_tensors(model):
        key = plain_name(model, name)
        if key in newly_tied:
            _set_tensor(model, name, known[newly_tied[key]])
        elif id(tensor) not in new_tensors:
            continue
        elif not tensor.is_meta:  # a buffer that the config decides
            _set_tensor(model, name, tensor.to(known[key].device if key in known else device))
        elif key in known and known[key].shape == tensor.shape:
            _set_tensor(model, name, known[key])
        elif key in readers and (value := readers[key]()).shape == tensor.shape:
            _set_tensor(model, name, value.to(device, dtype))
        else:
            raise NoVariant(f"it needs the tensor {key}, which is not at hand")


def _set_tensor(model: nn.Module, name: str, value: Tensor) -> None:
    path, _, short = name.rpartition(".")
    module = model.get_submodule(path)
    is_parameter = isinstance(getattr(module, short), nn.Parameter)
    setattr(module, short, nn.Parameter(value.data, requires_grad=False) if is_parameter else value)


def _convert(model: Any, dtype: torch.dtype, device: torch.device, unrounded: Readers) -> None:
    """Convert a copy's weights, as loading them in another dtype would. That leaves buffers in float32 as they are.

    Casting cannot bring back digits, so a weight is read from `unrounded` if it is what that one rounds to.
    """
    if getattr(model.config, "quantization_config", None):
        raise NoVariant("the model is quantized")
    if {weight.device for weight in model.parameters()} != {device}:
        raise NoVariant("the model spans several devices")
    size = dtype.itemsize * sum(weight.numel() for weight in model.parameters())
    require_memory(size, device, f"a copy in {str(dtype).removeprefix('torch.')}")
    bare = bare_model(model)
    names = {id(weight): plain_name(bare, name) for name, weight in bare.named_parameters()}
    for weight in model.parameters():
        read = unrounded.get(names.get(id(weight), ""))
        source = weight.data if read is None else read().to(device)
        weight.data = (source if torch.equal(source.to(weight.dtype), weight.data) else weight.data).to(dtype)
    if dtype is torch.float32:
        model.float()


def _with_adapters(model: Any, names: list[str]) -> Any:
    layers = adapter_layers(model)
    if any(getattr(layer, "merged", False) for layer in layers):
        raise NoVariant("the adapter is merged into the weights")  # switching it off would edit them
    for layer in layers:
        layer.enable_adapters(bool(names))
        if names:
            layer.set_adapter(names)
    return model if layers or names else model.get_base_model()  # prompt and prefix tuning live in the wrapper
