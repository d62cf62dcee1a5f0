"""What differs between the supported releases of ``transformers``."""

import inspect
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import transformers
from transformers import GenerationMixin

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "mems", "state", "past_buckets_states")
_RENAMED = "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters

#: The keyword under which attention models take their cache.
CACHE_KEYWORD = "cache" if _RENAMED else "past_key_values"
#: Whether beam sampling ranks its draws by score. Before 5.24 they ranked in the order drawn.
SORTS_DRAWS = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 24)


@contextmanager
def without_whisper_chatter() -> Iterator[None]:
    """Drop the warnings that Whisper's `generate` gives about its own inner workings."""
    noise: tuple[str, ...] = ("Passing `generation_config` together", "Both `max_new_tokens`", "['output_scores']")
    noise += ("Using custom `forced_decoder_ids`", "will default to language detection")
    modules = ("generation.utils", "generation.configuration_utils", "models.whisper.generation_whisper")
    loggers = [logging.getLogger(f"transformers.{name}") for name in modules]

    def keep(record: logging.LogRecord) -> bool:
        return not any(words in record.getMessage() for words in noise)

    for logger in loggers:
        logger.addFilter(keep)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(keep)


def cache_in(values: Mapping[str, Any]) -> dict[str, Any]:
    """The cache among a model's keywords or outputs, as a dict of one item or none."""
    name = next((name for name in _CACHE_NAMES if name in values and values[name] is not None), None)
    if name is None:
        return {}
    return {"past_key_values" if name == "cache" and not _RENAMED else name: values[name]}
