"""Record one call to `generate`. This runs inside the user's program, so it must be cheap and must never raise."""

import copy
import inspect
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, StaticCache

from beamviz.backends.hf.fingerprint import ModelFingerprint
from beamviz.backends.hf.keywords import config_values, is_pipeline, split_call
from beamviz.backends.hf.wrappers import built_in_autocast, refuse_sharded
from beamviz.capturing.renderings import Rendering
from beamviz.capturing.scores import ScoreLog
from beamviz.capturing.stacks import location_in_users_code
from beamviz.capturing.truncation import Truncation
from beamviz.processors.stateful.copying import CodeCopy
from beamviz.processors.stateful.inspection import changed_variables, state_of
from beamviz.record.record import CallScores
from beamviz.record.settings import CODE
from beamviz.text.code import describe_code, is_plain
from beamviz.text.words import without_folders

if TYPE_CHECKING:
    from transformers import ProcessorMixin

#: The latest fingerprint of each model in a capture, by the model's id and its training mode.
Fingerprints = dict[tuple[int, bool], ModelFingerprint]

_MAX_FRAMES = 24  # how far up the stack a pipeline is looked for
_SAMPLING_ERROR = "probability tensor contains either"  # how torch.multinomial refuses NaN


class CapturedCall:
    """Copies of what a call was given, and what it returned.

    Attributes
    ----------
    over
        An event that is set once the call has returned or raised.
    inputs, settings
        The call's tensors, copied to the CPU, and its other keywords.
    inherited
        What the model's generation config held at the time of the call.
    sequences
        ``[rows, length]``: the ids that the call returned.
    score_log, scores
        For a call with one beam, the `ScoreLog` that is filled while it runs, and the scores in it once it returns.
    fingerprint
        The state of the model. Calls between which the model did not change share one.
    sampling_device
        Where the call drew its random numbers, or None if it did not sample.
    shared_its_generator
        Whether another thread sampled at the same time.
    problem
        Why no search can be made of the call, if that is known.
    sampling_failed
        Whether the call raised because its probabilities were not valid. It has no `sequences`, but can be run again.
    tokenizer
        The tokenizer or processor that the call or its pipeline had, if any.
    name
        The name of the outermost model, which may be a wrapper around the one that was called.
    location
        The file and the line of the user's program that made the call, such as ``eval.py:21``.
    random_state
        The state of the random number generator before the call.
    training
        Whether the model was in training mode.
    autocast
        Whether the call ran under autocast.
    cache_kind
        The name of the call's cache, if that was static or offloaded.
    renderings
        The latest results of `apply_chat_template` before the call, among which its prompts may be.
    truncation
        What a tokenizer or a feature extractor had last cut off before the call.
    returned
        If a pipeline made the call, the text that it gave its caller for each of the `sequences`.
    pipeline_defaults
        If a pipeline made the call, the names of the settings that its caller did not give.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        generate: Callable[..., Any],
        args: tuple,
        kwargs: dict[str, Any],
        fingerprints: Fingerprints,
    ) -> None:
        self.model = model
        self.thread = threading.current_thread()
        self.over = threading.Event()
        self.inputs: dict[str, Any] = {}
        self.settings: dict[str, Any] = {}
        self.inherited: dict[str, Any] = {}
        self.sequences: Tensor | None = None
        self.score_log: ScoreLog | None = None
        self.scores: CallScores | None = None
        self.sampling_device: torch.device | None = None
        self.shared_its_generator = False
        self.problem: str | None = None
        self.sampling_failed = False
        self.tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None = None
        self.name = ""
        self.cache_kind: str | None = None
        self.location = location_in_users_code()
        self.renderings: tuple[Rendering, ...] = ()
        self.truncation = Truncation()
        self.returned: list[str] = []
        self.pipeline_defaults: set[str] = set()
        self._shared_code: list[tuple[Any, Any]] = []  # code that was not copied whole, and its state before the call
        try:
            refuse_sharded(model)
        except ValueError as error:
            self.problem = str(error)
        try:
            given = inspect.signature(generate).bind(model, *args, **kwargs).arguments
            named = {name: value for name, value in given.items() if name not in ("self", "kwargs")}
            self._record_arguments(named | given.get("kwargs", {}))
            self.fingerprint = _shared_fingerprint(self.model, fingerprints)
        except Exception as error:
            self.problem = f"Its arguments could not be copied: {without_folders(repr(error)):.200}."

    def record_output(self, output: Any) -> None:
        """Keep the ids that the call returned, and check that it changed no state that could not be copied."""
        sequences = getattr(output, "sequences", output)
        if isinstance(sequences, Tensor) and sequences.ndim == 2 and not sequences.is_floating_point():
            self.sequences = _copy_to_cpu(sequences)
            self.scores = None if self.score_log is None else self.score_log.result(sequences)
        else:
            self.problem = self.problem or "It returned something other than rows of token ids."
        self._check_shared_code()
        self.score_log = None
        self.over.set()

    def record_error(self, error: BaseException) -> None:
        """Note that the call raised an error, and so has no output."""
        if isinstance(error, RuntimeError) and _SAMPLING_ERROR in str(error):
            self._check_shared_code()
            self.sampling_failed = True
        else:
            self.problem = f"The call raised {without_folders(repr(error)):.200}."
        self.score_log = None
        self.over.set()

    def _check_shared_code(self) -> None:
        for code, before in self._shared_code:
            if changed := changed_variables(before, state_of(code)):
                self.problem = f"{describe_code(code)} keeps state in {changed[0]}, which cannot be copied."

    def _record_arguments(self, given: dict[str, Any]) -> None:
        model = self.model
        self.training: bool = model.training
        if (main := given.pop("inputs", None)) is not None:
            first_module = model.get_encoder() if model.config.is_encoder_decoder else model
            given[getattr(first_module, "main_input_name", model.main_input_name)] = main
        inputs, settings = split_call(given)
        self.inputs = {name: _copy_to_cpu(value) for name, value in inputs.items()}
        self.settings = {name: self._copy_setting(name, value) for name, value in settings.items()}
        self.inherited = _copy_to_cpu(config_values(model.generation_config))
        # PEFT's prompt and prefix tuning live in its wrapper, so the search must run the wrapper. The exception is an
        # encoder-decoder model, where the wrapper may already have put them into the embeddings.
        wrapper = getattr(vars(model).get("prepare_inputs_for_generation"), "__self__", model)
        if not (model.config.is_encoder_decoder and "inputs_embeds" in inputs):
            self.model = wrapper
        self.tokenizer = given.get("tokenizer") or getattr(given.get("streamer"), "tokenizer", None)
        self._inspect_callers()
        effective = self.inherited | settings
        self.cache_kind = _unusual_cache(effective)
        if (effective.get("num_beams") or 1) == 1:
            self.score_log = ScoreLog(built_in_autocast(self.model) or model.dtype)
        self.autocast = model.device.type != "meta" and torch.is_autocast_enabled(model.device.type)
        # generate samples where the ids are, which need not be where the model is.
        device = next((value.device for value in inputs.values() if isinstance(value, Tensor)), model.device)
        on_cpu = device.type in ("cpu", "meta")
        state = torch.get_rng_state() if on_cpu else torch.get_device_module(device).get_rng_state(device)
        self.random_state: np.ndarray = state.numpy()
        self.sampling_device = device if effective.get("do_sample") else None

    def _copy_setting(self, name: str, value: Any) -> Any:
        if name in CODE:
            return list(map(self._copy_code, value)) if isinstance(value, list | tuple) else self._copy_code(value)
        if name in ("cache", "past_key_values"):  # the call fills it, so only its length beforehand is of use
            return value.get_seq_length()
        return _copy_to_cpu(value)

    def _copy_code(self, code: Any) -> Any:
        copied = CodeCopy(code)
        if not copied.whole:
            self._shared_code.append((copied.code, state_of(copied.code)))
        return copied.code

    def _inspect_callers(self) -> None:
        """Search the call stack for a pipeline, which has the tokenizer, and for an outer model, which has the name."""
        frame = inspect.currentframe()
        for _ in range(_MAX_FRAMES):
            frame = frame.f_back if frame else None
            if frame is None:
                return
            caller = frame.f_locals.get("self") if frame.f_code.co_name in ("generate", "_forward") else None
            if caller is not None and is_pipeline(caller):
                self.tokenizer = caller.processor or caller.tokenizer or self.tokenizer
                return
            self.name = getattr(caller, "name_or_path", None) or self.name


def note_pipeline(calls: list[CapturedCall], keywords: Mapping[str, Any], result: Any) -> None:
    """Tell a pipeline's calls which settings are its own and, if its `result` has one for each sequence, its texts."""
    given = {*keywords, *(keywords.get("generate_kwargs") or ())}
    for call in calls if "generation_config" not in given else ():
        call.pipeline_defaults = {
            name for name, value in call.settings.items() if name not in given and is_plain(value)
        }
    texts = _texts_in(result)
    sizes = [0 if call.sequences is None else len(call.sequences) for call in calls]
    if len(texts) == sum(sizes):
        for call, size in zip(calls, sizes, strict=True):
            call.returned, texts = texts[:size], texts[size:]


def _texts_in(result: Any) -> list[str]:
    if isinstance(result, list):
        return [text for each in result for text in _texts_in(each)]
    text = result.get("generated_text") if isinstance(result, dict) else None
    if isinstance(text, list) and text and isinstance(text[-1], dict):  # a chat, which ends with the answer
        text = text[-1].get("content")
    return [text] if isinstance(text, str) else []


def _unusual_cache(settings: dict[str, Any]) -> str | None:
    cache = settings.get("cache", settings.get("past_key_values"))
    if getattr(cache, "offloading", False):
        return "offloaded"
    if isinstance(cache, StaticCache):
        return "static"
    name = settings.get("cache_implementation")
    return None if name in (None, "dynamic") else name


def _shared_fingerprint(model: PreTrainedModel, fingerprints: Fingerprints) -> ModelFingerprint:
    """Use the fingerprint of the previous call if the model is as it was then. A new one reads all the weights."""
    key = (id(model), model.training)
    if key not in fingerprints or fingerprints[key].change(thorough=False):
        fingerprints[key] = ModelFingerprint(model)
    return fingerprints[key]


def _copy_to_cpu(value: Any) -> Any:
    """Copy tensors, arrays and plain containers, so that the user's program cannot change them later."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if type(value) in (list, tuple):
        return type(value)(map(_copy_to_cpu, value))
    if type(value) is dict:
        return {name: _copy_to_cpu(item) for name, item in value.items()}
    return copy.copy(value) if isinstance(value, np.ndarray) else value
