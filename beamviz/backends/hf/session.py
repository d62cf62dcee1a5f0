"""A ``transformers`` model that has been made ready for one search, and the choice of the runner that serves it."""

from dataclasses import dataclass, field, replace

import torch

from beamviz.answers.base import plain
from beamviz.backends.hf.description import describe_tokenizer, library_versions
from beamviz.backends.hf.fingerprint import ModelFingerprint
from beamviz.backends.hf.generate import run_generate
from beamviz.backends.hf.inputs import modality_of
from beamviz.backends.hf.keywords import config_values
from beamviz.backends.hf.loaded_model import LoadedModel
from beamviz.backends.hf.padded_batch import PaddingRunner, may_pad
from beamviz.backends.hf.prepare import PreparedCall, can_defer_encoder, prepare
from beamviz.backends.hf.reference_runner import ReferenceRunner
from beamviz.backends.hf.tree_attention.eligibility import shared_prefix_runner
from beamviz.backends.hf.tree_attention.first_use_check import NotEligible
from beamviz.backends.hf.tree_attention.runner import SharedPrefixRunner
from beamviz.backends.hf.wrappers import built_in_autocast
from beamviz.backends.protocol import Backend, Runner, Session
from beamviz.backends.requests import LogitsCache, Request
from beamviz.backends.user_call import Generated, UserCall
from beamviz.record.description import ModelDescription
from beamviz.record.record import CapturedOutput, Execution, Prompt
from beamviz.record.settings import Settings
from beamviz.record.step import Hypothesis

#: The bytes that all the searches that run at once on a CPU may use together.
_HOST_BUDGET = 2**29
#: Prefixes that no beam extends are dropped, so a cache seldom holds more than this many steps for each row.
_CACHED_STEPS = 32


@dataclass(eq=False)
class TransformersSession(Session):
    """A call that `generate` has prepared, and the runner that answers its requests. See `Session` for the members."""

    backend: Backend
    loaded: LoadedModel
    settings: Settings
    setup: PreparedCall
    _runner: Runner | None
    execution: Execution
    fingerprint: ModelFingerprint
    logits_cache: LogitsCache | None = None
    #: Whether this session, and so each of its forks, takes the shared-prefix path in any dtype.
    is_fastest: bool = False
    _fastest: "TransformersSession | None" = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.device = self.loaded.device

    @property
    def runner(self) -> Runner:
        """The runner. A captured row that kept its call's scores needs none to open, so it is made on first use."""
        if self._runner is None:
            self.fingerprint.confirm()
            self.setup, self._runner, self.execution = prepare_with_runner(
                self.loaded, self.setup.prompt, self.settings, self.fingerprint
            )
        return self._runner

    def fastest(self) -> "TransformersSession":
        if self.is_fastest or self.settings.fast is not None or not self.execution.is_half_precision:
            return self
        if self._fastest is None:
            self.fingerprint.confirm()
            self.runner  # noqa: B018  Making the runner completes `setup`, whose encoder may not have run yet.
            try:
                runner = shared_prefix_runner(self.setup, None, self.fingerprint, fastest=True)
            except NotEligible:
                return self
            execution = replace(self.execution, path="shared_prefix", reason=_shared_prefix_reason(self.setup))
            self._fastest = replace(self, _runner=runner, execution=execution, is_fastest=True)
        return self._fastest

    def release(self) -> None:
        if self._runner is not None:
            self._runner.release()
        self._fastest = None

    def memory_share(self, request: Request) -> float:
        """Estimate the size of this search's cache and logits, as a share of the memory for concurrent searches.

        That budget does not depend on how much memory is free, so that an audit forms the same batches in every run.
        """
        setup, rows = self.setup, len(request.paths)
        config = setup.model.config.get_text_config(decoder=True)
        width = getattr(config, "hidden_size", None) or 0
        layers = getattr(config, "num_hidden_layers", None) or 0
        bytes_per_token = 8 * width * layers  # a key and a value in float32

        encoded = setup.model_kwargs.get("encoder_outputs")
        prompt_length = len(setup.prompt.start) + (0 if encoded is None else encoded[0].shape[1])
        prompt_copies = 1 if isinstance(self.runner, SharedPrefixRunner) else rows
        cached_tokens = prompt_copies * prompt_length + rows * min(setup.max_steps, _CACHED_STEPS)
        size = bytes_per_token * cached_tokens + 8 * rows * setup.vocab_size
        if self.device.type == "cuda":
            return size / (torch.cuda.get_device_properties(self.device).total_memory / 8)
        return size / _HOST_BUDGET

    def notices(self) -> list[str]:
        notices = modality_of(self.loaded).prompt_notices(self.setup.prompt, self.settings)
        captured = self.setup.prompt.captured
        if captured is not None and captured.scores is not None:
            if captured.training:
                notices.append("The model was in training mode during the call, so any dropout changed its scores.")
        elif self.setup.model.training:
            notices.append("The model is in training mode, so dropout makes every run differ; call model.eval().")
        if self.settings.fast and self.execution.path == "reference":
            notices.append(f"fast=True has no effect: {self.execution.reason}.")
        return notices

    def result_notice(self, best: Hypothesis) -> str | None:
        return modality_of(self.loaded).result_notice(self.loaded.vocabulary, best)

    def describe(self) -> ModelDescription | None:
        if self.fingerprint.description is None:
            return None
        return replace(
            self.fingerprint.description,
            generation_config=plain(config_values(self.loaded.model.generation_config)),
            tokenizer=describe_tokenizer(self.loaded.tokenizer),
            version=library_versions(),
        )

    def generate(self, call: UserCall, settings: Settings, captured: CapturedOutput | None) -> Generated:
        return run_generate(self.loaded, self.setup, call, settings, captured)


def prepare_with_runner(
    loaded: LoadedModel, prompt: Prompt, settings: Settings, fingerprint: ModelFingerprint, *, fastest: bool = False
) -> tuple[PreparedCall, Runner, Execution]:
    """Let `generate` prepare a search, and choose the fastest runner that gives the same logits as `generate`.

    The `Execution` that is returned records which runner was chosen, and why. With `fastest`, the runner may round
    differently in half precision, as it may with ``fast=True``.
    """
    # The shared-prefix path runs the encoder itself: once for all forks, and for many prompts at a time.
    defers_encoder = can_defer_encoder(loaded, prompt) and settings.fast is not False
    prepared = prepare(loaded, prompt, settings, defer_encoder=defers_encoder)
    autocast = built_in_autocast(loaded.model)
    runner: Runner
    try:
        if autocast is not None:
            raise NotEligible("autocast is on")
        runner = shared_prefix_runner(prepared, settings.fast, fingerprint, fastest=fastest)
        path, reason = "shared_prefix", _shared_prefix_reason(prepared)
    except NotEligible as refusal:
        path, reason = "reference", str(refusal)
        if defers_encoder:
            prepared = prepare(loaded, prompt, settings)
        can_be_batched = settings.fast is not False and autocast is None and may_pad(prepared)
        runner = PaddingRunner(prepared) if can_be_batched else ReferenceRunner(prepared)
    dtype = str(autocast or prepared.model.dtype).removeprefix("torch.")
    return prepared, runner, Execution(path, reason, loaded.name, str(loaded.device), dtype)


def _shared_prefix_reason(prepared: PreparedCall) -> str:
    return f"the {prepared.model.config.model_type} model passed its first-use check"
