"""Keep the logits of prefixes, so that a prefix is computed once however many searches and analyses ask for it."""

from collections import OrderedDict
from collections.abc import Hashable

import numpy as np
from torch import Tensor

_ROW_OVERHEAD = 512  # bytes that Python spends on an entry, which matters for a tiny vocabulary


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
