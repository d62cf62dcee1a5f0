"""The `Runner` of the shared-prefix path. It groups many searches' requests by tree, and packs them into passes."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from beamviz.backends.device_batch import DeviceBatch
from beamviz.backends.hf.prepare import PreparedCall
from beamviz.backends.hf.tree_attention.cache import TreeCache
from beamviz.backends.hf.tree_attention.model import TreeAttentionModel
from beamviz.backends.hf.tree_attention.padding import padding_length
from beamviz.backends.hf.tree_attention.passes import run_pass
from beamviz.backends.hf.tree_attention.planning import Segment, node_segments, prompt_segment
from beamviz.backends.protocol import LazyLogits, Runner
from beamviz.backends.requests import Request
from beamviz.store.modes import inference_mode
from beamviz.store.tree import root_key

_TOKENS_PER_PASS = 1024


class SharedPrefixRunner(Runner):
    """Runs one prompt's tree with tree attention. Even the prompt and the encoder's output are cached only once.

    CUDA graphs have not been tested on a real GPU, so only a search with ``fast=True`` `wants_cuda_graphs`.
    """

    def __init__(
        self, tree_model: TreeAttentionModel, prepared: PreparedCall, *, wants_cuda_graphs: bool = False
    ) -> None:
        self.tree_model = tree_model
        self.wants_cuda_graphs = wants_cuda_graphs
        self.root = root_key(prepared.prompt.identity)
        self.encoded: BaseModelOutput = prepared.model_kwargs.get("encoder_outputs")
        padding = padding_length(prepared)  # the module `padding` explains why these tokens can be dropped
        self.start = prepared.prompt.start[padding:] if self.encoded is None else prepared.prompt.start
        self.unpadded = slice(-padding or None)  # the part of an encoder's input that is kept
        self.source_ids = prepared.prompt.inputs["input_ids"][0, self.unpadded] if prepared.defers_encoder else None
        self.release()

    @property
    def tree(self) -> tuple[TreeAttentionModel, int, tuple[int, ...], bool]:
        """What identifies this runner's tree. Runners for which it is equal can share a cache."""
        return self.tree_model, self.root, self.start, self.wants_cuda_graphs

    def release(self) -> None:
        """Start a new, empty cache. The old one is not cleared, since other runners may share it."""
        self.cache = TreeCache(len(self.start), bucketed=self.wants_cuda_graphs and self.tree_model.uses_cuda_graphs)

    def batch_key(self, request: Request) -> Hashable:
        return self.tree_model

    def prefix_scope(self) -> Hashable:
        return self.tree

    def run_batch(self, batch: Sequence[tuple["SharedPrefixRunner", Request]]) -> list[LazyLogits]:
        return run_requests(batch)

    def next_logits(self, request: Request) -> Tensor:
        return run_requests([(self, request)])[0]()

    def hidden_states(self, request: Request) -> Tensor:
        states: dict[int, Tensor] = {}
        with self.tree_model.lock:
            # After this call all ancestors are cached, so the passes below run exactly the nodes that are asked for.
            run_requests([(self, request)])
            for segment in node_segments(self.cache, [request]):
                run_pass(self.tree_model, [segment], _dummy_encoder_output(self), [None], [], may_replay=False)
                states |= zip(segment.keys, self.tree_model.context.states[0], strict=False)
        return torch.stack([states[key] for key in request.paths[:, -1]])


@dataclass
class _TreeRequests:
    """The requests for one tree in a batch. `logits` collects their answers, and `keys` has the node of each row."""

    runner: SharedPrefixRunner
    requests: list[Request] = field(default_factory=list)
    keys: list[np.ndarray] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)


def run_requests(requests: Sequence[tuple[SharedPrefixRunner, Request]]) -> list[LazyLogits]:
    """Answer the requests of runners that share a `TreeAttentionModel`, in as few passes as will hold them.

    The passes run at once. Each answer is copied out of their logits only when its function is called.
    """
    tree_model = requests[0][0].tree_model
    trees: dict[Hashable, _TreeRequests] = {}
    with tree_model.lock:
        # All the runners of a tree take over the cache of the one that has the most slots.
        for runner, request in sorted(requests, key=lambda pair: -len(pair[0].cache.node_keys)):
            tree = trees.setdefault(runner.tree, _TreeRequests(runner))
            tree.requests.append(request)
            runner.cache = tree.runner.cache
        try:
            row_indices = _run(tree_model, list(trees.values()), requests)
        except BaseException:  # slots were assigned that no pass has filled
            for tree in trees.values():
                tree.runner.cache.clear()
            raise
    return [
        functools.partial(_answer, trees[runner.tree], rows)
        for (runner, _), rows in zip(requests, row_indices, strict=True)
    ]


def _run(
    tree_model: TreeAttentionModel, trees: list[_TreeRequests], requests: Sequence[tuple[SharedPrefixRunner, Request]]
) -> list[DeviceBatch]:
    """Run the passes, and leave one table of logits in each tree. Return each request's rows in its tree's table."""
    queues = [_plan(tree) for tree in trees]
    tree_of = {tree.runner.tree: tree for tree in trees}
    row_indices = [
        DeviceBatch(tree_model.device, rows=_answer_rows(tree_of[runner.tree], request)) for runner, request in requests
    ]
    uploads = [*row_indices, *(request.device_batch for _, request in requests)]
    while any(queues):
        # A pass takes at most one segment of each tree, since a tree's later segments attend to its earlier ones.
        batch: list[tuple[_TreeRequests, Segment]] = []
        size = 0
        for tree, queue in zip(trees, queues, strict=True):
            if queue and (not batch or size + len(queue[0].tokens) <= _TOKENS_PER_PASS):
                segment = queue.pop(0)
                batch.append((tree, segment))
                size += len(segment.tokens)
        segments = [segment for _, segment in batch]
        logits = run_pass(tree_model, segments, *_encoder_output(tree_model, batch), uploads)
        sizes = [len(segment.logits_indices) for segment in segments]
        for (tree, segment), segment_logits in zip(batch, logits.split(sizes), strict=True):
            if segment.is_prompt:
                tree.runner.cache.prompt_logits = segment_logits.clone()
            else:
                tree.logits.append(segment_logits)
    for tree in trees:
        if tree.keys[-1].size:  # some request wants the logits after the prompt
            assert tree.runner.cache.prompt_logits is not None
            tree.logits.append(tree.runner.cache.prompt_logits)
        if len(tree.logits) != 1:
            tree.logits = [torch.cat(tree.logits)]
    return row_indices


def _plan(tree: _TreeRequests) -> list[Segment]:
    """Plan a tree's segments, and set its `keys`. The last array of keys holds the root if that is wanted."""
    runner, requests = tree.runner, tree.requests
    rows = sum(len(request.paths) for request in requests)
    prompt = []
    if runner.cache.prompt_logits is None:
        prompt.append(prompt_segment(runner.cache, runner.start, runner.root, rows))
    nodes = node_segments(runner.cache, requests)
    wants_root = any(request.count == request.paths.shape[1] for request in requests)
    tree.keys = [*(segment.keys for segment in nodes), np.full(int(wants_root), runner.root)]
    return [*prompt, *nodes]


def _answer_rows(tree: _TreeRequests, request: Request) -> np.ndarray:
    keys = np.concatenate(tree.keys)
    order = np.argsort(keys)
    return order[np.searchsorted(keys, request.keys, sorter=order)]


def _answer(tree: _TreeRequests, row_indices: DeviceBatch) -> Tensor:
    return tree.logits[0].index_select(0, row_indices["rows"])


@inference_mode(True)
def _encoder_output(
    tree_model: TreeAttentionModel, batch: list[tuple[_TreeRequests, Segment]]
) -> tuple[BaseModelOutput | None, list[tuple[int, int] | None]]:
    """Join the encoder's outputs for the prompts in a pass end to end, and return that with each segment's range."""
    first = batch[0][0].runner
    new = [tree.runner for tree, segment in batch if segment.is_prompt]
    if first.encoded is None or not new:
        return _dummy_encoder_output(first), [None] * len(batch)
    deferred = {str(index): runner.source_ids for index, runner in enumerate(new) if runner.source_ids is not None}
    ids = DeviceBatch(tree_model.device, **deferred)
    encoded = iter(tree_model.encode([ids[name] for name in deferred]) if deferred else ())
    states = [
        runner.encoded.last_hidden_state[0, runner.unpadded] if runner.source_ids is None else next(encoded)
        for runner in new
    ]
    stops = np.cumsum([len(state) for state in states]).tolist()
    spans = zip([0, *stops], stops, strict=False)
    if tree_model.tuner.dummy_input is None:
        tree_model.tuner.dummy_input = states[0][None, :1].clone()
    source = type(first.encoded)(last_hidden_state=torch.cat(states)[None])
    return source, [next(spans) if segment.is_prompt else None for _, segment in batch]


def _dummy_encoder_output(runner: SharedPrefixRunner) -> BaseModelOutput | None:
    """Make the encoder output for a pass that has no new prompt. Return None for a decoder-only model.

    The model insists on having one, but its values are ignored: the real keys and values are already in the cache.
    """
    if runner.encoded is None:
        return None
    return type(runner.encoded)(last_hidden_state=runner.tree_model.tuner.dummy_input)
