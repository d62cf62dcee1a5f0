"""Notice that the user has changed a model since a search began.

A search keeps a cache, and may keep a copy of the modules and packed copies of the weights. All would be stale after a
change, so the model is checked before they are used again.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from beamviz.backends.hf.adapters import adapter_state, foreign_hooks, idle_adapters
from beamviz.backends.hf.description import describe_model
from beamviz.backends.hf.forward_code import ForwardCode
from beamviz.backends.hf.model_state import changed_attribute, read_attributes, version_of
from beamviz.backends.hf.wrappers import lasting_form, rewrites_itself
from beamviz.backends.protocol import Fingerprint, ModelChanged

#: A checksum multiplies each word by a salt, and the salts repeat with this period. It is a prime, so that rows or
#: columns that are swapped meet different salts.
_PERIOD = 4093
_FIXED_ROPE = ("default", "linear", "llama3", "yarn")
_SALTS = torch.arange(_PERIOD, device="cpu") * 0x5851F42D4C957F2E + 1


@dataclass
class _Parts:
    """A model's parts by name, without those of adapters that are not in use.

    Attributes
    ----------
    weights
        The parameters and the constant buffers, except those in `rewritten`.
    rewritten
        The module and the short name of each parameter that a quantized layer may rewrite by itself.
    """

    modules: dict[str, torch.nn.Module]
    weights: dict[str, Tensor]
    rewritten: dict[str, tuple[torch.nn.Module, str]]

    def lasting_weights(self) -> dict[str, Tensor]:
        """Return all the weights, in a form that a forward pass does not change."""
        return self.weights | {name: lasting_form(*owner) for name, owner in self.rewritten.items()}

    def in_training_mode(self) -> set[str]:
        return {path for path, module in self.modules.items() if module.training}


class ModelFingerprint:
    """A record of a model's adapters, mode, hooks, code, attributes and weights. See `Fingerprint` for the members.

    The weights can be checked in two ways. A quick check reads torch's version counters. Those miss an edit through
    ``.data``, so on the CPU it also reads the first row and column of each weight. A thorough check computes a checksum
    of every weight, which takes about as long as a decoding step.

    With ``thorough=False`` no checksums are recorded, and only quick checks are possible.
    """

    def __init__(self, model: object, *, thorough: bool = True) -> None:
        self.source = model
        # A plain function has nothing to inspect, so an empty module stands in for it.
        self._model = model if isinstance(model, torch.nn.Module) else torch.nn.Module()
        parts = _parts_of(self._model)
        self._structure = self._read_structure(parts)
        self._code = ForwardCode.of(self._model)
        self._attributes = read_attributes(parts.modules.items(), self._code)
        self._versions = _versions(parts)
        self._edges = _cpu_edges(parts.weights)
        self.digest = _digest(parts.lasting_weights()) if thorough else None
        has_config = isinstance(getattr(model, "config", None), PreTrainedConfig) and hasattr(model, "generate")
        self.description = describe_model(model, self.digest or {}) if has_config else None
        self._training = parts.in_training_mode()
        self._pending_thorough: bool | None = None  # whether the pending check is thorough; None if none is pending
        self._last_check_was_quick = False

    def expire(self, *, thorough: bool = True) -> None:
        """Note that the user's code has run, so that the model is checked before it is next used."""
        self._pending_thorough = thorough

    def confirm(self, *, last: bool = False) -> None:
        """Check the model for changes, if a check is pending.

        If the latest check was only a quick one, a thorough one is made before a search's `last` step is recorded.
        """
        thorough = True if last and self._last_check_was_quick else self._pending_thorough
        if thorough is None:
            return
        if change := self.change(thorough):
            raise ModelChanged(
                f"The model has changed since this search began: {change}. Change it back, or start a new search. "
                "The steps on record can still be read and saved."
            )
        self._pending_thorough = None
        self._last_check_was_quick = not thorough

    def share_check_with(self, other: Fingerprint) -> bool:
        """If `other` is of the same model in the same state, spare it the check that this one has just passed."""
        if not isinstance(other, ModelFingerprint) or other._model is not self._model:
            return False
        if self.digest is None or other.digest != self.digest:
            return False
        if other._structure != self._structure or other._training != self._training:
            return False
        if other._attributes != self._attributes or other._code.change():
            return False
        other._pending_thorough = None
        other._last_check_was_quick = False
        other._versions = self._versions
        return True

    def change(self, thorough: bool = True) -> str | None:
        """Check the model now, and say in words what has changed, if anything."""
        parts = _parts_of(self._model)
        for description, current in self._read_structure(parts).items():
            if current != self._structure[description]:
                return description
        if name := self._code.change():
            return f"{name} was replaced"
        if name := changed_attribute(self._attributes, read_attributes(parts.modules.items(), self._code)):
            return f"{name} was changed"
        # A switch to eval mode is allowed, because a notice tells the user to make it.
        if not parts.in_training_mode() <= self._training:
            return "it was put in training mode"
        versions = _versions(parts)
        edited = not torch.equal(_cpu_edges(parts.weights), self._edges)
        if self.digest is None:
            edited = edited or versions != self._versions
        elif thorough or versions != self._versions:
            edited = edited or _digest(parts.lasting_weights()) != self.digest
        if edited:
            return "its weights were edited"
        self._versions = versions
        return None

    def _read_structure(self, parts: _Parts) -> dict[str, Any]:
        """Read the adapters, the shapes of the weights and the hooks. Each key is the message for a change in it."""
        shapes = [(name, tensor.shape, tensor.dtype, tensor.device) for name, tensor in parts.weights.items()]
        return {
            "an adapter was added, switched, scaled or merged": adapter_state(self._model),
            "a layer was replaced, or its dtype or device changed": (shapes, list(parts.rewritten)),
            "a forward hook was added or removed": [hook for _, hook in foreign_hooks(self._model)],
        }


def _parts_of(model: torch.nn.Module) -> _Parts:
    idle = idle_adapters(model)

    def is_in_use(name: str) -> bool:
        return not idle or idle.isdisjoint(name.split("."))

    parts = _Parts({path: module for path, module in model.named_modules() if is_in_use(path)}, {}, {})
    for name, tensor in (*model.named_parameters(), *_constant_buffers(model, parts.modules)):
        if not is_in_use(name):
            continue
        path, _, short = name.rpartition(".")
        if rewrites_itself(parts.modules[path], short):
            parts.rewritten[name] = (parts.modules[path], short)
        else:
            parts.weights[name] = tensor
    return parts


def _constant_buffers(model: torch.nn.Module, modules: dict[str, torch.nn.Module]) -> Iterator[tuple[str, Tensor]]:
    """Yield the buffers that a checkpoint holds, and fixed rotary frequencies. A forward pass may rewrite others."""
    for name, buffer in model.named_buffers():
        path, _, short = name.rpartition(".")
        if (module := modules.get(path)) is None:
            continue
        is_fixed = short == "inv_freq" and getattr(module, "rope_type", None) in _FIXED_ROPE
        if is_fixed or short not in module._non_persistent_buffers_set:  # state_dict() may gather from other ranks
            yield name, buffer


def _versions(parts: _Parts) -> list[tuple[int, int, int]]:
    """Return the identity, address and version counter of each weight. An edit in place raises the counter."""
    real = (tensor for tensor in parts.weights.values() if not tensor.is_meta)  # offloaded ones are made for each pass
    rewritten = (module.get_parameter(name) for module, name in parts.rewritten.values())
    versions = [(id(tensor), tensor.data_ptr(), version_of(tensor)) for tensor in real]
    return versions + [(id(tensor), 0, version_of(tensor)) for tensor in rewritten if not tensor.is_meta]


def readable(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the weights whose bytes can be read directly, which are the plain, dense tensors that hold data."""
    tensors = {name: tensor.data for name, tensor in weights.items()}
    return {
        name: tensor
        for name, tensor in tensors.items()
        if type(tensor) is Tensor and not tensor.is_meta and tensor.numel() and tensor.layout == torch.strided
    }


def _edge(weight: Tensor) -> Tensor:
    """The bytes of a weight's first row and first column."""
    table = weight.reshape(-1, weight.shape[-1] if weight.ndim else 1)
    return torch.cat([table[0], table[:, 0]]).view(torch.uint8)


def _cpu_edges(weights: dict[str, Tensor]) -> Tensor:
    edges = [_edge(tensor) for tensor in readable(weights).values() if tensor.is_cpu]
    return torch.cat(edges) if edges else torch.zeros(0, device="cpu")


def _digest(weights: dict[str, Tensor]) -> dict[str, tuple[int, int]]:
    """Compute two exact checksums of each weight. The results are read back from each device in one transfer."""
    by_device: dict[torch.device, dict[str, Tensor]] = {}
    for name, tensor in readable(weights).items():
        by_device.setdefault(tensor.device, {})[name] = tensor
    checksums: dict[str, tuple[int, int]] = {}
    for device, tensors in by_device.items():
        salts = _SALTS.to(device)
        parts = (part for each in tensors.values() for part in (each.reshape(-1).view(torch.uint8), _edge(each)))
        pairs = torch.stack([_checksum(part, salts) for part in parts]).view(-1, 2).tolist()
        checksums.update(zip(tensors, map(tuple, pairs), strict=True))
    return checksums


def _checksum(data: Tensor, salts: Tensor) -> Tensor:
    """Sum the bytes `data` as 64-bit words, each multiplied by a salt. Unaligned bytes count as a word each."""
    is_aligned = len(data) % 8 == 0 and data.storage_offset() % 8 == 0
    words = data.view(torch.int64) if is_aligned else data.long()
    remainder = len(words) % _PERIOD
    total = (words[:remainder] * salts[:remainder]).sum()
    if remainder == len(words):
        return total
    return total + (words[remainder:].view(-1, _PERIOD).sum(0) * salts).sum()
