"""Cut one prompt out of a captured call's batch, and turn it into the input and keywords of a search."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from beamviz.backends.hf.inputs import modality_of
from beamviz.backends.hf.keywords import config_values
from beamviz.backends.hf.loaded_model import LoadedModel
from beamviz.backends.hf.resolve import resolve
from beamviz.backends.idle_settings import DYNAMIC_CACHE, IDLE
from beamviz.backends.user_call import PromptInput
from beamviz.capturing.call import CapturedCall
from beamviz.capturing.renderings import tools_of
from beamviz.processors.stateful.per_prefix import PerPrefix
from beamviz.processors.stateful.snapshots import ActiveSnapshot, ActiveSnapshots, ProcessorSnapshot, code_in
from beamviz.record.record import CallScores, CapturedOutput
from beamviz.record.settings import CODE, MAX_STEPS

_MAIN_INPUTS = ("input_ids", "inputs_embeds", "input_features", "input_values", "attention_mask", "pixel_values")
_NEGATIVE_PROMPT = ("negative_prompt_ids", "negative_prompt_attention_mask")
_STATEFUL_SETTINGS = ("logits_processor", "prefix_allowed_tokens_fn", "guidance_scale", "watermarking_config")
#: Inputs that may hold the patches of all images end to end, and the input that then gives the size of each image.
_GRID_OF = {"pixel_values": "image_grid_thw", "pixel_values_videos": "video_grid_thw"}


def batch_size(call: CapturedCall) -> int:
    """How many prompts a call had."""
    tensors = (call.inputs[name] for name in (*_MAIN_INPUTS, *call.inputs) if name in call.inputs)
    return next((len(tensor) for tensor in tensors if tensor.ndim > 1), 1)


@dataclass(frozen=True)
class CapturedRow:
    """The prompt at `index` in the batch of a captured call."""

    call: CapturedCall
    index: int

    def outputs(self) -> list[list[int]]:
        """Return the generated ids of each sequence that the call returned for this prompt."""
        call = self.call
        if call.sequences is None:
            return []
        is_encoder_decoder = call.model.config.is_encoder_decoder
        given = call.inputs.get("decoder_input_ids" if is_encoder_decoder else "input_ids")
        rows = self._rows_of_prompt(call.sequences)
        if given is not None:
            start = given.shape[1]
            if is_encoder_decoder and rows[0, :start].tolist() != self._rows_of_prompt(given)[0].tolist():
                start += 1  # generate put the decoder's start token before the given ids
        elif "inputs_embeds" in call.inputs and not is_encoder_decoder:
            start = 0
        else:
            start = 1  # generate began with BOS or the decoder's start token
        return rows[:, start:].tolist()

    def trimmed(self, output: list[int]) -> list[int]:
        """Cut an output after its first EOS, and drop any negative ids, which are padding."""
        eos = np.ravel(_plain((self.call.inherited | self.call.settings).get("eos_token_id"))).tolist()
        length = next((index + 1 for index, token in enumerate(output) if token in eos), len(output))
        return [token for token in output[:length] if token >= 0]

    def prompt(self, loaded: LoadedModel) -> str:
        """Return the prompt's text without padding and special tokens. If it has no ids, name the type of its input."""
        ids = self._unmasked_ids()
        if ids is None:
            return "audio" if modality_of(loaded).is_audio else next(iter(self.call.inputs), "")
        return loaded.vocabulary.text(ids)

    def whole_prompt(self, loaded: LoadedModel) -> str:
        """Return the prompt's text with its special tokens."""
        ids = self._unmasked_ids()
        return self.prompt(loaded) if ids is None else loaded.vocabulary.spell(ids, start=False)

    def settings(self) -> dict[str, Any]:
        """Return the call's keywords, over the values that the model's generation config had at the time."""
        given = self.call.inherited | self.call.settings
        return {name: _plain(value) for name, value in given.items() if value is not None and name not in IDLE}

    def template_keywords(self) -> dict[str, Any]:
        """Return the ``tools`` that this prompt was rendered with, if the capture saw that it had any."""
        ids = self._unmasked_ids() if self.call.renderings else None
        tools = tools_of(ids, self.call.renderings) if ids else []
        return {"tools": tools} if tools else {}

    def inputs(self) -> dict[str, Any]:
        """Return this prompt's part of each of the call's tensors, with any padding that it had in the batch."""
        inputs, batch = self.call.inputs, batch_size(self.call)
        row_inputs = {}
        for name, value in inputs.items():
            grid = inputs.get(_GRID_OF.get(name, ""))
            if batch == 1:
                row_inputs[name] = value
            elif grid is not None and len(grid) == batch:  # the patches of all images, end to end
                row_inputs[name] = value.split(grid.prod(1).tolist())[self.index]
            elif len(value) == batch and not (name == "position_ids" and value.ndim == 3):
                row_inputs[name] = value[self.index : self.index + 1]
            else:
                raise ValueError(f"{name} has {len(value)} rows for {batch} prompts, so one prompt's share is unknown.")
        return row_inputs or {"input_ids": []}

    def search_arguments(self, loaded: LoadedModel) -> tuple[PromptInput, dict[str, Any]]:
        """Return the input and keywords of this prompt's search, or raise a `ValueError` if it can have none."""
        call = self.call
        if call.cache_kind in ("quantized", "paged"):
            raise ValueError(f"cache_implementation={call.cache_kind!r} is not supported.")
        if call.problem or (call.sequences is None and not call.sampling_failed):
            raise ValueError(call.problem or "The call is still running.")
        inputs, keywords = self.inputs(), dict(call.settings)
        cached = keywords.pop("cache", 0) + keywords.pop("past_key_values", 0)
        if cached and not _holds_cached_tokens(inputs, cached):
            raise ValueError("It went on from a filled cache (past_key_values), whose contents are not in its inputs.")
        for name in keywords.keys() & set(_NEGATIVE_PROMPT):
            if len(keywords[name]) > 1:
                keywords[name] = self._rows_of_prompt(keywords[name])
        if np.ndim(starts := _plain(keywords.get("decoder_start_token_id"))):
            keywords["decoder_start_token_id"] = starts[self.index]
        modality_of(loaded).restore_outer_call(keywords, inputs)
        try:
            keywords = _relative_to_current_config(loaded, call, keywords)
            settings = resolve(loaded, keywords)
        except TypeError as error:
            raise ValueError(str(error)) from error
        if settings.num_beam_groups > 1 or settings.force_words_ids:
            raise ValueError("num_beam_groups and force_words_ids run remote code in generate; use Search for them.")
        captured = None
        if call.sequences is not None:
            sequences = self._rows_of_prompt(call.sequences).numpy()
            captured = CapturedOutput(sequences, self.index, batch_size(call), call.random_state, call.training)
            whole = call.truncation.whole_prompts(self.index, batch_size(call), list(self._unmasked_ids() or ()))
            captured = replace(captured, whole_prompts=whole, has_cut_audio=call.truncation.has_cut_audio)
            if call.returned:
                captured = replace(captured, returned=call.returned[self.index * len(sequences)])
        return PromptInput(inputs, captured=captured, template_keywords=self.template_keywords()), keywords

    def scores(self) -> CallScores | None:
        """Return this prompt's part of the scores that the call kept, if it kept any."""
        scores = self.call.scores
        if scores is None:
            return None
        rows = scores.tokens.shape[1] // batch_size(self.call)
        return scores.of_rows(slice(self.index * rows, (self.index + 1) * rows))

    def is_better_replayed(self) -> bool:
        """Whether the model should run this row again, if it can, although the call kept its scores.

        Later questions check the user's processors against the record, which must then hold the scores of the row
        alone. A stopping criterion may read all the scores. And only a replay shows that a cache held the prompt.
        """
        settings = self.call.settings
        has_processors = any(settings.get(name) for name in _STATEFUL_SETTINGS)
        criteria_see_scores = settings.get("stopping_criteria") and settings.get("output_scores")
        has_cache = settings.get("cache") or settings.get("past_key_values")
        return bool((has_processors and batch_size(self.call) > 1) or criteria_see_scores or has_cache)

    def notices(self) -> list[str]:
        """Say how this prompt's search, or a rerun of it, differs from the call."""
        call = self.call
        notices = [self._crash_notice()] if call.sampling_failed else []
        if call.sequences is None:
            return notices
        if call.autocast:
            notices.append("The call ran under autocast, and a search runs in the model's own dtype.")
        if call.cache_kind:
            notices.append(f"The call's cache was {call.cache_kind!r}, and {DYNAMIC_CACHE}.")
        consequence = "so its draws cannot be repeated, and verify() will differ."
        if call.shared_its_generator:
            notices.append(f"Another thread took random numbers while this call sampled, {consequence}")
        elif call.sampling_device is not None and call.sampling_device.type != call.model.device.type:
            notices.append(f"The call's ids were on another device than the model, {consequence}")
        return notices

    def _crash_notice(self) -> str:
        call = self.call
        sentences = [
            "The call crashed while sampling, because its probabilities held NaN or inf, and returned nothing. This is "
            "a new search with its prompt and settings, which draws other random numbers."
        ]
        if (batch := batch_size(call)) > 1:
            sentences.append(f"Any of the call's {batch} prompts may have caused the crash.")
            if any(call.settings.get(name) for name in CODE):
                sentences.append("Your code sees this prompt alone, as number 0 of its batch.")
        if call.training:
            sentences.append("The model was in training mode during the call.")
        return " ".join(sentences)

    def active_snapshots(self, keywords: dict[str, Any]) -> ActiveSnapshots:
        """Take snapshots of the call's processors and criteria, wrapped so that they see this row at its batch index.

        All rows of the call share the recorded objects, so a search calls only copies of them.
        """
        sequences = self.call.sequences
        batch = batch_size(self.call)
        snapshots = {}
        for code in code_in(keywords):
            wrap = None
            sees_rows = not isinstance(code, PerPrefix) and code is not keywords.get("prefix_allowed_tokens_fn")
            if sequences is not None and batch > 1 and sees_rows:
                wrap = partial(BatchRowAdapter, row=self.index, outputs=sequences.chunk(batch))
            snapshots[id(code)] = ActiveSnapshot(ProcessorSnapshot(code, wrap, share_original=False))
        return snapshots

    def _unmasked_ids(self) -> list[int] | None:
        ids, mask = (self.call.inputs.get(name) for name in ("input_ids", "attention_mask"))
        if ids is None:
            return None
        tokens = ids[self.index] if mask is None or mask.shape != ids.shape else ids[self.index][mask[self.index] != 0]
        return tokens.tolist()

    def _rows_of_prompt(self, rows: Tensor) -> Tensor:
        return rows.chunk(batch_size(self.call))[self.index]


def _relative_to_current_config(loaded: LoadedModel, call: CapturedCall, keywords: dict[str, Any]) -> dict[str, Any]:
    """Find the keywords that reproduce the call's settings, even if the model's generation config has changed since."""
    current = config_values(loaded.model.generation_config)
    at_call = dict.fromkeys(current) | call.inherited | {name: _plain(value) for name, value in keywords.items()}
    if modality_of(loaded).is_audio:
        at_call["max_length"] = current.get("max_length")
    shows_scores = bool(at_call.get("output_scores") and at_call.get("return_dict_in_generate"))
    given = {name: value for name, value in at_call.items() if name not in IDLE and value != current.get(name)}
    if given.get("stopping_criteria"):
        given["output_scores"] = shows_scores
    length = 0 if call.sequences is None else call.sequences.shape[1]
    limit = at_call.get("max_new_tokens") or at_call.get("max_length") or 0
    if limit > MAX_STEPS > length:  # a limit that was never reached
        given["max_new_tokens"] = MAX_STEPS
    return given


def _holds_cached_tokens(inputs: dict[str, Any], cached: int) -> bool:
    """Whether a call was given the ids of its whole text, including the `cached` ones that its cache already held."""
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    return ids is not None and cached < ids.shape[1] and (mask is None or mask.shape == ids.shape)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


class BatchRowAdapter:
    """Calls a user's processor or criterion with a batch of the size that it saw in the captured call.

    Such code may treat the rows of a batch differently. So the search's rows are put at the index `row` of their
    prompt, and the rest of the batch is filled from `outputs`, which has the ids that the call returned for each
    prompt.
    """

    def __init__(self, code: Callable[..., Any], row: int, outputs: Sequence[Tensor]) -> None:
        self._code = code
        self._row = row
        self._outputs = outputs

    def __call__(self, input_ids: Tensor, scores: Tensor | tuple[Tensor, ...] | None) -> Any:
        count, length = input_ids.shape
        batch = len(self._outputs)
        rows = torch.arange(count, device="cpu") % len(self._outputs[0])
        columns = torch.arange(length, device="cpu").clamp(max=self._outputs[0].shape[1] - 1)
        blocks = [output[rows][:, columns].to(input_ids.device) for output in self._outputs]
        blocks[self._row] = input_ids
        if isinstance(scores, Tensor):
            scores = scores.repeat(batch, 1)
        elif scores is not None:
            scores = tuple(table.repeat(batch, 1) for table in scores)
        result = self._code(torch.cat(blocks), scores)
        has_rows = isinstance(result, Tensor) and result.shape[:1] == (count * batch,)
        return result.chunk(batch)[self._row] if has_rows else result
