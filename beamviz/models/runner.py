"""The protocol through which a search runs a model."""

from typing import Protocol, runtime_checkable

import numpy as np
from torch import Tensor


@runtime_checkable
class Runner(Protocol):
    """Gives next-token logits for prefixes of equal length.

    Calls come in any order: a search steps back, forks and is interrupted. Whatever a runner caches must therefore
    be found through `paths`, and be rebuilt from `ids` when it is not there.
    """

    def next_logits(self, ids: Tensor, paths: np.ndarray) -> Tensor:
        """Logits ``[n, vocab]`` for `ids` ``[n, prompt + t]``, whose keys from the root down are ``[n, 1 + t]``."""
        ...
