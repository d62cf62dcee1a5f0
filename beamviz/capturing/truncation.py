"""Notice that a tokenizer or Whisper's feature extractor cuts its input off, which `generate` cannot see."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Any


@dataclass(eq=False)
class Truncation:
    """What has been cut off most recently.

    Attributes
    ----------
    texts
        The rows of the latest batch of texts that lost any tokens, by their index and their ids without padding. Each
        has a function that tokenizes its whole text, which is called only when a run is opened.
    has_cut_audio
        Whether the latest batch of clips had one that was longer than the window.
    """

    texts: Mapping[tuple[int, tuple[int, ...]], Callable[[], list[int]]] = field(default_factory=dict)
    has_cut_audio: bool = False

    def note_tokenizer(self, tokenizer: Any, arguments: Mapping[str, Any], result: Any) -> None:
        """Note the texts that a call to a tokenizer cut off. Only a fast tokenizer tells, and pairs are left out."""
        texts = [arguments["text"]] if isinstance(arguments["text"], str) else arguments["text"]
        options = {"add_special_tokens": arguments.get("add_special_tokens", True), "verbose": False}
        cut = {
            (index, tuple(compress(row.ids, row.attention_mask))): partial(tokenizer.encode, text, **options)
            for index, (text, row) in enumerate(zip(texts, result.encodings, strict=True))
            if row.overflowing and arguments.get("text_pair") is None
        }
        self.texts = cut or self.texts

    def note_extractor(self, extractor: Any, arguments: Mapping[str, Any], result: Any) -> None:
        """Note whether a call to Whisper's feature extractor gave fewer frames than a clip has."""
        audio = arguments["raw_speech"]
        is_batch = isinstance(audio[0], list | tuple) or getattr(audio[0], "ndim", 0) > 0
        longest = max(map(len, audio)) if is_batch else len(audio)
        self.has_cut_audio = longest // extractor.hop_length > len(result["input_features"][0][0])
