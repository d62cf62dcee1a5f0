"""The modality of Whisper, which takes a clip in place of a prompt and has its own `generate` around the base one."""

import logging
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import SequenceMatcher
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from beamviz.backends.hf.inputs.arrays import read_arrays
from beamviz.backends.hf.inputs.text import TextModality
from beamviz.backends.hf.loaded_model import LoadedModel
from beamviz.backends.hf.vocabulary import TokenizerVocabulary
from beamviz.backends.user_call import PromptInput
from beamviz.record.record import Prompt
from beamviz.record.settings import WARPERS, Settings
from beamviz.record.step import Hypothesis
from beamviz.record.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import FeatureExtractionMixin, Pipeline

#: A timestamp is a token such as ``<|1.20|>``, which Whisper's tokenizer leaves out of a text.
TIMESTAMP = r"<\|\d+\.\d+\|>"
#: Warnings that Whisper's `generate` gives about its own inner workings. They come from the `_WARNING_MODULES`.
_SILENCED_WARNINGS = (
    "Passing `generation_config` together",
    "Both `max_new_tokens`",
    "['output_scores']",
    "Using custom `forced_decoder_ids`",
    "will default to language detection",
)
_SUPPRESS_SETTINGS = {
    "SuppressTokensLogitsProcessor": "suppress_tokens",
    "SuppressTokensAtBeginLogitsProcessor": "begin_suppress_tokens",
}
_WARNING_MODULES = ("generation.utils", "generation.configuration_utils", "models.whisper.generation_whisper")
#: Matches the start of a text, or a timestamp, where a word follows it with no space between.
_SEGMENT_WITHOUT_SPACE = re.compile(rf"(^|{TIMESTAMP})(?!{TIMESTAMP})(?=\S)")


class SpeechModality(TextModality):
    """A Whisper model. See `TextModality` for what each member means."""

    extra_settings = ("language", "task", "return_timestamps", "prompt_ids")
    returns_n_best = False  # it returns the best text n times
    samples_by_temperature = True
    is_audio = True

    def model_class(self, config: PreTrainedConfig, images: bool) -> type[PreTrainedModel]:
        return transformers.AutoModelForSpeechSeq2Seq

    def tokenizer_classes(self) -> list[type[PreTrainedTokenizerBase]]:
        return [transformers.AutoProcessor]

    def make_vocabulary(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Vocabulary:
        return TimedVocabulary(tokenizer, whole_outputs=True)

    def make_processor(self, model: PreTrainedModel, tokenizer_or_processor: object) -> "FeatureExtractionMixin":
        extractor = getattr(tokenizer_or_processor, "feature_extractor", None)
        return extractor or transformers.WhisperFeatureExtractor(feature_size=model.config.num_mel_bins)

    def read_prompt(self, loaded: LoadedModel, source: PromptInput, settings: Settings) -> Prompt:
        from beamviz.backends.hf.inputs.audio import read_clip, to_wav  # loads a C library that text models do not need

        prompt, audio, window = source.prompt, source.audio, source.window
        if audio is None and isinstance(prompt, Mapping) and "input_features" in prompt:
            if window is not None:
                raise ValueError("audio_window cannot cut input_features; give the clip as audio=.")
            inputs = read_arrays(prompt)
            if inputs["input_features"].shape[-1] > 2 * loaded.model.config.max_source_positions:
                raise ValueError("The features span more than one window; pass audio= with audio_window=(start, end).")
            return Prompt("audio", "audio", (), inputs, True)
        if audio is None or prompt is not None:
            raise ValueError(f"{loaded.name} is a speech model: give audio= (--audio) instead of a text prompt.")
        extractor = loaded.processor
        if extractor is None:
            raise ValueError("Audio needs the model's processor; pass it as tokenizer=.")
        rate = extractor.sampling_rate
        samples = read_clip(audio, window, rate, extractor.chunk_length)
        features = extractor(samples, sampling_rate=rate, return_tensors="np")["input_features"]
        text = f"audio, {len(samples) / rate:.1f} s"
        if window is not None:
            text += f" from {float(window[0]):g} s"
        return Prompt("audio", text, (), read_arrays({"input_features": features}), True, audio=to_wav(samples, rate))

    def limit_keywords(self, settings: Settings) -> dict[str, Any]:
        return {}

    @contextmanager
    def generate_context(self) -> Iterator[None]:
        """Silence the `_SILENCED_WARNINGS`, in this thread only."""
        loggers = [logging.getLogger(f"transformers.{name}") for name in _WARNING_MODULES]

        thread = threading.get_ident()

        def keep(record: logging.LogRecord) -> bool:
            return record.thread != thread or not any(words in record.getMessage() for words in _SILENCED_WARNINGS)

        for logger in loggers:
            logger.addFilter(keep)
        try:
            yield
        finally:
            for logger in loggers:
                logger.removeFilter(keep)

    def verify_keywords(self) -> dict[str, Any]:
        return {"force_unique_generate_call": True}  # otherwise Whisper may go on to a second window

    def generate_inputs(self, loaded: LoadedModel, source: PromptInput) -> Mapping[str, Any]:
        from beamviz.backends.hf.inputs.audio import read_clip

        if source.audio is None:
            return source.prompt
        rate = loaded.processor.sampling_rate
        samples = read_clip(source.audio, source.window, rate, loaded.processor.chunk_length)
        return loaded.processor(samples, sampling_rate=rate, return_tensors="pt")

    def call_pipeline(self, pipeline: "Pipeline", prompt: object = None) -> None:
        pipeline(np.zeros(160, np.float32))

    def restore_outer_call(self, keywords: dict[str, Any], inputs: dict[str, Any]) -> None:
        """Turn Whisper's processors back into the settings that made them.

        By the time that it calls the base `generate`, Whisper has turned its settings into logits processors and the
        decoder's first tokens. The call may be for any window of the recording, and any attempt at that window.
        """
        inputs.pop("attention_mask", None)  # it covers the whole recording, and the encoder takes no mask
        processors = []
        for processor in keywords.pop("logits_processor", None) or ():
            class_name = type(processor).__name__
            if name := _SUPPRESS_SETTINGS.get(class_name):
                keywords[name] = getattr(processor, name).tolist()
            elif class_name == "WhisperTimeStampLogitsProcessor":
                keywords["return_timestamps"] = True
            elif class_name != "WhisperNoSpeechDetection":  # this one changes no scores
                processors.append(processor)
        keywords["logits_processor"] = processors or None
        length = keywords.pop("max_length", None)
        if length and not keywords.get("max_new_tokens"):
            keywords["max_new_tokens"] = length - inputs["decoder_input_ids"].shape[1]
        # The language is already in the first tokens. Naming a single one only saves Whisper from detecting it.
        if not isinstance(keywords.get("language"), str):
            keywords.pop("language", None)
        if not keywords.get("do_sample"):
            for name in WARPERS:
                keywords.pop(name, None)

    def result_notice(self, vocabulary: Vocabulary, best: Hypothesis) -> str | None:
        # A "t" for each timestamp and a "w" for each word token. Two timestamps in a row separate two segments.
        pattern = "".join(
            "t" if is_timestamp(vocabulary, token) else "w" for token in best.tokens if token not in vocabulary.special
        )
        if "tt" in pattern and not pattern.endswith("wt"):
            return "The last segment is not closed, so generate would go on to decode a second window from its start."
        return None

    def align_wanted(
        self, vocabulary: Vocabulary, text: str, tokens: tuple[int, ...], best: Hypothesis
    ) -> tuple[int, ...]:
        words = [token for token in best.tokens if not is_timestamp(vocabulary, token)]
        if vocabulary.text(words).startswith(" "):  # each segment opens with a space
            tokens = tuple(vocabulary.encode(_SEGMENT_WITHOUT_SPACE.sub(r"\1 ", text)))
        if any(is_timestamp(vocabulary, token) for token in tokens):
            return tokens
        return with_timestamps_of(best.tokens, tokens, vocabulary)

    def inputs_code(self, prompt: Prompt) -> str:
        if "decoder_input_ids" in prompt.inputs:
            return super().inputs_code(prompt)
        features = 'processor(samples, sampling_rate=16000, return_tensors="pt")'
        return f"inputs = {features}.to(model.device, model.dtype)  # mono samples"


def is_timestamp(vocabulary: Vocabulary, token: int) -> bool:
    """Whether a token id stands for a timestamp."""
    return re.fullmatch(TIMESTAMP, vocabulary.name(token)) is not None


class TimedVocabulary(TokenizerVocabulary):
    """A vocabulary that keeps the timestamps when it decodes a text."""

    def text(self, tokens: Sequence[int]) -> str:
        parts: list[str] = []
        for are_timestamps, run in groupby(tokens, lambda token: is_timestamp(self, token)):
            if are_timestamps:
                parts.extend(map(self.name, run))
            else:
                parts.append(super().text(list(run)))
        return "".join(parts)


def with_timestamps_of(output: Sequence[int], tokens: Sequence[int], vocabulary: Vocabulary) -> tuple[int, ...]:
    """Insert the timestamps of a model's `output` into `tokens`, at the points where the two texts correspond."""
    words: list[int] = []
    timestamps: list[tuple[int, int]] = []  # how many word tokens come before each timestamp, and its id
    for token in output:
        if is_timestamp(vocabulary, token):
            timestamps.append((len(words), token))
        elif token not in vocabulary.special:
            words.append(token)

    index_in_tokens = {0: 0}  # for each index into `words`
    for tag, start, stop, other_start, other_stop in SequenceMatcher(None, words, tokens, False).get_opcodes():
        for index in range(start + 1, stop + 1):
            index_in_tokens[index] = other_start + index - start if tag == "equal" else other_stop
    index_in_tokens[len(words)] = len(tokens) if words else 0

    timed = list(tokens)
    for index, token in reversed(timestamps):
        timed.insert(index_in_tokens[index], token)
    return tuple(timed)
