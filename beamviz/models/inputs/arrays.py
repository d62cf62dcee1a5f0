"""A prompt's inputs as the arrays that the record keeps."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

INPUTS = ("input_ids", "attention_mask", "token_type_ids", "decoder_input_ids", "input_features")
BATCH = "A search takes one prompt, not a batch of {}. Run one search for each, or use beamviz.audit."


def read_arrays(given: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Copies of a tokenizer's or processor's output, each with one row."""
    arrays = {}
    for name, value in given.items():
        if name not in INPUTS:
            raise ValueError(f"The prompt holds {name}, which is not supported; it may hold {', '.join(INPUTS)}.")
        if isinstance(value, torch.Tensor):
            value = (value.float() if value.is_floating_point() else value).detach().cpu().numpy()
        try:
            array = np.array(value)
        except ValueError as error:  # rows of unequal length
            raise ValueError(BATCH.format(len(value))) from error
        features = name == "input_features"
        if array.ndim == 0 or (array.size and array.dtype.kind not in ("f" if features else "iub")):
            raise TypeError(f"The prompt must be text, chat messages or whole-number token ids, not {value!r:.60}.")
        array = array[None] if array.ndim == 1 + features else array
        if array.ndim != 2 + features or len(array) != 1:
            raise ValueError(BATCH.format(len(array)))
        arrays[name] = array.astype(np.float32 if features else np.int64)
    return arrays
