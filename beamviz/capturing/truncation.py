"""Notice that a tokenizer or Whisper's feature extractor cuts its input off, which `generate` cannot see."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

_BATCHES_KEPT = 32
_UNCUT = {"truncation": False, "max_length": None, "padding": False, "return_tensors": None, "verbose": False}


@dataclass(frozen=True)
class _FullBatch:
    """A tokenized batch in which some row has exactly ``max_length`` tokens, and so may have been truncated.

    `whole_rows` tokenizes the same texts without truncation. `calls_before` counts the earlier calls to `generate`.
    """

    rows: list[list[int]]
    whole_rows: Callable[[], list[list[int]]]
    calls_before: int


@dataclass(eq=False)
class Truncation:
    """What may have been cut off most recently.

    Attributes
    ----------
    batches
        The latest batches of texts that reached their limit, the newest first.
    calls
        How many calls to `generate` there have been.
    has_cut_audio
        Whether the latest batch of clips had one that was longer than the window.
    """

    batches: tuple[_FullBatch, ...] = ()
    calls: int = 0
    has_cut_audio: bool = False

    def whole_prompts(self, index: int, batch_size: int, ids: list[int]) -> tuple[tuple[int, ...], ...]:
        """List the texts, as ids, that the tokenizer may have cut down to the `ids` of a call's row.

        There are several if texts that begin alike were tokenized ahead of their calls, and none if nothing was cut.
        """
        matching = [batch for batch in self.batches if ids in batch.rows]
        latest = [batch for batch in matching if batch.calls_before == matching[0].calls_before]
        if len(latest) == 1 and len(latest[0].rows) == batch_size and latest[0].rows[index] == ids:
            texts = [latest[0].whole_rows()[index]]
        else:
            pairs = (pair for batch in latest for pair in zip(batch.rows, batch.whole_rows(), strict=True))
            texts = [whole for row, whole in pairs if row == ids]
        was_cut = any(len(whole) > len(ids) for whole in texts)
        return tuple(dict.fromkeys(map(tuple, texts))) if was_cut else ()

    def note_tokenizer(self, tokenize: Callable[..., Any], arguments: Mapping[str, Any], result: Any) -> None:
        """Keep a call that may have cut a text off. It is repeated without its limit only when a run is opened."""
        rows = _rows_of(result)
        limit = arguments.get("max_length") or arguments["self"].model_max_length
        # Whoever asks for the overflowing tokens splits a text on purpose.
        if "text" in arguments and limit in map(len, rows) and not arguments.get("return_overflowing_tokens"):
            texts = {name: copy.copy(arguments.get(name)) for name in ("text", "text_pair")}
            whole_rows = cache(lambda: _rows_of(tokenize(**{**arguments, **texts, **_UNCUT})))
            self.batches = (_FullBatch(rows, whole_rows, self.calls), *self.batches[: _BATCHES_KEPT - 1])

    def note_extractor(self, extract: Callable[..., Any], arguments: Mapping[str, Any], result: Any) -> None:
        """Note whether a call to Whisper's feature extractor gave fewer frames than a clip has."""
        audio = arguments["raw_speech"]
        is_batch = isinstance(audio[0], list | tuple) or getattr(audio[0], "ndim", 0) > 0
        longest = max(map(len, audio)) if is_batch else len(audio)
        self.has_cut_audio = longest // arguments["self"].hop_length > len(result["input_features"][0][0])


def _rows_of(result: Any) -> list[list[int]]:
    """Read the ids that a tokenizer or its ``encode`` returned, for one text or for several."""
    ids = result["input_ids"] if isinstance(result, Mapping) else result
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    return list(map(list, ids)) if isinstance(ids[0], list) else [list(ids)]
