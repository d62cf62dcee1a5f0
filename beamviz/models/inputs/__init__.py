"""One object for each kind of input. It holds all that is special about the models that take that kind."""

from typing import Any

from beamviz.models.inputs.speech import Speech
from beamviz.models.inputs.text import Source, Text, is_text
from beamviz.record.record import Prompt

__all__ = ["SETTINGS", "Source", "Text", "is_text", "kind_of_model", "kind_of_prompt"]

_TEXT, _SPEECH = Text(), Speech()
#: The settings that only some kinds take.
SETTINGS = _SPEECH.settings


def kind_of_model(config: Any) -> Text:
    """The kind of input that a model with this config takes. A plain function has None for a config."""
    return _SPEECH if getattr(config, "model_type", None) == "whisper" else _TEXT


def kind_of_prompt(prompt: Prompt) -> Text:
    """The kind of a prompt on record."""
    return _SPEECH if prompt.kind == "audio" else _TEXT
