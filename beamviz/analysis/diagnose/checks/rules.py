"""Checks of a call's settings, logits processors and stopping criteria.

`each_setting` knows no setting by name: it suspects whatever differs from plain decoding, and lets reruns decide.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from beamviz.analysis.diagnose.case import Case
from beamviz.analysis.diagnose.kinds import Symptom
from beamviz.analysis.diagnose.suspect import ANY_SYMPTOM, NOT_CUT_OFF, Proof, Stage, Suspect
from beamviz.analysis.diagnose.symptoms import OF_THE_LIST, loop_in
from beamviz.analysis.remedies import Keywords, milder, switches, unusual_settings
from beamviz.backends.idle_settings import without_effect
from beamviz.processors.grammars import is_grammar
from beamviz.processors.stateful.per_prefix import per_prefix
from beamviz.record.entries import TOP_LOGPROBS_KEPT
from beamviz.record.record import Record
from beamviz.record.settings import WARPERS
from beamviz.record.step import NextToken
from beamviz.record.vocabulary import Ids, Vocabulary
from beamviz.search.phrases import ignored_field_words, setting_words
from beamviz.text.code import as_keywords
from beamviz.text.numbers import probability
from beamviz.text.words import count, quote

#: Rules whose very purpose is to remove most of the probability.
_MEANT = (*WARPERS, "force", "ban", "forced_bos_token_id", "forced_eos_token_id", "return_timestamps", "guidance_scale")
#: A speech model comes with these, so that it writes words and not descriptions such as "[Music]".
_KEEP_TO_SPEECH = ("suppress_tokens", "begin_suppress_tokens")
_DECIDE_THE_START = ("decoder_start_token_id", "bos_token_id", "language", "task", "prompt_ids", "return_timestamps")


@dataclass(frozen=True)
class _Override:
    """At `step`, a rule took the share `removed` of the probability, and the model did not get its `wanted` token.

    The record holds only the likeliest tokens, so `removed` is a lower bound unless it `is_exact`.
    """

    step: int
    removed: float
    is_exact: bool
    wanted: NextToken


def each_setting(case: Case) -> Iterator[Suspect]:
    """Suspect every setting that differs from plain decoding. Those that overrode the model most come first."""
    if case.branch is None:
        return
    record = case.branch.record
    overrides = _overrides(record, case.output_ids, case.branch.setup.vocab_size)
    changes = switches(case.branch) | unusual_settings(case.branch)
    for name in sorted(changes, key=lambda name: -sum(each.removed for each in overrides.get(name, ()))):
        own = overrides.get(name, [])
        strong = [each for each in own if each.removed > 0.5] if name not in _MEANT else []
        holds_back_eos = any(each.wanted.token in case.settings.eos for each in own)
        is_grammar_rule = is_grammar(case.settings.user_rules.get(name))
        # A constraint is there on purpose, so doing without it shows nothing about what went wrong.
        is_constraint = is_grammar_rule or name == "prefix_allowed_tokens_fn"
        if name in _KEEP_TO_SPEECH and case.backend.capabilities.is_audio and case.settings[name].origin == "model":
            continue
        if name == "language" and "decoder_input_ids" in case.prompt.inputs:
            continue  # a captured call has it in those ids, and the check of the language changes it there
        explains = ANY_SYMPTOM if _may_keep_from_ending(case, holds_back_eos, is_constraint) else NOT_CUT_OFF
        for keywords in (changes[name], *milder(case.settings, name)):
            advice = case.advise(keywords)
            if is_grammar_rule:
                advice = "Ask for this format in the prompt too, or change what the grammar allows."
            yield Suspect(
                "rule_pressure" if strong else "setting",
                _override_words(case, name, strong) if strong else "",
                advice,
                keywords,
                # A fork cannot change the decoder's first tokens, so such a rerun starts over.
                prompt=case.prompt if name in _DECIDE_THE_START else None,
                step=_telling(strong or own).step if own else None,
                setting=name,
                subject=setting_words(record, name),
                stage=Stage.WORKAROUND if is_constraint else Stage.SETTING,
                explains=explains - OF_THE_LIST if name in case.settings.user_rules else explains,
                is_notable=bool(strong),
                must_end=not _rules_favour_the_loop(case),
            )


def server_sampler(case: Case) -> Iterator[Suspect]:
    """A server that samples nothing did not write the token of which the model was sure. Its scores show no rule."""
    if case.branch is None or case.branch.session.draws is None or case.settings.do_sample:
        return
    record, tokens = case.branch.record, case.output_ids
    lost: dict[int, NextToken] = {}
    for index, key in enumerate([record.root, *record.tree.keys_along(record.root, tokens)][: len(tokens)]):
        listed = record.next_tokens(key) or []
        if listed and listed[0].token != tokens[index] and listed[0].before > math.log(0.5):
            lost[index + 1] = listed[0]
    if lost:
        rules = case.branch.session.draws.rules
        step = max(lost, key=lambda step: lost[step].before)
        subject = " or ".join(setting_words(record, name) for name in rules) or "The server's sampler"
        evidence = (
            f"{subject} overrode the model at {len(lost)} of {count(len(tokens), 'step')}. At step {step} the model "
            f"wanted {quote(lost[step].text)}, at {probability(lost[step].before)}, and the server wrote "
            f"{quote(case.vocabulary.name(tokens[step - 1]))}."
        )
        setting = rules[0] if len(rules) == 1 else None
        yield Suspect("rule_pressure", evidence, step=step, setting=setting, proof=Proof.NONE, stage=Stage.SETTING)


def sampling_without_do_sample(case: Case) -> Iterator[Suspect]:
    """The caller set a temperature or the like, and nothing is sampled."""
    settings = case.settings
    idle = [name for name in without_effect(settings) if name in WARPERS and settings[name].origin == "caller"]
    if idle and settings.value("temperature") != 0:  # that temperature is a way to ask for greedy decoding
        evidence = (
            f"{as_keywords({name: settings.value(name) for name in idle})} had no effect. Nothing is sampled without "
            "do_sample=True, so the call writes the same text every time."
        )
        # Whoever writes do_sample=False has chosen greedy decoding, and has only left the other settings in place.
        is_oversight = "do_sample" not in settings or settings["do_sample"].origin in ("default", "model", "beamviz")
        yield Suspect(
            "idle_rule",
            evidence,
            "Pass do_sample=True, or leave those settings out.",
            setting=idle[0],
            proof=Proof.MEASURED if is_oversight else Proof.NONE,
            stage=Stage.SETTING,
            explains=frozenset(),
        )


def ignored_by_server(case: Case) -> Iterator[Suspect]:
    """A request has a field that its server takes without an error, and that has no effect there."""
    for name in case.backend.capabilities.ignored_fields:
        evidence = ignored_field_words(name)
        advice = f"Leave {name} out, or give it under the name and in the form that the server knows."
        yield Suspect(
            "idle_rule", evidence, advice, setting=name, proof=Proof.MEASURED, stage=Stage.SETTING, explains=frozenset()
        )


def decoding_method(case: Case) -> Iterator[Suspect]:
    """Suspect sampling and beam search themselves."""
    if case.branch is None or case.settings.strategy != "beam":
        return
    record = case.branch.record
    plainer: dict[str, Keywords] = {}
    if case.settings.do_sample:
        plainer["do_sample"] = {"do_sample": False}
    if case.settings.num_beams > 1:
        plainer["num_beams"] = {"num_beams": 1}
    for name, keywords in plainer.items():
        yield Suspect(
            "setting",
            "",
            case.advise(keywords),
            keywords,
            setting=name,
            subject=setting_words(record, name),
            stage=Stage.BROAD,
            explains=NOT_CUT_OFF - {Symptom.IDENTICAL_SAMPLES} - (OF_THE_LIST if name == "num_beams" else set()),
            is_notable=False,
            must_end=True,
        )


def stateful_processor(case: Case) -> Iterator[Suspect]:
    """A processor keeps its state by row, and beam search gave one beam the state of another."""
    if case.branch is None:
        return
    given = case.settings.logits_processor
    for name, snapshot, step in case.branch.chain.broken_by_reordering():
        evidence = f"{name} {snapshot.state_words()}, by row, and at step {step} a beam got another beam's state."
        settings: Keywords = {"num_beams": 1}
        advice = "Pass num_beams=1."
        if any(code is snapshot.code for code in given):
            settings = {
                "logits_processor": [per_prefix(snapshot.copy) if code is snapshot.code else code for code in given]
            }
            advice = f"Pass beamviz.per_prefix(make_processor) in the place of {name}."
        yield Suspect("stateful_processor", evidence, advice, settings, step=step, setting=name, proof=Proof.MEASURED)


def idle_rule(case: Case) -> Iterator[Suspect]:
    """A ban or a bias names a spelling of a word that never comes up, while another spelling does."""
    if case.branch is None:
        return
    record, chosen = case.branch.record, case.settings.chosen()
    bias = chosen.get("sequence_bias") or ()
    biases_by_rule: dict[str, dict[Ids, float]] = {
        "sequence_bias": {tuple(ids): value for ids, value in (bias.items() if isinstance(bias, Mapping) else bias)},
        "bad_words_ids": dict.fromkeys(map(tuple, chosen.get("bad_words_ids") or ()), -math.inf),
        "suppress_tokens": {(token,): -math.inf for token in chosen.get("suppress_tokens") or ()},
    }
    written = record.outputs()
    for name, biases in biases_by_rule.items():
        for ids, value in biases.items():
            # A ban has failed only if the other spelling was written. A push has, if that was among the likeliest.
            missed = [
                other
                for other in _other_spellings(case.vocabulary, ids)
                if other not in biases and (_comes_up(record, other) if value > 0 else _is_in(other, written))
            ]
            if missed and not _comes_up(record, ids):
                yield _idle(case.vocabulary, name, biases | dict.fromkeys(missed, value), ids, missed[0])
                break


def _idle(vocabulary: Vocabulary, name: str, completed: dict[Ids, float], ids: Ids, missed: Ids) -> Suspect:
    named, spelled = (quote(vocabulary.spell(each, start=False)) for each in (ids, missed))
    evidence = f"{name} never applies to {named}, {list(ids)}, as the model spells it {spelled}, {list(missed)}."
    settings: dict[str, Any]
    if name == "sequence_bias":
        settings = {name: [[list(each), value] for each, value in completed.items()]}
    elif name == "suppress_tokens" and len(missed) == 1:
        settings = {name: [each[0] for each in completed if len(each) == 1]}
    else:
        settings = {"bad_words_ids": list(map(list, completed))}
    advice = f"Add {list(missed)} to {next(iter(settings))}."
    return Suspect(
        "idle_rule", evidence, advice, settings, setting=name, proof=Proof.CHANGES_OUTPUT, stage=Stage.SETTING
    )


def _other_spellings(vocabulary: Vocabulary, ids: Ids) -> list[Ids]:
    """The same word with or without a leading space, and with or without a capital."""
    word = vocabulary.spell(ids, start=False).strip()
    if not word[:1].isalpha():
        return []
    texts = [space + first + word[1:] for space in (" ", "") for first in (word[0].lower(), word[0].upper())]
    spellings = (tuple(vocabulary.encode(text, start=False)) for text in texts if not vocabulary.unwritable(text))
    return [each for each in dict.fromkeys(spellings) if each and each != ids]


def _is_in(ids: Ids, texts: Sequence[Ids]) -> bool:
    return any(text[at : at + len(ids)] == ids for text in texts for at in range(len(text)))


def _comes_up(record: Record, ids: Ids) -> bool:
    """Whether the last of some ids was ever among the likeliest tokens after the others."""
    for step in record.steps:
        for parent in step.top_logprobs["parent"][step.top_logprobs["token"] == ids[-1]]:
            if (*record.prompt.start, *record.tree.tokens(parent), ids[-1])[-len(ids) :] == ids:
                return True
    return False


def _overrides(record: Record, output: Ids, vocab_size: int) -> dict[str, list[_Override]]:
    """Find, by rule, the steps along an output at which that rule kept the model from its first choice."""
    found: dict[str, list[_Override]] = {}
    keys = [record.root, *record.tree.keys_along(record.root, output[:-1])] if output else []
    for index, key in enumerate(keys):
        tokens = record.next_tokens(key) or []
        lowered = [token for token in tokens if token.rule and token.after < token.before]
        if not lowered or lowered[0].token == output[index]:
            continue
        wanted = lowered[0]
        chosen = next((token for token in tokens if token.token == output[index]), None)
        if wanted is not tokens[0] and (chosen is None or wanted.before < chosen.before):
            continue
        kept = sum(math.exp(min(token.before, token.after)) for token in tokens)
        # A token that is not on record has at most the probability of the sixth best, before and after the rules.
        allowed = sorted((token.after for token in tokens if token.after > -math.inf), reverse=True)
        unlisted = 0.0
        if len(allowed) >= TOP_LOGPROBS_KEPT:
            unlisted = min(
                1 - sum(math.exp(token.before) for token in tokens),
                1 - min(1.0, sum(map(math.exp, allowed))),
                vocab_size * math.exp(allowed[TOP_LOGPROBS_KEPT - 1]),
            )
        removed = max(0.0, 1 - kept - max(0.0, unlisted))
        assert wanted.rule is not None
        found.setdefault(wanted.rule, []).append(_Override(index + 1, removed, unlisted < 0.005, wanted))
    return found


def _telling(overrides: list[_Override]) -> _Override:
    """The first step at which a rule removed most of the probability, since later ones follow; else its strongest."""
    return next((each for each in overrides if each.removed > 0.5), max(overrides, key=lambda each: each.removed))


def _override_words(case: Case, name: str, overrides: list[_Override]) -> str:
    assert case.branch is not None
    shown = _telling(overrides)
    share = ("" if shown.is_exact else "at least ") + f"{shown.removed:.0%}"
    before = (*case.prompt.start, *case.output_ids[: shown.step - 1])
    wanted = case.vocabulary.label(shown.wanted.token, before)
    written = case.vocabulary.label(case.output_ids[shown.step - 1], before)
    words = (
        f"At step {shown.step}, {setting_words(case.branch.record, name)} removed {share} of the probability. The "
        f"model wanted “{wanted}”, at {probability(shown.wanted.before)}, and wrote “{written}”."
    )
    if len(overrides) > 1:
        words += f" The rule removed more than half at {len(overrides)} steps."
    return words


def _may_keep_from_ending(case: Case, holds_back_eos: bool, is_constraint: bool) -> bool:
    """Whether a text that ends without a setting would show that the setting is why it was cut off."""
    if is_constraint or Symptom.CUT_OFF not in case.symptoms:
        return False  # without its grammar the model writes something else altogether
    if holds_back_eos:
        return True
    return case.should_end and not (case.settings.do_sample and case.ends_when_longer)


def _rules_favour_the_loop(case: Case) -> bool:
    loop = loop_in(case.output)
    return case.output.raised_by(0 if loop is None else loop.start) > 0.01
