"""Everything that differs between models that take text, images or audio.

Each of these modalities has one object, which the rest of the back end finds with `modality_of`. `text` defines the
base class, and `image` and `speech` override parts of it. A modality chooses the classes that load the model, reads the
user's prompt into arrays (with `arrays`, `chat` for messages, and `audio` for clips), and adjusts the keywords of
`generate`.
"""

from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto

from beamviz.backends.hf.inputs.image import ImageModality, has_images
from beamviz.backends.hf.inputs.speech import SpeechModality
from beamviz.backends.hf.inputs.text import TENSOR_SETTINGS, TextModality, is_text
from beamviz.backends.hf.loaded_model import LoadedModel
from beamviz.record.record import Prompt

__all__ = [
    "MODALITY_SETTINGS",
    "TENSOR_SETTINGS",
    "TextModality",
    "has_images",
    "is_text",
    "modality_of",
    "modality_of_model",
    "modality_of_prompt",
]

_TEXT, _SPEECH, _IMAGE = TextModality(), SpeechModality(), ImageModality()
#: The settings that only some modalities accept.
MODALITY_SETTINGS = _SPEECH.extra_settings


def modality_of_model(config: PreTrainedConfig) -> TextModality:
    """The modality of a model that has this config."""
    model_type = getattr(config, "model_type", None)
    if model_type == "whisper" and config.is_encoder_decoder:
        return _SPEECH
    return _IMAGE if model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES else _TEXT


def modality_of(loaded: LoadedModel) -> TextModality:
    """The modality of a loaded model."""
    return modality_of_model(loaded.model.config)


def modality_of_prompt(prompt: Prompt) -> TextModality:
    """The modality of a recorded prompt, for when there is no model to tell it from."""
    return {"audio": _SPEECH, "image": _IMAGE}.get(prompt.kind, _TEXT)
