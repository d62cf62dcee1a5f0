"""Work out the effective settings as `generate` would, and refuse by name what cannot be honoured."""

import difflib
import secrets
from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig

from beamviz.backends.hf import inputs
from beamviz.backends.hf.inputs import modality_of
from beamviz.backends.hf.keywords import CONFIG_NAMES, config_values
from beamviz.backends.hf.loaded_model import LoadedModel
from beamviz.backends.hf.loading import LOAD_OPTIONS
from beamviz.backends.idle_settings import without_effect
from beamviz.processors.choices import Choices
from beamviz.record.settings import CODE, MAX_BEAMS, OWN, WARPERS, Setting, Settings, check_values
from beamviz.record.vocabulary import WordList

_DEFAULTS = {"do_sample": False, "length_penalty": 1.0, "early_stopping": False}
#: For these settings an explicit None is kept even if nothing is inherited, since it switches a default off.
_NONE_IS_A_VALUE = ("top_k",)

_OTHER_ALGORITHM = "it selects another decoding algorithm"
#: The settings that are not supported. Each has the one value that is accepted besides None, and the reason to give.
_REFUSED: dict[str, tuple[Any, str]] = {
    "max_time": (None, "a search that is stepped by hand has no running time; use max_new_tokens"),
    "token_healing": (False, "it rewrites the prompt; heal the prompt first"),
    "constraints": (None, "use force_words or force_words_ids"),
    "streamer": (None, "call step() and read each Step"),
    "low_memory": (False, "generate no longer supports it"),
    "prefill_chunk_size": (None, "the prompt is run in one pass"),
    "synced_gpus": (False, "a search runs in one process"),
    "custom_generate": (None, "pass a strategy class as strategy="),
    "penalty_alpha": (0, _OTHER_ALGORITHM),
    "use_mtp": (False, _OTHER_ALGORITHM),
    "is_assistant": (False, _OTHER_ALGORITHM),
    **dict.fromkeys(
        ("dola_layers", "assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "speculation_type"),
        (None, _OTHER_ALGORITHM),
    ),
}


def check_names(settings: Mapping[str, Any]) -> None:
    """Refuse a keyword that is not a setting, and suggest the one that was probably meant."""
    known = CONFIG_NAMES | {
        *OWN,
        *CODE,
        *inputs.MODALITY_SETTINGS,
        *inputs.TENSOR_SETTINGS,
        *_REFUSED,
        "generation_config",
    }
    for name in settings.keys() - known:
        if name in ("attention_mask", "decoder_input_ids", "input_ids", "inputs_embeds", "pixel_values"):
            raise TypeError(f"{name} belongs in the prompt: pass a dict such as a tokenizer returns.")
        if name == "encoder_outputs":
            raise TypeError("encoder_outputs is not supported; give the encoder's input instead.")
        close = difflib.get_close_matches(name, sorted({*known, *LOAD_OPTIONS} - {name}), 1)
        raise TypeError(f"{name} is not a setting of a search." + (f" Did you mean {close[0]}?" if close else ""))


def resolve(loaded: LoadedModel, given: Mapping[str, Any]) -> Settings:
    """Work out the value and origin of each setting.

    From lowest to highest priority, the origins are beamviz's defaults, `generate`'s defaults, the model's generation
    config, the pipeline, a ``generation_config`` among the keywords, and the other keywords.
    """
    check_names(given)
    given = check_values(given)
    if given.get("choices") is not None:
        given["choices"] = read_choices(loaded, given["choices"])
    passed = given.pop("generation_config", None)
    if passed is not None and not isinstance(passed, GenerationConfig):
        raise TypeError(f"generation_config must be a GenerationConfig, not {type(passed).__name__}.")
    presets = loaded.presets or {}
    check_names(presets)
    if "max_length" in given:  # the pipeline's max_new_tokens would otherwise override the user's limit
        presets = {name: value for name, value in presets.items() if name != "max_new_tokens"}
    layers: dict[str, Mapping[str, Any]] = {
        "beamviz": {"num_beams": _default_width(given), "strategy": "beam"},
        "default": _DEFAULTS | ({} if loaded.presets is None else {"num_beams": 1}),
        "model": config_values(loaded.model.generation_config),
        "pipeline": presets,
        "generation_config": check_values(config_values(passed)),
        "caller": given,
    }
    merged = _layered(layers)
    settings = Settings(merged)
    _refuse(loaded, settings)
    if settings.max_new_tokens is None and settings.max_length is None:
        merged["max_new_tokens"] = Setting(_default_limit(settings), "default")
    if settings.do_sample and settings.strategy != "stochastic":
        merged.setdefault("top_k", Setting(50, "default"))
    if settings.do_sample or settings.strategy == "stochastic":
        merged.setdefault("seed", Setting(secrets.randbelow(2**31), "beamviz"))
    return Settings(merged)


def read_choices(loaded: LoadedModel, choices: Any) -> Choices:
    """Build the `Choices` of a plain list. Those that are built already are checked against the model's tokenizer."""
    if isinstance(choices, Choices):
        choices.check_tokenizer(loaded.tokenizer)
        return choices
    return Choices(choices, loaded.vocabulary.words if isinstance(loaded.vocabulary, WordList) else loaded.tokenizer)


def _default_width(given: Mapping[str, Any]) -> int:
    """Exact search gets its first bound from a beam search, which must be wide enough to return as many texts."""
    count = given.get("num_return_sequences") or 1
    return min(MAX_BEAMS, max(4, count)) if given.get("strategy") == "exact" else 4


def _default_limit(settings: Settings) -> int:
    """Under `choices`, the limit has room for the longest of them, with any tokens that open and end it."""
    if settings.choices is None:
        return 20
    return settings.choices.tree.longest + bool(settings.eos) + (settings.forced_bos_token_id is not None)


def _layered(layers: Mapping[str, Mapping[str, Any]]) -> dict[str, Setting]:
    """Merge the layers of settings, so that a later one overrides an earlier one.

    A value of None switches an inherited value off. Where nothing is inherited, it is ignored.
    """
    merged: dict[str, Setting] = {}
    for origin, layer in layers.items():
        for name, value in layer.items():
            inherited = name in merged and merged[name].origin not in ("beamviz", "default")
            if value is not None or name in _NONE_IS_A_VALUE:
                merged[name] = Setting(value, origin)
            elif inherited and name != "num_beams":
                merged[name] = Setting(_DEFAULTS.get(name), origin)
    return merged


def generate_keywords(settings: Settings) -> dict[str, Any]:
    """Translate settings to keywords of `generate`, without those that only beamviz knows or that have no effect."""
    left_out = {*OWN, *without_effect(settings)} - {"length_penalty"}
    keywords = {name: value for name, value in settings.chosen().items() if name not in left_out}
    if settings.choices is not None:
        keywords[settings.limit] = settings.value(settings.limit)  # its default is not that of generate
    if settings.num_beams == 1:
        keywords.pop("length_penalty", None)
    if settings.strategy == "stochastic":
        warped = any(settings.value(name) is not None for name in WARPERS)
        keywords["do_sample"] = warped  # generate builds its warpers only when it samples
        if warped:
            keywords["top_k"] = settings.top_k
    if settings.value("stopping_criteria") and settings.shows_scores:
        keywords |= {"output_scores": True, "return_dict_in_generate": True}
    return {"num_beams": settings.num_beams} | keywords


def _refuse(loaded: LoadedModel, settings: Settings) -> None:
    """Raise a `ValueError` for a setting that is unsupported, or that conflicts with another or with the model."""
    for name, (harmless, reason) in _REFUSED.items():
        value = settings.value(name)
        if value is not None and (harmless is None or value != harmless):
            message = f"{name} is not supported: {reason}."
            if settings[name].origin == "model":
                message += f" It is inherited from the model; pass {name}=None."
            raise ValueError(message)
    if settings.cache_implementation in ("quantized", "paged"):
        raise ValueError(f"cache_implementation={settings.value('cache_implementation')!r} is not supported.")
    for name in inputs.MODALITY_SETTINGS:
        if name in settings.chosen() and name not in modality_of(loaded).extra_settings:
            raise ValueError(f"{name} applies to Whisper, and {loaded.name} is not a speech model.")
    if modality_of(loaded).samples_by_temperature and settings.chosen().get("temperature") and not settings.do_sample:
        raise ValueError(f"{loaded.name} samples at any temperature above 0: add do_sample=True and num_beams=1.")
    if settings.do_sample and settings.temperature == 0:
        raise ValueError("temperature=0 cannot be sampled from; set do_sample=False instead.")
    if (settings.returns or 1) > max(settings.num_beams, settings.samples) and settings.strategy != "exact":
        raise ValueError(
            f"num_return_sequences={settings.returns} is more than num_beams={settings.num_beams}. Raise num_beams; "
            "for independent samples, pass num_beams=1 and do_sample=True."
        )
