"""Layers that do a twin's arithmetic in fewer or quicker calls."""

from typing import Any

import torch
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from beamviz.models.fast.tuning import Tuner


def swap_layers(model: Any, tuner: Tuner, skip: Any = None) -> None:
    """Replace the layers of a twin, but for those inside `skip`."""
    skipped = set() if skip is None else set(skip.modules())
    for name, module in list(model.named_modules()):
        if module not in skipped and (swap := _leaner(module, tuner)) is not None:
            model.set_submodule(name, swap)


def _leaner(module: Any, tuner: Tuner) -> torch.nn.Module | None:
    if type(module) is torch.nn.Linear:
        return tuner.adopt(module.weight, module.bias)
    if type(module) is Conv1D:
        return tuner.adopt(module.weight.T, module.bias)
    if type(module) is NewGELUActivation:  # the same formula in one call
        return torch.nn.GELU("tanh")
    return None
