"""A call as the user made it, and what `generate` returned for it."""

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from beamviz.record.record import CapturedOutput, Prompt

PADDED_ON_THE_RIGHT = "The prompt is padded on the right, so the model continues the padding. Pad on the left."


def is_chat(prompt: Any) -> bool:
    """Whether a prompt is a list of messages."""
    return isinstance(prompt, list | tuple) and bool(prompt) and all(isinstance(item, Mapping) for item in prompt)


@dataclass(frozen=True, eq=False)
class PromptInput:
    """The input as the user gave it.

    `template_keywords` are as in `Prompt`. If they are None and `prompt` is a list of messages, a fork or a rerun takes
    those of the search that it starts from.
    """

    prompt: Any = None
    audio: Any = None
    window: Any = None
    captured: CapturedOutput | None = None
    template_keywords: Mapping[str, Any] | None = None

    def inheriting(self, earlier: Prompt) -> "PromptInput":
        """Give messages that have no template keywords of their own those of an `earlier` prompt."""
        if self.template_keywords is None and is_chat(self.prompt):
            return replace(self, template_keywords=earlier.template_keywords)
        return self

    def kept(self) -> "PromptInput | None":
        """Copy the input, so that the user's later edits of a list or tensor do not reach it.

        Return None if the audio was given as a path, since that file may change or be deleted.
        """
        if isinstance(self.audio, str | os.PathLike):
            return None
        return replace(self, prompt=_copy(self.prompt), audio=_copy(self.audio))


def _copy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _copy(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_copy, value))
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray):
        return copy.copy(value)
    return value


@dataclass(frozen=True, eq=False)
class UserCall:
    """The user's input and keywords. If the input was not kept, `source` is None and the record's arrays are used."""

    source: PromptInput | None
    keywords: Mapping[str, Any]


@dataclass(frozen=True)
class Generated:
    """What `generate` returned, without filler rows, and the beams that it extended at each step.

    A row with no score may end in padding.
    """

    sequences: list[tuple[int, ...]]
    scores: list[float | None]
    beams: list[set[tuple[int, ...]]]
