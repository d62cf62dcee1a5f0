"""Put a diagnosis into words: each cause with its advice and its rerun, each note, and what was tried."""

from collections.abc import Sequence, Set
from dataclasses import replace

from beamviz.analysis.diagnose.case import Case
from beamviz.analysis.diagnose.checks.ranking import list_fault
from beamviz.analysis.diagnose.findings import Conclusion, Diagnosis
from beamviz.analysis.diagnose.kinds import Symptom
from beamviz.analysis.diagnose.suspect import Stage, Suspect
from beamviz.analysis.diagnose.symptoms import OF_THE_LIST
from beamviz.answers.difference import NO_EFFECT, NOT_TRIED, Difference, described, listed
from beamviz.backends.inspector import EVAL_MODE, FLOAT32, NO_ADAPTER, OWN_TOKENIZER
from beamviz.experiments.changes import combined_settings
from beamviz.search.phrases import setting_words
from beamviz.text.code import as_keywords
from beamviz.text.words import quote, without_folders

#: Each symptom as a fact about the output, and as what a cause does.
_SYMPTOMS = {
    Symptom.NAN: ("the scores hold NaN", "turns the scores into NaN"),
    Symptom.SPECIAL_TOKENS: ("the output holds only special or unknown tokens", "leaves only special tokens"),
    Symptom.EMPTY: ("the output is empty", "makes the output empty"),
    Symptom.FILLER: ("some of the returned rows are filler", "leaves filler rows in the list"),
    Symptom.MASKED: ("some results got through a mask", "lets results through a mask"),
    Symptom.NOT_A_CHOICE: ("some results are not among the choices", "gives results that are not among the choices"),
    Symptom.REPEATS: ("the list has one text several times", "puts one text in the list several times"),
    Symptom.GIBBERISH: ("the model itself finds its text very unlikely", "turns the text into gibberish"),
    Symptom.PAST_THE_END: ("the text goes on after the model ended its turn", "lets the text go on after its end"),
    Symptom.IDENTICAL_SAMPLES: ("the samples are all the same", "makes the samples all the same"),
    Symptom.LOOP: ("the text repeats itself", "makes the text repeat itself"),
    Symptom.ENDED_EARLY: ("a rule made the text end early", "ends the text early"),
    Symptom.UNEXPECTED: ("the output is not what you expected", "keeps the output from being what you expected"),
    Symptom.CUT_OFF: ("the text is cut off", "keeps the text from ending"),
}
_VARIANTS = {
    FLOAT32: "float32",
    EVAL_MODE: "eval mode",
    NO_ADAPTER: "the adapter switched off",
    OWN_TOKENIZER: "the model's own tokenizer",
}
_LONGEST_QUOTE = 200
_UNREPEATABLE = (
    "The call cannot be repeated: run again unchanged, it does not fail in this way, so nothing can be blamed. "
    "Something that it depends on may have changed, such as a variable that a hook reads."
)


def worst_first(symptoms: Set[Symptom]) -> tuple[Symptom, ...]:
    return tuple(symptom for symptom in Symptom if symptom in symptoms)


def symptom_sentence(case: Case, symptom: Symptom) -> str:
    """State a symptom. If `expected` raised an error, give that too, with the place in the output that it names."""
    fact = _SYMPTOMS[symptom][0]
    sentence, text = f"{fact[0].upper()}{fact[1:]}.", case.output_text
    error = case.expected.error(text) if symptom is Symptom.UNEXPECTED and case.expected else None
    if error is None:
        return list_fault(case, symptom) or sentence
    sentence += f" expected raised {type(error).__name__}: {without_folders(str(error)):.300}".rstrip(".: ") + "."
    if isinstance(position := getattr(error, "pos", None), int):
        sentence += f" That is at {quote(text[position:], 30) if text[position:] else 'the end of the output'}."
    return sentence


def finding_sentence(case: Case, conclusion: Conclusion, *, is_whole_fix: bool = True) -> str:
    """A note gives its evidence. A cause also says what to change and, if that is the whole fix, what a rerun wrote."""
    suspect, rerun = conclusion.suspect, conclusion.rerun
    if suspect.differences:
        suspect = replace(suspect, evidence=described(suspect.differences))
    if conclusion.is_workaround:
        assert rerun is not None
        hiding = "This workaround hides the fault, and does not tell where it comes from:"
        return " ".join(filter(None, [suspect.evidence, hiding, suspect.advice, _rerun(case, rerun)]))
    if not conclusion.is_cause:
        return " ".join(filter(None, [suspect.evidence, _why_no_cause(case, conclusion)]))
    sentences = [suspect.evidence, suspect.advice]
    if suspect.subject and conclusion.removed:
        sentences.insert(0, f"{suspect.subject} {_SYMPTOMS[worst_first(conclusion.removed)[0]][1]}.")
    if rerun is not None and is_whole_fix:
        sentences.append(
            _rerun(case, rerun, "With that undone, a rerun" if suspect.differences else "A rerun with that")
        )
    if (rates := conclusion.rates) is not None:
        change = "the change" if is_whole_fix else "the complete fix"
        sentences.append(
            f"Of {rates.draws} new samples, {rates.before} fail under your settings, and {rates.after} with {change}."
        )
    return " ".join(filter(None, sentences))


def fix_advice(parts: Sequence[tuple[Case, Suspect]]) -> str:
    """Join the advice for several causes, each with its case. All their keywords make one list that can be pasted."""
    sentences, changes = [], []
    for case, suspect in parts:
        if suspect.change is not None and suspect.advice.startswith(case.advise(suspect.settings).rstrip(".")):
            changes.append(suspect.change)
            with_keywords = case
        else:
            sentences.append(suspect.advice)
    if changes:
        sentences.append(with_keywords.advise(combined_settings(with_keywords.settings, changes)))
    return " ".join(dict.fromkeys(sentences))


def fix_sentence(diagnosis: Diagnosis) -> str:
    """Give the complete change, and what a rerun with it wrote."""
    assert diagnosis.fixed is not None
    case = diagnosis.case
    advice = fix_advice([(case, cause.suspect) for cause in diagnosis.causes])
    is_all_rerun = all(cause.rerun is not None for cause in diagnosis.causes)
    opening = "A rerun with that" if is_all_rerun else "A rerun with as much of that as beamviz can do"
    return f"The complete fix: {advice} {_rerun(case, diagnosis.fixed, opening)}"


def summary(diagnosis: Diagnosis) -> str:
    """Say plainly if no cause was found, and what was tried. It is empty where the findings say it all."""
    case, sentences = diagnosis.case, []
    symptoms = worst_first(case.symptoms)
    if not diagnosis.causes and (symptoms or diagnosis.conclusions):
        if not case.may_run:
            return "No rerun was made, so no cause was looked for."
        sentences.append("No cause was found.")
        if symptoms and symptoms != (Symptom.CUT_OFF,) and case.expected is None and not diagnosis.is_unrepeatable:
            sentences.append("If you know what it should have written, why_not(text) tells where that text was lost.")
    sentences.append(what_remains(diagnosis))
    if diagnosis.tried:
        changes = [_change(case, suspect) for suspects in diagnosis.tried for suspect in suspects]
        together = ", alone and together" if any(len(suspects) > 1 for suspects in diagnosis.tried) else ""
        sentences.append(f"Reruns were made with {_listed(changes)}{together}.")
    by_reason: dict[str, list[str]] = {}
    for suspect, reason in diagnosis.not_tried.items():
        by_reason.setdefault(reason.rstrip("."), []).append(_change(case, suspect))
    sentences += [f"No rerun was made with {_listed(changes)}: {reason}." for reason, changes in by_reason.items()]
    return " ".join(filter(None, sentences))


def what_remains(diagnosis: Diagnosis) -> str:
    """Say why nothing could be blamed, or what the best rerun improved and what it left."""
    if diagnosis.is_unrepeatable:
        return _UNREPEATABLE
    if diagnosis.improved is None:
        return ""
    suspects, rerun = diagnosis.improved
    before = diagnosis.fixed or diagnosis.case
    gone, left = (
        " and ".join(_SYMPTOMS[symptom][0] for symptom in worst_first(symptoms - {Symptom.CUT_OFF}))
        for symptoms in (before.symptoms - rerun.symptoms, rerun.symptoms)
    )
    changes = " and ".join(_change(before, suspect) for suspect in suspects)
    return f"With {changes} it is no longer so that {gone}, but {left}." if gone and left else ""


def other_differences(differences: Sequence[Difference]) -> str:
    """Give a line to the differences from a reference that changed nothing, and one to those that were not tried."""
    sentences = []
    if idle := [each for each in differences if each.effect == NO_EFFECT]:
        sentences.append(f"These differences change nothing here: {listed(idle)}.")
    if untried := [each for each in differences if each.effect == NOT_TRIED]:
        sentences.append(f"These differences were not tried: {listed(untried)}, against {untried[0].source}.")
    return " ".join(sentences)


def sampling_note(case: Case) -> str:
    """An output that varies from call to call is a common complaint, and one call cannot show it as a symptom."""
    if case.branch is None or not case.settings.do_sample:
        return ""
    setting = setting_words(case.branch.record, "do_sample")
    return f"With {setting}, each run of this call may write another text."


def no_findings(case: Case) -> str:
    """A fluent text that is wrong has no symptom, so an empty list is no clean bill of health."""
    if case.expected is not None:
        return "No findings."
    return "No findings. If the text is fluent but wrong, give the text that it should contain as expected."


def _change(case: Case, suspect: Suspect) -> str:
    if suspect.parts and not suspect.settings:
        return f"the reference's {suspect.setting or suspect.kind}"
    if suspect.variant is not None:
        return _VARIANTS[suspect.variant]
    if suspect.settings:
        return as_keywords(case.backend.as_typed(suspect.settings))
    return "the row alone" if suspect.kind == "rounding" else f"the prompt corrected for {suspect.kind}"


def _listed(items: list[str]) -> str:
    *others, last = dict.fromkeys(items)
    return f"{'; '.join(others)}; and {last}" if others else last


def _rerun(case: Case, rerun: Case, opening: str = "A rerun with that") -> str:
    if not rerun.outputs:
        return f"{opening} returns nothing."
    if case.symptoms & OF_THE_LIST and rerun.settings.is_ranked_list and not rerun.symptoms & OF_THE_LIST:
        first = quote(rerun.outputs[0].text)
        return f"{opening} returns {len(rerun.outputs)} sound results, the first of which is {first}."
    if rerun.output_ids == case.output_ids and len({output.tokens for output in rerun.outputs}) == 1:
        return f"{opening} writes the same text."
    text = rerun.output_text
    if len(text) > _LONGEST_QUOTE and rerun.output_ids[: len(case.output_ids)] == case.output_ids:
        text = "…" + text[-150:]  # its beginning is known
    words = f"{opening} writes {quote(text, _LONGEST_QUOTE)}"
    if Symptom.IDENTICAL_SAMPLES in case.symptoms - rerun.symptoms:
        words += f", among {len({output.tokens for output in rerun.outputs})} different texts"
    if Symptom.UNEXPECTED in rerun.symptoms:
        words += ", which is still not what you expected"
    elif Symptom.CUT_OFF in rerun.symptoms and case.should_end:
        words += ", and reaches the limit"
    return f"{words}."


def _why_no_cause(case: Case, conclusion: Conclusion) -> str:
    """Say what the rerun for a note showed, without repeating the change as if it were advice."""
    rerun, stage = conclusion.rerun, conclusion.suspect.stage
    if rerun is None or stage is Stage.WORKAROUND:
        return ""
    if stage is Stage.LIMIT:
        how = "does not end either" if Symptom.CUT_OFF in rerun.symptoms else "ends, and is no better"
        if Symptom.LOOP in rerun.symptoms:
            how = "falls into a loop"
        return f"With room for {case.longer_limit} tokens it {how}."
    if rerun.output_text.strip() == case.output_text.strip():
        return "That makes no difference to this output."
    if conclusion.suspect.differences:
        return _rerun(case, rerun, "That changes the text: without that difference, the call")
    is_still_wrong = case.symptoms - {Symptom.CUT_OFF} and rerun.symptoms - {Symptom.CUT_OFF}
    return "Changing that does not put the output right." if is_still_wrong else ""
