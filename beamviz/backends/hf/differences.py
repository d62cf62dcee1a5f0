"""List how a loaded model differs from a reference, each with the means to undo it in a copy.

Tensors are read one at a time, and only those that differ are ever kept.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from beamviz.answers.difference import Difference
from beamviz.backends.hf import files
from beamviz.backends.hf.adapters import acting_adapters, adapter_layers, foreign_hooks
from beamviz.backends.hf.description import plain_name, tied_names
from beamviz.backends.hf.fingerprint import readable
from beamviz.backends.hf.keywords import config_values
from beamviz.backends.hf.skeleton import build_skeleton, numbers_of
from beamviz.backends.hf.variants import Readers, named_tensors, require_memory
from beamviz.backends.inspector import NoVariant
from beamviz.record.description import ModelDescription
from beamviz.text.words import count

FILES, NEWLY_BUILT = "its files", "a newly built model"

#: The stored tensors that were found equal to a loaded one with a certain checksum, so that they are read only once.
_known_equal: set[tuple[Any, str]] = set()


def from_files(
    model: Any, own: ModelDescription, folder: Path | None, adapter_folder: Path | None, source: str = FILES
) -> list[Difference]:
    """Compare a bare model, of which `own` is the description, with its files and with a newly built model."""
    reference = ModelDescription({}, {}, {}, {}, {})
    stored: dict[str, Callable[[], Tensor]] = {}
    if folder is not None:
        reference.config.update(files.read_config(folder, model.config))
        stored |= files.model_tensors(folder, model.base_model_prefix, own.checksums)
    if adapter_folder is not None:
        reference.adapter_config.update(files.read_config(adapter_folder, model.peft_config[own.model["adapters"][0]]))
        stored |= files.adapter_tensors(adapter_folder, own.checksums)
    entries = [each for each in own.entry_differences(reference, source) if each.name != "base_model_name_or_path"]

    skeletons = []
    with suppress(NoVariant):
        skeletons.append(build_skeleton(model, {}, {}))
        if entries:
            config, adapter_config = (
                {each.name: each.reference for each in entries if each.part == part}
                for part in ("config", "adapter_config")
            )
            skeletons.append(build_skeleton(model, config, adapter_config))
    # A file holds one tensor for all those that its config ties.
    for name, first in (tied_names(skeletons[-1]) if skeletons else own.tied).items():
        if read := stored.get(first) or stored.get(name):
            stored.setdefault(first, read)
            if stored.setdefault(name, read) is read:
                reference.tied[name] = first

    found = [replace(each, _undo=stored) for each in entries]
    found += _tensor_differences(model, own, reference, stored, source)
    found += _module_differences(model, skeletons) if skeletons else []
    found += _added_to(model)
    if folder is not None and (defaults := files.read_generation_config(folder, model.config)) is not None:
        values = config_values(model.generation_config)
        names = [name for name in values | defaults if values.get(name) != defaults.get(name)]
        found += [Difference("generation_config", name, values.get(name), defaults.get(name), source) for name in names]
    return found + _not_compared(model, stored, source) if folder is not None else found


def from_run(
    model: Any, own: ModelDescription, reference: ModelDescription, other: Any, source: str
) -> list[Difference]:
    """Compare a bare model with that of another run. `other` is that bare model, if it is still at hand."""
    tensors = {} if other is None else _tensors_of(other)
    readers = {name: functools.partial(Tensor.detach, tensor) for name, tensor in tensors.items()}
    found = []
    for each in own.entry_differences(reference, source):
        if each.name == "model_type":
            return [each]
        has_adapters = each.name == "adapters" and set(each.reference) <= set(getattr(model, "peft_config", ()))
        is_entry = each.part in ("config", "adapter_config") and each.name != "base_model_name_or_path"
        can_be_undone = is_entry or has_adapters or (each.part == "model" and each.name in ("dtype", "attention"))
        found.append(replace(each, _undo=readers) if can_be_undone else each)
    if other is None:
        found += own.checksum_differences(reference, source)
    else:
        found += _tensor_differences(model, own, reference, readers, source)
        found += [each for each in own.checksum_differences(reference, source) if each.name not in tensors]  # quantized
    with suppress(NoVariant):
        # What is wrong with the modules of both models, if anything, is no difference between them.
        built = [build_skeleton(model, {}, {}), *filter(None, [other])]
        in_modules = list(_module_differences(model, built))
        if any(each.part == "config" for each in found):  # a buffer that follows from the config says nothing more
            as_built = {name for name, _ in built[0].named_buffers()} - {each.name for each in in_modules}
            found = [each for each in found if each.name not in as_built - built[0].state_dict().keys()]
        found += [each for each in in_modules if other is None or each.part == "attribute"]
    return found


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Give the tensors of a bare model that hold ordinary numbers, without those of adapters that are not in use."""
    idle = set(getattr(model, "peft_config", ())) - set(acting_adapters(model))
    in_use = {name: tensor for name, tensor in named_tensors(model) if idle.isdisjoint(name.split("."))}
    return {plain_name(model, name): tensor for name, tensor in readable(in_use).items() if tensor.is_floating_point()}


def _tensor_differences(
    model: nn.Module, own: ModelDescription, reference: ModelDescription, readers: Readers, source: str
) -> Iterator[Difference]:
    for name, tensor in _tensors_of(model).items():
        read, checksum = readers.get(name), own.checksums.get(name)
        if read is None or checksum is None or checksum == reference.checksums.get(name):
            continue
        is_tied_in_both = name in own.tied and own.tied[name] == reference.tied.get(name)
        identity = getattr(read, "identity", None)
        if is_tied_in_both or (identity, checksum) in _known_equal:
            continue
        other = read()
        # Rows that were added for new tokens have no counterpart, and are kept as they are.
        rows = tensor[: len(other)] if tensor.ndim and other.ndim else tensor
        if rows.shape != other.shape or not other.is_floating_point():
            continue
        if not _equal_after_cast(rows, other := other.to(rows.device)):
            names = [name, *(alias for alias, first in own.tied.items() if first == name == reference.tied.get(alias))]
            value, other_value = _where_most_apart(rows, other)
            undo = dict.fromkeys(names, functools.cache(functools.partial(_read_like, tensor, read)))
            yield Difference(
                "tensor", name, value + own.tie_words(name), other_value + reference.tie_words(name), source, _undo=undo
            )
        elif identity is not None:
            _known_equal.add((identity, checksum))


def _module_differences(model: nn.Module, others: list[nn.Module]) -> Iterator[Difference]:
    """Find the buffers and numbers that no checkpoint holds, and that are as in none of some newly built models."""
    modules = [dict(other.named_modules()) for other in others]
    for path, module in model.named_modules():
        built = [each[path] for each in modules if type(each.get(path)) is type(module)]
        if not built:
            continue
        prefix = f"{path}." if path else ""
        numbers = [dict(numbers_of(each)) for each in built]
        for name, value in numbers_of(module):
            if all(each.get(name, value) != value for each in numbers):
                yield Difference("attribute", prefix + name, value, numbers[0][name], NEWLY_BUILT, _undo={})
        for name, buffer in readable(dict(module.named_buffers(recurse=False))).items():
            news: list[Any] = [getattr(each, name, None) for each in built]
            if name not in module._non_persistent_buffers_set or any(
                new is None or new.is_meta or new.shape != buffer.shape for new in news
            ):
                continue
            if not any(_equal_after_cast(buffer, new.to(buffer.device)) for new in news):
                values = _where_most_apart(buffer, new := news[0].to(buffer.device, buffer.dtype))
                undo = {plain_name(model, prefix + name): functools.partial(Tensor.detach, new)}
                yield Difference("buffer", prefix + name, *values, NEWLY_BUILT, _undo=undo)


def _added_to(model: nn.Module) -> Iterator[Difference]:
    """Find the hooks on a model's modules, and an adapter that is loaded and switched off."""
    paths = {module: path or "the model" for path, module in model.named_modules()}
    if hooked := [paths[module] for module, _ in foreign_hooks(model)]:
        yield Difference("model", "hooks", list(dict.fromkeys(hooked)), [], NEWLY_BUILT, _undo={})
    loaded = sorted({name for layer in adapter_layers(model) for name in layer.active_adapters})
    if loaded and not acting_adapters(model):
        yield Difference("model", "adapters", [], loaded, "the model as it was loaded", _undo={})


def _not_compared(model: nn.Module, stored: Readers, source: str) -> list[Difference]:
    """Tell of the weights that the files lack under their names, or that are quantized or offloaded."""
    tensors, adapters = _tensors_of(model), set(getattr(model, "peft_config", ()))
    names = [plain_name(model, name) for name, _ in model.named_parameters() if adapters.isdisjoint(name.split("."))]
    left = [name for name in names if name not in stored or name not in tensors]
    if not left:
        return []
    value = "values that were not compared" + (f", like {count(len(left) - 1, 'more tensor')}" if left[1:] else "")
    return [Difference("tensor", left[0], value, "none that beamviz can read under that name", source)]


def _read_like(tensor: Tensor, read: Callable[[], Tensor]) -> Tensor:
    require_memory(tensor.nbytes, tensor.device, "a tensor that differs")
    other = read().to(tensor.device, tensor.dtype)
    return other if other.shape == tensor.shape else torch.cat([other, tensor[len(other) :]])


def _equal_after_cast(tensor: Tensor, other: Tensor) -> bool:
    """Whether two tensors are equal once the more precise one is rounded to the dtype of the other."""
    fine, coarse = (tensor, other) if tensor.element_size() >= other.element_size() else (other, tensor)
    if {tensor.dtype, other.dtype} == {torch.float16, torch.bfloat16}:  # both may come from one float32 tensor
        return torch.allclose(tensor.float(), other.float(), torch.finfo(torch.bfloat16).eps, 2**-24)
    return torch.equal(fine.to(coarse.dtype), coarse)


def _where_most_apart(tensor: Tensor, other: Tensor) -> tuple[str, str]:
    """Give the norms of two tensors, and their values where they differ most."""
    if not tensor.is_floating_point() or torch.float64 in (tensor.dtype, other.dtype):
        tensor, other = tensor.float(), other.float()
    index = np.unravel_index(int((tensor - other).abs_().nan_to_num_(torch.inf).argmax()), tensor.shape)

    def words(each: Tensor) -> str:
        return f"{each[index]:.4g} at {list(map(int, index))} and a norm of {each.norm(dtype=torch.float32):.4g}"

    return words(tensor), words(other)
