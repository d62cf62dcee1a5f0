"""How a search gets its logits: it makes a `Request`, and a `Runner` answers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Request:
    """Prefixes of equal length: their `ids` ``[n, prompt + t]``, and their keys from the root down, ``[n, 1 + t]``."""

    ids: Tensor
    paths: np.ndarray


class Runner(Protocol):
    """Runs one model on one prompt.

    Requests come in any order: a search steps back, forks and is interrupted. Whatever a runner caches must therefore
    be found through `Request.paths`, and be rebuilt from `Request.ids` when it is not there.
    """

    def follows(self, request: Request) -> bool:
        """False if `run` gives `generate`'s own numbers only after the earlier steps have been run again, in order."""
        ...

    def run(self, request: Request) -> Tensor:
        """``[n, vocab]``: the logits after each prefix."""
        ...

    def last_states(self, request: Request) -> Tensor:
        """``[n, hidden]``: what the output layer sees after each prefix. The prefixes must be distinct."""
        ...

    def logits_along(self, ids: Tensor, count: int) -> Tensor:
        """``[count, vocab]``: the logits after each of the last `count` tokens of one row. The cache is left alone."""
        ...


def head_input(model: Any, run: Callable[[], Any]) -> Tensor:
    """What a model's output layer is given in the last forward pass that `run` makes."""
    seen: list[Tensor] = []
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        run()
    return seen[-1]
