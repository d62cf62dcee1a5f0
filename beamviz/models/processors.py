"""The logits processors that `generate` prepared, each traced to the setting that made it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers import PrefixConstrainedLogitsProcessor

from beamviz.record.settings import Settings, describe_code

_SETTING_OF = {
    "UnbatchedClassifierFreeGuidanceLogitsProcessor": "guidance_scale",
    "SynthIDTextWatermarkLogitsProcessor": "watermarking_config",
    "SequenceBiasLogitsProcessor": "sequence_bias",
    "EncoderRepetitionPenaltyLogitsProcessor": "encoder_repetition_penalty",
    "RepetitionPenaltyLogitsProcessor": "repetition_penalty",
    "NoRepeatNGramLogitsProcessor": "no_repeat_ngram_size",
    "EncoderNoRepeatNGramLogitsProcessor": "encoder_no_repeat_ngram_size",
    "NoBadWordsLogitsProcessor": "bad_words_ids",
    "MinLengthLogitsProcessor": "min_length",
    "MinNewTokensLengthLogitsProcessor": "min_new_tokens",
    "PrefixConstrainedLogitsProcessor": "prefix_allowed_tokens_fn",
    "ForcedBOSTokenLogitsProcessor": "forced_bos_token_id",
    "ForcedEOSTokenLogitsProcessor": "forced_eos_token_id",
    "InfNanRemoveLogitsProcessor": "remove_invalid_values",
    "ExponentialDecayLengthPenalty": "exponential_decay_length_penalty",
    "SuppressTokensLogitsProcessor": "suppress_tokens",
    "SuppressTokensAtBeginLogitsProcessor": "begin_suppress_tokens",
    "TemperatureLogitsWarper": "temperature",
    "TopHLogitsWarper": "top_h",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
    "TypicalLogitsWarper": "typical_p",
    "EpsilonLogitsWarper": "epsilon_cutoff",
    "EtaLogitsWarper": "eta_cutoff",
    "WatermarkLogitsProcessor": "watermarking_config",
    "LogitNormalization": "renormalize_logits",
    "WhisperTimeStampLogitsProcessor": "return_timestamps",
}
_STATEFUL = ("SynthIDTextWatermarkLogitsProcessor", "UnbatchedClassifierFreeGuidanceLogitsProcessor")


@dataclass(frozen=True)
class Processor:
    """`code` is the processor or, with `build`, what `build` makes it from. It may keep state unless `is_pure`."""

    name: str
    code: Any
    is_pure: bool = False
    build: Callable[[Any], Any] | None = None


def name_processors(processors: Sequence[Any], settings: Settings) -> list[Processor]:
    """Each processor under the setting that made it or, if it is the user's own, its class."""
    named = []
    for processor in processors:
        kind = type(processor).__name__
        if any(processor is own for own in settings.logits_processor):
            named.append(Processor(describe_code(processor), processor))
        elif isinstance(processor, PrefixConstrainedLogitsProcessor):
            build = partial(PrefixConstrainedLogitsProcessor, num_beams=settings.num_beams)
            named.append(Processor(_SETTING_OF[kind], settings.value("prefix_allowed_tokens_fn"), build=build))
        # From min_new_tokens, generate also derives a min_length that does the very same.
        elif kind != "MinLengthLogitsProcessor" or not settings.min_new_tokens:
            named.append(Processor(_SETTING_OF.get(kind, kind), processor, is_pure=kind not in _STATEFUL))
    return named
