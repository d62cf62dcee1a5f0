"""A key-value cache with one slot per node of the tree."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

_RETIRED = 0


class TreeCache(DynamicCache):
    """Preallocated slots, appended to and never reordered. The prompt's slots all bear the root's key."""

    def __init__(self, prompt_length: int) -> None:
        super().__init__()
        self.prompt_length = prompt_length
        self.node_keys = np.zeros(0, np.int64)
        self.positions = np.zeros(0, np.int64)
        self._buffers: dict[int, list[Tensor]] = {}  # layer -> keys and values, each [1, heads, capacity, size]
        self._capacity = 0
        self._start = 0

    @property
    def nbytes(self) -> int:
        """The memory that the slots take, used or not."""
        return sum(buffer.nbytes for pair in self._buffers.values() for buffer in pair)

    def visible(self, paths: np.ndarray) -> np.ndarray:
        """``[n, slots]``: which slots lie on each path."""
        depths = (self.positions - self.prompt_length + 1).clip(0, paths.shape[1] - 1)
        return paths[:, depths] == self.node_keys

    def retire(self, keys: np.ndarray) -> None:
        """Give up the slots of nodes that are about to be run again."""
        self.node_keys[np.isin(self.node_keys, keys)] = _RETIRED

    def make_room(self, count: int, paths: np.ndarray) -> None:
        """Ensure `count` free slots, by dropping all that lie on none of `paths` and then, if need be, by growing."""
        if len(self.node_keys) + count <= self._capacity:
            return
        live = self.visible(paths).any(0)
        needed = int(live.sum()) + count
        spare = max(16 * len(paths), needed // 8)
        capacity = self._capacity if needed + spare // 2 <= self._capacity else needed + spare
        settled = int(np.append(live, False).argmin())  # the slots before the first dead one need not move
        moved = np.flatnonzero(live)[settled:]
        for pair in self._buffers.values():
            order = torch.tensor(moved, device=pair[0].device)
            for side, old in enumerate(pair):
                if capacity != self._capacity:
                    pair[side] = old.new_empty((*old.shape[:2], capacity, old.shape[3]))
                    pair[side][:, :, :settled] = old[:, :, :settled]
                pair[side][:, :, settled : settled + len(moved)] = old.index_select(2, order)
        self.node_keys, self.positions, self._capacity = self.node_keys[live], self.positions[live], capacity

    def append(self, keys: np.ndarray, positions: np.ndarray) -> None:
        """Assign the slots that the next forward pass fills."""
        self._start = len(self.node_keys)
        self.node_keys = np.concatenate([self.node_keys, keys])
        self.positions = np.concatenate([self.positions, positions])

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Called by each attention layer: store the new slots and return all."""
        if layer_idx not in self._buffers:
            self._buffers[layer_idx] = [x.new_empty((*x.shape[:2], self._capacity, x.shape[3])) for x in (keys, values)]
        all_keys, all_values = self._buffers[layer_idx]
        count = keys.shape[2]
        all_keys.narrow(2, self._start, count).copy_(keys)
        all_values.narrow(2, self._start, count).copy_(values)
        return all_keys.narrow(2, 0, self._start + count), all_values.narrow(2, 0, self._start + count)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The slots that were filled before this forward pass."""
        return self._start
