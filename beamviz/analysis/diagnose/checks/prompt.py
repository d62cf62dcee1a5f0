"""Checks of a prompt's tokens: padding, special and unknown tokens, and a space at its end."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from beamviz.analysis.diagnose.case import Case
from beamviz.analysis.diagnose.kinds import Symptom
from beamviz.analysis.diagnose.suspect import ANY_SYMPTOM, Proof, Suspect
from beamviz.experiments import Edit
from beamviz.search.phrases import MORE_CONTEXT
from beamviz.text.numbers import probability
from beamviz.text.words import count, quote

_MUCH_UNKNOWN = 0.1  # of the prompt's tokens
_UNEXPECTED_SPACE = math.log(0.03)  # where a number may follow, models give a lone space 10% and more
_FIRST_CJK = "\u2e80"
_ROLE_MARK = re.compile(r"<\|\w+\|>")


def padding(case: Case) -> Iterator[Suspect]:
    """The model goes on from padding, or attends to padding that no mask hides."""
    if not case.has_text_prompt:
        return
    before, after = visible_padding(case)
    if not _without_padding(case):
        return
    masked_after = _length_of(takewhile(lambda is_seen: not is_seen, reversed(case.attention_mask)))
    if not case.prompt.encoder_decoder and after + masked_after:
        amount = count(after + masked_after, "token")
        evidence = f"The prompt ends in {amount} of padding, so the model goes on from padding."
        advice = 'Set tokenizer.padding_side = "left".'
        positions = range(_text_positions(case)[-1] + 1, len(case.attention_mask))
        yield _mistake("right_padding", evidence, advice, positions)
    if attended := before + (after if case.prompt.encoder_decoder else 0):
        evidence = f"The model attends to {count(attended, 'token')} of padding, as no attention_mask hides it."
        advice = "Pass the tokenizer's attention_mask to generate."
        seen = case.prompt_positions
        at_end = seen[len(seen) - after :] if case.prompt.encoder_decoder else []
        yield _mistake("unmasked_padding", evidence, advice, seen[:before] + at_end)


def special_tokens(case: Case) -> Iterator[Suspect]:
    """The prompt has its BOS twice, lacks what the tokenizer adds to every text, or ends with EOS."""
    ids = _without_padding(case) if case.has_text_prompt else []
    if not ids:
        return
    positions = _text_positions(case)
    if ids[:2] == [_bos(case)] * 2:
        evidence = f"The prompt starts with {quote(case.vocabulary.name(ids[0]))} twice."
        advice = "Pass add_special_tokens=False when you tokenize a text that already has its BOS token."
        yield _mistake("double_bos", evidence, advice, positions[:2], positions[:1])

    special_ids = case.backend.special_ids
    if special_ids is None:
        return
    if not case.prompt.encoder_decoder and len(ids) > 1 and ids[-1] == special_ids.eos and case.chat_template is None:
        # A dialogue model is prompted so on purpose, and then there is no symptom.
        evidence = (
            f"The prompt ends with {quote(case.vocabulary.name(ids[-1]))}, which tells the model that it is over."
        )
        advice = "Leave the EOS token out of a prompt. If the tokenizer adds it, load it with add_eos_token=False."
        yield Suspect("trailing_eos", evidence, advice, edit=Edit((positions[-1],)), positions=positions[-1:])
    before = [token for token in special_ids.added_before if token not in ids[: len(special_ids.added_before)]]
    after = [token for token in special_ids.added_after if token not in ids and case.prompt.encoder_decoder]
    if (before or after) and case.prompt.kind == "ids":  # a template decides for itself what a chat starts with
        names = " and ".join(quote(case.vocabulary.name(token)) for token in (*before, *after))
        evidence = f"The prompt lacks {names}, which the tokenizer adds to every text."
        advice = "Tokenize the prompt without add_special_tokens=False."
        yield Suspect(
            "missing_special_tokens",
            evidence,
            advice,
            edit=Edit(before=tuple(before), after=tuple(after)),
            is_notable=case.chat_template is None,
            positions=positions[:1] if before else positions[-1:],
        )


def unknown_tokens(case: Case) -> Iterator[Suspect]:
    """The tokenizer has no token for a part of the prompt, so the model never sees that part."""
    unknown = case.backend.special_ids and case.backend.special_ids.unknown
    if unknown is None or unknown not in case.prompt_ids:
        return
    lost = case.prompt_ids.count(unknown)
    characters = case.vocabulary.unwritable(case.prompt.text) if case.prompt.kind == "text" else []
    what = " or ".join(map(quote, characters[:5])) or "a part of the prompt"
    evidence = (
        f"The tokenizer has no token for {what}, so the model sees {quote(case.vocabulary.name(unknown))} there, in "
        f"{lost} of the prompt's {count(len(case.prompt_ids), 'token')}."
    )
    # One odd character in a long article does no harm, unless it comes through to the output.
    is_harmful = lost >= _MUCH_UNKNOWN * len(case.prompt_ids) or unknown in case.output_ids
    is_harmful = is_harmful or bool(case.symptoms & {Symptom.EMPTY, Symptom.SPECIAL_TOKENS})
    advice = "Use a model whose tokenizer covers the prompt's characters, or replace those that it lacks."
    proof = Proof.MEASURED if is_harmful else Proof.NONE
    yield Suspect("unknown_tokens", evidence, advice, proof=proof, positions=case.positions_of([unknown]))


def cut_by_tokenizer(case: Case) -> Iterator[Suspect]:
    """The capture saw the tokenizer cut the prompt off. A rerun with all of it shows whether that did harm."""
    if case.prompt.captured is None or not case.prompt.captured.whole_prompts:
        return
    whole, *others = case.prompt.captured.whole_prompts
    evidence = f"The tokenizer cut the prompt from {len(whole):,} tokens to {len(case.prompt_ids):,}."
    if others:
        evidence = (
            f"The tokenizer cut {len(others) + 1} texts down to these same {len(case.prompt_ids):,} tokens, so it is "
            "unknown which of them this call was given. Tokenize each batch just before its call to find out."
        )
    elif (context := _exceeded_context(case, len(whole))) is not None:
        evidence += f" The whole prompt does not fit the model's context of {context:,}, so it cannot be rerun."
    else:
        advice = "Raise the tokenizer's max_length, or split the text into parts that fit."
        yield Suspect(
            "truncated_prompt", evidence, advice, prompt=list(whole), proof=Proof.CHANGES_OUTPUT, explains=ANY_SYMPTOM
        )
        return
    yield Suspect("truncated_prompt", evidence, proof=Proof.NONE if case.is_as_wanted else Proof.UNCHECKED)


def _exceeded_context(case: Case, length: int) -> int | None:
    """Give the size of the model's context, if the call does not fit it with a prompt of so many tokens."""
    if case.branch is None or (context := case.branch.setup.context) is None:
        return None
    needed = length if case.prompt.encoder_decoder else length + case.branch.plan.max_steps
    return context if needed > context else None


def source_at_the_limit(case: Case) -> Iterator[Suspect]:
    """The prompt is exactly as long as the tokenizer allows, as it is after ``truncation=True``."""
    limit = case.backend.special_ids and case.backend.special_ids.max_length
    if len(case.prompt_ids) == limit and case.prompt.kind == "ids":
        evidence = f"The prompt has exactly the tokenizer's limit of {limit:,} tokens, so its end was probably cut off."
        advice = "Split the text into parts that fit."
        yield Suspect(
            "truncated_prompt",
            evidence,
            advice,
            proof=Proof.THRESHOLD,
            explains={Symptom.UNEXPECTED},
            positions=case.prompt_positions[-1:],
        )


def trailing_space(case: Case) -> Iterator[Suspect]:
    """The prompt ends in a space that the tokenizer would have made a part of the next word."""
    if not case.has_text_prompt or case.prompt.encoder_decoder or case.backend.special_ids is None:
        return
    ids = _without_padding(case)
    if len(ids) < 2 or case.vocabulary.piece(ids[-1]) != b" ":
        return
    character_before = case.vocabulary.spell(ids[:-1], start=False)[-1:]
    if not character_before.strip() or character_before >= _FIRST_CJK:
        return
    evidence = "The prompt ends in a space, which this tokenizer makes a part of the next word's token."
    if case.may_run:
        [log_prob] = case.score(ids[:-1], ids[-1:]).log_probs
        if log_prob > _UNEXPECTED_SPACE:
            return
        evidence += f" The model gives a space on its own {probability(log_prob)} there."
    elif case.output_text[:1].isdigit() and len(case.vocabulary.encode(" 1", start=False)) > 1:
        return  # this tokenizer does write a space on its own before a digit
    advice = 'Remove the space at the end of the prompt, as prompt.rstrip(" ") does.'
    yield _mistake("trailing_space", evidence, advice, _text_positions(case)[-1:])


def split_marks(case: Case) -> Iterator[Suspect]:
    """The prompt has a mark such as ``<|user|>``, which the model has a row for and the tokenizer has no token for."""
    special_ids = case.backend.special_ids
    if special_ids is None or case.branch is None or case.branch.setup.vocab_size <= special_ids.size:
        return
    for mark in dict.fromkeys(_ROLE_MARK.findall(case.prompt_text)):
        if len(pieces := case.vocabulary.encode(mark, start=False)) > 2:
            evidence = (
                f"The tokenizer splits {quote(mark)} into {len(pieces)} pieces. The model has room for more tokens "
                "than this tokenizer has, so it may have been trained with that as one token."
            )
            yield Suspect("split_tokens", evidence, proof=Proof.NONE)
            return


def _mistake(kind: str, evidence: str, advice: str, positions: Sequence[int], removed: Sequence[int] = ()) -> Suspect:
    """Suspect tokens that are always a mistake. They are corrected by removing them, or only those `removed`."""
    edit, proof = Edit(tuple(removed or positions)), Proof.CHANGES_OUTPUT
    return Suspect(kind, evidence, advice, edit=edit, proof=proof, explains=ANY_SYMPTOM, positions=positions)


def _text_positions(case: Case) -> list[int]:
    """The positions of the ids that `_without_padding` gives."""
    before, after = visible_padding(case)
    return case.prompt_positions[before : len(case.prompt_positions) - after]


def _without_padding(case: Case) -> list[int]:
    before, after = visible_padding(case)
    return case.prompt_ids[before : len(case.prompt_ids) - after]


def visible_padding(case: Case) -> tuple[int, int]:
    """Count the padding tokens that the model attends to, before and after the text."""
    ids = case.prompt_ids
    before = _padding_at_start(case, ids, 0)
    is_pad_token = case.backend.special_ids is not None and ids[0] == case.backend.special_ids.pad != _bos(case)
    if is_pad_token and case.vocabulary.special.intersection(ids[1:2]):
        before = max(before, 1)  # nobody means an EOS before the BOS or the template's first mark
    # An encoder's source ends with an EOS of its own, and a chat whose last turn is closed may do so too.
    return before, _padding_at_start(case, ids[::-1], int(case.prompt.encoder_decoder))


def _padding_at_start(case: Case, ids: list[int], meant_eos: int) -> int:
    """Count the first ids that are padding. Where EOS or BOS serves as padding, one alone may well be meant."""
    settings, special_ids = case.settings, case.backend.special_ids
    first = ids[0]
    if first not in {settings.pad_token_id, special_ids and special_ids.pad, *settings.eos}:
        return 0
    run = _length_of(takewhile(lambda token: token == first, ids))
    is_eos = first in settings.eos or (special_ids is not None and first == special_ids.eos)
    if not is_eos and first != _bos(case):
        return run
    is_double_bos = run == 2 and not is_eos
    return 0 if run == 1 or is_double_bos else run - meant_eos


def _bos(case: Case) -> int | None:
    if case.settings.bos_token_id is not None:
        return case.settings.bos_token_id
    return None if case.backend.special_ids is None else case.backend.special_ids.bos


def _length_of(items: Iterable[object]) -> int:
    return sum(1 for _ in items)


def cut_by_server(case: Case) -> Iterator[Suspect]:
    """A server cut the prompt to fit its context, and answered as if nothing were wrong."""
    served = case.branch.session.served_prompt() if case.branch is not None and case.may_run else None
    if served is None or not (served.is_cut or served.dropped_messages):
        return
    if served.is_cut:
        evidence = f"The server cut the prompt to {served.length:,} tokens, the size of its context, and gave no error."
    else:
        evidence = f"The server left the first {count(served.dropped_messages, 'message')} out of the prompt."
    yield Suspect("truncated_prompt", evidence, MORE_CONTEXT, proof=Proof.MEASURED, explains=ANY_SYMPTOM)
