"""Attach a model to a saved search, after checking that it is the model that made the search.

A file holds a *probe*: a few of the model's log-probabilities along one text. On loading, they are computed again and
compared. Unlike a hash of the weights, this also works when the model is a plain function.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from beamviz.backends.protocol import Backend, Fingerprint, ModelCall, ModelChanged, Session
from beamviz.backends.requests import TextRequest
from beamviz.record.archive import Archive, encode_value
from beamviz.record.record import Record
from beamviz.record.settings import Setting, Settings
from beamviz.search.branch import Branch, open_fork
from beamviz.store.modes import no_gradients
from beamviz.text.code import Unsaved, describe_code, is_plain

_PROBE_LENGTH = 64
_PROBE_WIDTH = 4
#: The settings that change the model's input. The last two decide the attention mask when none is given.
_INPUT_SETTINGS = ("language", "task", "pad_token_id", "eos_token_id")
_FLOOR = -1e4  # stands for -inf, which JSON lacks


def model_probe(branch: Branch, *, runs_model: bool) -> dict[str, Any]:
    """Compute the probe to save: the likeliest tokens and their log-probabilities at each prefix of the best text."""
    record = branch.record
    if record.execution.is_served:
        return {"vocab_size": 0, "path": [], "tokens": [], "log_probs": []}  # no model is ever attached to its file
    session = branch.session
    path = record.tree.tokens(record.leader(len(record.steps)))[:-1][:_PROBE_LENGTH]
    if runs_model:
        with suppress(ModelChanged):  # the record still has the log-probabilities from before the change
            scores = _log_probs_along(record, session, path)
            values, tokens = scores.topk(min(_PROBE_WIDTH, scores.shape[1]))
            return {
                "vocab_size": scores.shape[1],
                "path": path,
                "tokens": tokens.tolist(),
                "log_probs": values.tolist(),
            }
    return _recorded_probe(record, path) | {"vocab_size": session.setup.vocab_size}


def _recorded_probe(record: Record, path: tuple[int, ...]) -> dict[str, Any]:
    """Make a probe from the top log-probabilities that the search recorded along `path`, without the model."""
    recorded = map(record.next_tokens, [record.root, *record.tree.keys_along(record.root, path)])
    likeliest = [top_logprobs[0] for top_logprobs in takewhile(bool, recorded) if top_logprobs]
    return {
        "path": path[: max(0, len(likeliest) - 1)],
        "tokens": [[next_token.token] for next_token in likeliest],
        "log_probs": [[next_token.before] for next_token in likeliest],
    }


def branches_for(
    archive: Archive, backend: Backend | None, code: Mapping[str, Any], fingerprint: Fingerprint | None = None
) -> list[Branch]:
    """Make a `Branch` for each record of a saved search. Without a `backend`, the branches can only be read.

    `code` supplies the settings that hold Python code, which a file cannot keep. If a `fingerprint` is given, the
    model has already passed `check_model` in that state.
    """
    branches: dict[Record | None, Branch] = {}
    if backend is not None:
        if fingerprint is None:
            check_model(archive, backend)
        if archive.current is not None and (missing := _missing_code(archive.records[archive.current], code)):
            name, description = missing
            raise ValueError(f"{name} held code ({description}), which is not saved; pass {name}= with that to load.")
    first_session: Session | None = None
    for record in archive.records:
        session = None
        if backend is not None and not _missing_code(record, code):  # without its code, a branch is read-only
            record.settings = _settings_with_code(record, backend, code)
            if first_session is None:
                session = backend.open(record.prompt, record.settings, fingerprint or backend.take_fingerprint(), None)
                first_session = session
            else:
                session = open_fork(first_session, record.prompt, record.settings)
            record.execution = session.execution
            call = record.prompt.captured
            has_code = record.settings.logits_processor or record.settings.value("stopping_criteria")
            if call and call.batch > 1 and has_code:
                record.notice(
                    "The other rows of the captured batch are not saved, so your code now sees this one alone."
                )
            if _knows_token_texts(backend):
                record.vocabulary = backend.vocabulary
        branches[record] = Branch(record, session, branches.get(record.parent))
    return list(branches.values())


@no_gradients
def _log_probs_along(record: Record, session: Session, path: Sequence[int]) -> torch.Tensor:
    """Return ``[len(path) + 1, vocab]``: the model's log-probabilities after each prefix of `path`."""
    # Use the saved start tokens, since the session was opened with other settings and may have different ones.
    request = TextRequest.along(record.prompt.start, record.root, path, len(path) + 1, session.device)
    scores = ModelCall(session, request).alone().float().log_softmax(-1)
    return scores.nan_to_num(_FLOOR).clamp(min=_FLOOR).cpu()


def _largest_difference(record: Record, session: Session, saved: Mapping[str, Any]) -> float:
    """Measure how far the model's log-probabilities are from those of the probe `saved`."""
    scores = _log_probs_along(record, session, saved["path"]).numpy()
    rows = zip(scores, saved["tokens"], saved["log_probs"], strict=bool(saved["tokens"]))
    return max((np.abs(row[tokens] - log_probs).max() for row, tokens, log_probs in rows), default=0.0)


def check_model(archive: Archive, backend: Backend) -> None:
    """Raise `ValueError` unless `backend` has the model, dtype and tokenizer that made the saved search."""
    record = archive.records[0]
    saved = archive.model_probe
    mismatch = f"This search was made with {record.execution.model}, and {backend.name} is not the same model"
    if record.execution.is_served:
        raise ValueError(f"{mismatch}: the first ran on a server. Open the file without a model.")
    had_audio = record.prompt.kind == "audio"
    if (
        backend.capabilities.is_encoder_decoder != record.prompt.encoder_decoder
        or backend.capabilities.is_audio != had_audio
    ):
        raise ValueError(f"{mismatch}: it is of another kind.")
    tolerance = record.execution.tolerance
    input_settings = {name: record.settings.value(name) for name in _INPUT_SETTINGS if name in record.settings.chosen()}
    settings = backend.resolve_settings(
        input_settings | {"num_beams": 1, "do_sample": False, "max_new_tokens": 1, "fast": False}
    )
    try:
        session = backend.open(record.prompt, settings, backend.take_fingerprint(), None)
        if session.setup.vocab_size != saved["vocab_size"]:
            raise ValueError(f"it has {session.setup.vocab_size:,} tokens, not {saved['vocab_size']:,}")
        difference = _largest_difference(record, session, saved)
        # Files of version 1 computed the probe in one forward pass, which is not right for every model.
        if difference > tolerance and (recorded := _recorded_probe(record, tuple(saved["path"])))["tokens"]:
            difference = min(difference, _largest_difference(record, session, recorded))
    except (ValueError, IndexError, KeyError, TypeError) as error:
        raise ValueError(f"{mismatch}: {error}") from error
    if session.execution.dtype != record.execution.dtype:
        raise ValueError(f"{mismatch}: it runs in {session.execution.dtype}, not {record.execution.dtype}.")
    if difference > tolerance:
        raise ValueError(f"{mismatch}: its log-probabilities differ by up to {difference:.3g}.")
    if _knows_token_texts(backend):
        for token, piece in record.vocabulary.pieces.items():
            if backend.vocabulary.piece(token) != piece:
                raise ValueError(f"This search was made with another tokenizer: token {token} differs.")


def _knows_token_texts(backend: Backend) -> bool:
    """Whether the back end was given a tokenizer or a word list, and so does not just show ids."""
    return bool(backend.vocabulary.pieces) or backend.special_ids is not None


def _missing_code(record: Record, code: Mapping[str, Any]) -> tuple[str, str] | None:
    """Find a setting whose code the user has not supplied, and return its name and the description of that code.

    Code is recognised only by the names of its classes and functions.
    """
    for name, value in record.settings.chosen().items():
        if isinstance(value, Unsaved) and (name not in code or describe_code(code[name]) != value.description):
            return name, value.description
    return None


def _settings_with_code(record: Record, backend: Backend, code: Mapping[str, Any]) -> Settings:
    """Put the user's code back into saved settings, and check that the model's generation config has not changed."""
    settings = dict(record.settings)
    for name, value in record.settings.chosen().items():
        if isinstance(value, Unsaved):
            settings[name] = Setting(code[name], settings[name].origin)
    resolved = backend.resolve_settings(Settings(settings).carried())
    for name in resolved.keys() | settings.keys():
        saved_value = record.settings.value(name)
        origins = [setting.origin for setting in (resolved.get(name), settings.get(name)) if setting]
        inherited = "model" in origins
        matters = inherited and is_plain(saved_value) and not name.startswith(("use_cache", "output_"))
        if matters and encode_value(resolved.value(name)) != encode_value(saved_value):
            raise ValueError(
                f"The model's generation config has changed: "
                f"{name} was {saved_value!r} and is {resolved.value(name)!r}."
            )
    return Settings(settings)
