"""Checks of the model itself: its weights, its tokenizer, its mode and its dtype."""

import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from beamviz.analysis.diagnose.case import Case
from beamviz.analysis.diagnose.checks.references import has_been_trained
from beamviz.analysis.diagnose.kinds import Symptom
from beamviz.analysis.diagnose.suspect import ANY_SYMPTOM, Proof, Stage, Suspect
from beamviz.analysis.references import kind_of
from beamviz.answers.difference import Difference, listed
from beamviz.backends.inspector import EVAL_MODE, FLOAT32, NO_ADAPTER, OWN_TOKENIZER, NoVariant
from beamviz.backends.protocol import Backend

#: A broken model accounts for any text. It does not account for samples that are all the same.
_ANY_TEXT = ANY_SYMPTOM - {Symptom.IDENTICAL_SAMPLES}
_HALF_PRECISION = ("float16", "bfloat16")

# A loss is given as a share of ln(vocabulary), which is the loss of guessing blindly. Prose, code, Chinese, hashes and
# JSON of 8 tokens or more have 0.16 to 0.62 on a sound model, and about 1 on random weights.
_UNREADABLE, _FAR_WORSE = 0.8, 1.5
_SHORTEST_PROMPT = 8
_MOST_TOKENS = 256
_FLAT = 0.85  # the entropy, as the same share, of a model that has no opinion on any token
_PLAIN_ENGLISH = "It was a cold morning, so the children put on their coats and walked to school with their mother."

_plain_readings: "weakref.WeakKeyDictionary[Any, _Reading | None]" = weakref.WeakKeyDictionary()


class _Reading(NamedTuple):
    """How well a model predicts a text: each token's loss and the mean entropy, as shares of ln(vocabulary)."""

    losses: list[float]
    entropy: float

    @property
    def loss(self) -> float:
        return fmean(self.losses)

    @property
    def is_blind(self) -> bool:
        return self.loss > _UNREADABLE


def overflow(case: Case) -> Iterator[Suspect]:
    """The scores hold NaN, because a weight does or because a layer's output is too large for the dtype."""
    if Symptom.NAN not in case.symptoms or case.inspector is None or case.branch is None:
        return
    record = case.branch.record
    step, dtype = record.invalid_at, record.execution.dtype
    if weight := case.inspector.invalid_weight():
        evidence = f"The weight {weight} holds NaN or infinity, so every score is NaN."
        advice = "Load a checkpoint from before the training diverged, or convert this one again in float32."
        yield Suspect("overflow", evidence, advice, step=step, proof=Proof.MEASURED, explains=ANY_SYMPTOM)
        return
    if not case.may_run or step is None:
        return
    written = record.tree.tokens(record.leader(step - 1))
    layer = case.inspector.first_invalid_layer(record.prompt, written)
    if layer is None:
        return  # the model's own logits are finite, so a logits processor made the NaN
    evidence = f"The layer {layer} overflows in {dtype} at step {step}, and the scores become NaN."
    if dtype not in _HALF_PRECISION:
        yield Suspect("overflow", evidence, step=step, proof=Proof.MEASURED, explains=ANY_SYMPTOM)
        return
    advice = "Load the model with dtype=torch.float32"
    advice += ", or with torch.bfloat16, which has the same range." if dtype == "float16" else "."
    try:
        case.variant(FLOAT32)
    except NoVariant:
        yield Suspect("overflow", evidence, advice, step=step, setting="dtype", proof=Proof.MEASURED)
    else:
        yield Suspect(
            "overflow",
            evidence,
            advice,
            step=step,
            setting="dtype",
            variant=FLOAT32,
            proof=Proof.CHANGES_OUTPUT,
        )


def unreadable_prompt(case: Case) -> Iterator[Suspect]:
    """The model predicts its prompt no better than by guessing, so its weights or the prompt's ids are wrong.

    A sentence of plain English tells the two apart, and also speaks where the prompt is too short to.
    """
    if not case.may_run or case.inspector is None or not case.has_text_prompt or Symptom.NAN in case.symptoms:
        return
    is_encoder_decoder = case.prompt.encoder_decoder
    if is_encoder_decoder and not case.symptoms - {Symptom.CUT_OFF, Symptom.UNEXPECTED}:
        return  # such a model does not predict its prompt, and how well it copies a sentence is weaker evidence
    plain = _cached_plain_reading(case)
    if plain is not None and not plain.is_blind:
        # Ids that spell this tokenizer's own chat template were made by this tokenizer.
        if case.prompt.kind == "ids" and not is_encoder_decoder and case.chat_template is None:
            yield from _foreign_ids(case, plain)
        return

    own = None if is_encoder_decoder else _prompt_reading(case)
    if own is not None and not own.is_blind:
        return  # it is a model of something other than English
    if plain is not None and (rescued := _plain_reading_of(case, OWN_TOKENIZER)) and not rescued.is_blind:
        yield _wrong_tokenizer(case, plain, rescued)
        return
    if case.inspector.has_adapter() and (base := _plain_reading_of(case, NO_ADAPTER)) and not base.is_blind:
        return  # the weights are sound, and a rerun without the adapter will tell
    measured, what = own or plain, "the prompt" if own else "a sentence of plain English"
    if measured is None:
        return
    undone = [each for each in case.differences if each._undo is not None]
    is_partly_other = bool(undone) and not has_been_trained(case)  # a model made from a config has all its weights new
    if is_partly_other and (as_in_files := _plain_reading_of(case, *undone)) and not as_in_files.is_blind:
        yield _damaged(case, measured, what, undone, as_in_files)
        return
    # One blind reading could be that of a model for another language. Two are not, and nor is a flat distribution.
    # Nor is a reading far worse than guessing, as when only some of the weights were loaded, if the output is bad too.
    is_confidently_wrong = measured.loss > _FAR_WORSE and bool(case.symptoms - {Symptom.CUT_OFF, Symptom.UNEXPECTED})
    if (own and plain) or measured.entropy > _FLAT or is_confidently_wrong or is_encoder_decoder:
        yield _untrained(case, measured, what)


def training_mode(case: Case) -> Iterator[Suspect]:
    """The call was made under ``model.train()``, so dropout changed its scores at random."""
    inspector, captured = case.backend.inspector, case.prompt.captured  # training changes a model, but not its dropout
    if inspector is None:
        return
    was_training = inspector.is_training if captured is None else captured.training
    if was_training and inspector.has_dropout():
        yield Suspect(
            "training_mode",
            "The model was in training mode, so dropout changed its scores at random.",
            "Call model.eval() before you generate.",
            variant=EVAL_MODE,
            proof=Proof.MEASURED,  # under dropout a call has no control, and none is needed to know that it acts
            explains=ANY_SYMPTOM,
        )


def other_copies(case: Case) -> Iterator[Suspect]:
    """Try the call without its adapter, with the model's own tokenizer, outside its batch, and in float32."""
    if case.branch is None or case.inspector is None:
        return
    record = case.branch.record
    dtype = record.execution.dtype
    broad: dict[str, Any] = {"stage": Stage.BROAD, "is_notable": False, "must_end": True}
    if case.inspector.has_adapter():
        advice = "Check how the adapter was trained, and that it belongs to this base model."
        yield Suspect("setting", "", advice, setting="adapter", variant=NO_ADAPTER, subject="The adapter", **broad)
    if case.may_run and case.symptoms - {Symptom.CUT_OFF} and case.has_text_prompt and _has_other_tokenizer(case):
        advice = f"Load the tokenizer from {case.backend.name}."
        subject, prompt = "A tokenizer that is not the model's own", _as_typed(case)
        yield Suspect("wrong_tokenizer", "", advice, prompt=prompt, variant=OWN_TOKENIZER, subject=subject, **broad)
    if case.settings.do_sample:
        return  # rounding is lost among the draws

    call = record.prompt.captured
    if call is not None and call.batch > 1 and (record.departs_at or call.scores is not None):
        evidence = ""
        if record.departs_at:
            evidence = f"Run alone, this row differs at step {record.departs_at} from what it wrote in its batch."
        yield Suspect(
            "rounding",
            evidence,
            "Run the row alone" + ("." if dtype == "float32" else ", or load the model with dtype=torch.float32."),
            prompt=record.prompt,
            step=record.departs_at,
            subject=f"Rounding in a batch of {call.batch}, in {dtype},",
            stage=Stage.BROAD,
            is_notable=bool(evidence),
            must_end=True,
        )
    if dtype in _HALF_PRECISION:
        advice = "Load the model with dtype=torch.float32."
        subject = f"Rounding in {dtype}"
        yield Suspect("rounding", "", advice, setting="dtype", variant=FLOAT32, subject=subject, **broad)


def _damaged(case: Case, reading: _Reading, what: str, undone: list[Difference], as_in_files: _Reading) -> Suspect:
    """The files are sound. Reruns tell which difference from them matters, unless the text has no symptom to lose."""
    evidence = (
        f"{_guessing_words(case, reading, what)} It differs from {undone[0].source} in {listed(undone)}, and with that "
        f"put back its loss on plain English is {_in_nats(case, as_in_files.loss):.1f}."
    )
    advice = "Load the model from its files again, and look for the step that changed it."
    return replace(_threshold(case, kind_of(undone[0]), evidence, advice), is_notable=False)


def _guessing_words(case: Case, reading: _Reading, what: str) -> str:
    how = "no" if reading.loss > 0.95 else "hardly"
    return f"The model predicts {what} {how} better than by guessing. {_loss_words(case, reading)}"


def _untrained(case: Case, reading: _Reading, what: str) -> Suspect:
    evidence = _guessing_words(case, reading, what)
    advice = (
        "The weights are untrained, or were not loaded. Load the model with from_pretrained and its own class, not "
        "with from_config, and check the missing keys that it or load_state_dict reports."
    )
    description = case.branch and case.branch.description
    unread = [each for each in case.differences if each.part == "tensor" and each._undo is None]
    if unread and description and not description.model["quantization"]:
        evidence += f" Its files seem to lack {unread[0].name}, and a tensor that is missing is made at random."
        advice = (
            "Check the missing keys that from_pretrained reports. A missing head may need tie_word_embeddings=True."
        )
    return _threshold(case, "untrained_weights", evidence, advice)


def _threshold(case: Case, kind: str, evidence: str, advice: str) -> Suspect:
    """A high loss is not worth a note where the output is right, as that of a narrow fine-tune may be."""
    return Suspect(kind, evidence, advice, proof=Proof.THRESHOLD, explains=_ANY_TEXT, is_notable=case.fails)


def _wrong_tokenizer(case: Case, with_given: _Reading, with_own: _Reading) -> Suspect:
    evidence = (
        f"The tokenizer is not that of {case.backend.name}, so the model is given other words than you wrote. On a "
        f"sentence of plain English its loss is {_in_nats(case, with_given.loss):.1f} with this tokenizer, and "
        f"{_in_nats(case, with_own.loss):.1f} with its own."
    )
    return Suspect(
        "wrong_tokenizer",
        evidence,
        f"Load the tokenizer from {case.backend.name}.",
        prompt=_as_typed(case),
        variant=OWN_TOKENIZER,
        proof=Proof.MEASURED,
        explains=_ANY_TEXT,
    )


def _foreign_ids(case: Case, plain: _Reading) -> Iterator[Suspect]:
    """The model reads English, and cannot read these ids, so another tokenizer may have made them."""
    reading = _prompt_reading(case)
    if reading is None or not reading.is_blind:
        return
    # A list of random words is just as surprising. But it is spelled as this tokenizer spells, and once one of its
    # words has begun, the rest of that word is easy to predict.
    ids = _ordinary(case, case.prompt_ids[1:_MOST_TOKENS])
    inside_words = [
        loss for token, loss in zip(ids, reading.losses, strict=True) if case.vocabulary.piece(token).isalpha()
    ]
    is_respelled = case.vocabulary.encode(case.prompt_text, start=False) != case.prompt_ids
    if is_respelled or (inside_words and fmean(inside_words) > _UNREADABLE):
        evidence = (
            f"{case.backend.name} cannot read the prompt's ids, as if another tokenizer had made them. "
            f"{_loss_words(case, reading)} On plain English it is {_in_nats(case, plain.loss):.1f}."
        )
        advice = f"Tokenize the prompt with the tokenizer of {case.backend.name}."
        yield _threshold(case, "wrong_tokenizer", evidence, advice)


def _prompt_reading(case: Case) -> _Reading | None:
    ids = case.prompt_ids[:_MOST_TOKENS]
    if len(_ordinary(case, ids)) < _SHORTEST_PROMPT:
        return None
    return _read(case, ids[:1], ids[1:], None)


def _cached_plain_reading(case: Case) -> _Reading | None:
    """The rows of an audit share a fingerprint, and so this measurement."""
    assert case.branch is not None
    fingerprint = case.branch.session.fingerprint
    if fingerprint not in _plain_readings:
        _plain_readings[fingerprint] = _plain_reading(case, None)
    return _plain_readings[fingerprint]


def _plain_reading_of(case: Case, *undone: Difference) -> _Reading | None:
    try:
        return _plain_reading(case, case.variant(*undone))
    except NoVariant:
        return None


def _plain_reading(case: Case, variant: Backend | None) -> _Reading | None:
    backend = variant or case.backend
    if backend.special_ids is None or backend.vocabulary.unwritable(_PLAIN_ENGLISH):
        return None
    assert case.branch is not None
    ids = backend.vocabulary.encode(_PLAIN_ENGLISH)
    setup = case.branch.setup
    if max(ids) >= setup.vocab_size:
        return _Reading([1.0], 0.0)  # the tokenizer has tokens that the model lacks
    ids = ids[: (setup.context or _MOST_TOKENS) - 2]
    if case.prompt.encoder_decoder:
        return _read(case, _PLAIN_ENGLISH, ids, variant)
    ids = [*backend.special_ids.added_before, *ids]
    return _read(case, ids[:1], ids[1:], variant)


def _read(case: Case, prompt: Any, tokens: Sequence[int], backend: Backend | None) -> _Reading | None:
    """Score the tokens, among those of the learned vocabulary.

    A model is often not trained to predict special tokens in a prompt, and a newly added one can drown all the others.
    """
    logits = case.score(prompt, tokens, backend).logits.float().clone()
    size, left_out = logits.shape[1], _special_or_added(backend or case.backend)
    logits[:, [token for token in left_out if token < size]] = -math.inf
    if (special_ids := (backend or case.backend).special_ids) is not None:
        logits[:, special_ids.size :] = -math.inf  # rows for tokens that were added to another copy of the tokenizer
    log_probs, blind = logits.log_softmax(-1), math.log(size)
    values = log_probs[range(len(tokens)), list(tokens)].tolist()
    losses = [-value / blind for token, value in zip(tokens, values, strict=True) if token not in left_out]
    if not losses or any(map(math.isnan, losses)):
        return None
    entropy = -(log_probs.exp() * log_probs).nan_to_num(0).sum(1).mean()
    return _Reading(losses, float(entropy) / blind)


def _special_or_added(backend: Backend) -> set[int]:
    return {*backend.vocabulary.special, *(backend.special_ids.added if backend.special_ids else ())}


def _ordinary(case: Case, ids: Sequence[int]) -> list[int]:
    left_out = _special_or_added(case.backend)
    return [token for token in ids if token not in left_out]


def _has_other_tokenizer(case: Case) -> bool:
    try:
        case.variant(OWN_TOKENIZER)
    except NoVariant:
        return False
    return True


def _as_typed(case: Case) -> Any:
    """The prompt before it was tokenized, as far as that can be told."""
    return case.prompt.messages or case.vocabulary.text(case.prompt_ids)


def _in_nats(case: Case, share: float) -> float:
    assert case.branch is not None
    return share * math.log(case.branch.setup.vocab_size)


def _loss_words(case: Case, reading: _Reading) -> str:
    return f"Its loss there is {_in_nats(case, reading.loss):.1f}, and a blind guess has {_in_nats(case, 1):.1f}."
