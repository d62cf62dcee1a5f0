"""Checks of a ranked list, and of the constraint that is meant to keep it within some choices."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import torch

from beamviz.analysis.diagnose.case import Case
from beamviz.analysis.diagnose.kinds import Symptom
from beamviz.analysis.diagnose.suspect import ANY_SYMPTOM, Proof, Stage, Suspect
from beamviz.analysis.diagnose.symptoms import OF_THE_LIST
from beamviz.processors.choices import Choices, choices_of
from beamviz.record.settings import WARPERS
from beamviz.record.vocabulary import Ids
from beamviz.search.nodes import allowed_along
from beamviz.search.phrases import setting_words
from beamviz.search.ranked_list import filler_sentence, masked_sentence
from beamviz.text.words import count, quote

#: The constraint is led along at most so many batches of choices, which hold at most so many scores at each step.
_MOST_BATCHES, _MOST_SCORES = 128, 2**26


def list_fault(case: Case, symptom: Symptom) -> str | None:
    """Give the figures and an example for a symptom of the list, if it has any."""
    if case.branch is not None and symptom in (Symptom.FILLER, Symptom.MASKED):
        return (filler_sentence if symptom is Symptom.FILLER else masked_sentence)(case.branch.record)
    if symptom is not Symptom.NOT_A_CHOICE or not (outside := case.outputs_with(symptom)):
        return None
    example = quote(case.vocabulary.spell(outside[0].tokens))
    if len(case.outputs) == 1:
        return f"The output, {example}, is not among the choices."
    return f"Of the {len(case.outputs)} results, the choices lack {len(outside)}, such as {example}."


def constraint(case: Case) -> Iterator[Suspect]:
    """The user's own constraint allows other texts than the choices that it was meant to allow."""
    if case.choices is None or case.branch is None or choices_of(case.settings) == case.choices:
        return
    outside, rules = list_fault(case, Symptom.NOT_A_CHOICE), case.settings.user_rules
    fault = outside and "Nothing keeps the call to them."
    if rules:
        if not case.may_run:
            return
        fault, unchecked = _check_constraint(case, case.choices)
        if unchecked and not fault:
            yield _not_followed(case, unchecked, is_all=unchecked == len(case.choices))
    if fault:
        yield Suspect(
            "constraint",
            f"{outside} {fault}" if outside else fault,
            "Give generate logits_processor=[beamviz.Choices(items, tokenizer)] as its only constraint.",
            {"choices": case.choices, "prefix_allowed_tokens_fn": None, "logits_processor": None},
            setting=next(iter(rules)) if len(rules) == 1 else None,
            proof=Proof.MEASURED,
            explains=ANY_SYMPTOM,
        )


def inherited_sampling(case: Case) -> Iterator[Suspect]:
    """A beam search samples only because the model's generation config says so, and that leaves it too few texts."""
    settings = case.settings
    if case.branch is None or Symptom.FILLER not in case.symptoms or not settings.do_sample:
        return
    if settings["do_sample"].origin in ("model", "pipeline"):
        record, rules = case.branch.record, case.branch.chain.names
        warpers = " and ".join(setting_words(record, name) for name in WARPERS if name in rules)
        evidence = f"It turns on {warpers}. " if warpers else ""
        yield Suspect(
            "setting",
            f"{evidence}{filler_sentence(record)}",
            case.advise({"do_sample": False}),
            {"do_sample": False},
            setting="do_sample",
            subject=setting_words(record, "do_sample"),
            stage=Stage.SETTING,
            is_notable=False,
        )


def too_few_results(case: Case) -> Iterator[Suspect]:
    """The rules leave fewer texts than the call asks for. It is tried late, since it hides any other cause of that."""
    faults = [list_fault(case, symptom) for symptom in (Symptom.FILLER, Symptom.MASKED) if symptom in case.symptoms]
    sound = len(case.outputs) - len(case.outputs_with(Symptom.MASKED))
    if faults and sound:
        settings = {"num_return_sequences": sound}
        yield Suspect(
            "too_few_results",
            " ".join(filter(None, faults)),
            f"{case.advise(settings)} Where that number varies, drop the rows with a hugely negative sequences_scores.",
            settings,
            setting="num_return_sequences",
            stage=Stage.BROAD,
            explains=OF_THE_LIST,
        )


def _not_followed(case: Case, unchecked: int, *, is_all: bool) -> Suspect:
    """Tell of the choices along which the constraint was not led. Under a grammar, the results are all that counts."""
    evidence = f"The constraint was not checked on {count(unchecked, 'choice')}."
    if not is_all or case.measured.has_grammar:
        return Suspect("constraint", evidence, proof=Proof.NONE)
    if respelled := _in_other_tokens(case):
        evidence += (
            f" The call wrote {quote(case.vocabulary.spell(respelled[0], start=False))} in other tokens than the "
            "choice has. Give the choices as the constraint spells them, with any leading space."
        )
    return Suspect("constraint", evidence, proof=Proof.UNCHECKED)


def _in_other_tokens(case: Case) -> list[Ids]:
    """List the outputs that spell one of the choices, but not in its own tokens."""
    accounted_for = case.measured.chosen_tokens | {each.tokens for each in case.outputs_with(Symptom.NOT_A_CHOICE)}
    return [each.tokens for each in case.outputs if each.tokens not in accounted_for]


def _check_constraint(case: Case, choices: Choices) -> tuple[str | None, int]:
    """Find a prefix at which the constraint is wrong. If there is none, count the choices that were not followed."""
    assert case.branch is not None
    tree, width = choices.tree, case.branch.plan.width
    outside = case.outputs_with(Symptom.NOT_A_CHOICE)
    texts = [_as_far_as_chosen(choices, output.tokens) for output in outside]
    # A grammar may spell a choice in other tokens, and then only a text that is no choice shows a fault.
    has_own_spelling = case.measured.has_grammar or _in_other_tokens(case)
    room = width * max(1, min(_MOST_BATCHES, _MOST_SCORES // (width * case.branch.setup.vocab_size)))
    followed = 0 if has_own_spelling else min(room, len(choices))
    spread = np.linspace(0, len(choices) - 1, followed).round().astype(int)
    with suppress(ValueError, LookupError):  # the constraint may refuse to be led along a text
        for group in (texts, list(map(tree.item, spread))):
            for _, of_one_length in itertools.groupby(sorted(group, key=len), len):
                while batch := list(itertools.islice(of_one_length, width)):
                    if fault := _first_fault(case, choices, batch):
                        return fault, 0
        return None, len(choices) - followed
    return None, len(choices)


def _as_far_as_chosen(choices: Choices, tokens: Ids) -> Ids:
    """Cut some tokens before the first that leads to no choice."""
    return next(
        (tokens[:at] for at, token in enumerate(tokens) if token not in choices.tree.after(tokens[:at])[0]), tokens
    )


def _first_fault(case: Case, choices: Choices, texts: Sequence[Ids]) -> str | None:
    """Compare what the constraint allows along some texts of one length with what the choices allow."""
    assert case.branch is not None
    eos = list(case.settings.eos)
    for written, allowed in allowed_along(case.branch, texts):
        meant = choices.tree.mask(written, torch.zeros_like(allowed, dtype=torch.float32), next(iter(eos), None)) == 0
        for table in (allowed, meant):  # any one end token will do
            table[:, eos] = table[:, eos].any(1, keepdim=True)
        for wrong, is_too_much in ((allowed & ~meant, True), (meant & ~allowed, False)):
            if wrong.any():
                row = int(wrong.any(1).nonzero()[0])
                return _fault_words(case, written[row].tolist(), wrong[row].nonzero()[:, 0].tolist(), is_too_much)
    return None


def _fault_words(case: Case, prefix: list[int], tokens: list[int], is_too_much: bool) -> str:
    where = f"After {quote(case.vocabulary.spell(prefix))}" if prefix else "At the start"
    rules, token = " and ".join(case.settings.user_rules), quote(case.vocabulary.name(tokens[0]))
    more = f", and {count(len(tokens) - 1, 'more such token')}" if tokens[1:] else ""
    if is_too_much:
        return f"{where}, {rules} allows {token}, which leads to no choice{more}."
    return f"{where}, {rules} forbids {token}, which leads to a choice{more}."
