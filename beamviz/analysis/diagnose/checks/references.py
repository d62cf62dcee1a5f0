"""Compare a call with what its model's own files would make of it, and with the plainest way to run the model.

None of these knows any particular mistake. Each lists differences, and the experiments find those that matter.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from beamviz.analysis.diagnose.case import Case
from beamviz.analysis.diagnose.kinds import Symptom
from beamviz.analysis.diagnose.suspect import ANY_SYMPTOM, NOT_CUT_OFF, Proof, Stage, Suspect
from beamviz.analysis.references import kind_of, model_changes, prompt_changes
from beamviz.answers.difference import Difference
from beamviz.backends.inspector import EAGER, NoVariant
from beamviz.experiments import Change, Edit
from beamviz.text.words import without_folder

_PLAINEST = "the plainest way to run the model"
_LONGEST_UNSUSPECTED = 1024  # tokens; eager attention on more is paid for only if the output is wrong
_MOST_TOKENS = 256
_ADVICE = {
    "config": "Load the model with the config in its files.",
    "adapter_config": "Load the adapter with the config in its files.",
    "weights": "Load the changed weights from the files again, and look for the step that changed them.",
    "buffer": "Load the model with from_pretrained, which builds its buffers, and look for the step that changed one.",
    "attribute": "Look for the step that set the attribute.",
    "hooks": "Remove the hooks, with the handle that register_forward_hook or register_forward_pre_hook returned.",
    "adapters": "Switch the adapter on, with enable_adapter_layers() or enable_adapters().",
}


def own_files(case: Case) -> Iterator[Suspect]:
    """The loaded model or adapter is not what its files hold, or what its config builds."""
    is_fine_tune = has_been_trained(case)
    for change in model_changes(case.differences):
        first = change.parts[0].difference
        assert first is not None
        kind = kind_of(first)
        suspect = _differing(case, kind, change.parts, _ADVICE[kind], None if kind == "weights" else first.name)
        if kind == "weights" and is_fine_tune:
            advice = "If the weights were changed on purpose, check how the model was trained or merged."
            if case.inspector is not None and case.inspector.has_adapter():
                advice += " An adapter that is loaded on a model into which it was merged acts twice."
            suspect = replace(suspect, advice=advice, stage=Stage.BROAD, must_end=True)
        elif kind == "weights" and not change.parts[1:] and _is_tied(case, first):
            advice = "Set tie_word_embeddings=False, since the files hold the tied tensors apart."
            suspect = replace(suspect, advice=advice)
        yield suspect


def _is_tied(case: Case, tensor: Difference) -> bool:
    return (
        case.branch is not None and case.branch.description is not None and tensor.name in case.branch.description.tied
    )


def has_been_trained(case: Case) -> bool:
    """Whether the weights have moved in most of the model's layers, as they do on purpose."""

    def layers(names: Sequence[str]) -> set[str]:
        return {next((part for part in name.split(".") if part.isdigit()), "") for name in names} - {""}

    moved = layers([each.name for each in case.differences if each.part == "tensor" and each._undo])
    description = case.branch.description if case.branch is not None and len(moved) > 1 else None
    return description is not None and 2 * len(moved) > len(layers(list(description.checksums)))


def own_generation_config(case: Case) -> Iterator[Suspect]:
    """The call inherits a setting that the model's files do not have."""
    for each in case.differences:
        if each.part == "generation_config":
            settings = {each.name: each.reference}
            part = Change(each.name, settings, difference=each)
            suspect = _differing(case, "setting", (part,), case.advise(settings), each.name)
            yield replace(suspect, settings=settings, stage=Stage.SETTING)


def own_tokenizer(case: Case) -> Iterator[Suspect]:
    """The tokenizer and the chat template in the model's files would write the prompt otherwise."""
    if not case.may_run or case.inspector is None or not case.has_text_prompt:
        return
    stored = case.inspector.prompt_as_in_files(case.prompt, case.prompt_ids)
    if stored is None or stored.ids == case.prompt_ids:
        return
    source = "the chat template of its files" if stored.has_other_template else "the tokenizer of its files"
    parts = prompt_changes(case.vocabulary, case.prompt_ids, case.prompt_positions, stored.ids, stored.texts, source)
    advice = f"Write the whole prompt in one go with the tokenizer of {case.backend.name}."
    if stored.has_other_template:
        advice = f"Use the chat template of {case.backend.name}."
    yield _differing(case, "template" if stored.has_other_template else "tokens", parts, advice)


def own_base(case: Case) -> Iterator[Suspect]:
    """An adapter is loaded on another model than the one that its config names."""
    if not case.may_run or case.inspector is None or case.branch is None:
        return
    name, differences = case.inspector.differences_from_base(case.branch.session.fingerprint) or ("", [])
    name = without_folder(name)
    evidence = f"The adapter was trained on {name}, as its config says, and it is loaded on {case.backend.name}."
    advice = f"Load the adapter on {name}."
    if differences is None:
        evidence += f" {Path(name).name} is not on disk, so it was not tried."
        yield Suspect(
            "wrong_base", evidence, advice, proof=Proof.THRESHOLD, explains=ANY_SYMPTOM, is_notable=case.fails
        )
    elif parts := tuple(Change(each.what, variant=each) for each in differences if each._undo is not None):
        yield Suspect("wrong_base", evidence, advice, explains=ANY_SYMPTOM, parts=parts, is_divisible=False)


def plainest_way(case: Case) -> Iterator[Suspect]:
    """The call's scores are not those of one pass with eager attention, no cache and no padding."""
    if not _was_run_its_own_way(case):
        return
    assert case.branch is not None
    assert case.call is not None
    tokens, execution = case.output_ids[:_MOST_TOKENS], case.branch.record.execution
    plain = None
    with suppress(NoVariant, RuntimeError, ValueError, TypeError, IndexError):  # not every model can be run so
        inspector = case.variant(EAGER).inspector
        plain = inspector and inspector.plain_log_probs(case.prompt_ids, case.prompt.start, tokens)
    pairs = zip(plain or (), case.output.log_probs, strict=False)
    if all(abs(one - other) <= 5 * execution.tolerance for one, other in pairs):
        return

    case.call.needs_reference_path = True
    if case.settings.value("use_cache", True):
        settings = {"use_cache": False}
        part = Change("use_cache", settings, difference=Difference("setting", "use_cache", True, False, _PLAINEST))
        advice = f"{case.advise(settings)} The model's cache is at fault, or some code that depends on it."
        yield _differing(case, "cache", (part,), advice, "use_cache")
    if (description := case.branch.description) and (attention := description.model["attention"]) != "eager":
        part = Change("attention", variant=EAGER, difference=replace(EAGER, value=attention, source=_PLAINEST))
        yield _differing(case, "attention", (part,), 'Load the model with attn_implementation="eager".')
    if hidden := tuple(position for position, is_seen in enumerate(case.attention_mask) if not is_seen):
        difference = Difference("prompt", "behind its mask", f"{len(hidden)} tokens of padding", "none", _PLAINEST)
        advice = "Run each prompt alone, or batch only prompts of one length. The mask does not hide the padding here."
        yield _differing(case, "batch", (Change("batch", edit=Edit(hidden), difference=difference),), advice)


def _was_run_its_own_way(case: Case) -> bool:
    """Whether the model's own cache and attention wrote the text, and nothing else is known to move its scores."""
    if not (case.may_run and case.inspector and case.branch and case.has_text_prompt and case.output.log_probs):
        return False
    was_training = case.inspector.is_training or (case.prompt.captured is not None and case.prompt.captured.training)
    goes_on_from_padding = not case.attention_mask[-1] and not case.prompt.encoder_decoder
    is_affordable = len(case.prompt_ids) <= _LONGEST_UNSUSPECTED or bool(case.symptoms - {Symptom.CUT_OFF})
    is_reference_path = case.branch.record.execution.path == "reference"
    return is_reference_path and is_affordable and not (was_training or goes_on_from_padding)


def _differing(case: Case, kind: str, parts: tuple[Change, ...], advice: str, setting: str | None = None) -> Suspect:
    """A difference is worth a note only once a rerun has shown that it changes the text."""
    explains = ANY_SYMPTOM if case.should_end and not case.ends_when_longer else NOT_CUT_OFF
    positions = [position for part in parts if part.edit for position in part.edit.removed]
    return Suspect(
        kind, "", advice, setting=setting, explains=explains, is_notable=False, positions=positions, parts=parts
    )
