"""Checks for the usual mistakes in fine-tuning, and in loading and prompting a fine-tuned model."""

import math
import re
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from beamviz.analysis.diagnose.case import Case
from beamviz.analysis.diagnose.kinds import Symptom
from beamviz.analysis.diagnose.suspect import ANY_SYMPTOM, Proof, Suspect
from beamviz.backends.chat_template import MARK
from beamviz.backends.inspector import NO_ADAPTER, NoVariant
from beamviz.backends.protocol import Backend
from beamviz.experiments import Edit
from beamviz.text.numbers import probability
from beamviz.text.words import count, quote

_NEVER_ENDS = frozenset({Symptom.CUT_OFF, Symptom.LOOP})
_SENTENCE_END = re.compile(r"[.!?。！？][\"'”’)]*\s*$")
_MOST_TOKENS = 128  # of the output, along which the chance of ending is measured
_LEARNED_END = math.log(0.05)  # after a text that it was trained on, a model that has learned to stop gives far more
_NEGLIGIBLE_END = math.log(1e-4)
_SUPPRESSED_BY = math.log(20)
#: The loss per token, in nats, above which a model was not trained on a text. A base model has 3 or more on most.
_UNLEARNED = 2.0
_LONGEST_EXAMPLE = 1024  # tokens that are scored
_LEARN_EOS = (
    "Train with a pad token that is not the EOS token, since DataCollatorForLanguageModeling leaves every pad token "
    "out of the loss, and make sure that every training text ends with the EOS token."
)

#: What gives a training text its form: marks with any role after them, labels at the start of a line, and arrows.
_FORMAT_PART = re.compile(
    rf"(?:{MARK.pattern})(?:(?:system|user|assistant|model|human)\b)?"
    r"|(?:^|(?<=\n))(?:#+ *)?[^\W\d][\w ]{0,24}[:：](?!//)"
    r"|#{2,} *(?:[^\W\d][\w ]{0,24}[:：]|\w+(?=\n))?"
    r"|[-=]+>|\t"
)


class _Format(NamedTuple):
    """A training text in parts: what comes `before` its last question, that `question`, the `cue`, and the rest."""

    before: str
    question: str
    cue: str
    answer: str


def idle_adapter(case: Case) -> Iterator[Suspect]:
    """An adapter is switched on and changes nothing, as a new one does."""
    if case.inspector is None or not case.inspector.has_adapter():
        return
    advice = (
        "Load the trained adapter with PeftModel.from_pretrained(base, folder), and do not call get_peft_model before "
        "or after it, since that makes a new one. If you do load it so, then its file is empty or has other keys than "
        "this model, and PEFT warns of missing adapter keys."
    )
    if matrices := case.inspector.zero_lora_matrices():
        evidence = (
            f"The adapter has no effect, so this is the base model's text: all {matrices} of its lora_B matrices are "
            "zero, as they are before training."
        )
    elif case.may_run and case.output_ids and _scores_alike_without_adapter(case):
        evidence = "The adapter has no effect: with it switched off, the model gives this text the very same scores."
        advice = "Check that the adapter's weights were loaded, and that its scale is not zero."
    else:
        return
    explains = ANY_SYMPTOM - {Symptom.IDENTICAL_SAMPLES, Symptom.NAN}
    yield Suspect("idle_adapter", evidence, advice, setting="adapter", proof=Proof.MEASURED, explains=explains)


def untrained_tokens(case: Case) -> Iterator[Suspect]:
    """The prompt holds tokens that were added to the tokenizer, and whose embeddings were never trained."""
    special_ids = case.backend.special_ids
    if case.inspector is None or special_ids is None or not case.prompt_ids:
        return
    # A pad token is often new, and where the model attends to it, the padding is the mistake.
    added = (special_ids.added & set(case.prompt_ids)) - {special_ids.pad, case.settings.pad_token_id}
    untrained = case.inspector.untrained_tokens(added) if added else []
    if not untrained:
        return
    names = " and ".join(quote(case.vocabulary.name(token)) for token in untrained[:4])
    evidence = f"The prompt holds {names}, whose embeddings look as they do before any training."
    advice = (
        "Train the embeddings too, as with modules_to_save or trainable_token_indices in a LoraConfig, and save them; "
        "or use a model that was trained with these tokens."
    )
    positions = case.positions_of(untrained)
    can_be_removed = case.has_text_prompt and len(positions) < len(case.prompt_ids)
    explains = ANY_SYMPTOM - {Symptom.IDENTICAL_SAMPLES}
    yield Suspect(
        "untrained_tokens",
        evidence,
        advice,
        edit=Edit(tuple(positions)) if can_be_removed else None,
        proof=Proof.THRESHOLD,
        explains=explains,
        is_notable=case.fails,
        positions=positions,
    )


def untrained_tokens_written(case: Case) -> Iterator[Suspect]:
    """The model writes added tokens that were never trained, since their random scores are above all the others."""
    special_ids = case.backend.special_ids
    added = set() if special_ids is None else special_ids.added - set(case.settings.eos)
    if case.inspector is None or added.isdisjoint(case.output_ids):
        return
    untrained = case.inspector.untrained_tokens(added)
    written = next((token for token in case.output_ids if token in untrained), None)
    if written is None:
        return
    yield Suspect(
        "untrained_tokens",
        f"The model writes {quote(case.vocabulary.name(written))}, an added token whose embedding looks untrained.",
        "Resize the embeddings with mean_resizing=True, train the new rows, or list those tokens in suppress_tokens.",
        {"suppress_tokens": sorted({*untrained, *(case.settings.value("suppress_tokens") or ())})},
        step=case.output_ids.index(written) + 1,
        proof=Proof.THRESHOLD,
        explains=ANY_SYMPTOM,
        is_notable=case.fails,
    )


def format_mismatch(case: Case) -> Iterator[Suspect]:
    """The prompt is not in the format of the user's training example."""
    if case.example is None or not case.has_text_prompt or case.prompt.encoder_decoder:
        return
    trained = _read_format(case.example)
    if trained is None:
        return
    before = _without_added_start(case, trained.before)
    text = _without_added_start(case, case.prompt_text)
    opening = _FORMAT_PART.findall(before)[-1:]
    # The space after a cue belongs to the answer's first token.
    cue = trained.cue.rstrip(" ")
    has_opening = all(part in text for part in opening)
    if has_opening and cue in text:
        return
    if has_opening:
        difference = f"In training, {quote(cue)} came before the answer, and the prompt ends in {quote(text[-25:])}."
    else:
        difference = f"In training, {quote(opening[0])} came before the question, and the prompt lacks it."
    question = _last_content(text) or trained.question
    prompt = before + question + cue
    added = case.backend.special_ids.added_before if case.backend.special_ids else ()
    yield Suspect(
        "format_mismatch",
        f"The prompt is not in the format that the model was trained on. {difference}",
        f"Write the prompt as {quote(prompt, 160)}.",
        prompt=[*added, *case.vocabulary.encode(prompt, start=False)],
        proof=Proof.CHANGES_OUTPUT,
        explains=ANY_SYMPTOM,
    )


def unlearned_example(case: Case) -> Iterator[Suspect]:
    """The model cannot predict the answer of a text that it was trained on, or predicts each token a step too early."""
    if not case.may_run or case.example is None or case.inspector is None or case.prompt.encoder_decoder:
        return
    assert case.branch is not None
    text = _without_added_start(case, case.example)
    added = case.backend.special_ids.added_before if case.backend.special_ids else ()
    ids = [*added, *case.vocabulary.encode(text, start=False)][
        : min(_LONGEST_EXAMPLE, case.branch.setup.context or _LONGEST_EXAMPLE) - 1
    ]
    # Training may leave out the question and the end token, so the answer without its end is what counts.
    trained = _read_format(text)
    question = case.vocabulary.encode(text.removesuffix(trained.answer).rstrip(" "), start=False) if trained else []
    first = max(1, len(added) + len(question))
    places = [index for index in range(first, len(ids)) if ids[index] not in case.vocabulary.special]
    if not places or max(ids) >= case.branch.setup.vocab_size:
        return
    table = case.score(ids[:1], ids[1:]).logits.float().log_softmax(-1)
    loss = -fmean(float(table[index - 1, ids[index]]) for index in places)
    if not loss > _UNLEARNED:
        return
    loss_if_early = -fmean(float(table[max(0, index - 2), ids[index]]) for index in places)
    if loss_if_early < min(_UNLEARNED, loss / 2):
        evidence = (
            f"The model was trained to skip a token. On the training example its loss is {loss:.2f} for the next "
            f"token, and {loss_if_early:.2f} for the one after."
        )
        advice = "Train with labels that equal input_ids and are not shifted, since the model shifts them itself."
        yield Suspect("shifted_labels", evidence, advice, proof=Proof.MEASURED, explains=ANY_SYMPTOM)
        return
    evidence = (
        f"The fine-tune is missing or damaged, or has not learned this example: the model's loss on its answer is "
        f"{loss:.2f} per token, and training brings that well below {_UNLEARNED:g}."
    )
    advice = "Check that the trained weights or the adapter were loaded, and onto the base that they were trained on."
    if case.branch.description and case.branch.description.model["quantization"] and not case.inspector.has_adapter():
        evidence += " This model is quantized and has no adapter, and a merge into such weights rounds an adapter away."
        advice = "Keep the adapter unmerged, or merge it into a base that is not quantized."
    yield Suspect("unlearned_example", evidence, advice, proof=Proof.THRESHOLD, explains=ANY_SYMPTOM)


def unlearned_eos(case: Case) -> Iterator[Suspect]:
    """The text never ends, and the model gives its EOS token next to no chance where a text could end."""
    if not case.may_run or not case.settings.eos or not case.output.was_cut_off or case.prompt.encoder_decoder:
        return
    if not case.symptoms & _NEVER_ENDS or not (case.should_end or Symptom.LOOP in case.symptoms):
        return
    if case.longer is None or case.ends_when_longer:
        return
    if case.example is not None:
        if not any(unlearned_example(case)):  # a model that has not learned the text cannot have learned its end
            yield from _after_the_example(case, case.example)
        return

    tokens = case.longer.output_ids[:_MOST_TOKENS]
    chances = case.end_chances(case.prompt, tokens)
    # The text could have ended where a sentence does, or before a line break.
    stops = [
        length
        for length in range(1, len(tokens))
        if _SENTENCE_END.search(case.vocabulary.name(tokens[length - 1]))
        or "\n" in case.vocabulary.name(tokens[length])
    ]
    if not stops or max(chances) > _LEARNED_END:
        return
    base = _without_adapter(case)
    if base is not None:
        base_chances = case.end_chances(case.prompt, tokens, base)
        stop = max(stops[:3], key=lambda length: base_chances[length])
        if base_chances[stop] - chances[stop] > _SUPPRESSED_BY:
            evidence = (
                f"The adapter taught the model not to stop. After {quote(case.vocabulary.text(tokens[:stop]), 60)} it "
                f"gives its EOS token {probability(chances[stop])}, against {probability(base_chances[stop])} with the "
                "adapter switched off."
            )
            yield _unlearned(case, evidence, stop + 1, Proof.THRESHOLD)
            return
    if max(chances) < _NEGLIGIBLE_END and len(stops) > 1:
        evidence = (
            f"The model has not learned to stop: in {count(len(tokens), 'token')}, it never gives its EOS token more "
            f"than {probability(max(chances))}."
        )
        # A base model is not expected to stop, so of that this is only a fact.
        yield _unlearned(case, evidence, None, Proof.THRESHOLD if case.should_end else Proof.NONE)


def _after_the_example(case: Case, example: str) -> Iterator[Suspect]:
    """Measure the chance of ending at the very place where training should have taught it."""
    vocabulary, eos = case.vocabulary, case.settings.eos
    ids = vocabulary.encode(_without_added_start(case, example), start=False)
    while len(ids) > 1 and ids[-2] in eos and (ids[-1] in eos or not vocabulary.name(ids[-1]).strip()):
        ids.pop()  # padding, or a line break after the end of a turn
    has_eos = ids[-1] in eos
    added = case.backend.special_ids.added_before if case.backend.special_ids else ()
    body = [*added, *(ids[:-1] if has_eos else ids)]
    if not body:
        return
    [chance] = case.end_chances(body, [eos[0]])
    if chance > _LEARNED_END:
        return
    evidence = "The model has not learned to stop: at the end of the training example it gives its EOS token "
    evidence += f"a probability of {probability(chance)}."
    if not has_eos:
        evidence += f" The example itself does not end with {quote(vocabulary.name(eos[0]))}."
    yield _unlearned(case, evidence, None, Proof.THRESHOLD)


def _unlearned(case: Case, evidence: str, step: int | None, proof: Proof) -> Suspect:
    advice, special_ids = _LEARN_EOS, case.backend.special_ids
    if special_ids is not None and special_ids.pad not in (None, *case.settings.eos):
        advice = "Check that the EOS token ends every training text, is among its labels, and has a trained embedding."
    return Suspect("unlearned_eos", evidence, advice, step=step, proof=proof, explains=_NEVER_ENDS)


def _without_adapter(case: Case) -> Backend | None:
    if case.inspector is None or not case.inspector.has_adapter():
        return None
    try:
        return case.variant(NO_ADAPTER)
    except NoVariant:
        return None


def _scores_alike_without_adapter(case: Case) -> bool:
    base = _without_adapter(case)
    if base is None:
        return False
    tokens = case.output_ids[:8]
    return case.score(case.prompt, tokens, exact=True).log_probs == case.score(case.prompt, tokens, base).log_probs


def _read_format(example: str) -> _Format | None:
    """Take the last two stretches of content in an example for its question and its answer."""
    spans = _content_spans(example)
    if len(spans) < 2:
        return None
    (start, end), (answer_start, _) = spans[-2:]
    return _Format(example[:start], example[start:end], example[end:answer_start], example[answer_start:])


def _content_spans(text: str) -> list[tuple[int, int]]:
    """Find where the stretches of text between the parts of a format start and end, without outer white space."""
    spans, start = [], 0
    edges = [match.span() for match in _FORMAT_PART.finditer(text)]
    for part_start, part_end in [*edges, (len(text), len(text))]:
        content = text[start:part_start]
        if content.strip():
            spans.append((part_start - len(content.lstrip()), start + len(content.rstrip())))
        start = part_end
    return spans


def _last_content(text: str) -> str | None:
    spans = _content_spans(text)
    return text[slice(*spans[-1])] if spans else None


def _without_added_start(case: Case, text: str) -> str:
    """Drop the BOS that the tokenizer adds, and the space that it may put before a text."""
    special_ids = case.backend.special_ids
    for token in special_ids.added_before if special_ids else ():
        text = text.removeprefix(case.vocabulary.name(token))
    return text.removeprefix(" ")
