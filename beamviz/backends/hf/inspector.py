"""Look inside a ``transformers`` model for a diagnosis, compare it with a reference, and make its variants."""

import inspect
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from beamviz.answers.difference import Difference
from beamviz.backends.hf import differences, files
from beamviz.backends.hf.adapters import acting_adapters, adapter_layers
from beamviz.backends.hf.description import bare_model, plain_name
from beamviz.backends.hf.fingerprint import ModelFingerprint
from beamviz.backends.hf.inputs.arrays import as_tensors
from beamviz.backends.hf.loaded_model import LoadedModel
from beamviz.backends.hf.loading import own_tokenizer, with_tokenizer
from beamviz.backends.hf.prepare import prepare
from beamviz.backends.hf.reference_runner import ReferenceRunner
from beamviz.backends.hf.resolve import resolve
from beamviz.backends.hf.rewriting import rewritten
from beamviz.backends.hf.rope_state import RopeState
from beamviz.backends.hf.variants import Readers, sharing_weights, with_undone
from beamviz.backends.inspector import OWN_TOKENIZER, Inspector, NoVariant, RewrittenPrompt, SpeechScores
from beamviz.backends.protocol import Backend
from beamviz.backends.requests import with_start
from beamviz.record.description import ModelDescription
from beamviz.record.record import Prompt
from beamviz.store.modes import no_gradients

_EMBEDDINGS_SAMPLED = 2048
#: An embedding counts as untrained if its length, or its distance from the mean, is below this share of the median.
#: The lowest share measured for a trained one is 0.45.
_UNTRAINED_SHARE = 0.25

#: The variants that are still in use, each with its model's fingerprint and what it has undone. All rows share one.
_variants: "weakref.WeakKeyDictionary[Backend, tuple[ModelFingerprint, Any, frozenset]]" = weakref.WeakKeyDictionary()
_differences_from_files: "weakref.WeakKeyDictionary[ModelFingerprint, list[Difference]]" = weakref.WeakKeyDictionary()


class TransformersInspector(Inspector):
    """See `Inspector` for what each member means. `make_backend` wraps a changed copy of the model."""

    def __init__(self, loaded: LoadedModel, make_backend: Callable[[LoadedModel], Backend]) -> None:
        self._loaded = loaded
        self._model = loaded.model
        self._bare = bare_model(loaded.model)
        self._make_backend = make_backend

    @property
    def is_training(self) -> bool:
        return bool(self._model.training)

    def has_dropout(self) -> bool:
        for module in self._model.modules():
            if isinstance(module, torch.nn.Dropout) and module.p > 0:
                return True
            # Attention and BART's layers call the dropout function with a rate that they hold.
            rates = (value for name, value in vars(module).items() if "drop" in name and isinstance(value, float))
            if any(rate > 0 for rate in rates):
                return True
        return False

    def has_adapter(self) -> bool:
        return bool(acting_adapters(self._model))

    def zero_lora_matrices(self) -> int:
        matrices = [
            layer.lora_B[name].weight
            for layer in adapter_layers(self._model)
            for name in layer.active_adapters
            if name in getattr(layer, "lora_B", ()) and not layer.disable_adapters
        ]
        is_zero = all(not matrix.is_meta and not matrix.any() for matrix in matrices)
        return len(matrices) if is_zero else 0

    def invalid_weight(self) -> str | None:
        for name, weight in self._model.named_parameters():
            if weight.is_floating_point() and not weight.is_meta and not weight.isfinite().all():
                return name
        return None

    @no_gradients
    def untrained_tokens(self, tokens: Collection[int]) -> list[int]:
        embeddings = self._model.get_input_embeddings()
        size = embeddings.weight.shape[0]
        tokens = sorted(token for token in tokens if token < size)
        if not tokens or embeddings.weight.is_meta:
            return []
        device = embeddings.weight.device
        usual = embeddings(torch.arange(0, size, max(1, size // _EMBEDDINGS_SAMPLED), device=device)).float()
        rows = embeddings(torch.tensor(tokens, device=device)).float()
        # A new row is all zeros, small random numbers, or the mean of the old rows.
        is_untrained = torch.zeros(len(tokens), dtype=torch.bool, device=device)
        for origin in (0, usual.mean(0)):
            is_untrained |= (rows - origin).norm(dim=1) < _UNTRAINED_SHARE * (usual - origin).norm(dim=1).median()
        return [token for token, flag in zip(tokens, is_untrained.tolist(), strict=True) if flag]

    @no_gradients
    def first_invalid_layer(self, prompt: Prompt, tokens: tuple[int, ...]) -> str | None:
        invalid: list[str] = []

        def check_output(name: str, module: torch.nn.Module, inputs: Any, output: Any) -> None:
            values = output[0] if isinstance(output, tuple) and output else output
            is_float = isinstance(values, Tensor) and values.is_floating_point()
            if not invalid and is_float and not values.isfinite().all():
                invalid.append(name)

        loaded = replace(self._loaded, model=sharing_weights(self._model), pipeline=None, presets={})
        settings = resolve(loaded, {"num_beams": 1, "do_sample": False, "max_new_tokens": 1, "fast": False})
        with ExitStack() as hooks:
            for name, module in loaded.model.named_modules():
                hooks.enter_context(module.register_forward_hook(partial(check_output, name)))
            prepared = prepare(loaded, replace(prompt, captured=None), settings)
            ids = with_start(prepared.prompt.start, torch.tensor([tokens], dtype=torch.int64).numpy())
            ReferenceRunner(prepared).run_token_by_token(torch.tensor(ids, device=loaded.device), 1)
        return next(iter(invalid), None)

    @no_gradients
    def speech_scores(self, prompt: Prompt) -> SpeechScores | None:
        config = self._model.generation_config
        if "input_features" not in prompt.inputs or getattr(config, "no_timestamps_token_id", None) is None:
            return None
        inputs = {
            "input_features": prompt.inputs["input_features"],
            "decoder_input_ids": [config.decoder_start_token_id],
        }
        logits = self._model(**as_tensors(inputs, self._model.dtype, self._loaded.device)).logits[0, -1].float()
        no_speech = float(logits.softmax(-1)[config.no_timestamps_token_id - 1])  # as Whisper's generate finds it
        ids = {mark.strip("<|>"): token for mark, token in (getattr(config, "lang_to_id", None) or {}).items()}
        chances = logits[list(ids.values())].softmax(-1).tolist()
        return SpeechScores(no_speech, dict(zip(ids, chances, strict=True)), ids)

    @no_gradients
    def plain_log_probs(self, prompt: Sequence[int], start: Sequence[int], tokens: Sequence[int]) -> list[float]:
        inputs = {"input_ids": [*prompt, *tokens[:-1]]}
        if self._loaded.encoder_decoder:
            inputs = {"input_ids": list(prompt), "decoder_input_ids": [*start, *tokens[:-1]]}
        keywords: dict[str, Any] = {
            name: torch.tensor([ids], device=self._loaded.device) for name, ids in inputs.items()
        }
        keywords |= {"attention_mask": torch.ones_like(keywords["input_ids"]), "use_cache": False}
        if "logits_to_keep" in inspect.signature(self._bare.forward).parameters:
            keywords["logits_to_keep"] = len(tokens)
        with RopeState(self._bare).in_use():
            table = self._model(**keywords).logits[0, -len(tokens) :].float().log_softmax(-1)
        return table[range(len(tokens)), list(tokens)].tolist()

    @no_gradients
    def differences_from_files(self, fingerprint: ModelFingerprint) -> list[Difference]:
        if fingerprint not in _differences_from_files and fingerprint.description is not None:
            folders = files.model_folder(self._bare), self._adapter_folder()
            _differences_from_files[fingerprint] = differences.from_files(self._bare, fingerprint.description, *folders)
        return _differences_from_files.get(fingerprint, [])

    @no_gradients
    def differences_from_base(self, fingerprint: ModelFingerprint) -> tuple[str, list[Difference] | None] | None:
        adapters, own_name = acting_adapters(self._model), self._bare.name_or_path
        name = self._model.peft_config[adapters[0]].base_model_name_or_path if adapters else None
        if not (name and own_name and fingerprint.description) or Path(name).name == Path(own_name).name:
            return None
        if (folder := files.model_folder(self._bare, name)) is None:
            return name, None
        return name, differences.from_files(self._bare, fingerprint.description, folder, None, "the adapter's base")

    @no_gradients
    def differences_from(
        self, own: ModelDescription, reference: ModelDescription, other: Inspector | None, source: str
    ) -> list[Difference]:
        other_model = other._bare if isinstance(other, TransformersInspector) else None
        return differences.from_run(self._bare, own, reference, other_model, source)

    def prompt_as_in_files(self, prompt: Prompt, ids: list[int]) -> RewrittenPrompt | None:
        folders = filter(None, [self._adapter_folder(), files.model_folder(self._bare)])
        stored = self._loaded.tokenizer and next(filter(None, map(files.read_tokenizer, folders)), None)
        return rewritten(prompt, ids, self._loaded.tokenizer, stored) if stored else None

    def variant(self, undone: Collection[Difference], fingerprint: ModelFingerprint) -> Backend:
        wanted = frozenset(undone)
        for backend, (known, vocabulary, known_undone) in list(_variants.items()):
            is_alike = known.source is self._model and vocabulary is self._loaded.vocabulary and known_undone == wanted
            if is_alike and (known is fingerprint or not known.change()):
                return backend
        loaded = self._with_own_tokenizer() if OWN_TOKENIZER in wanted else self._loaded
        if wanted != {OWN_TOKENIZER}:
            stored = self._stored_tensors() if any(each.name == "dtype" for each in wanted) else {}
            loaded = replace(loaded, model=with_undone(self._model, loaded.device, undone, stored), pipeline=None)
        backend = self._make_backend(loaded)
        if loaded.model is not self._model:
            _variants[backend] = fingerprint, self._loaded.vocabulary, wanted
        return backend

    def _stored_tensors(self) -> Readers:
        names = [plain_name(self._bare, name) for name, _ in self._bare.named_parameters()]
        folder = files.model_folder(self._bare)
        return {} if folder is None else files.model_tensors(folder, self._bare.base_model_prefix, names)

    def _adapter_folder(self) -> Path | None:
        adapters = acting_adapters(self._model)
        is_in_layers = len(adapters) == 1 and adapter_layers(self._model)
        return files.adapter_folder(self._bare, adapters[0], self._loaded.tokenizer) if is_in_layers else None

    def _with_own_tokenizer(self) -> LoadedModel:
        loaded, name = self._loaded, self._model.name_or_path
        is_known_to_match = loaded.tokenizer is None or loaded.tokenizer.name_or_path == name
        tokenizer = None if is_known_to_match or not name else own_tokenizer(name, self._model.config, {})
        if tokenizer is None:
            raise NoVariant("the model has no other tokenizer")
        changed = with_tokenizer(self._model, loaded.name, loaded.device, tokenizer, {})
        if changed.tokenizer.get_vocab().items() <= loaded.tokenizer.get_vocab().items():
            raise NoVariant("the model's own tokenizer has the same tokens")
        return replace(changed, presets=loaded.presets)
