"""Whisper: a clip in place of a prompt, and a `generate` with ways of its own."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import transformers

from beamviz.models.inputs.arrays import read_arrays
from beamviz.models.inputs.text import Source, Text
from beamviz.models.subject import Subject
from beamviz.record.record import Prompt
from beamviz.record.settings import Settings
from beamviz.record.step import Hypothesis
from beamviz.record.vocabulary import Vocabulary

#: Warnings that Whisper's `generate` gives about its own inner workings, and the modules that give them.
_CHATTER = (
    "Passing `generation_config` together",
    "Both `max_new_tokens`",
    "['output_scores']",
    "Using custom `forced_decoder_ids`",
    "will default to language detection",
)
_CHATTY = ("generation.utils", "generation.configuration_utils", "models.whisper.generation_whisper")


class Speech(Text):
    """See `Text` for what each member means."""

    settings = ("language", "task", "return_timestamps")
    n_best = False  # it returns the best text n times
    listens = True

    def model_class(self, config: Any, images: bool) -> Any:
        return transformers.AutoModelForSpeechSeq2Seq

    def reader_classes(self) -> list[Any]:
        return [transformers.AutoProcessor]

    def processor(self, model: Any, reader: Any) -> Any:
        extractor = getattr(reader, "feature_extractor", None)
        return extractor or transformers.WhisperFeatureExtractor(feature_size=model.config.num_mel_bins)

    def read(self, subject: Subject, source: Source, settings: Settings) -> Prompt:
        from beamviz.models.audio import read_clip, to_wav  # loads a C library that text models do not need

        prompt, audio, window = source.prompt, source.audio, source.window
        if audio is None and isinstance(prompt, Mapping) and "input_features" in prompt:
            inputs = read_arrays(prompt)
            if inputs["input_features"].shape[-1] > 2 * subject.model.config.max_source_positions:
                raise ValueError("The features span more than one window; pass audio= with audio_window=(start, end).")
            return Prompt("audio", "audio", (), inputs, True)
        if audio is None or prompt is not None:
            raise ValueError(f"{subject.name} listens: give audio= (--audio) instead of a text prompt.")
        extractor = subject.processor
        if extractor is None:
            raise ValueError("Audio needs the model's processor; pass it as tokenizer=.")
        rate = extractor.sampling_rate
        samples = read_clip(audio, window, rate, extractor.chunk_length)
        features = extractor(samples, sampling_rate=rate, return_tensors="np")["input_features"]
        text = f"audio, {len(samples) / rate:.1f} s" + (f" from {float(window[0]):g} s" if window is not None else "")
        return Prompt("audio", text, (), read_arrays({"input_features": features}), True, audio=to_wav(samples, rate))

    def limit_keywords(self, settings: Settings) -> dict[str, Any]:
        return {}

    @contextmanager
    def calling(self) -> Iterator[None]:
        loggers = [logging.getLogger(f"transformers.{name}") for name in _CHATTY]

        def keep(record: logging.LogRecord) -> bool:
            return not any(words in record.getMessage() for words in _CHATTER)

        for logger in loggers:
            logger.addFilter(keep)
        try:
            yield
        finally:
            for logger in loggers:
                logger.removeFilter(keep)

    def check_keywords(self) -> dict[str, Any]:
        return {"force_unique_generate_call": True}  # or it goes on to a second window if it can

    def wanted(self, vocabulary: Vocabulary, text: str, tokens: tuple[int, ...], best: Hypothesis) -> tuple[int, ...]:
        return tuple(vocabulary.encode(" " + text)) if best.text.startswith(" ") and text[:1].strip() else tokens

    def code(self, prompt: Prompt) -> str:
        return 'inputs = processor(samples, sampling_rate=16000, return_tensors="pt").to(model.device)  # mono samples'
