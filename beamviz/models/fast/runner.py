"""Run the beams' new tokens as one sequence, each seeing only its own ancestors (Chan et al., 2025)."""

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from beamviz.models.fast.cache import TreeCache
from beamviz.models.fast.shadow import Shadow
from beamviz.models.prepare import Prepared
from beamviz.models.reference import ReferenceRunner
from beamviz.models.runner import Request, head_input
from beamviz.store.modes import inference_mode

_NODES_PER_PASS = 512  # bounds the mask when a whole tree is rebuilt


class SharedPrefixRunner:
    """Runs each node once, the prompt included, and keeps one copy of the encoder's keys and values."""

    def __init__(self, shadow: Shadow, prompt_length: int, prepared: Prepared) -> None:
        self.model = shadow.model
        self.cache: TreeCache | None = None
        self._shadow, self._prompt_length, self._encoded = (
            shadow,
            prompt_length,
            prepared.model_kwargs.get("encoder_outputs"),
        )
        self._reference = ReferenceRunner(prepared)
        self._dtype = shadow.model.dtype

    def follows(self, request: Request) -> bool:
        """See `Runner`."""
        return True

    @inference_mode(True)
    def run(self, request: Request) -> Tensor:
        """See `Runner`."""
        ids, paths = request.ids, request.paths
        cache, self.cache = self.cache, None  # until this call succeeds, the cache is not to be trusted
        if cache is None:
            cache = self._prefill(ids, paths)
        logits = self._extend(cache, ids, paths) if paths.shape[1] > 1 else self._first.repeat(len(ids), 1)
        self.cache = cache
        return logits

    def last_states(self, request: Request) -> Tensor:
        """See `Runner`."""
        return head_input(self.model, lambda: self.run(request))[0, -len(request.ids) :]

    def logits_along(self, ids: Tensor, count: int) -> Tensor:
        """See `Runner`."""
        return self._reference.in_one_pass(ids, count)

    def _prefill(self, ids: Tensor, paths: np.ndarray) -> TreeCache:
        length = self._prompt_length
        cache = TreeCache(length)
        self._model_cache = cache if self._encoded is None else EncoderDecoderCache(cache, DynamicCache())
        cache.make_room(length, paths)
        cache.append(np.full(length, paths[0, 0]), np.arange(length))
        causal = None if self._encoded is None else np.tri(length, dtype=bool)
        self._first = self._run(cache, ids[:1, :length], causal, 1)
        return cache

    def _extend(self, cache: TreeCache, ids: Tensor, paths: np.ndarray) -> Tensor:
        """Run whatever the cache lacks of `paths`, shallowest first; in an ordinary step, that is their last nodes."""
        cache.retire(paths[:, -1])
        cached = cache.visible(paths).sum(1) - self._prompt_length
        lacking = np.arange(cached.min() + 1, paths.shape[1])
        levels, rows = np.nonzero(lacking[:, None] > cached)
        _, first, inverse = np.unique(paths[rows, lacking[levels]], return_index=True, return_inverse=True)
        distinct = np.sort(first)
        rows, depths = rows[distinct], lacking[levels[distinct]]
        leaves = int((depths == paths.shape[1] - 1).sum())
        cache.make_room(len(rows), paths)

        last_pass = max(0, len(rows) - max(leaves, _NODES_PER_PASS))
        starts = [*range(0, last_pass, _NODES_PER_PASS), last_pass]
        for start, stop in zip(starts, [*starts[1:], len(rows)], strict=True):
            row, positions = rows[start:stop], depths[start:stop] + self._prompt_length - 1
            cache.append(paths[row, depths[start:stop]], positions)
            sees = cache.visible(paths)[row] & (cache.positions <= positions[:, None])  # [m, slots]
            tokens = ids.take(torch.tensor(row * ids.shape[1] + positions, device=ids.device))
            logits = self._run(cache, tokens[None], sees, leaves if start == last_pass else 1)
        if leaves == len(ids):
            return logits
        place = np.searchsorted(distinct, first[inverse[-len(ids) :]]) - (len(rows) - leaves)
        return logits[torch.tensor(place, device=ids.device)]  # rows that hold the same node share its logits

    def _run(self, cache: TreeCache, tokens: Tensor, sees: np.ndarray | None, keep: int) -> Tensor:
        slots = torch.tensor(cache.positions, device=tokens.device)
        mask = None
        if sees is not None:
            hidden = torch.tensor(~sees[None, None], device=tokens.device)
            mask = torch.zeros_like(hidden, dtype=self._dtype).masked_fill_(hidden, -torch.inf)
        return self._shadow.forward(tokens, slots, mask, self._model_cache, self._encoded, keep)
