"""The modality of models that take text, chat messages or token ids. It is the base class of the other modalities."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto import modeling_auto

from beamviz.backends.hf.inputs.arrays import BATCH_ERROR, read_arrays
from beamviz.backends.hf.inputs.chat import (
    apply_template,
    arguments_code,
    complete_messages,
    has_template,
    ignored_keywords,
    pipeline_renderer,
    with_template_keywords,
)
from beamviz.backends.hf.keywords import intercept_generate
from beamviz.backends.hf.loaded_model import LoadedModel
from beamviz.backends.hf.vocabulary import TokenizerVocabulary
from beamviz.backends.user_call import PADDED_ON_THE_RIGHT, PromptInput, is_chat
from beamviz.record.record import Prompt
from beamviz.record.settings import Settings
from beamviz.record.step import Hypothesis
from beamviz.record.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import FeatureExtractionMixin, Pipeline, ProcessorMixin

#: Settings that hold ids, and the shape of the tensor that `generate` takes.
TENSOR_SETTINGS = {"prompt_ids": (-1,), "negative_prompt_ids": (1, -1), "negative_prompt_attention_mask": (1, -1)}
_NO_MEDIA = "it needs an image-text model, with its processor as tokenizer=."


def is_text(prompt: Any) -> bool:
    """Whether a prompt needs a tokenizer."""
    if isinstance(prompt, list | tuple) and prompt:
        return isinstance(prompt[0], str | Mapping)
    return prompt is None or isinstance(prompt, str)


def media_in(prompt: Any) -> list[str]:
    """List the types of the parts of chat messages that are not text, such as ``"image"``."""
    if not is_chat(prompt):
        return []
    types = []
    for message in prompt:
        if isinstance(message.get("content"), list | tuple):
            parts = [part for part in message["content"] if isinstance(part, Mapping)]
            # A part with no "type" is named after a key, as in {"image": ...}.
            types += [part.get("type", min(part, default="text")) for part in parts]
    return [part_type for part_type in types if part_type != "text"]


def refuse_audio(loaded: LoadedModel, source: PromptInput) -> None:
    """Refuse a clip or a window that was given to a model that takes no audio."""
    if source.audio is not None or source.window is not None:
        raise ValueError(f"audio and audio_window need a Whisper model, and {loaded.name} is not one.")


class TextModality:
    """How a model that takes text is loaded, prompted and called."""

    #: Keywords that this modality's `generate` takes besides the usual ones.
    extra_settings: tuple[str, ...] = ()
    #: Whether `generate` returns the n best texts when asked for n.
    returns_n_best = True
    #: Whether `generate` ignores `do_sample`, and samples whenever it is given a temperature.
    samples_by_temperature = False
    #: Whether the model takes audio in place of a text prompt.
    is_audio = False

    def model_class(self, config: PreTrainedConfig, images: bool) -> type[PreTrainedModel]:
        """Choose the auto class that loads a model with this config. `images` says that the prompt holds images."""
        if config.is_encoder_decoder:
            return transformers.AutoModelForSeq2SeqLM
        masked = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.get(config.model_type)
        if masked and not getattr(config, "is_decoder", False):
            raise ValueError(f"it is a {config.model_type} encoder, which does not generate text.")
        return transformers.AutoModelForCausalLM

    def tokenizer_classes(self) -> list[type[PreTrainedTokenizerBase]]:
        """List the auto classes that may load the model's tokenizer or processor, in the order to try them."""
        return [transformers.AutoTokenizer]

    def make_vocabulary(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Vocabulary:
        """Make the `Vocabulary` that converts between the model's tokens and text."""
        return TokenizerVocabulary(tokenizer, whole_outputs=model.config.is_encoder_decoder)

    def make_processor(
        self, model: PreTrainedModel, tokenizer_or_processor: object
    ) -> "ProcessorMixin | FeatureExtractionMixin | None":
        """Return the value for `LoadedModel.processor`, given the tokenizer or processor that was loaded or passed."""
        return None

    def read_prompt(self, loaded: LoadedModel, source: PromptInput, settings: Settings) -> Prompt:
        """Tokenize and check a prompt. Its `start` is left for `generate` to decide."""
        refuse_audio(loaded, source)
        prompt = _single_text(source.prompt)
        keywords = dict(source.template_keywords or {})
        if loaded.pipeline is None or not (isinstance(prompt, str) or is_chat(prompt)):
            return _read_text(loaded, prompt, keywords, settings)
        inputs = self.generate_inputs(loaded, source)  # made by the pipeline itself
        tokenized = _read_text(loaded, inputs, keywords, settings)
        if isinstance(prompt, str):
            return replace(tokenized, text=prompt)
        return replace(tokenized, ignored_keywords=ignored_keywords(pipeline_renderer(loaded.pipeline), keywords))

    def call_pipeline(self, pipeline: "Pipeline", prompt: object = "a") -> None:
        """Call a pipeline on a prompt. The default is a dummy, for when only the settings are of interest."""
        pipeline(prompt)

    def restore_outer_call(self, keywords: dict[str, Any], inputs: dict[str, Any]) -> None:
        """Rewrite the arguments of a captured call, in place, so that they suit the model's own `generate`.

        A capture sees the call to `GenerationMixin.generate`. A model that overrides that method has already changed
        the user's arguments by then.
        """

    def generate_inputs(self, loaded: LoadedModel, source: PromptInput) -> Mapping[str, Any]:
        """Build the inputs that the user would hand to `generate`.

        This does not call `read_prompt`, so that `Search.verify` also catches a mistake in that method.
        """
        prompt, tokenizer = _single_text(source.prompt), loaded.tokenizer
        pipeline = loaded.pipeline
        keywords = source.template_keywords or {}
        if pipeline is not None and is_text(prompt):
            if is_chat(prompt):
                prompt = complete_messages(pipeline_renderer(pipeline), prompt, keywords)
                pipeline = with_template_keywords(pipeline, keywords)
            prompt = intercept_generate(pipeline, lambda probe: self.call_pipeline(probe, prompt))[0]
        elif is_chat(prompt):
            prompt = apply_template(tokenizer, prompt, keywords)
        elif isinstance(prompt, str) and tokenizer is not None:
            prompt = tokenizer(prompt, return_token_type_ids=False, verbose=False)
        elif not isinstance(prompt, Mapping):
            prompt = {"input_ids": loaded.vocabulary.encode(prompt) if isinstance(prompt, str) else prompt}
        is_empty = "input_ids" in prompt and not math.prod(np.shape(prompt["input_ids"]))
        return {} if is_empty else prompt  # generate then starts from BOS

    def prompt_notices(self, prompt: Prompt, settings: Settings) -> list[str]:
        """Return the sentences about a prompt that the user should read before the first step."""
        mask, pad = prompt.inputs.get("attention_mask"), settings.pad_token_id
        ends_in_pad = prompt.start[-1:] == (pad,) and pad not in settings.eos
        sentences = [
            f"chat_template_kwargs has {name!r}, which the chat template never mentions, so the template ignores it."
            for name in prompt.ignored_keywords
        ]
        if prompt.encoder_decoder:
            return sentences
        is_right_padded = ends_in_pad if mask is None else not mask[0, -1]
        if is_right_padded:
            sentences.append(PADDED_ON_THE_RIGHT)
        return sentences

    def limit_keywords(self, settings: Settings) -> dict[str, Any]:
        """Return the keywords that stop `generate`'s warning that `max_new_tokens` overrides `max_length`."""
        return {"max_length": None} if settings.max_new_tokens and settings.max_length else {}

    def with_tensor_settings(self, keywords: dict[str, Any], device: torch.device) -> dict[str, Any]:
        """Convert the `TENSOR_SETTINGS` among the keywords to tensors, since `generate` takes nothing else for them."""
        return keywords | {
            name: torch.as_tensor(keywords[name], device=device).view(shape)
            for name, shape in TENSOR_SETTINGS.items()
            if keywords.get(name) is not None
        }

    def result_notice(self, vocabulary: Vocabulary, best: Hypothesis) -> str | None:
        """Return a sentence that the user should read about a search that returned `best`, if there is one."""
        return None

    def generate_context(self) -> AbstractContextManager[None]:
        """The context in which beamviz calls `generate`."""
        return nullcontext()

    def verify_keywords(self) -> dict[str, Any]:
        """Return the keywords that `Search.verify` adds to its call to `generate`."""
        return {}

    def align_wanted(
        self, vocabulary: Vocabulary, text: str, tokens: tuple[int, ...], best: Hypothesis
    ) -> tuple[int, ...]:
        """Give a wanted text's `tokens` the form of outputs such as `best`. See `Backend.align_wanted`."""
        return tokens

    def inputs_code(self, prompt: Prompt) -> str:
        """Write Python code that sets the variable ``inputs`` to this prompt."""
        if prompt.kind == "chat" and prompt.messages:
            keywords = arguments_code(prompt.messages, prompt.template_keywords, for_processor=False)
            arguments = f'{prompt.messages!r}, {keywords}, return_tensors="pt"'
            return f"inputs = tokenizer.apply_chat_template({arguments}).to(model.device)"
        if prompt.kind == "text" and "attention_mask" in prompt.inputs:
            return f'inputs = tokenizer({prompt.text!r}, return_tensors="pt").to(model.device)'
        large = [name for name, array in prompt.inputs.items() if array.dtype.kind == "f" or array.ndim > 2]
        tensors = (
            f"{name!r}: " + (name if name in large else f"torch.tensor({array.tolist()}, device=model.device)")
            for name, array in prompt.inputs.items()
        )
        comments = [f"# {name}: your tensor of shape {list(prompt.inputs[name].shape)}" for name in large]
        return "\n".join([*comments, f"inputs = {{{', '.join(tensors)}}}"])


def _single_text(prompt: Any) -> Any:
    """Unwrap a list that holds one text, and refuse a list of several. Any other prompt is returned as it is."""
    if not (isinstance(prompt, list | tuple) and prompt and all(isinstance(item, str) for item in prompt)):
        return prompt
    if len(prompt) > 1:
        raise ValueError(BATCH_ERROR.format(len(prompt)))
    return prompt[0]


def _read_text(loaded: LoadedModel, prompt: Any, keywords: dict[str, Any], settings: Settings) -> Prompt:
    if prompt is None:
        raise ValueError("There is no prompt; give a text, chat messages or token ids.")
    kind, messages = "ids", None
    ignored: tuple[str, ...] = ()
    if isinstance(prompt, str):
        kind, inputs = "text", _tokenize(loaded, prompt)
    elif is_chat(prompt):
        kind, inputs = "chat", _tokenize_chat(loaded, prompt, keywords)
        messages = complete_messages(loaded.tokenizer, prompt, keywords)
        ignored = ignored_keywords(loaded.tokenizer, keywords)
    else:
        inputs = read_arrays(prompt if isinstance(prompt, Mapping) else {"input_ids": prompt})
    if "input_ids" not in inputs:
        return _without_ids(loaded, inputs)
    blank_source = loaded.encoder_decoder and isinstance(prompt, str) and not prompt.strip()
    if blank_source or not inputs["input_ids"].size:
        kind, inputs = "ids", _bos_inputs(loaded, settings)
    _check_ids(loaded, inputs)
    text = prompt if isinstance(prompt, str) else spell_prompt(loaded, inputs)
    return Prompt(
        kind, text, (), inputs, loaded.encoder_decoder, messages, template_keywords=keywords, ignored_keywords=ignored
    )


def spell_prompt(loaded: LoadedModel, inputs: Mapping[str, np.ndarray]) -> str:
    """Decode a prompt's ids, leaving out those that its attention mask hides."""
    ids, mask = inputs["input_ids"], inputs.get("attention_mask")
    visible = ids[0] if mask is None or mask.shape != ids.shape else ids[mask != 0]
    return loaded.vocabulary.spell(visible.tolist())


def _without_ids(loaded: LoadedModel, inputs: dict[str, np.ndarray]) -> Prompt:
    """Make the prompt for inputs that have no ids: embeddings, or features that a processor made for an encoder."""
    main = next((name for name, array in inputs.items() if array.dtype.kind == "f"), None)
    if main is None:
        raise ValueError("The prompt has no input_ids.")
    return Prompt("ids", f"{main} of shape {list(inputs[main].shape)}", (), inputs, loaded.encoder_decoder)


def _tokenize(loaded: LoadedModel, text: str) -> dict[str, np.ndarray]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"The prompt is not valid Unicode at character {error.start}.") from error
    if loaded.tokenizer is None:
        return read_arrays({"input_ids": loaded.vocabulary.encode(text)})
    return read_arrays(loaded.tokenizer(text, return_token_type_ids=False, return_attention_mask=True, verbose=False))


def _tokenize_chat(loaded: LoadedModel, messages: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, np.ndarray]:
    if media := media_in(messages):
        raise ValueError(f"A message holds {media[0]!r}, which {loaded.name} cannot be given: {_NO_MEDIA}")
    if not has_template(loaded.tokenizer, keywords):
        raise ValueError(f"{loaded.name} has no chat template; give the prompt as text, or use a chat model.")
    encoded = apply_template(loaded.tokenizer, messages, keywords)
    return read_arrays({name: encoded[name] for name in ("input_ids", "attention_mask") if name in encoded})


def _bos_inputs(loaded: LoadedModel, settings: Settings) -> dict[str, np.ndarray]:
    """Make the inputs for an empty prompt. As in `generate`, they are the BOS token alone."""
    bos = settings.bos_token_id
    if loaded.encoder_decoder or bos is None:
        cause = "an encoder-decoder model needs a source" if loaded.encoder_decoder else "the model has no BOS token"
        raise ValueError(f"The prompt is empty, and {cause}. Give at least one token.")
    return read_arrays({"input_ids": [bos], "attention_mask": [1]})


def _check_ids(loaded: LoadedModel, inputs: dict[str, np.ndarray]) -> None:
    shape, mask = inputs["input_ids"].shape, inputs.get("attention_mask")
    if mask is not None and mask.shape != shape and "inputs_embeds" not in inputs:
        raise ValueError(f"attention_mask has shape {mask.shape} but input_ids {shape}.")
    embeddings = loaded.model.get_input_embeddings()
    size = np.inf if embeddings is None else embeddings.weight.shape[0]
    for ids in (inputs["input_ids"], inputs.get("decoder_input_ids", np.zeros(0))):
        if len(unknown_ids := ids[(ids < 0) | (ids >= size)]):
            raise ValueError(f"The prompt holds the token id {unknown_ids[0]}, which is not in the model's vocabulary.")
