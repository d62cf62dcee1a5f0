"""The `Backend` of a ``transformers`` model. It joins the other modules of this package."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

from beamviz.backends.chat_template import ChatTemplate, read_chat_template
from beamviz.backends.hf.fingerprint import ModelFingerprint
from beamviz.backends.hf.inputs import modality_of
from beamviz.backends.hf.inspector import TransformersInspector
from beamviz.backends.hf.keywords import config_values
from beamviz.backends.hf.loaded_model import LoadedModel
from beamviz.backends.hf.model_kwargs import has_recurrent_layers
from beamviz.backends.hf.prepare import can_defer_encoder, prepare
from beamviz.backends.hf.resolve import read_choices, resolve
from beamviz.backends.hf.session import TransformersSession, prepare_with_runner
from beamviz.backends.hf.wrappers import refuse_sharded
from beamviz.backends.inspector import Inspector
from beamviz.backends.protocol import Backend, Capabilities, Fingerprint, Session, SpecialIds
from beamviz.backends.user_call import PromptInput
from beamviz.processors.choices import Choices
from beamviz.record.record import Execution, Prompt
from beamviz.record.settings import Settings
from beamviz.record.step import Hypothesis


class TransformersBackend(Backend):
    """Runs a loaded ``transformers`` or PEFT model in this process. See `Backend` for what each member means."""

    def __init__(self, loaded: LoadedModel) -> None:
        refuse_sharded(loaded.model)
        self.loaded = loaded
        self.name = loaded.name
        self.vocabulary = loaded.vocabulary
        self._modality = modality_of(loaded)
        self.capabilities = Capabilities(
            is_encoder_decoder=loaded.encoder_decoder,
            is_audio=self._modality.is_audio,
            returns_n_best=self._modality.returns_n_best,
            is_recurrent=has_recurrent_layers(loaded.model.config),
        )

    @cached_property
    def special_ids(self) -> SpecialIds | None:
        tokenizer = self.loaded.tokenizer
        if tokenizer is None:
            return None
        bos, eos, unknown = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id
        whole, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
        start = next((index for index in range(len(whole)) if whole[index : index + len(bare)] == bare), 0)
        return SpecialIds(
            bos=bos,
            eos=eos,
            pad=tokenizer.pad_token_id,
            unknown=None if unknown in (bos, eos) else unknown,
            added=frozenset(tokenizer.added_tokens_decoder),
            added_before=tuple(whole[:start]),
            added_after=tuple(whole[start + len(bare) :]),
            max_length=tokenizer.model_max_length,
            size=len(tokenizer),
        )

    @cached_property
    def chat_template(self) -> ChatTemplate | None:
        return read_chat_template(self.loaded.tokenizer)

    @property
    def inspector(self) -> Inspector | None:
        return TransformersInspector(self.loaded, TransformersBackend)

    def resolve_settings(self, keywords: Mapping[str, Any]) -> Settings:
        return resolve(self.loaded, keywords)

    def read_choices(self, choices: Any) -> Choices:
        return read_choices(self.loaded, choices)

    def change_settings(self, settings: Settings, changes: Mapping[str, Any], prompt: Prompt) -> Settings:
        fixed = changes.keys() & set(self._modality.extra_settings)
        if fixed and "decoder_input_ids" in prompt.inputs:
            raise ValueError(f"{min(fixed)} is fixed by the decoder's first tokens, so it needs a new Search.")
        carried = settings.carried()
        for name in config_values(changes.get("generation_config")):
            carried.pop(name, None)
        if "max_length" in changes:
            carried.pop("max_new_tokens", None)
        changed = dict(self.resolve_settings(carried | dict(changes)))
        # A setting that was not changed keeps its origin. Otherwise a seed that beamviz drew would count as the user's.
        for name in (carried.keys() - changes.keys()) & changed.keys():
            if settings.value(name) is not None:
                changed[name] = settings[name]
        return Settings(changed)

    def read_prompt(self, given: PromptInput, settings: Settings) -> Prompt:
        return replace(self._modality.read_prompt(self.loaded, given, settings), captured=given.captured)

    def take_fingerprint(self) -> ModelFingerprint:
        return ModelFingerprint(self.loaded.model)

    def open(self, prompt: Prompt, settings: Settings, fingerprint: Fingerprint, parent: Session | None) -> Session:
        fingerprint = cast(ModelFingerprint, fingerprint)
        parent = cast(TransformersSession | None, parent)
        if parent is None and prompt.captured is not None and prompt.captured.scores is not None:
            # The steps are made from the call's own scores, so the session starts without a runner.
            prepared = prepare(self.loaded, prompt, settings, defer_encoder=can_defer_encoder(self.loaded, prompt))
            reason = "its steps hold the captured call's own scores"
            execution = Execution("reference", reason, self.name, str(self.loaded.device), prompt.captured.scores.dtype)
            return TransformersSession(self, self.loaded, settings, prepared, None, execution, fingerprint)
        fastest = parent is not None and parent.is_fastest and settings.fast is None
        prepared, runner, execution = prepare_with_runner(self.loaded, prompt, settings, fingerprint, fastest=fastest)
        if (
            parent is not None
            and execution.path == parent.execution.path == "shared_prefix"
            and settings.fast == parent.settings.fast
        ):
            runner = parent.runner  # the fork goes on in its parent's cache
        return TransformersSession(
            self, self.loaded, settings, prepared, runner, execution, fingerprint, is_fastest=fastest
        )

    def align_wanted(self, text: str, tokens: tuple[int, ...], best: Hypothesis) -> tuple[int, ...]:
        return self._modality.align_wanted(self.vocabulary, text, tokens, best)

    def identity(self) -> dict[str, str]:
        checksums = [checksum for pair in (self.take_fingerprint().digest or {}).values() for checksum in pair]
        weights = hashlib.sha256(repr(checksums).encode()).hexdigest()[:16]
        return {"dtype": str(self.loaded.model.dtype), "weights": weights}
