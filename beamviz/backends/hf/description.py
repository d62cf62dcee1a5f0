"""Describe a ``transformers`` model and its tokenizer, for a file and for comparing it with another."""

import functools
import hashlib
import importlib.metadata
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from beamviz.answers.base import plain
from beamviz.backends.hf.adapters import acting_adapters
from beamviz.backends.hf.model_state import BOOKKEEPING
from beamviz.record.description import Entries, ModelDescription
from beamviz.text.words import without_folder

_LIBRARIES = ("transformers", "torch", "tokenizers", "peft", "accelerate", "bitsandbytes")
#: Entries that say how a model was stored or trained. A vocabulary's size shows in the embeddings.
_NOT_COMPARED = BOOKKEEPING | {"vocab_size", "quantization_config", "output_attentions", "gradient_checkpointing"}
_NOT_COMPARED |= {"inference_mode", "init_lora_weights", "auto_mapping", "peft_version", "runtime_config", "revision"}
#: The parts of a tensor's name that PEFT's wrappers add.
_WRAPPERS = ("base_layer", "original_module", "token_adapter")


def bare_model(model: Any) -> Any:
    """Give the ``transformers`` model inside PEFT's wrapper or that of `torch.compile`. Its adapter layers stay."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def plain_name(model: nn.Module, name: str) -> str:
    """Give a tensor of a `bare_model` the name that it has whatever its adapter is called, or with no adapter."""
    left_out = {*_WRAPPERS, *getattr(model, "peft_config", ())}
    return ".".join(part for part in name.split(".") if part not in left_out)


def tied_names(model: nn.Module) -> dict[str, str]:
    """For each parameter of a `bare_model` that is the very same as an earlier one, give the name of that one."""
    first_names: dict[int, str] = {}
    tied = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if (first := first_names.setdefault(id(weight), name)) != name:
            tied[plain_name(model, name)] = plain_name(model, first)
    return tied


def describe_model(model: Any, checksums: Mapping[str, tuple[int, int]]) -> ModelDescription:
    """Describe a model as it is now, without its tokenizer. `checksums` has those of its tensors, by their names."""
    bare = bare_model(model)
    prefix = next((f"{name}." for name, module in model.named_modules() if name and module is bare), "")
    sums = {
        plain_name(bare, name.removeprefix(prefix)): hashlib.sha256(repr(pair).encode()).hexdigest()[:16]
        for name, pair in checksums.items()
    }
    tied, adapters = tied_names(bare), acting_adapters(model)
    quantization = getattr(bare.config, "quantization_config", None)
    facts = {
        "dtype": str(bare.dtype).removeprefix("torch."),
        "attention": bare.config._attn_implementation,
        "quantization": quantization and entries_of(quantization),
        "adapters": adapters,
    }
    adapter_config = entries_of(model.peft_config[adapters[0]]) if len(adapters) == 1 else {}
    sums |= {name: sums[first] for name, first in tied.items() if first in sums}
    return ModelDescription(facts, entries_of(bare.config), adapter_config, tied, sums)


def describe_tokenizer(tokenizer: PreTrainedTokenizerBase | None) -> Entries:
    """Give what decides how a tokenizer writes a prompt."""
    if tokenizer is None:
        return {}
    tokens = json.dumps(sorted(tokenizer.get_vocab().items()))
    names = ("chat_template", "bos_token", "eos_token", "pad_token", "padding_side", "truncation_side")
    entries = {name: plain(getattr(tokenizer, name)) for name in names}
    return entries | {"size": len(tokenizer), "checksum": hashlib.sha256(tokens.encode()).hexdigest()[:16]}


@functools.cache
def library_versions() -> Entries:
    """Give the version of each library that is installed and can change what a model writes."""
    versions = {}
    for name in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def entries_of(config: PreTrainedConfig | Mapping[str, Any], prefix: str = "") -> Entries:
    """Flatten a model's, an adapter's or a quantizer's config into plain data, without any absolute path."""
    entries: Entries = {}
    for name, value in (config if isinstance(config, Mapping) else config.to_dict()).items():
        if name in _NOT_COMPARED or name.startswith("_"):
            continue
        if isinstance(value, Mapping) and value and all(str(key).isidentifier() for key in value):
            entries |= entries_of(value, f"{prefix}{name}.")
        elif isinstance(value, str):
            entries[prefix + name] = without_folder(getattr(value, "value", value))  # it may be an enum
        else:
            entries[prefix + name] = plain(sorted(value) if isinstance(value, set) else value)
    return entries
