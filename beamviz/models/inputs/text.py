"""Text, chat messages and token ids: the input of most models, and the base of the other kinds."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import transformers
from transformers.models.auto import modeling_auto

from beamviz.models.inputs.arrays import BATCH, read_arrays
from beamviz.models.subject import Subject
from beamviz.record.record import Prompt
from beamviz.record.settings import Settings
from beamviz.record.step import Hypothesis
from beamviz.record.vocabulary import Vocabulary


@dataclass(frozen=True, eq=False)
class Source:
    """The input as the user gave it."""

    prompt: Any = None
    audio: Any = None
    window: Any = None


def is_text(prompt: Any) -> bool:
    """Whether a prompt needs a tokenizer."""
    if isinstance(prompt, list | tuple) and prompt:
        return isinstance(prompt[0], str | Mapping)
    return prompt is None or isinstance(prompt, str)


class Text:
    """How a model that takes text is loaded, prompted and called."""

    #: Keywords that this kind's `generate` takes besides the usual ones.
    settings: tuple[str, ...] = ()
    #: Whether `generate` returns the n best texts when asked for n.
    n_best = True
    #: Whether an audit's sources are clips.
    listens = False

    def model_class(self, config: Any) -> Any:
        """What loads a model of this config by name."""
        if config.is_encoder_decoder:
            return transformers.AutoModelForSeq2SeqLM
        masked = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.get(config.model_type)
        if masked and not getattr(config, "is_decoder", False):
            raise ValueError(f"it is a {config.model_type} encoder, which does not generate text.")
        return transformers.AutoModelForCausalLM

    def reader_class(self) -> Any:
        """What loads the model's tokenizer or processor."""
        return transformers.AutoTokenizer

    def processor(self, model: Any, reader: Any) -> Any:
        """`Subject.processor`, given the tokenizer or processor that was loaded or passed."""
        return None

    def read(self, subject: Subject, source: Source, settings: Settings) -> Prompt:
        """Tokenize and check a prompt. Its `start` is left for `generate` to decide."""
        if source.audio is not None or source.window is not None:
            raise ValueError(f"audio and audio_window need a Whisper model, and {subject.name} is not one.")
        return _read_text(subject, source.prompt, settings)

    def limit_keywords(self, settings: Settings) -> dict[str, Any]:
        """What keeps `generate` from warning about a `max_length` that is overruled in any case."""
        return {"max_length": None} if settings.max_new_tokens and settings.max_length else {}

    def calling(self) -> AbstractContextManager[None]:
        """The context in which beamviz calls `generate`."""
        return nullcontext()

    def check_keywords(self) -> dict[str, Any]:
        """What `verify` adds to the call."""
        return {}

    def wanted(self, vocabulary: Vocabulary, text: str, tokens: tuple[int, ...], best: Hypothesis) -> tuple[int, ...]:
        """A wanted text's `tokens`, in the form that the model gives to outputs such as `best`."""
        return tokens

    def code(self, prompt: Prompt) -> str:
        """Python code that sets ``inputs``."""
        if prompt.kind == "chat" and prompt.messages:
            flag = "continue_final_message" if prompt.messages[-1]["role"] == "assistant" else "add_generation_prompt"
            arguments = f'{prompt.messages!r}, {flag}=True, return_tensors="pt"'
            return f"inputs = tokenizer.apply_chat_template({arguments}).to(model.device)"
        if prompt.kind == "text" and "attention_mask" in prompt.inputs:
            return f'inputs = tokenizer({prompt.text!r}, return_tensors="pt").to(model.device)'
        tensors = (
            f"{name!r}: torch.tensor({array.tolist()}, device=model.device)" for name, array in prompt.inputs.items()
        )
        return f"inputs = {{{', '.join(tensors)}}}"


def _read_text(subject: Subject, prompt: Any, settings: Settings) -> Prompt:
    if prompt is None:
        raise ValueError("There is no prompt; give a text, chat messages or token ids.")
    kind, messages = "ids", None
    if isinstance(prompt, list | tuple) and prompt and all(isinstance(item, str) for item in prompt):
        if len(prompt) > 1:
            raise ValueError(BATCH.format(len(prompt)))
        prompt = prompt[0]
    if isinstance(prompt, str):
        kind, inputs = "text", _tokenize(subject, prompt)
    elif isinstance(prompt, list | tuple) and is_text(prompt):
        kind, inputs = "chat", _chat(subject, prompt)
        messages = [dict(message) for message in prompt]
    else:
        inputs = read_arrays(prompt if isinstance(prompt, Mapping) else {"input_ids": prompt})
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
        return read_arrays({"input_ids": subject.vocabulary.encode(text)})
    return read_arrays(subject.tokenizer(text, return_token_type_ids=False, return_attention_mask=True, verbose=False))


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
    return read_arrays({name: encoded[name] for name in ("input_ids", "attention_mask")})


def _from_nothing(subject: Subject, settings: Settings) -> dict[str, np.ndarray]:
    bos = settings.bos_token_id
    if subject.encoder_decoder or bos is None:
        cause = "an encoder-decoder model needs a source" if subject.encoder_decoder else "the model has no BOS token"
        raise ValueError(f"The prompt is empty, and {cause}. Give at least one token.")
    return read_arrays({"input_ids": [bos], "attention_mask": [1]})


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
