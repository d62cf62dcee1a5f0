"""From whatever the user calls a prompt to the arrays that `generate` takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from beamviz.models.loading import Subject
from beamviz.record.record import Prompt
from beamviz.record.settings import Settings

INPUTS = ("input_ids", "attention_mask", "token_type_ids", "decoder_input_ids", "input_features")
_BATCH = "A search takes one prompt, not a batch of {}. Run one search for each, or use beamviz.audit."


def is_text(prompt: Any) -> bool:
    """Whether a prompt needs a tokenizer."""
    if isinstance(prompt, list | tuple) and prompt:
        return isinstance(prompt[0], str | Mapping)
    return prompt is None or isinstance(prompt, str)


def read_prompt(subject: Subject, prompt: Any, settings: Settings, audio: Any = None, window: Any = None) -> Prompt:
    """Tokenize and check a prompt. Its `start` is left for `generate` to decide."""
    if isinstance(prompt, Prompt):
        return prompt
    if audio is not None or window is not None or subject.is_speech:
        return _speech(subject, prompt, audio, window)
    if prompt is None:
        raise ValueError("There is no prompt; give a text, chat messages or token ids.")
    kind, messages = "ids", None
    if isinstance(prompt, list | tuple) and prompt and all(isinstance(item, str) for item in prompt):
        if len(prompt) > 1:
            raise ValueError(_BATCH.format(len(prompt)))
        prompt = prompt[0]
    if isinstance(prompt, str):
        kind, inputs = "text", _tokenize(subject, prompt)
    elif isinstance(prompt, list | tuple) and is_text(prompt):
        kind, inputs = "chat", _chat(subject, prompt)
        messages = [dict(message) for message in prompt]
    else:
        inputs = _arrays(prompt if isinstance(prompt, Mapping) else {"input_ids": prompt})
    if "input_ids" not in inputs:
        raise ValueError("The prompt has no input_ids.")
    blank_source = subject.encoder_decoder and isinstance(prompt, str) and not prompt.strip()
    if blank_source or not inputs["input_ids"].size:
        kind, inputs = "ids", _from_nothing(subject, settings)
    _check_padding(subject, inputs, settings)
    _check_ids(subject, inputs)
    text = prompt if isinstance(prompt, str) else subject.vocabulary.spell(inputs["input_ids"][0].tolist())
    return Prompt(kind, text, (), inputs, subject.encoder_decoder, messages)


def _tokenize(subject: Subject, text: str) -> dict[str, np.ndarray]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"The prompt is not valid Unicode at character {error.start}.") from error
    if subject.tokenizer is None:
        return _arrays({"input_ids": subject.vocabulary.encode(text)})
    return _arrays(subject.tokenizer(text, return_token_type_ids=False, return_attention_mask=True, verbose=False))


def _chat(subject: Subject, messages: Sequence[Any]) -> dict[str, np.ndarray]:
    if not all(isinstance(message, Mapping) and "role" in message and "content" in message for message in messages):
        raise ValueError('Each chat message must be a dict with "role" and "content".')
    if not getattr(subject.tokenizer, "chat_template", None):
        raise ValueError(f"{subject.name} has no chat template; give the prompt as text, or use a chat model.")
    begun = messages[-1]["role"] == "assistant"
    try:
        encoded = subject.tokenizer.apply_chat_template(
            list(messages), add_generation_prompt=not begun, continue_final_message=begun, return_dict=True
        )
    except Exception as error:  # templates raise what they like
        raise ValueError(f"The chat template refused the messages: {error}") from error
    return _arrays({name: encoded[name] for name in ("input_ids", "attention_mask")})


def _arrays(given: Mapping[str, Any]) -> dict[str, np.ndarray]:
    arrays = {}
    for name, value in given.items():
        if name not in INPUTS:
            raise ValueError(f"The prompt holds {name}, which is not supported; it may hold {', '.join(INPUTS)}.")
        if isinstance(value, torch.Tensor):
            value = (value.float() if value.is_floating_point() else value).detach().cpu().numpy()
        try:
            array = np.array(value)
        except ValueError as error:  # rows of unequal length
            raise ValueError(_BATCH.format(len(value))) from error
        features = name == "input_features"
        if array.ndim == 0 or (array.size and array.dtype.kind not in ("f" if features else "iub")):
            raise TypeError(f"The prompt must be text, chat messages or whole-number token ids, not {value!r:.60}.")
        array = array[None] if array.ndim == 1 + features else array
        if array.ndim != 2 + features or len(array) != 1:
            raise ValueError(_BATCH.format(len(array)))
        arrays[name] = array.astype(np.float32 if features else np.int64)
    return arrays


def _from_nothing(subject: Subject, settings: Settings) -> dict[str, np.ndarray]:
    bos = settings.bos_token_id
    if subject.encoder_decoder or bos is None:
        cause = "an encoder-decoder model needs a source" if subject.encoder_decoder else "the model has no BOS token"
        raise ValueError(f"The prompt is empty, and {cause}. Give at least one token.")
    return _arrays({"input_ids": [bos], "attention_mask": [1]})


def _check_padding(subject: Subject, inputs: dict[str, np.ndarray], settings: Settings) -> None:
    ids, mask, pad = inputs["input_ids"], inputs.get("attention_mask"), settings.pad_token_id
    if mask is not None and mask.shape != ids.shape:
        raise ValueError(f"attention_mask has shape {mask.shape} but input_ids {ids.shape}.")
    ends_in_pad = ids[0, -1] == pad and pad not in settings.eos
    if not subject.encoder_decoder and (ends_in_pad if mask is None else not mask[0, -1]):
        raise ValueError("The prompt is padded on the right, so the model would continue the padding. Remove it.")


def _check_ids(subject: Subject, inputs: dict[str, np.ndarray]) -> None:
    size = np.inf if subject.is_function else subject.model.get_input_embeddings().weight.shape[0]
    for ids in (inputs["input_ids"], inputs.get("decoder_input_ids", np.zeros(0))):
        if len(strays := ids[(ids < 0) | (ids >= size)]):
            raise ValueError(f"The prompt holds the token id {strays[0]}, which is not in the model's vocabulary.")


def _speech(subject: Subject, prompt: Any, audio: Any, window: Any) -> Prompt:
    from beamviz.models.audio import read_clip, to_wav  # loads a C library that text models do not need

    if not subject.is_speech:
        raise ValueError(f"audio and audio_window need a Whisper model, and {subject.name} is not one.")
    if audio is None and isinstance(prompt, Mapping) and "input_features" in prompt:
        inputs = _arrays(prompt)
        if inputs["input_features"].shape[-1] > 2 * subject.model.config.max_source_positions:
            raise ValueError("The features span more than one window; pass audio= with audio_window=(start, end).")
        return Prompt("audio", "audio", (), inputs, True)
    if audio is None or prompt is not None:
        raise ValueError(f"{subject.name} listens: give audio= (--audio) instead of a text prompt.")
    extractor = subject.feature_extractor
    if extractor is None:
        raise ValueError("Audio needs the model's processor; pass it as tokenizer=.")
    rate = extractor.sampling_rate
    samples = read_clip(audio, window, rate, extractor.chunk_length)
    features = extractor(samples, sampling_rate=rate, return_tensors="np")["input_features"]
    text = f"audio, {len(samples) / rate:.1f} s" + (f" from {float(window[0]):g} s" if window is not None else "")
    return Prompt("audio", text, (), _arrays({"input_features": features}), True, audio=to_wav(samples, rate))
