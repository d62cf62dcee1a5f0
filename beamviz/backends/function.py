"""The back end for a plain function from ids to logits.

The function is wrapped in a ``PreTrainedModel``, so that `generate` can prepare its logits processors and stopping
criteria, and can verify its search. That is why this back end extends the one for ``transformers``.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from beamviz.backends.hf.backend import TransformersBackend
from beamviz.backends.hf.fingerprint import ModelFingerprint
from beamviz.backends.hf.loading import with_tokenizer
from beamviz.backends.hf.prepare import prepare
from beamviz.backends.hf.session import TransformersSession
from beamviz.backends.protocol import Capabilities, Fingerprint, LazyLogits, Runner, Session
from beamviz.backends.requests import LogitsCache, Request
from beamviz.backends.user_call import PromptInput
from beamviz.record.record import Execution, Prompt
from beamviz.record.settings import Settings
from beamviz.store.keys import path_keys
from beamviz.store.tree import root_key

_CACHE_BYTES = 2**28  # for the answers about one prompt


@runtime_checkable
class CachingModel(Protocol):
    """A user's model that keeps a cache, and is therefore told the keys of the prefixes. See `Request.paths`."""

    def next_logits(self, ids: Tensor, paths: np.ndarray) -> Tensor: ...


ModelFunction = Callable[[Tensor], Tensor] | CachingModel


class FunctionModel(PreTrainedModel, GenerationMixin):
    """A function in the form of a model that `generate` can run. It works once `for_prompt` has given it a prompt."""

    config_class = PreTrainedConfig

    def __init__(self, function: ModelFunction, device: torch.device) -> None:
        super().__init__(PreTrainedConfig())
        self._function = [function]  # in a list, so that a torch module is not adopted and switched to eval mode
        self._prompt: list[int] = []
        self._vocab_size: int | None = None
        self.anchor = torch.nn.Parameter(torch.zeros((), device=device), requires_grad=False)  # gives `.device`
        self.generation_config = GenerationConfig()
        self.eval()

    def for_prompt(self, prompt: list[int]) -> "FunctionModel":
        """Make a copy for one prompt. The function is called on it once, to learn the size of the vocabulary."""
        model = FunctionModel(self._function[0], self.device)
        model._prompt = prompt
        try:
            model.first_logits = model.logits_after(torch.tensor([prompt], device=self.device))
        except IndexError as error:
            raise ValueError(f"The model function failed on the prompt {prompt}: {error}") from error
        model.config.vocab_size = model._vocab_size = model.first_logits.shape[1]
        return model

    def logits_after(self, ids: Tensor, paths: np.ndarray | None = None) -> Tensor:
        """Call the function on rows of ids, and check what it returns. `paths` is worked out if it is not given."""
        function = self._function[0]
        if isinstance(function, CachingModel):
            logits = function.next_logits(ids, self._paths(ids) if paths is None else paths)
        else:
            logits = self._call(function, ids)
        if not isinstance(logits, Tensor | np.ndarray | list):
            raise TypeError(f"The model function must return a tensor of logits, not {type(logits).__name__}.")
        logits = torch.as_tensor(logits, dtype=torch.float32, device=ids.device)
        if logits.ndim != 2 or len(logits) != len(ids) or self._vocab_size not in (None, logits.shape[1]):
            raise ValueError(
                f"For ids of shape {list(ids.shape)} the model function must return logits of shape "
                f"[{len(ids)}, {self._vocab_size or 'vocab'}], not {list(logits.shape)}."
            )
        return logits.clone()  # the function may write its next answer to the same memory

    def forward(self, input_ids: Tensor, **_: Any) -> CausalLMOutputWithPast:
        return CausalLMOutputWithPast(logits=self.logits_after(input_ids)[:, None])

    def generate(self, **keywords: Any) -> Any:
        """A function is always given whole rows of ids, so `generate` must not keep a cache."""
        return super().generate(**keywords | {"use_cache": False})

    def get_input_embeddings(self) -> None:
        return None

    def get_output_embeddings(self) -> None:
        return None

    def _call(self, function: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
        try:
            return function(ids)
        except RuntimeError as error:
            if "device" not in str(error):
                raise
            raise ValueError(
                f"The model function failed on ids that are on {ids.device}; name its own with device=. {error}"
            ) from error

    def _paths(self, ids: Tensor) -> np.ndarray:
        root = root_key(self._prompt)
        return np.array([path_keys(root, tokens) for tokens in ids[:, len(self._prompt) :].tolist()], np.int64)


class FunctionRunner(Runner):
    """Calls the function for one prompt. All the forks of a search share it, and with it the cache of its answers."""

    def __init__(self, model: FunctionModel, root: int) -> None:
        self.model = model
        self.cache = LogitsCache(_CACHE_BYTES)
        self._scope = object()  # the runner itself would make a cycle, and its cache would outlive its search
        self.cache.store(self._scope, np.array([root]), model.first_logits)

    def next_logits(self, request: Request) -> Tensor:
        return self.run_batch([(self, request)])[0]()

    def batch_key(self, request: Request) -> Hashable:
        return self

    def prefix_scope(self) -> Hashable:
        return self._scope

    def run_batch(self, batch: Sequence[tuple["FunctionRunner", Request]]) -> list[LazyLogits]:
        """Call the function once for each length of prefix, with a row for each distinct prefix of that length."""
        by_depth: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {}
        for _, request in batch:
            ids, paths = request.device_batch.arrays["ids"], request.paths
            for dropped in range(request.count):  # a `TextRequest` asks about its shorter prefixes too
                depth = paths.shape[1] - dropped
                by_depth.setdefault(depth, []).append((ids[:, : ids.shape[1] - dropped], paths[:, :depth]))

        logits_of: dict[int, Tensor] = {}
        for _, parts in sorted(by_depth.items()):
            ids, paths = map(np.concatenate, zip(*parts, strict=True))
            _, first_rows = np.unique(paths[:, -1], return_index=True)
            distinct = np.sort(first_rows)
            logits = self.model.logits_after(torch.tensor(ids[distinct], device=self.model.device), paths[distinct])
            logits_of.update(zip(paths[distinct, -1].tolist(), logits.unbind(), strict=True))
        return [partial(torch.stack, [logits_of[key] for key in request.keys.tolist()]) for _, request in batch]

    def release(self) -> None:
        self.cache.clear()


class FunctionBackend(TransformersBackend):
    """Runs a function from ids ``[n, t]`` to logits ``[n, vocab]``, or a `CachingModel`."""

    def __init__(self, function: ModelFunction, tokenizer: Any, device: torch.device | None) -> None:
        self._function = function
        if device is None:
            weights = function.parameters() if isinstance(function, torch.nn.Module) else ()
            device = next((weight.device for weight in weights), torch.device("cpu"))
        name = getattr(function, "__name__", type(function).__name__)
        super().__init__(with_tokenizer(FunctionModel(function, device), name, device, tokenizer, {}))
        self.capabilities = Capabilities()

    @property
    def inspector(self) -> None:
        return None

    def read_prompt(self, given: PromptInput, settings: Settings) -> Prompt:
        prompt = super().read_prompt(given, settings)
        if "input_ids" not in prompt.inputs:
            raise ValueError("The prompt has no input_ids.")
        if unused := prompt.inputs.keys() - {"input_ids", "attention_mask"}:
            raise ValueError(f"The prompt holds {min(unused)}, and a plain function is given only ids.")
        return prompt

    def take_fingerprint(self) -> ModelFingerprint:
        return ModelFingerprint(self._function)

    def open(self, prompt: Prompt, settings: Settings, fingerprint: Fingerprint, parent: Session | None) -> Session:
        if parent is None:
            ids = prompt.inputs["input_ids"][0].tolist()
            root = root_key(replace(prompt, start=tuple(ids)).identity)
            runner = FunctionRunner(self.loaded.model.for_prompt(ids), root)
        else:
            runner = cast(FunctionRunner, parent.runner)
        loaded = replace(self.loaded, model=runner.model)
        prepared = prepare(loaded, prompt, settings)
        # A table that was made by hand may leave a prefix with no possible token.
        prepared = replace(prepared, processors=replace(prepared.processors, may_rule_out_all=True))
        execution = Execution(
            "reference", "the model is a plain function", self.name, str(loaded.device), "float32", function=True
        )
        return TransformersSession(
            self, loaded, settings, prepared, runner, execution, cast(ModelFingerprint, fingerprint), runner.cache
        )

    def identity(self) -> dict[str, str]:
        return super().identity() | {"dtype": str(getattr(self._function, "dtype", None))}
