"""Notice what other libraries have done to a model: quantized it, sharded it, or wrapped it in autocast.

They are optional and are never imported, so their work is known by its attributes.
"""

import inspect

import torch
from torch import Tensor, nn

_FSDP_CLASSES = {"FullyShardedDataParallel", "FSDPModule"}


def rewrites_itself(module: nn.Module, name: str) -> bool:
    """Whether a module's first forward pass may rewrite its parameter `name`, without changing its meaning.

    A 4-bit layer of bitsandbytes casts its bias to the dtype that it computes in. On a CPU with AVX-512 BF16 it also
    reorders its 4-bit codes.
    """
    attributes = vars(module)
    if name == "bias":
        return isinstance(attributes.get("compute_dtype"), torch.dtype)
    return name == "weight" and bool(attributes.get("support_avx512bf16_for_cpu")) and module.get_parameter(name).is_cpu


def lasting_form(module: nn.Module, name: str) -> Tensor:
    """Return a tensor that stands for such a parameter, and is the same before and after it is rewritten."""
    data = module.get_parameter(name).data
    if name == "bias":
        return data.to(vars(module)["compute_dtype"])
    # Each byte holds two codes. How often each code occurs does not depend on their order.
    counts = data.reshape(-1).view(torch.uint8).bincount(minlength=256).view(16, 16)
    return counts.sum(0) + counts.sum(1)


def refuse_sharded(model: nn.Module) -> None:
    """Raise a `ValueError` for a model under FSDP or DeepSpeed's ZeRO-3, whose passes wait for other processes."""
    classes = {base.__name__ for kind in set(map(type, model.modules())) for base in kind.__mro__}
    # FSDP's first version may wrap only the whole model, and then leaves this mark inside it.
    if classes & _FSDP_CLASSES or getattr(model, "_is_fsdp_managed_module", False):
        set_up = "FSDP"
    elif any(hasattr(weight, "ds_id") for weight in model.parameters()):
        set_up = "DeepSpeed ZeRO-3"
    else:
        return
    raise ValueError(
        f"The model is sharded by {set_up}, so a rerun in one process could hang. Load a checkpoint of it instead."
    )


def built_in_autocast(model: torch.nn.Module) -> torch.dtype | None:
    """Return the dtype of an autocast that decorates the model's own ``forward``, as Accelerate's does, if any."""
    function = vars(model).get("forward")
    while function is not None:
        function = getattr(function, "__func__", function)
        variables = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
        for value in variables.values():
            if isinstance(value, torch.autocast):
                return value.fast_dtype
        function = getattr(function, "__wrapped__", None)
    return None
