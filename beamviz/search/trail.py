"""The live beams spelled out, so that a step need not walk the tree back to its root."""

import numpy as np

from beamviz.store.tree import PrefixTree


class Trail:
    """A disposable copy of the latest rows' paths; whatever it lacks is read from the tree again."""

    def __init__(self, tree: PrefixTree) -> None:
        self._tree = tree
        self._lines = np.zeros((2, 0, 1), np.int64)  # keys and tokens, each [rows, 1 + depth]

    def follow(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For nodes of one depth: their keys from the root, ``[n, 1 + depth]``, and their tokens, ``[n, depth]``."""
        if np.array_equal(keys, self._lines[0, :, -1]):
            return self._lines[0], self._lines[1, :, 1:]
        nodes = self._tree[keys]
        row_of = {key: row for row, key in enumerate(self._lines[0, :, -1].tolist())}
        rows = [row_of.get(parent, -1) for parent in nodes["parent"].tolist()]
        if -1 in rows:
            self._lines = np.stack([part.numpy() for part in self._tree.lineage(keys)])
        else:
            last = np.stack([keys, nodes["token"].numpy()])
            self._lines = np.concatenate([self._lines[:, rows], last[:, :, None]], 2)
        return self._lines[0], self._lines[1, :, 1:]
