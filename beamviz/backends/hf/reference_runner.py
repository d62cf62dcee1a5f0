"""The reference path, which runs a model in the same way as `generate`.

It uses the model's own cache with a row for each beam, and reorders that cache after every step. It works for any
architecture, and is used wherever tree attention cannot be.
"""

import copy
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from beamviz.backends.hf.adapters import foreign_hooks
from beamviz.backends.hf.agreement import agree, distance_between_rows
from beamviz.backends.hf.compat import REORDERS_EVERY_CACHE, cache_in
from beamviz.backends.hf.model_kwargs import may_take_one_pass
from beamviz.backends.hf.model_state import verdicts_on
from beamviz.backends.hf.prepare import PreparedCall
from beamviz.backends.hf.rope_state import RopeState
from beamviz.backends.protocol import Runner
from beamviz.backends.requests import Request, TextRequest

#: How many generated tokens are used to test whether one pass gives the same logits as a pass for each token.
_PROBE_TOKENS = 3


class ReferenceRunner(Runner):
    """Runs any model that `generate` can run.

    It calls three private methods that models override and that have no public equivalent:
    ``_expand_inputs_for_generation``, ``_update_model_kwargs_for_generation`` and ``_reorder_cache``.
    """

    def __init__(self, prepared: PreparedCall) -> None:
        self.model = prepared.model
        self.prepared = prepared
        self._prompt_length = len(prepared.prompt.start)
        self._uses_cache = bool(prepared.model_kwargs.get("use_cache"))
        self._inputs: dict[str, Any] = {}  # what generate calls model_kwargs, with the cache
        self._row_keys: list[int] = []  # the key of the prefix in each row of the cache
        self._one_pass_agrees: bool | None = None  # None until the full probe has been run
        self._module_state: list[tuple[torch.nn.Module, str, Tensor]] = []  # see `_forward`
        self._first_rope_state = RopeState(self.model)  # every run from the prompt starts with a copy of this
        self._rope_state = RopeState(self.model, self._first_rope_state)

    def can_answer(self, request: Request) -> bool:
        return request.paths.shape[1] == 1 or not self._uses_cache or self._parent_rows(request) is not None

    def next_logits(self, request: Request) -> Tensor:
        if isinstance(request, TextRequest):
            return self._score_text(request)
        ids, parents = request.ids, self._parent_rows(request)
        self._row_keys = []  # until this call succeeds, the cache is not to be trusted
        if parents is not None:
            if parents != list(range(len(parents))):
                self._reorder_cache(torch.tensor(parents, device=ids.device))
            logits = self._forward(ids)
        elif self._can_use_one_pass(ids):
            self._inputs = self._whole_text_inputs(ids)
            logits = self._forward(ids, first=True)
        else:
            logits = self.run_token_by_token(ids, 1)[0]
        self._row_keys = request.paths[:, -1].tolist()
        return logits

    def hidden_states(self, request: Request) -> Tensor:
        head_inputs: list[Tensor] = []
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0])):
            self.next_logits(request)
        return head_inputs[-1][:, -1]

    def _score_text(self, request: TextRequest) -> Tensor:
        """Score a known text, and leave the cache of the search as it is."""
        ids, count = request.ids, request.count
        if self._can_use_one_pass(ids):
            return self._run_in_one_pass(ids, count)
        return torch.cat(self._spare_runner().run_token_by_token(ids, count))

    def release(self) -> None:
        self._inputs = {}
        self._row_keys = []
        self._module_state = []

    def _spare_runner(self) -> "ReferenceRunner":
        """Make a runner for the same call, whose passes leave this one's cache alone."""
        runner = ReferenceRunner(self.prepared)
        runner._first_rope_state = self._first_rope_state
        return runner

    def _run_in_one_pass(self, ids: Tensor, count: int) -> Tensor:
        """``[count, vocab]``: the logits after the last `count` tokens of one row, from one pass with no cache."""
        inputs = self._whole_text_inputs(ids) | {"use_cache": False}
        inputs = {name: value for name, value in inputs.items() if name not in cache_in(inputs)}
        if "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = count
        inputs = self.prepared.prepare_inputs(ids, is_first_iteration=True, **inputs)
        return torch.as_tensor(self.model(**inputs, return_dict=True).logits[0, -count:], device=ids.device).float()

    def _can_use_one_pass(self, ids: Tensor) -> bool:
        """Whether one pass over `ids` gives the logits that `generate` gets token by token.

        That is tested on the first few generated tokens. It fails for a model that attends to later tokens, as XLNet
        does. Once a model has passed, its other runners need not test it again.
        """
        count = min(_PROBE_TOKENS, ids.shape[1] - self._prompt_length)
        if not count or not may_take_one_pass(self.model, self.prepared.model_kwargs, ids.shape[1]):
            return False
        if self._one_pass_agrees is not None:
            return self._one_pass_agrees
        # What a hook does may depend on anything, so a model that has one is tested by each runner.
        verdicts = {} if foreign_hooks(self.model) else verdicts_on(self.model)
        kind_of_call = self._kind_of_call()
        if verdicts.get(kind_of_call):
            self._one_pass_agrees = True
            return True
        probe = ids[:1, : self._prompt_length + count]
        expected = torch.cat(self._spare_runner().run_token_by_token(probe, count + 1))
        actual = self._run_in_one_pass(probe, count + 1)
        agrees = agree(self.model.dtype, actual, expected, wrong_context=distance_between_rows(expected))
        if count == _PROBE_TOKENS:
            self._one_pass_agrees = verdicts[kind_of_call] = agrees
        return agrees

    def _kind_of_call(self) -> Hashable:
        """Make the key under which the one-pass test is remembered. Its result holds only for calls of this kind."""
        prepared, inputs = self.prepared, self.prepared.model_kwargs
        masks = {name: mask[0].bool() for name, mask in inputs.items() if name.endswith("attention_mask")}
        # For each mask: whether there is no padding at all, none on the left, and none on the right.
        padding = {(name, bool(mask.all()), bool(mask[0].all()), bool(mask[-1].all())) for name, mask in masks.items()}
        wrapper = getattr(prepared.prepare_inputs, "__self__", None)  # prompt tuning lives there
        return (
            "one pass",
            frozenset(inputs),
            frozenset(prepared.prompt.inputs.keys() - {"attention_mask"}),
            frozenset(padding),
            self._uses_cache,
            None if wrapper is self.model else repr(getattr(wrapper, "active_peft_config", id(wrapper))),
            torch.is_autocast_enabled(prepared.device.type),
        )

    def _parent_rows(self, request: Request) -> list[int] | None:
        """For each prefix, find the row of the cache that holds its parent. Return None if any parent is missing."""
        if request.paths.shape[1] == 1 or len(self._row_keys) != len(request.ids):
            return None
        row_of = {key: row for row, key in enumerate(self._row_keys)}
        parent_keys = request.paths[:, -2].tolist()
        if not row_of.keys() >= set(parent_keys):
            return None
        return [row if self._row_keys[row] == key else row_of[key] for row, key in enumerate(parent_keys)]

    def run_token_by_token(self, ids: Tensor, count: int) -> list[Tensor]:
        """Start again from the prompt, and return the logits ``[n, vocab]`` after each of the last `count` tokens."""
        self._inputs = self._prompt_inputs(len(ids))
        latest: list[Tensor] = []
        for end in range(self._prompt_length, ids.shape[1] + 1):
            latest.append(self._forward(ids[:, :end], first=end == self._prompt_length))
            latest = latest[-count:]
        return latest

    def _reorder_cache(self, order: Tensor) -> None:
        for name, cache in cache_in(self._inputs).items():
            if not REORDERS_EVERY_CACHE and name != "past_key_values" and self.prepared.has_beams:
                raise ValueError(
                    f"Before transformers 5.13, generate does not reorder the cache of {type(self.model).__name__}, so "
                    "it scores each beam with another beam's state. Upgrade transformers, or pass use_cache=False."
                )
            if hasattr(self.model, "_reorder_cache"):
                self._inputs[name] = self.model._reorder_cache(cache, order)
            elif hasattr(cache, "reorder_cache"):
                cache.reorder_cache(order)
            else:
                raise ValueError(f"The cache of {type(self.model).__name__} cannot be reordered; pass use_cache=False.")

    def _forward(self, ids: Tensor, first: bool = False) -> Tensor:
        """``[n, vocab]``: run one step of `generate`'s loop. `first` says that the cache is still empty."""
        model = self.model
        length = 1 if self._uses_cache and not first else None
        if first:
            self._rope_state = RopeState(model, self._first_rope_state)
        else:
            for module, name, state in self._module_state:
                setattr(module, name, state)
        inputs = self.prepared.prepare_inputs(
            ids, next_sequence_length=length, is_first_iteration=first, **self._inputs
        )
        with self._rope_state.in_use():
            outputs = model(**inputs, return_dict=True)
        self._inputs = model._update_model_kwargs_for_generation(
            outputs, self._inputs, is_encoder_decoder=model.config.is_encoder_decoder
        )
        if self._uses_cache and not cache_in(outputs):
            # RecurrentGemma keeps its state in its modules, where any other call would overwrite it. So the state is
            # saved here, and put back before the next step.
            self._module_state = [
                (module, name, value)
                for module in model.modules()
                for name, value in vars(module).items()
                if isinstance(value, Tensor)
            ]
        # A model that spans devices returns its logits on the last one.
        return torch.as_tensor(outputs.logits[:, -1].float(), device=ids.device)

    def _prompt_inputs(self, rows: int) -> dict[str, Any]:
        """Return the prompt's inputs with an empty cache, repeated for `rows` rows."""
        prepared = self.prepared
        inputs = {name: _copy_containers(value) for name, value in prepared.model_kwargs.items()}
        inputs |= copy.deepcopy(cache_in(prepared.model_kwargs))
        start = torch.tensor([prepared.prompt.start], dtype=torch.int64, device=prepared.device)
        return self.model._expand_inputs_for_generation(
            input_ids=start, expand_size=rows, is_encoder_decoder=self.model.config.is_encoder_decoder, **inputs
        )[1]

    def _whole_text_inputs(self, ids: Tensor) -> dict[str, Any]:
        """Return the inputs for one pass over all of `ids`. This works only for a prompt of plain text."""
        inputs = self._prompt_inputs(len(ids))
        extra = ids.shape[1] - self._prompt_length
        side = "decoder_" if self.model.config.is_encoder_decoder else ""
        if (mask := inputs.get(f"{side}attention_mask")) is not None:
            inputs[f"{side}attention_mask"] = torch.cat([mask, mask.new_ones((len(mask), extra))], -1)
        if (types := inputs.get("token_type_ids")) is not None:
            inputs["token_type_ids"] = torch.cat([types, types[:, -1:].expand(-1, extra)], -1)
        if (positions := inputs.get(f"{side}position_ids")) is not None:
            following = positions[..., -1:] + torch.arange(1, extra + 1, device=positions.device)
            inputs[f"{side}position_ids"] = torch.cat([positions, following], -1)
        return inputs


def _copy_containers(value: Any) -> Any:
    """Copy dicts and encoder outputs, since ``_expand_inputs_for_generation`` writes to them. Tensors are shared."""
    if type(value) is dict:
        return {name: _copy_containers(item) for name, item in value.items()}
    return copy.copy(value) if isinstance(value, dict) else value
