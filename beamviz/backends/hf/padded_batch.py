"""Run several searches on the reference path as one padded batch.

Searches that start together keep their rows in one `PaddedBatch`, which owns the model's cache. A search whose rows are
no longer there goes back to a cache of its own. A model is batched only after a first-use check has shown that padding
does not change its logits.
"""

import copy
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from beamviz.backends.device_batch import send
from beamviz.backends.hf.adapters import foreign_hooks
from beamviz.backends.hf.agreement import agree, distance_between_rows
from beamviz.backends.hf.compat import cache_in
from beamviz.backends.hf.model_kwargs import pass_length_dependence
from beamviz.backends.hf.model_state import verdicts_on
from beamviz.backends.hf.prepare import PreparedCall
from beamviz.backends.hf.reference_runner import ReferenceRunner
from beamviz.backends.hf.tree_attention.eligibility import plain_text_objection
from beamviz.backends.hf.tree_attention.first_use_check import (
    probe_request,
    short_call,
    with_encoder_output,
    with_short_window,
)
from beamviz.backends.protocol import LazyLogits
from beamviz.backends.requests import Request, TextRequest

RunnerRequests = Sequence[tuple["PaddingRunner", Request]]
_KNOWN_LAYERS = {"full_attention", "sliding_attention", "linear_attention", "conv", "hybrid", "mamba", "attention"}
_PER_TOKEN_INPUTS = ("attention_mask", "position_ids")


def may_pad(prepared: PreparedCall) -> bool:
    """Whether a search may be batched. That needs a model with no known way for one row to affect another's logits."""
    model, inputs = prepared.model, prepared.model_kwargs
    if "encoder_outputs" in inputs and model.main_input_name != "input_ids":
        return False
    is_padded = any(name.endswith("attention_mask") and not mask.all() for name, mask in inputs.items())
    is_plain = inputs.get("use_cache") and not is_padded and not plain_text_objection(prepared)
    is_exact = (
        model.dtype == torch.float32 and not model.training and not torch.is_autocast_enabled(prepared.device.type)
    )
    config = model.config.get_text_config(decoder=True)
    is_known = _KNOWN_LAYERS.issuperset(getattr(config, "layer_types", None) or ())
    return bool(is_plain and is_exact and is_known) and not foreign_hooks(model) and not pass_length_dependence(config)


class PaddingRunner(ReferenceRunner):
    """A reference runner that can keep its rows in a `PaddedBatch`, if it joins one at its first step."""

    batch: "PaddedBatch | None" = None

    def batch_key(self, request: Request) -> Hashable | None:
        """Searches of one model with the same inputs can begin a batch together, and then stay in that batch."""
        if isinstance(request, TextRequest):
            return None
        if request.paths.shape[1] > 1:
            return self.batch if self.is_batched(request) else None
        inputs = self.prepared.model_kwargs
        decoder_start_length = len(self.prepared.prompt.start) if "encoder_outputs" in inputs else None
        return self.model, frozenset(inputs), decoder_start_length

    def run_batch(self, batch: RunnerRequests) -> Sequence[LazyLogits]:
        is_first_step = batch[0][1].paths.shape[1] == 1
        running = None if is_first_step else self.batch
        if running is None and not passes_padding_check(self.prepared):
            return super().run_batch(batch)
        send(request.device_batch for _, request in batch)
        tensors = PaddedBatch(self.prepared).begin(batch) if running is None else running.extend(batch)
        return [logits.contiguous for logits in tensors]  # the method is the `LazyLogits`, and is called by the reader

    def masked_inputs(self) -> dict[str, Any]:
        """Return the model's inputs with an attention mask, which `generate` leaves out when it is all ones."""
        inputs = self.prepared.model_kwargs
        encoded = inputs.get("encoder_outputs")
        length = len(self.prepared.prompt.start) if encoded is None else encoded[0].shape[1]
        return inputs | {"attention_mask": torch.ones((1, length), dtype=torch.int64, device=self.prepared.device)}

    def is_batched(self, request: Request) -> bool:
        """Whether this runner's batch holds the parent of every prefix in the request."""
        return self.batch is not None and self.batch.parents(self, request) is not None

    def can_answer(self, request: Request) -> bool:
        return self.is_batched(request) or super().can_answer(request)

    def next_logits(self, request: Request) -> Tensor:
        if not isinstance(request, TextRequest):
            if self.batch is not None and self.is_batched(request):
                return self.batch.extend([(self, request)])[0]
            self.batch = None
        return super().next_logits(request)

    def hidden_states(self, request: Request) -> Tensor:
        self.batch = None
        return super().hidden_states(request)

    def release(self) -> None:
        self.batch = None
        super().release()


class PaddedBatch(ReferenceRunner):
    """The cache and inputs of searches that began together. A search that misses a step of the batch loses its rows."""

    def __init__(self, prepared: PreparedCall) -> None:
        super().__init__(prepared)
        self._rows: dict[tuple[int, int], int] = {}  # (a runner's id, a node's key) -> row
        self._row_runners: list[int] = []  # the id of the runner that each row belongs to

    def parents(self, runner: PaddingRunner, request: Request) -> list[int] | None:
        """For each prefix, find the row of the cache that holds its parent. Return None if any parent is missing."""
        if request.paths.shape[1] == 1:
            return None
        rows = [self._rows.get((id(runner), key), -1) for key in request.paths[:, -2].tolist()]
        return None if -1 in rows else rows

    def begin(self, requests: RunnerRequests) -> list[Tensor]:
        """Run each prompt once, and return the logits of each search's first step."""
        inputs = [runner.masked_inputs() for runner, _ in requests]
        self._inputs = inputs[0] | copy.deepcopy(cache_in(inputs[0]))
        has_encoder = "encoder_outputs" in self._inputs
        side = "right" if has_encoder else "left"
        for name in self._inputs:
            if name.endswith(_PER_TOKEN_INPUTS):
                rows = [row_inputs[name][0] for row_inputs in inputs]
                self._inputs[name] = pad_sequence(rows, batch_first=True, padding_side=side)
        if has_encoder:
            rows = [row_inputs["encoder_outputs"].last_hidden_state[0] for row_inputs in inputs]
            states = pad_sequence(rows, batch_first=True)
            self._inputs["encoder_outputs"] = type(inputs[0]["encoder_outputs"])(last_hidden_state=states)
        logits = self._forward(self._padded([request.ids[:1] for _, request in requests]), first=True)
        self._register_rows([(runner, request.paths[:1]) for runner, request in requests])
        return [row.repeat(len(request.paths), 1) for row, (_, request) in zip(logits, requests, strict=True)]

    def extend(self, requests: RunnerRequests) -> list[Tensor]:
        """Take one more step of searches that are in the batch, and return the logits of each."""
        rows = [row for runner, request in requests for row in self.parents(runner, request) or ()]
        self._rows = {}  # until this call succeeds, the cache is not to be trusted
        order = torch.tensor(rows, device=self.prepared.device)
        self._reorder_cache(order)
        # The rows of one search have the same inputs, so those are reordered only if a row has passed to another.
        if [self._row_runners[row] for row in rows] != self._row_runners:
            for name, value in self._inputs.items():
                if name == "encoder_outputs":
                    self._inputs[name] = type(value)(last_hidden_state=value.last_hidden_state[order])
                elif name.endswith(_PER_TOKEN_INPUTS):
                    self._inputs[name] = value[order]
        length = 0 if "encoder_outputs" in self._inputs else self._inputs["attention_mask"].shape[1]
        logits = self._forward(self._padded([request.ids for _, request in requests], length))
        self._register_rows([(runner, request.paths) for runner, request in requests])
        return list(logits.split([len(request.paths) for _, request in requests]))

    def _padded(self, tensors: list[Tensor], length: int = 0) -> Tensor:
        """Join tables of ids into one, padded on the left to the longest of them, and to at least `length`."""
        length = max(length, *(ids.shape[1] for ids in tensors))
        pad_id = (self.prepared.pad or 0) % self.prepared.vocab_size
        return torch.cat([pad(ids, (length - ids.shape[1], 0), value=pad_id) for ids in tensors])

    def _register_rows(self, row_paths: list[tuple[PaddingRunner, np.ndarray]]) -> None:
        rows = [(id(runner), key) for runner, paths in row_paths for key in paths[:, -1].tolist()]
        self._rows = {row: index for index, row in enumerate(rows)}
        self._row_runners = [runner_id for runner_id, _ in rows]
        for runner, _ in row_paths:
            runner.batch = self


def passes_padding_check(prepared: PreparedCall) -> bool:
    """Whether padding leaves this model's logits as they are. The check is made once for each state of a model."""
    verdicts = verdicts_on(prepared.model)
    if "padding" not in verdicts:
        try:
            verdicts["padding"] = _compare_with_unpadded(prepared)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # whatever went wrong, each search can still run alone
            verdicts["padding"] = False
    return verdicts["padding"]


def _compare_with_unpadded(prepared: PreparedCall) -> bool:
    """Run a short prompt beside a longer one, which leaves the batch midway, and compare it with a run alone."""
    start = 1 if "encoder_outputs" in prepared.model_kwargs else None
    model = with_short_window(prepared.model)
    long = with_encoder_output(short_call(prepared, model, [8, 4, 6, 3, 5, 9, 7], start))
    short = with_encoder_output(short_call(prepared, model, [3, 7], start))
    tokens = np.array([[5, 9, 4], [8, 4, 3]]) % prepared.vocab_size
    runners = [PaddingRunner(long), PaddingRunner(short)]
    batch = PaddedBatch(long)
    logits = []
    for depth in range(tokens.shape[1] + 1):
        active = runners if depth <= 1 else runners[1:]
        requests = [(runner, probe_request(runner.prepared, 1, tokens[:, :depth])) for runner in active]
        answers = batch.extend(requests) if depth else batch.begin(requests)
        logits.append(answers[-1])
    expected = torch.cat(ReferenceRunner(short).run_token_by_token(probe_request(short, 1, tokens).ids, len(logits)))
    return agree(model.dtype, torch.cat(logits), expected, wrong_context=distance_between_rows(expected))
