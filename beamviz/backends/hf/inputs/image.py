"""The modality of image-text models. Chat messages go through the processor, and all its outputs are kept."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto import modeling_auto

from beamviz.backends.hf.inputs.arrays import read_arrays
from beamviz.backends.hf.inputs.chat import (
    apply_template,
    arguments_code,
    complete_messages,
    has_template,
    ignored_keywords,
)
from beamviz.backends.hf.inputs.text import TextModality, media_in, refuse_audio, spell_prompt
from beamviz.backends.hf.loaded_model import LoadedModel
from beamviz.backends.user_call import PromptInput, is_chat
from beamviz.record.record import Prompt
from beamviz.record.settings import Settings
from beamviz.text.code import is_plain

if TYPE_CHECKING:
    from transformers import Pipeline, ProcessorMixin

#: A run of one placeholder token, as stands for an image. The prompt's text shows it as ``<image>×576``.
_TOKEN_RUN = re.compile(r"(<[^<>\s]+>)\1{3,}")


def has_images(prompt: Any) -> bool:
    """Whether a prompt, in the form that the user gave it, holds anything other than text."""
    if isinstance(prompt, Mapping):
        return any(word in name for name in prompt for word in ("pixel", "image", "patches"))
    return bool(media_in(prompt))


class ImageModality(TextModality):
    """A model that takes images and text. See `TextModality` for what each member means."""

    def model_class(self, config: PreTrainedConfig, images: bool) -> type[PreTrainedModel]:
        if images or config.model_type not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            return transformers.AutoModelForImageTextToText
        return super().model_class(config, images)

    def tokenizer_classes(self) -> list[type[PreTrainedTokenizerBase]]:
        # The processor needs image libraries. Without them, the tokenizer is enough for a prompt of text.
        return [transformers.AutoProcessor, *super().tokenizer_classes()]

    def make_processor(self, model: PreTrainedModel, tokenizer_or_processor: object) -> "ProcessorMixin | None":
        return tokenizer_or_processor if isinstance(tokenizer_or_processor, transformers.ProcessorMixin) else None

    def read_prompt(self, loaded: LoadedModel, source: PromptInput, settings: Settings) -> Prompt:
        refuse_audio(loaded, source)
        prompt = source.prompt
        keywords = dict(source.template_keywords or {})
        messages = None
        ignored: tuple[str, ...] = ()
        if self._needs_processor(loaded, source):
            inputs = read_arrays(self.generate_inputs(loaded, source))
            messages = complete_messages(loaded.processor, _with_content_parts(prompt), keywords)
            for message in messages:
                if isinstance(message["content"], list | tuple):
                    message["content"] = _serializable_parts(message["content"])
            ignored = ignored_keywords(loaded.processor, keywords)
            text = spell_prompt(loaded, inputs)
        elif has_images(prompt) and isinstance(prompt, Mapping):
            inputs = read_arrays(prompt)
            text = spell_prompt(loaded, inputs) if "input_ids" in inputs else "an image"
        else:
            return super().read_prompt(loaded, source, settings)
        text = _TOKEN_RUN.sub(lambda run: f"{run[1]}×{len(run[0]) // len(run[1])}", text)
        return Prompt(
            "image",
            text,
            (),
            inputs,
            loaded.encoder_decoder,
            messages,
            template_keywords=keywords,
            ignored_keywords=ignored,
        )

    def generate_inputs(self, loaded: LoadedModel, source: PromptInput) -> Mapping[str, Any]:
        if loaded.pipeline is None and self._needs_processor(loaded, source):
            return apply_template(loaded.processor, _with_content_parts(source.prompt), source.template_keywords or {})
        return super().generate_inputs(loaded, source)

    def call_pipeline(self, pipeline: "Pipeline", prompt: object = "a") -> None:
        if isinstance(pipeline, transformers.ImageTextToTextPipeline):
            pipeline(text=prompt)
        else:
            pipeline(prompt)

    def inputs_code(self, prompt: Prompt) -> str:
        if not prompt.messages:
            return super().inputs_code(prompt)
        keywords = arguments_code(prompt.messages, prompt.template_keywords, for_processor=True)
        arguments = f'messages, {keywords}, tokenize=True, return_dict=True, return_tensors="pt"'
        return f"inputs = processor.apply_chat_template({arguments}).to(model.device, model.dtype)  # your messages"

    @staticmethod
    def _needs_processor(loaded: LoadedModel, source: PromptInput) -> bool:
        return is_chat(source.prompt) and has_template(loaded.processor, source.template_keywords or {})


def _with_content_parts(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Give each message a list of parts as its content. A processor's template may silently skip a bare string."""
    return [
        {**message, "content": [{"type": "text", "text": message["content"]}]}
        if isinstance(message.get("content"), str)
        else dict(message)
        for message in messages
    ]


def _serializable_parts(parts: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Drop the values that a saved file cannot hold, such as images. The pixels are among the prompt's arrays."""
    return [{name: value for name, value in part.items() if is_plain(value)} for part in parts]
