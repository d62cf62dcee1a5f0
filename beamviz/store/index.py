"""An open-addressing hash index in tensors: key words in, row numbers out."""

import torch
from torch import Tensor

_EMPTY = -1
_SLOTS_PER_ROW = 4  # a sparse table keeps the probing rounds few, and each round is several tensor calls


def grown(column: Tensor, used: int, capacity: int) -> Tensor:
    """A longer buffer that starts with the used rows of `column`."""
    with torch.inference_mode(False):  # a tensor born in inference mode could never be written outside it
        longer = column.new_empty((capacity, *column.shape[1:]))
    longer[:used] = column[:used]
    return longer


class HashIndex:
    """Numbers distinct keys 0, 1, 2, ... The hash only picks a slot; whole keys are compared, so none merge.

    The loops run once per probe of the unluckiest key, never once per row.
    """

    def __init__(self, width: int, device: torch.device) -> None:
        self.size = 0
        self._words = torch.empty((0, width), dtype=torch.int64, device=device)
        self._hashes = torch.empty(0, dtype=torch.int64, device=device)
        self._table = self._hashes
        self._reserve(1024)

    def find(self, words: Tensor, hashes: Tensor) -> Tensor:
        """The row of each key, or -1."""
        return self._probe(self._table, words, hashes, None)[0]

    def insert(self, words: Tensor, hashes: Tensor) -> Tensor:
        """The row of each key, with new rows for new keys."""
        start, stop = self.size, self.size + len(words)
        self._reserve(stop)
        self._words[start:stop], self._hashes[start:stop] = words, hashes
        claims = torch.arange(start, stop, device=words.device)
        rows, slots = self._probe(self._table, words, hashes, claims)
        won = rows == claims
        added = int(won.sum())
        if 0 < added < len(words):  # known and repeated keys left gaps among the claimed rows
            closed = won.cumsum(0).add_(start - 1)
            rows = torch.where(rows < start, rows, closed[(rows - start).clamp_(min=0)])
            self._table[slots] = rows
            self._words[start : start + added], self._hashes[start : start + added] = words[won], hashes[won]
        self.size = start + added
        return rows

    def truncate(self, size: int) -> None:
        """Forget the rows from `size` on. They came last, so no older key probes past them."""
        self._table.masked_fill_(self._table >= size, _EMPTY)
        self.size = size

    def _probe(self, table: Tensor, words: Tensor, hashes: Tensor, claims: Tensor | None) -> tuple[Tensor, Tensor]:
        """Walk each key to its own slot or an empty one, which it takes if it has a row to claim it for."""
        mask = len(table) - 1
        slots = hashes & mask
        rows, clash = self._visit(table, slots, words, claims)
        pending, stride = clash.nonzero()[:, 0], 0
        while pending.shape[0]:
            stride += 1
            tried = slots.index_select(0, pending).add_(stride).bitwise_and_(mask)
            waiting = None if claims is None else claims.index_select(0, pending)
            found, clash = self._visit(table, tried, words.index_select(0, pending), waiting)
            slots.index_copy_(0, pending, tried)
            rows.index_copy_(0, pending, found)
            pending = pending.masked_select(clash)
        return rows, slots

    def _visit(self, table: Tensor, slots: Tensor, words: Tensor, claims: Tensor | None) -> tuple[Tensor, Tensor]:
        """The row at each slot, and whether it belongs to another key."""
        rows = table.index_select(0, slots)
        if claims is not None:
            table.scatter_reduce_(0, slots, claims.masked_fill(rows >= 0, _EMPTY), "amax")
            rows = table.index_select(0, slots)
        differs = self._words.index_select(0, rows.clamp(min=0)) != words  # [n, width]
        differs = differs[:, 0] if words.shape[1] == 1 else differs.any(1)
        return rows, differs if claims is not None else differs & (rows >= 0)

    def _reserve(self, rows: int) -> None:
        if rows * _SLOTS_PER_ROW <= len(self._table):
            return
        capacity = 1 << (rows - 1).bit_length()
        self._words = grown(self._words, self.size, capacity)
        self._hashes = grown(self._hashes, self.size, capacity)
        table = grown(self._table, 0, capacity * _SLOTS_PER_ROW).fill_(_EMPTY)
        if self.size:
            claims = torch.arange(self.size, device=table.device)
            self._probe(table, self._words[: self.size], self._hashes[: self.size], claims)
        self._table = table
