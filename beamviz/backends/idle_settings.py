"""Find the settings that a user gave and that change nothing in a search."""

from beamviz.record.settings import WARPERS, Settings
from beamviz.text.code import brief

#: Values that ask for nothing, so that a user who passes one needs no notice.
_NEUTRAL = {
    "do_sample": False,
    "length_penalty": 1.0,
    "early_stopping": False,
    "diversity_penalty": 0,
    "temperature": 1,
    "top_p": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "cache_implementation": "dynamic",
}
DYNAMIC_CACHE = "a search uses a dynamic cache on the model's device, which may round differently or need more memory"


#: These shape what `generate` returns or how it runs, and a search leaves them out.
IDLE = {
    "output_scores",
    "output_logits",
    "output_attentions",
    "output_hidden_states",
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "assistant_confidence_threshold",
    "assistant_lookbehind",
    "assistant_ensemble_weight",
    "return_dict_in_generate",
    "cache_implementation",
    "cache_config",
    "max_cache_len",
    "compile_config",
    "disable_compile",
    "continuous_batching_config",
    "max_matching_ngram_size",
    "target_lookbehind",
}


def without_effect(settings: Settings) -> dict[str, str]:
    """The user's settings that change nothing in this search, each with the reason."""
    strategy = settings.strategy
    reasons = dict.fromkeys(IDLE, "it does not change which text is written")
    reasons["cache_implementation"] = DYNAMIC_CACHE
    if not settings.do_sample and strategy in ("beam", "exact"):
        reasons |= dict.fromkeys((*WARPERS, "seed"), "nothing is sampled; set do_sample=True")
    if strategy == "beam" and settings.num_beams == 1:
        reasons |= dict.fromkeys(("length_penalty", "early_stopping"), "one beam has no rivals; raise num_beams")
    if strategy in ("stochastic", "exact"):
        reasons["early_stopping"] = f"{strategy} search has its own stopping rule"
    if settings.value("stopping_criteria"):
        del reasons["output_scores"], reasons["return_dict_in_generate"]
    if settings.value("guidance_scale", 1) == 1:
        reasons |= dict.fromkeys(("negative_prompt_ids", "negative_prompt_attention_mask"), "set guidance_scale")
    if strategy != "exact":
        reasons["node_budget"] = 'it bounds only strategy="exact"'
    if settings.num_beam_groups == 1:
        reasons["diversity_penalty"] = "there is one group; set num_beam_groups"
    if not settings.eos:
        reasons |= dict.fromkeys(("min_length", "min_new_tokens"), "there is no eos_token_id to hold back")
    chosen = {name: value for name, value in settings.chosen().items() if value is not None}
    if settings.max_new_tokens is not None:
        reasons["max_length"] = "max_new_tokens takes precedence"
    return {name: reasons[name] for name in chosen if name in reasons and chosen[name] != _NEUTRAL.get(name)}


def is_default_beam_sampling(settings: Settings) -> bool:
    """Whether a search samples with several beams only because that is beamviz's default width."""
    return settings.do_sample and settings.strategy == "beam" and settings["num_beams"].origin == "beamviz"


def notices(settings: Settings) -> list[str]:
    """Write a notice for each setting that has no effect, or that acts differently than it does in `generate`."""
    idle = without_effect(settings)
    sentences = [
        f"{name}={brief(settings.value(name))} has no effect: {reason}."
        for name, reason in idle.items()
        if settings[name].origin != "pipeline"
    ]
    if is_default_beam_sampling(settings):
        sentences.append(
            f"This is beam sampling with num_beams={settings.num_beams}, beamviz's default, which hides bad samples. "
            "For plain sampling, as generate does it, pass num_beams=1."
        )
    return sentences
