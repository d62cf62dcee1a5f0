"""Run the real `generate` for `Search.verify`.

The call is built from what the user gave, and not from what the search derived, so that it is an independent check.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import LogitsProcessorList, StoppingCriteriaList

from beamviz.backends.hf.inputs import modality_of
from beamviz.backends.hf.inputs.arrays import as_tensors
from beamviz.backends.hf.loaded_model import LoadedModel
from beamviz.backends.hf.prepare import PreparedCall, internal_call
from beamviz.backends.hf.rope_state import RopeState
from beamviz.backends.user_call import Generated, UserCall
from beamviz.processors.criteria import Criterion
from beamviz.record.entries import RULED_OUT, End, final_score
from beamviz.record.record import CapturedOutput
from beamviz.record.settings import OWN, Settings, check_values
from beamviz.store.modes import no_gradients


class _PrivateGenerator(TorchFunctionMode):
    """Makes ``torch.multinomial`` use a private generator in this thread.

    Seeding the global generator would disturb other threads. For a captured call, the generator starts in the state
    that the call began with.
    """

    def __init__(self, device: torch.device, seed: int, captured: CapturedOutput | None) -> None:
        super().__init__()
        self._generator = torch.Generator(device).manual_seed(seed)
        self._captured = captured
        if captured and len(captured.random_state) == len(self._generator.get_state()):
            self._generator.set_state(torch.tensor(captured.random_state, device="cpu"))

    def __torch_function__(
        self, func: Callable[..., Any], types: tuple, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not torch.multinomial or kwargs.get("generator") is not None:
            return func(*args, **kwargs)
        if self._captured is None or args[0].ndim != 2:
            return func(*args, **kwargs | {"generator": self._generator})
        # The random numbers of a row depend on its index in the batch, so draw for a batch of the captured size.
        row, batch = self._captured.row, self._captured.batch
        return func(args[0].repeat(batch, 1), *args[1:], **kwargs | {"generator": self._generator}).chunk(batch)[row]


@no_gradients
def run_generate(
    loaded: LoadedModel, prepared: PreparedCall, call: UserCall, settings: Settings, captured: CapturedOutput | None
) -> Generated:
    """Call `generate`, seeded like the search or the `captured` call. Whatever it raises becomes a `ValueError`."""
    model = loaded.model
    ids_by_step: list[np.ndarray] = []

    def record_ids(ids: Tensor, scores: Tensor) -> Tensor:
        ids_by_step.append(ids.cpu().numpy().copy())
        return scores

    try:
        inputs: Mapping[str, Any] = prepared.prompt.inputs
        if call.source is not None:
            inputs = modality_of(loaded).generate_inputs(loaded, call.source)
        keywords = _keywords(loaded, prepared, call, settings)
        keywords |= as_tensors(inputs, model.dtype, loaded.device)
        keywords["logits_processor"].append(record_ids)
        generator = _PrivateGenerator(loaded.device, settings.seed or 0, captured)
        sampling = generator if settings.do_sample else nullcontext()
        with internal_call(loaded), RopeState(prepared.model).in_use(), sampling:
            output = model.generate(**keywords)
    except Exception as error:
        raise ValueError(f"generate itself fails on this call, with {type(error).__name__}: {error}") from error

    start = ids_by_step[0].shape[1]
    rows = output.sequences[:, start:].tolist()
    beams = [set(map(tuple, ids[:, start:].tolist())) for ids in ids_by_step]
    if settings.num_beams == 1:
        return Generated(list(map(tuple, rows)), [None] * len(rows), beams)
    lengths = (output.beam_indices >= 0).sum(1).tolist()
    sequences, scores = [], []
    for row, length, score in zip(rows, lengths, output.sequences_scores.tolist(), strict=True):
        if not length:
            continue
        # A filler row has a hugely negative score. The length penalty may have shrunk it, so that is undone too.
        without_penalty = final_score(score, length, -settings.length_penalty)
        if min(score, without_penalty) > RULED_OUT / 2:
            sequences.append(tuple(row[:length]))
            scores.append(score)
    return Generated(sequences, scores, beams)


def _without_scores(criterion: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a user's criterion so that it gets no scores, as in a call that does not ask `generate` for them."""
    if Criterion.of(criterion).end != End.STOPPING_CRITERIA:
        return criterion
    return lambda ids, _, **more: criterion(ids, None, **more)


def _keywords(loaded: LoadedModel, prepared: PreparedCall, call: UserCall, settings: Settings) -> dict[str, Any]:
    """Return the user's keywords, with an explicit `num_beams` and those that make `generate` return its scores."""
    keywords = {name: value for name, value in check_values(call.keywords).items() if name not in OWN}
    if "length_penalty" in keywords and keywords["length_penalty"] is None:  # generate takes no None for it
        keywords["length_penalty"] = 1.0
    # A search with groups is never verified, so if the setting is there, the user has switched the model's groups off.
    if "num_beam_groups" in settings:
        keywords["num_beam_groups"] = 1
    keywords["logits_processor"] = LogitsProcessorList(keywords.get("logits_processor") or [])
    criteria = keywords.get("stopping_criteria") or []
    keywords["stopping_criteria"] = StoppingCriteriaList(
        criteria if settings.shows_scores else map(_without_scores, criteria)
    )
    if (allowed := keywords.get("prefix_allowed_tokens_fn")) and (first := prepared.first_batch_id):
        keywords["prefix_allowed_tokens_fn"] = lambda batch_id, ids: allowed(first + batch_id, ids)
    if settings.choices is not None:
        keywords["prefix_allowed_tokens_fn"] = _allowing_choices(prepared, settings, keywords)
        keywords[settings.limit] = settings.value(settings.limit)
    if settings.stop_strings:
        keywords["tokenizer"] = loaded.tokenizer
    modality = modality_of(loaded)
    count = settings.returns or max(settings.num_beams, settings.samples)
    keywords["num_return_sequences"] = count if modality.returns_n_best or settings.num_beams == 1 else 1
    keywords |= {"num_beams": settings.num_beams, "return_dict_in_generate": True, "output_scores": True}
    return modality.with_tensor_settings(keywords, loaded.device) | modality.verify_keywords()


def _allowing_choices(
    prepared: PreparedCall, settings: Settings, keywords: Mapping[str, Any]
) -> Callable[[int, Tensor], list[int]]:
    """Give `generate` the choices one beam at a time, so that the batched mask is checked and not used."""
    also_allowed, start = keywords.get("prefix_allowed_tokens_fn"), len(prepared.prompt.start)
    start += settings.forced_bos_token_id is not None and start == 1
    end = settings.choices.end_token(prepared.eos)

    def allowed(batch_id: int, ids: Tensor) -> list[int]:
        tokens, is_item = settings.choices.tree.after(ids[start:].tolist())
        if end is not None and (is_item or not tokens):
            tokens.append(end)
        if also_allowed is not None:
            tokens = list(set(tokens) & set(also_allowed(batch_id, ids)))
        return tokens or [0]  # generate refuses an empty list, even for a filler row

    return allowed
