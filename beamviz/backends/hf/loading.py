"""Turn what the user passed as a model into a `LoadedModel`.

It may be a hub name, the folder of a model or of a PEFT adapter, a model object or a pipeline.
"""

import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from beamviz.backends.hf.adapter_folder import AdapterFolder, read_adapter_folder
from beamviz.backends.hf.inputs import modality_of, modality_of_model
from beamviz.backends.hf.keywords import config_values, intercept_generate, is_pipeline
from beamviz.backends.hf.loaded_model import LoadedModel
from beamviz.record.settings import WARPERS, check_values
from beamviz.record.vocabulary import Vocabulary, WordList
from beamviz.text.words import without_folder

if TYPE_CHECKING:
    from transformers import Pipeline, ProcessorMixin

#: Keywords that say how to load a model by name.
LOAD_OPTIONS = ("dtype", "device_map", "revision", "trust_remote_code", "token", "quantization_config")

#: What a user may pass as ``tokenizer=``: a tokenizer, a processor, a name or folder, or a list of words.
TokenizerSource: TypeAlias = "PreTrainedTokenizerBase | ProcessorMixin | str | os.PathLike[str] | Sequence[str] | None"
Device = torch.device | str | int

# Searches that name the same model share one copy of it, for as long as any of them exists.
_models_by_name: "weakref.WeakValueDictionary[str, PreTrainedModel]" = weakref.WeakValueDictionary()


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hide the progress bars of ``transformers`` and of its downloads."""
    if not transformers.logging.is_progress_bar_enabled():
        yield
        return
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.enable_progress_bar()


def default_device() -> torch.device:
    """Choose CUDA if it is available, then MPS, and otherwise the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def load_model(
    model: "str | os.PathLike[str] | PreTrainedModel | Pipeline",
    tokenizer: TokenizerSource = None,
    device: Device | None = None,
    *,
    text: bool = True,
    images: bool = False,
    **options: Any,
) -> LoadedModel:
    """Load a model by name, or wrap a model or pipeline that is already loaded.

    `text` says that the prompt needs a tokenizer. If none is given, the one stored with the model is then loaded, even
    for a model that was passed as an object. `images` says that a model given by name needs its vision tower. `options`
    are the `LOAD_OPTIONS`.
    """
    if is_pipeline(model):
        return _from_pipeline(model, tokenizer, device, options)
    wanted_device = None if device is None else parse_device(device)
    module: PreTrainedModel = model
    if isinstance(model, str | os.PathLike):
        if adapter := read_adapter_folder(os.fspath(model)):
            return _from_adapter(adapter, tokenizer, wanted_device, images, options)
        module = _from_pretrained(os.fspath(model), wanted_device, images, options)
        needs_tokenizer = True
    else:
        refuse_load_options(options)
        needs_tokenizer = text
    if not hasattr(module, "generate"):
        raise TypeError(f"{type(module).__name__} cannot generate; load it with a language-model head.")
    input_device = _input_device(module)
    if wanted_device is not None:
        is_same = wanted_device.type == input_device.type and wanted_device.index in (None, input_device.index)
        if not is_same:
            raise ValueError(f"The model is on {input_device} and stays there; move it yourself, or drop device=.")
    if tokenizer is None and needs_tokenizer and module.name_or_path:
        tokenizer = own_tokenizer(module.name_or_path, module.config, options)
    name = without_folder(str(module.name_or_path)) or type(module).__name__
    return with_tokenizer(module, name, input_device, tokenizer, options)


def is_transformers_object(model: object) -> bool:
    """Whether an object is a pipeline, a ``transformers`` model, or a wrapper around one, such as PEFT's."""
    is_wrapper = hasattr(model, "generate") and hasattr(model, "config")
    return is_wrapper or isinstance(model, PreTrainedModel) or is_pipeline(model)


def refuse_load_options(options: dict[str, Any]) -> None:
    """Refuse the keywords of `from_pretrained` for a model that is already loaded."""
    if options:
        raise ValueError(f"{next(iter(options))} applies only to a model given by name; this one is already loaded.")


def _from_pipeline(
    pipeline: "Pipeline", tokenizer: TokenizerSource, device: Device | None, options: dict[str, Any]
) -> LoadedModel:
    """Wrap a pipeline's model, and record as presets the settings that the pipeline would pass to `generate`."""
    if tokenizer is not None:
        raise ValueError("A pipeline reads its prompt with its own tokenizer; drop tokenizer=.")
    loaded = load_model(pipeline.model, pipeline.processor or pipeline.tokenizer, device, **options)
    settings = intercept_generate(pipeline, modality_of(loaded).call_pipeline)[1]
    if pipeline.task == "text-generation":  # this pipeline passes some of its defaults only when it samples
        sampling = intercept_generate(pipeline, lambda probe: probe("a", do_sample=True))[1]
        settings = {name: value for name, value in sampling.items() if name in WARPERS} | settings
    inherited = config_values(pipeline.model.generation_config)
    presets = {name: value for name, value in check_values(settings).items() if inherited.get(name) != value}
    return replace(loaded, pipeline=pipeline, presets=presets)


def _from_adapter(
    adapter: AdapterFolder,
    tokenizer: TokenizerSource,
    device: torch.device | None,
    images: bool,
    options: dict[str, Any],
) -> LoadedModel:
    """Load an adapter's base, to which `options` apply, and put the adapter on it."""
    if adapter.revision:
        options = {"revision": adapter.revision} | options
    try:
        base = _from_pretrained(adapter.base, device, images, options, is_shared=False)
    except ValueError as error:
        raise ValueError(f"{adapter.path} holds an adapter for {adapter.base!r}. {error}") from error
    model = adapter.load_onto(base)
    if tokenizer is None:
        tokenizer = own_tokenizer(str(adapter.path) if adapter.has_tokenizer else adapter.base, base.config, options)
        if tokenizer is None and adapter.has_tokenizer:
            raise ValueError(f"The tokenizer in {adapter.path} cannot be loaded; pass tokenizer=.")
    return with_tokenizer(model, str(adapter.path), _input_device(model), tokenizer, options)


def parse_device(device: Device) -> torch.device:
    """Return a device with its index filled in, or raise a `ValueError` if no tensor can be made on it."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(f"The device {device!r} cannot be used here: {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    return str(error).strip().split("\n")[0]


def _from_pretrained(
    name: str, device: torch.device | None, images: bool, options: dict[str, Any], *, is_shared: bool = True
) -> PreTrainedModel:
    """Load a model by name. Unless it `is_shared`, it is a copy of its own, which the caller may change."""
    if device is not None and "device_map" in options:
        raise ValueError("device and device_map both say where the model goes; give one of them.")
    dtype = options.get("dtype", "auto")
    torch_dtype = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if dtype != "auto" and not isinstance(torch_dtype, torch.dtype):
        raise ValueError(f"dtype must be a torch dtype or a name such as 'bfloat16', not {dtype!r}.")
    device = device or parse_device(default_device())
    if "quantization_config" in options:  # quantized weights cannot be moved once they are loaded
        options = {"device_map": {"": device}} | options
    key = repr((name, device, images, sorted(options.items())))
    if is_shared and (model := _models_by_name.get(key)) is not None:
        return model
    try:
        config = transformers.AutoConfig.from_pretrained(name, **_source_options(options))
        loader = modality_of_model(config).model_class(config, images)
        with torch.random.fork_rng(devices=[]):  # building modules may draw random numbers
            model = loader.from_pretrained(name, use_safetensors=True, **(options | _source_options(options)))
    except (OSError, ValueError, ImportError) as error:
        raise ValueError(
            f"Could not load the model {name!r}: {_first_line(error)} "
            "Give a hub name or a folder with safetensors weights, or load the model yourself and pass it."
        ) from error
    if "device_map" not in options:
        model.to(device)
    if is_shared and not os.path.isdir(name):  # a folder's weights may be rewritten between calls
        _models_by_name[key] = model
    return model


def _source_options(options: dict[str, Any]) -> dict[str, Any]:
    # trust_remote_code is an explicit False, because with its default transformers asks on standard input.
    defaults = {"trust_remote_code": False, "revision": "main", "token": None}
    return {name: options.get(name, default) for name, default in defaults.items()}


def own_tokenizer(
    name: str, config: PreTrainedConfig, options: dict[str, Any]
) -> "PreTrainedTokenizerBase | ProcessorMixin | None":
    """Load the tokenizer or processor that is stored with a model. Return None if there is none."""
    for loader in modality_of_model(config).tokenizer_classes():
        try:
            tokenizer = loader.from_pretrained(name, **_source_options(options))
        except (OSError, ValueError, TypeError, ImportError):
            continue
        # A folder without tokenizer files yields a tokenizer of special tokens alone.
        inner = getattr(tokenizer, "tokenizer", tokenizer)
        if isinstance(inner, PreTrainedTokenizerBase) and len(inner) > len(inner.all_special_ids) + 1:
            return tokenizer
    return None


def _input_device(model: PreTrainedModel) -> torch.device:
    """Find the device that a model's inputs must be on.

    An offloaded weight is on the meta device, and is fetched to another device when it is needed. For such a model the
    answer is the first accelerator in its device map.
    """
    if model.device.type != "meta":
        return model.device
    devices = [device for device in getattr(model, "hf_device_map", {}).values() if device not in ("cpu", "disk")]
    return torch.device(devices[0] if devices else "cpu")


def with_tokenizer(
    model: PreTrainedModel, name: str, device: torch.device, tokenizer: TokenizerSource, options: dict[str, Any]
) -> LoadedModel:
    """Make a `LoadedModel` from a model and its tokenizer, which is loaded first if it is given by name."""
    modality = modality_of_model(model.config)
    if tokenizer is None:
        return LoadedModel(model, name, device, Vocabulary())
    if isinstance(tokenizer, list | tuple):
        return LoadedModel(model, name, device, WordList(tokenizer))
    tokenizer, tokenizer_or_processor = load_tokenizer(tokenizer, options.get("token"))
    vocabulary = modality.make_vocabulary(model, tokenizer)
    return LoadedModel(
        model, name, device, vocabulary, tokenizer, modality.make_processor(model, tokenizer_or_processor)
    )


def load_tokenizer(source: TokenizerSource, token: str | None = None) -> tuple[PreTrainedTokenizerBase, object]:
    """Load a tokenizer if it is given by name.

    Return the tokenizer, and the processor that holds it. If there is no processor, both items are the tokenizer.
    """
    if isinstance(source, str | os.PathLike):
        try:
            source = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False, token=token)
        except (OSError, ValueError) as error:
            raise ValueError(f"Could not load the tokenizer {source!r}: {_first_line(error)}") from error
    tokenizer = getattr(source, "tokenizer", source)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise TypeError(f"tokenizer must be a tokenizer, a name or a list of words, not {type(tokenizer).__name__}.")
    return tokenizer, source
