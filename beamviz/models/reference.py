"""The reference path: the model's own cache, one row per beam, reordered at each step as `generate` does."""

import copy
from typing import Any

import torch
from torch import Tensor

from beamviz.models.compat import cache_in
from beamviz.models.prepare import Prepared, batch_dim
from beamviz.models.runner import Request, head_input


class ReferenceRunner:
    """Runs any model that `generate` can.

    A lost cache is rebuilt token by token, which gives the very numbers that the search would have seen; one pass
    rounds differently and can flip a near tie. With ``replay=False`` it is rebuilt in one pass all the same.
    """

    def __init__(self, prepared: Prepared, *, replay: bool = True) -> None:
        self.model = prepared.model
        self._prompt_length = len(prepared.prompt.start)
        self._empty_cache = cache_in(prepared.model_kwargs)
        self._inputs = {name: value for name, value in prepared.model_kwargs.items() if name not in self._empty_cache}
        self._replay = replay
        self._cache: dict[str, Any] = {}
        self._held: list[int] = []  # the node in each row of the cache
        self._encoded: Any = None

    def run(self, request: Request) -> Tensor:
        """See `Runner`."""
        ids, paths = request.ids, request.paths
        held, self._held = self._held, []  # until this call succeeds, the cache is not to be trusted
        row_of = {key: row for row, key in enumerate(held)}
        parents = [row_of.get(key) for key in paths[:, -2].tolist()] if paths.shape[1] > 1 else [None]
        if len(held) == len(ids) and None not in parents:
            self._reorder(parents, ids.device)
            logits = self._forward(ids)
        else:
            self._cache = copy.deepcopy(self._empty_cache)
            replays = self._replay and self._inputs.get("use_cache")
            for end in range(self._prompt_length if replays else ids.shape[1], ids.shape[1] + 1):
                logits = self._forward(ids[:, :end], first=not replays or end == self._prompt_length)
        self._held = paths[:, -1].tolist() if self._cache else []
        return torch.as_tensor(logits, device=ids.device)  # a model that spans devices answers on its last one

    def last_states(self, request: Request) -> Tensor:
        """See `Runner`."""
        return head_input(self.model, lambda: self.run(request))[:, -1]

    def logits_along(self, ids: Tensor, count: int) -> Tensor:
        """The logits after each of the last `count` tokens of one sequence, without touching the cache."""
        inputs = self._expanded(ids) | {"use_cache": False}
        if "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = count
        inputs = self.model.prepare_inputs_for_generation(ids, is_first_iteration=True, **inputs)
        logits = torch.as_tensor(self.model(**inputs, return_dict=True).logits[0, -count:], device=ids.device)
        if len(logits) == count:
            return logits
        # Some models, such as XLNet, predict only one position per pass.
        ends = range(ids.shape[1] - count + 1, ids.shape[1] + 1)
        return torch.cat([self.logits_along(ids[:, :end], 1) for end in ends])

    def _reorder(self, rows: list[Any], device: torch.device) -> None:
        ((name, cache),) = self._cache.items()
        if len(rows) == 1:
            return
        order = torch.tensor(rows, device=device)
        if hasattr(self.model, "_reorder_cache"):  # the hook that generate looks for; it has no public twin
            self._cache = {name: self.model._reorder_cache(cache, order)}
        elif hasattr(cache, "reorder_cache"):
            cache.reorder_cache(order)
        else:
            raise ValueError(f"The cache of {type(self.model).__name__} cannot be reordered; pass use_cache=False.")

    def _forward(self, ids: Tensor, first: bool = False) -> Tensor:
        inputs = self.model.prepare_inputs_for_generation(
            ids,
            next_sequence_length=None if first else 1,
            is_first_iteration=first,
            **self._expanded(ids),
            **self._cache,
        )
        outputs = self.model(**inputs, return_dict=True)
        self._cache = cache_in(outputs) if self._inputs.get("use_cache") else {}
        return outputs.logits[:, -1].float()

    def _expanded(self, ids: Tensor) -> dict[str, Any]:
        """The prompt's masks and positions, extended to the length and copied to the rows of `ids`."""
        rows, extra = len(ids), ids.shape[1] - self._prompt_length
        mask = "decoder_attention_mask" if self.model.config.is_encoder_decoder else "attention_mask"
        inputs = dict(self._inputs)
        for name, value in inputs.items():
            if not isinstance(value, Tensor):
                continue
            if name in (mask, "token_type_ids"):
                value = torch.cat([value, value[:, -1:].expand(-1, extra)], -1)
            elif name.endswith("position_ids"):
                value = torch.cat([value, value[..., -1:] + torch.arange(1, extra + 1, device=value.device)], -1)
            inputs[name] = value.repeat_interleave(rows, batch_dim(name, value))
        if encoded := inputs.get("encoder_outputs"):
            if self._encoded is None or len(self._encoded.last_hidden_state) != rows:
                self._encoded = type(encoded)(last_hidden_state=encoded.last_hidden_state.repeat_interleave(rows, 0))
            inputs["encoder_outputs"] = self._encoded
        return inputs
