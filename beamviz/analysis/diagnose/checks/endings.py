"""Checks of how a text ended: past its own end, before it, at the limit or in a loop; and of what was returned."""

import math
import re
from collections.abc import Iterator

from beamviz.analysis.diagnose.case import Case
from beamviz.analysis.diagnose.kinds import Symptom
from beamviz.analysis.diagnose.suspect import Proof, Stage, Suspect
from beamviz.analysis.diagnose.symptoms import loop_in, repeated_share
from beamviz.search.phrases import MORE_CONTEXT, ORIGINS, full_context_words, setting_words
from beamviz.text.numbers import probability
from beamviz.text.words import count, quote

_SURE_TO_GO_ON = math.log(1e-6)  # the chance of ending; a model that could well have ended gives far more
_STOP_TOKENS = 4  # at the end of a text, at any of which a stop string may have begun
#: What decoding may change without harm: white space, and the bytes of an incomplete character.
_NO_CHARACTERS = re.compile(r"\s|\ufffd|‹[0-9A-F ]+›")


def ignored_eos(case: Case) -> Iterator[Suspect]:
    """The model ended its turn with a token that does not stop the search."""
    output, index = next(
        ((output, index) for output in case.outputs if (index := case.measured.ignored_end(output)) is not None),
        (None, None),
    )
    if output is None or index is None:
        return
    token = output.tokens[index]
    eos = [*case.settings.eos, token]
    yield Suspect(
        "ignored_eos",
        f"The model ended its turn with {quote(case.vocabulary.name(token))} at step {index + 1}, but that token is "
        "not in eos_token_id, so the text went on.",
        f"Pass eos_token_id={eos}.",
        {"eos_token_id": eos},
        step=index + 1,
        setting="eos_token_id",
        proof=Proof.MEASURED,
        explains={Symptom.PAST_THE_END, Symptom.CUT_OFF, Symptom.LOOP},
    )


def stopped_midway(case: Case) -> Iterator[Suspect]:
    """A stop string or a stopping criterion ended the text where the model was sure to go on."""
    reason, tokens = case.output.finish_reason, case.output_ids
    if reason not in ("stop_string", "stopping_criteria") or not (
        case.may_run and case.inspector and case.settings.eos
    ):
        return
    assert case.branch is not None
    if not case.should_end or len(tokens) >= case.branch.plan.max_steps:
        return  # a base model does not end by itself, which is what a stop string is for
    chance = max(case.end_chances(case.prompt, [*tokens, case.settings.eos[0]])[-_STOP_TOKENS - 1 :])
    if chance < _SURE_TO_GO_ON:
        setting = "stop_strings" if reason == "stop_string" else "stopping_criteria"
        evidence = (
            f"{setting_words(case.branch.record, setting)} ended the text after {count(len(tokens), 'token')}, where "
            f"the model was sure to go on: it gives its EOS token {probability(chance)} there."
        )
        yield Suspect(
            "stopped_midway", evidence, step=len(tokens), setting=setting, proof=Proof.NONE, stage=Stage.SETTING
        )


def pipeline_output(case: Case) -> Iterator[Suspect]:
    """A pipeline gave its caller another text than the model wrote."""
    returned = case.prompt.captured and case.prompt.captured.returned
    if not returned or case.branch is None or case.branch.record.changed_at is not None:
        return
    written = case.branch.record.best_result()
    if written is None or _NO_CHARACTERS.sub("", returned) == _NO_CHARACTERS.sub("", written.text):
        return
    evidence = f"The pipeline returned {quote(returned)}, and the model wrote {quote(written.text)}."
    advice = "Check how the pipeline decodes its output."
    if _NO_CHARACTERS.sub("", returned).endswith(_NO_CHARACTERS.sub("", written.text)):
        evidence = f"The pipeline returned the prompt before the model's text: {quote(returned)}."
        advice = "Give the pipeline return_full_text=False."
    does_harm = case.expected is not None and case.expected(written.text) and not case.expected(returned)
    proof = Proof.MEASURED if does_harm else Proof.NONE
    yield Suspect("pipeline_output", evidence, advice, proof=proof, stage=Stage.SETTING, explains={Symptom.UNEXPECTED})


def cut_off(case: Case) -> Iterator[Suspect]:
    """The limit ended the text. It is the cause only if the text ends by itself under a higher one."""
    if Symptom.CUT_OFF not in case.symptoms or Symptom.LOOP in case.symptoms:
        return
    name = case.settings.limit
    limit = case.settings[name]
    cut = case.measured.counts[Symptom.CUT_OFF]
    noun = "results" if case.settings.is_ranked_list else "samples"
    what = "the text off" if cut == len(case.outputs) else f"off {cut} of the {len(case.outputs)} {noun}"
    evidence = f"{name}={limit.value}, {ORIGINS[limit.origin]}, cut {what}"
    evidence += f" after {count(len(case.output_ids), 'token')}." if name == "max_length" else "."
    if case.branch is None:
        yield Suspect("cut_off", evidence, setting=name, proof=Proof.NONE)
        return
    served = case.branch.session.served_prompt() if case.may_run else None
    if served is not None and served.is_filled_by(len(case.output_ids)):
        evidence = full_context_words(served.context)
        yield Suspect(
            "cut_off", evidence, MORE_CONTEXT, proof=Proof.MEASURED, explains={Symptom.CUT_OFF, Symptom.UNEXPECTED}
        )
        return
    if case.longer_limit <= case.branch.plan.max_steps:
        yield Suspect("cut_off", f"{evidence} The model's context is full.", setting=name, proof=Proof.NONE)
        return
    cannot_be_shown = case.may_run and not case.should_end and (case.settings.do_sample or _ends_by_chance(case))
    yield Suspect(
        "cut_off",
        evidence,
        f"{case.advise(case.higher_limit.settings).rstrip('.')}, or more.",
        case.higher_limit.settings,
        step=case.branch.plan.max_steps,
        setting=name,
        stage=Stage.LIMIT,
        explains={Symptom.UNEXPECTED, Symptom.NOT_A_CHOICE} | (set() if cannot_be_shown else {Symptom.CUT_OFF}),
    )


def _ends_by_chance(case: Case) -> bool:
    """Whether a base model, asked for so many tokens, later happens on an EOS that it finds less likely than not."""
    is_chosen_limit = case.settings[case.settings.limit].origin == "caller"
    if not is_chosen_limit or case.backend.special_ids is None or case.longer is None or not case.ends_when_longer:
        return False
    ending = case.longer.output
    return ending.finish_reason == "eos" and ending.log_probs[-1] < math.log(0.5)


def loop(case: Case) -> Iterator[Suspect]:
    """The text repeats itself. If nothing explains that, a guard against repetition is a workaround."""
    if Symptom.LOOP not in case.symptoms:
        return
    found = loop_in(case.output)
    if found is None:
        step, size = None, 4
        evidence = (
            f"The text keeps repeating itself: {repeated_share(case.output_ids):.0%} of its second half is not new."
        )
    else:
        step, size = found.start + found.period + 1, min(max(3, found.period // 2), 8)
        repeated = case.vocabulary.spell(case.output_ids[found.start : found.start + found.period], start=False)
        evidence = f"The text repeats {quote(repeated, 60)} {found.rounds} times"
        evidence += f", and never leaves that loop from step {step} on." if case.output.was_cut_off else "."
    guards: dict[str, float] = {"no_repeat_ngram_size": size, "repetition_penalty": 1.2}
    if case.backend.capabilities.top_logprobs is not None:  # these are the guards that servers have
        guards = {"frequency_penalty": 0.5, "repetition_penalty": 1.2}
    for name, value in guards.items():
        yield Suspect(
            "loop",
            evidence,
            case.advise({name: value}),
            {name: value},
            step=step,
            # A text that ended by itself may have been asked to repeat.
            proof=Proof.REMOVES_SYMPTOM if case.output.was_cut_off else Proof.NONE,
            stage=Stage.WORKAROUND,
            explains={Symptom.LOOP},
            # A model that was trained to end, and that still does not, has a deeper fault than its loop.
            must_end=case.example is not None,
        )
