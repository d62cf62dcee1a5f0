"""What a user may have added to a model: hooks and PEFT adapters."""

from typing import Any

TRANSIENT = "it hooks into the model only while its own generate runs, so it cannot be stepped."


def foreign_hooks(model: Any) -> list[tuple[Any, Any]]:
    """The forward hooks that ``transformers`` did not put there, each after its module."""
    return [
        (module, hook)
        for module in model.modules()
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())  # torch has no public list
        if not (getattr(hook, "__module__", None) or "").startswith("transformers.")
    ]


def refuse_transient_adapters(model: Any) -> None:
    """Refuse the PEFT methods that hook into a model only while their own `generate` runs."""
    config = getattr(model, "active_peft_config", None)
    if config is None:
        return
    method = "aLoRA" if getattr(config, "alora_invocation_tokens", None) else config.peft_type.value
    if method in ("aLoRA", "XLORA", "POLY"):
        raise ValueError(f"PEFT's {method} is not supported: {TRANSIENT}")
