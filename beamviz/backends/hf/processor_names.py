"""Name each logits processor that `generate` prepared after the setting that made it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, PrefixConstrainedLogitsProcessor

from beamviz.processors.chain import Processor, ScoreFunction
from beamviz.processors.choices import Choices
from beamviz.record.settings import Settings
from beamviz.text.code import describe_code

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


class AllowedTokensProxy:
    """Is given to `generate` in place of the user's ``prefix_allowed_tokens_fn``.

    `generate` builds a processor around it. Through the proxy, that one processor can call any copy of the user's
    function, with the batch id that the prompt had in a captured call.
    """

    def __init__(self) -> None:
        self.first_id = 0
        self._function: Any = None

    def __call__(self, batch_id: int, ids: Tensor) -> list[int]:
        return self._function(self.first_id + batch_id, ids)

    def set_batch_index(self, processor: PrefixConstrainedLogitsProcessor, rows: int, batch_index: int) -> None:
        """Shift the batch ids to those of the prompt at `batch_index` in a batch.

        Releases of ``transformers`` differ in how many ids a prompt of `rows` rows gets, so a dummy call counts them.
        """
        allowed: dict[int, list[int]] = {}
        zeros = torch.zeros(rows, 1, device="cpu")
        self.bind(processor, lambda batch_id, _: allowed.setdefault(batch_id, [0]))(zeros.long(), zeros)
        self.first_id = batch_index * len(allowed)

    def bind(
        self, processor: PrefixConstrainedLogitsProcessor, function: Callable[[int, Tensor], list[int]]
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """Return a version of `processor` that calls `function`."""

        def apply(ids: Tensor, scores: Tensor) -> Tensor:
            self._function = function
            return processor(ids, scores)

        return apply


def name_processors(
    processors: Sequence[LogitsProcessor],
    settings: Settings,
    proxy: AllowedTokensProxy,
    batch_index: int,
    prompt_length: int,
    choices: ScoreFunction | None,
) -> list[Processor]:
    """Name each processor after the setting that made it or, if it is the user's own, after its class.

    `batch_index` is the index of the prompt in a captured call's batch, or 0. The mask for `choices` gets the place
    that `generate` gives to ``prefix_allowed_tokens_fn``, so that both have the same results.
    """
    named = []
    for processor in processors:
        class_name = type(processor).__name__
        if isinstance(processor, Choices):
            named.append(Processor(describe_code(processor), processor.as_in_generate(prompt_length), is_pure=True))
        elif any(processor is given for given in settings.logits_processor):
            named.append(Processor(describe_code(processor), processor))
        elif isinstance(processor, PrefixConstrainedLogitsProcessor):
            if (function := settings.value("prefix_allowed_tokens_fn")) is not None:
                proxy.set_batch_index(processor, max(settings.num_beams, settings.samples), batch_index)
                named.append(Processor(_SETTING_OF[class_name], function, build=partial(proxy.bind, processor)))
            if choices is not None:
                named.append(Processor("choices", choices, is_pure=True))
        # From min_new_tokens, generate also derives a min_length that does the very same.
        elif class_name != "MinLengthLogitsProcessor" or not settings.min_new_tokens:
            named.append(
                Processor(_SETTING_OF.get(class_name, class_name), processor, is_pure=class_name not in _STATEFUL)
            )
    return named
