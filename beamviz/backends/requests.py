"""What a search or an analysis asks a back end for, and a cache of the answers.

A prefix is a node of the search's tree, and its key is a hash of its tokens. Requests carry those keys, so that a back
end can find whatever it has cached for a prefix, and a prefix is computed once however many searches ask for it.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from beamviz.backends.device_batch import DeviceBatch
from beamviz.store.keys import path_keys

_ROW_OVERHEAD = 512  # bytes that Python spends on an entry, which matters for a tiny vocabulary


@dataclass(frozen=True, eq=False)
class Request:
    """Asks for the logits of the next token after each of `n` prefixes, which all have `t` generated tokens.

    Attributes
    ----------
    paths
        ``[n, 1 + t]``: the keys of each prefix's nodes, from the root down.
    tokens
        ``[n, t]``: the generated tokens, without the prompt.
    device_batch
        The arrays that the step needs on the model's device. A back end may upload them together with its own.
    count
        How many of each row's last nodes get logits. It is 1 unless this is a `TextRequest`.
    """

    paths: np.ndarray
    tokens: np.ndarray
    device_batch: DeviceBatch
    count: int = 1

    @classmethod
    def of(
        cls, start: Sequence[int], paths: np.ndarray, tokens: np.ndarray, device: torch.device, **more: np.ndarray
    ) -> "Request":
        """Make the request for prefixes that follow the ids `start`. The arrays in `more` go to the device with it."""
        return Request(paths, tokens, DeviceBatch(device, ids=with_start(start, tokens), **more))

    @property
    def ids(self) -> Tensor:
        """``[n, prompt + t]``: the prompt's ids and the generated ones, on the device."""
        return self.device_batch["ids"]

    @property
    def keys(self) -> np.ndarray:
        """The key of the prefix that each row of the answer follows."""
        return self.paths[:, -self.count :].ravel()

    def without(self, known: Set[int]) -> "Request | None":
        """Make the request for only those prefixes whose keys are not `known`. It is None if all are."""
        rows = [row for row, key in enumerate(self.keys.tolist()) if key not in known]
        if not rows:
            return None
        ids = self.device_batch.arrays["ids"][rows]
        return Request(self.paths[rows], self.tokens[rows], DeviceBatch(self.device_batch.device, ids=ids))


class TextRequest(Request):
    """Asks for the logits along one known text: a row of the answer for each of its `count` longest prefixes.

    The text is known, so a back end can score all of it at once, where a search would take a step for each token.
    """

    @classmethod
    def along(
        cls, start: Sequence[int], root: int, tokens: Sequence[int], count: int, device: torch.device
    ) -> "TextRequest":
        """Make the request for generated `tokens` that follow the ids `start`, whose key is `root`."""
        row = np.array([tokens], np.int64).reshape(1, -1)
        return cls(np.array([path_keys(root, tokens)]), row, DeviceBatch(device, ids=with_start(start, row)), count)

    def without(self, known: Set[int]) -> "TextRequest | None":
        """Make the request for the text from its first prefix that is not `known`. It is None if all are."""
        for index, key in enumerate(self.keys.tolist()):
            if key not in known:
                return replace(self, count=self.count - index)
        return None


def with_start(start: Sequence[int], tokens: np.ndarray) -> np.ndarray:
    """Put the ids `start` before each row of generated tokens."""
    prompt = np.broadcast_to(np.array(start, np.int64), (len(tokens), len(start)))
    return np.concatenate([prompt, tokens], 1)


class LogitsCache:
    """Logits by prefix, up to `budget` bytes. The oldest are dropped first.

    A `scope` keeps apart the prefixes of sessions whose answers may differ; see `Runner.prefix_scope`. The rows are
    views of the tables that were stored, so storing copies nothing.
    """

    def __init__(self, budget: int) -> None:
        self._rows: OrderedDict[tuple[Hashable, int], Tensor] = OrderedDict()
        self._budget = budget
        self._size = 0

    def find(self, scope: Hashable, keys: np.ndarray) -> dict[int, Tensor]:
        """Return the logits of those prefixes that are in the cache, by key."""
        return {key: self._rows[scope, key] for key in keys.tolist() if (scope, key) in self._rows}

    def store(self, scope: Hashable, keys: np.ndarray, logits: Tensor) -> None:
        """Add ``[n, vocab]`` logits under the keys of their prefixes."""
        for key, row in zip(keys.tolist(), logits.unbind(), strict=True):
            if (scope, key) not in self._rows:
                self._rows[scope, key] = row
                self._size += row.nbytes + _ROW_OVERHEAD
        while self._size > self._budget and self._rows:
            _, oldest = self._rows.popitem(last=False)
            self._size -= oldest.nbytes + _ROW_OVERHEAD

    def clear(self) -> None:
        """Forget everything."""
        self._rows.clear()
        self._size = 0
