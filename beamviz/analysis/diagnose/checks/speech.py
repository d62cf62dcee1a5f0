"""Checks of a speech model's clip. In one pass, the model says what it hears before it writes anything."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

import numpy as np

from beamviz.analysis.diagnose.case import Case
from beamviz.analysis.diagnose.kinds import Symptom
from beamviz.analysis.diagnose.suspect import ANY_SYMPTOM, Proof, Suspect
from beamviz.backends.inspector import SpeechScores
from beamviz.text.numbers import probability

_LAST_FRAMES = 2
#: Whisper's features are a quarter of the log10 of the power, plus 1. Samples from -1 to 1 cannot bring them above 2.
_LOUDEST, _GAIN_OF_INTEGERS = 2.2, math.log10(32768**2) / 4
_FEWEST_SURE_TOKENS, _SURE_OF_WORDS = 5, -1.0  # the latter is the logprob_threshold that Whisper's authors use
_SILENT = 0.6  # the no_speech_threshold that Whisper's authors use
_SURE_OF_LANGUAGE, _RULED_OUT_LANGUAGE = 0.5, 0.05


def unscaled_audio(case: Case) -> Iterator[Suspect]:
    """The samples lie far outside -1 to 1, as 16-bit integers do that were never divided by 32768."""
    if not _is_unscaled(case):
        return
    features = case.prompt.inputs["input_features"]
    yield Suspect(
        "unscaled_audio",
        "The audio is louder than samples from -1 to 1 can be, as when 16-bit integers are passed as they are.",
        "Scale the samples to the range from -1 to 1. For signed 16-bit integers, divide them by 32768.",
        prompt=replace(case.prompt, inputs=case.prompt.inputs | {"input_features": features - _GAIN_OF_INTEGERS}),
        proof=Proof.MEASURED,
        explains=ANY_SYMPTOM,
    )


def no_speech_or_wrong_language(case: Case) -> Iterator[Suspect]:
    """The model hears no speech, or hears another language than the one that it was told to write."""
    if not case.may_run or case.inspector is None or not case.backend.capabilities.is_audio or _is_unscaled(case):
        return
    scores = case.inspector.speech_scores(case.prompt)
    if scores is None:
        return
    if scores.no_speech > _SILENT:
        chance = probability(math.log(scores.no_speech))
        evidence = f"The model hears no speech in the clip: it gives its no-speech token {chance}."
        # Speech that starts late can get that token too, but the model is then sure of its words.
        log_probs = case.output.log_probs
        is_sure = len(log_probs) >= _FEWEST_SURE_TOKENS and fmean(log_probs) > _SURE_OF_WORDS
        advice = (
            "Check that the clip is the right one, is not silent and has the sampling rate that the processor was "
            "told, or skip such clips with no_speech_threshold."
        )
        yield Suspect(
            "no_speech", evidence, advice, proof=Proof.NONE if is_sure else Proof.MEASURED, explains=ANY_SYMPTOM
        )
    if scores.languages:
        yield from _wrong_language(case, scores)


def full_window(case: Case) -> Iterator[Suspect]:
    """A captured clip has sound up to the end of the model's window, at which a processor cuts longer audio."""
    features = case.prompt.inputs.get("input_features")
    # Longer audio is transcribed window by window, which needs timestamps.
    if features is None or case.prompt.captured is None or case.settings.value("return_timestamps"):
        return
    if np.ptp(features[..., -_LAST_FRAMES:]) > 0:  # the silence that pads a short clip is constant
        yield Suspect(
            "truncated_prompt",
            "The audio fills the model's whole window, so the processor has dropped whatever came after it.",
            'Give the processor truncation=False, padding="longest" and return_attention_mask=True, and give generate '
            "return_timestamps=True.",
            proof=Proof.MEASURED if case.prompt.captured.has_cut_audio else Proof.THRESHOLD,
            explains={Symptom.UNEXPECTED},
        )


def _is_unscaled(case: Case) -> bool:
    features = case.prompt.inputs.get("input_features") if case.backend.capabilities.is_audio else None
    return features is not None and float(features.max()) > _LOUDEST


def _wrong_language(case: Case, scores: SpeechScores) -> Iterator[Suspect]:
    heard = max(scores.languages, key=scores.languages.__getitem__)
    told = next((code for code, token in scores.language_ids.items() if token in case.prompt.start), heard)
    chances = {code: probability(math.log(max(scores.languages[code], 1e-30))) for code in (heard, told)}
    if scores.languages[heard] < _SURE_OF_LANGUAGE:
        evidence = (
            f"The model cannot tell which language it hears: it gives {told!r} {chances[told]}, and none more than "
            f"{chances[heard]}. Speech sounds so to it if its sampling rate is another than the processor was told."
        )
        yield Suspect("unclear_audio", evidence, proof=Proof.NONE, is_notable=case.fails)
        return
    if scores.languages[told] > _RULED_OUT_LANGUAGE or scores.no_speech > _SILENT:
        return
    evidence = (
        f"The model was told that the language is {told!r}, but it hears {heard!r}: it gives {heard!r} "
        f"{chances[heard]} and {told!r} {chances[told]}."
    )
    settings, inputs = {"language": heard}, case.prompt.inputs
    if "decoder_input_ids" in inputs:  # a captured call has its language among the decoder's first tokens
        start = inputs["decoder_input_ids"]
        start = np.where(start == scores.language_ids[told], scores.language_ids[heard], start)
        settings, inputs = {}, inputs | {"decoder_input_ids": start}
    yield Suspect(
        "wrong_language",
        evidence,
        f"Pass language={heard!r}.",
        settings,
        prompt=replace(case.prompt, inputs=inputs),
        setting="language",
        proof=Proof.MEASURED,
        explains=ANY_SYMPTOM,
    )
