"""The five rules of proof, against brute force with `generate` and against sums that can be checked on paper."""

import itertools
import json
import math
import random

import pytest
import torch

import beamviz
from beamviz import Search
from beamviz.analysis.diagnose.case import Case
from beamviz.analysis.diagnose.checks.rules import decoding_method
from beamviz.experiments import Call
from beamviz.experiments.rates import Rates
from beamviz.search import RerunFailed
from beamviz.widget.view_model import ViewModel
from tests.support import stand_in, tiny
from tests.support.scripts import WORDS, captured, counting_model
from tests.support.seeds import more, seeds
from tests.support.stand_in import TOKENIZER, client_of, serving

pytestmark = pytest.mark.filterwarnings("ignore")
SOUND = {"num_beams": 1, "max_new_tokens": 8, "eos_token_id": None}


def causes(findings):
    return {finding.setting or finding.kind for finding in findings if finding.is_cause}


def banning(token, name):
    def processor(ids, scores):
        return scores.index_fill(1, torch.tensor([token]), -torch.inf)

    processor.__name__ = name
    return processor


def as_keywords(parts):
    """Join settings by their names. A processor goes by its own."""
    processors = [value for value in parts.values() if callable(value)]
    settings = {name: value for name, value in parts.items() if not callable(value)}
    return settings | ({"logits_processor": processors} if processors else {})


def rules_against(tokens):
    """Five rules, each of which keeps one of five tokens from being written."""
    a, b, c, d, e = tokens
    return {
        "suppress_tokens": [a],
        "bad_words_ids": [[b]],
        "sequence_bias": [[[c], -50.0]],
        "first_rule": banning(d, "first_rule"),
        "second_rule": banning(e, "second_rule"),
    }


@pytest.mark.parametrize("kind", ["gpt2", "llama", more("t5")])
@pytest.mark.parametrize("seed", seeds(3, 8))
def test_the_causes_are_exactly_the_planted_mistakes(kind, seed):
    rng, model = random.Random(seed), tiny.model(kind)
    prompt = rng.sample(range(3, tiny.VOCAB), 3)
    right = tiny.generated(model, prompt, **SOUND)[0][0]
    harmful = rules_against(rng.choices(right, k=5))
    harmless = rules_against(rng.sample(sorted(set(range(3, tiny.VOCAB)) - set(right)), 5))
    planted = set(rng.sample(sorted(harmful), 1 + seed % 3))
    parts = {name: (harmful if name in planted else harmless)[name] for name in harmful}

    def is_right_without(names):
        kept = {name: value for name, value in parts.items() if name not in names}
        return tiny.generated(model, prompt, **SOUND | as_keywords(kept))[0][0] == right

    subsets = (set(each) for size in range(6) for each in itertools.combinations(parts, size))
    enough = list(filter(is_right_without, subsets))
    assert [each for each in enough if not any(other < each for other in enough)] == [planted]

    search = Search(model, prompt, **SOUND | as_keywords(parts))
    wanted = search.record.vocabulary.text(right)
    findings = search.diagnose(lambda text: text == wanted)
    assert causes(findings) == planted
    assert tiny.generated(model, prompt, **SOUND | as_keywords(parts) | findings.fix.settings)[0][0] == right


def test_a_setting_that_the_call_needs_does_not_hide_two_mistakes():
    settings = {"suppress_tokens": [4], "bad_words_ids": [[4]], "sequence_bias": [[[5, 7], 12.0]]}
    [search] = captured([2], **settings)
    assert causes(search.diagnose("4 5 7")) == {"suppress_tokens", "bad_words_ids"}


def empty_at_times(share):
    """The sound model writes four of ten tokens, and then EOS. The bias makes that share of its samples empty."""

    def model(ids):
        logits = torch.zeros(len(ids), 11)
        logits[:, 0] = {1: -10.0, 5: 30.0}.get(ids.shape[1], -40.0)
        return logits

    return model, {"sequence_bias": [[[0], 10 + math.log(10 * share / (1 - share))]]}


@pytest.mark.parametrize("share", [0.3, 0.5, 0.7])
def test_a_fault_that_spoils_some_of_the_samples_is_found_by_its_rate(share):
    model, bias = empty_at_times(share)
    settings = {"do_sample": True, "num_beams": 1, "eos_token_id": 0, "num_return_sequences": 10, "top_p": 0.999}
    found = [causes(Search(model, [1], seed=seed, **settings, **bias).diagnose()) for seed in range(10)]
    assert found.count({"sequence_bias"}) >= 8
    assert all(each <= {"sequence_bias"} for each in found)


def test_a_change_that_does_nothing_seldom_passes_and_one_that_cures_30_percent_mostly_does():
    def share_cured(before, after):
        rng, cured = random.Random(0), 0
        for _ in range(2000):
            draws = [(rng.random() < before, rng.random() < after) for _ in range(64)]
            looks = (Rates(size, *map(sum, zip(*draws[:size], strict=True))) for size in (8, 16, 32, 64))
            cured += next((rates.is_cure for rates in looks if rates.is_cure or rates.is_hopeless), False)
        return cured / 2000

    assert max(share_cured(share, share) for share in (0.1, 0.3, 0.5, 0.9)) < 0.02
    assert share_cured(0.3, 0) > 0.99
    # Six failures that all fall on one side of eight and eight have a chance of 28 / 8008, and five one of 56 / 4368.
    assert (Rates(8, 6, 0).is_cure, Rates(8, 5, 0).is_cure) == (True, False)


@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 1.01}])
def test_nothing_is_blamed_if_the_call_cannot_be_repeated(settings):
    model, steering = counting_model(), [50.0]
    model.lm_head.register_forward_hook(lambda _, __, logits: logits + steering[0] * (torch.arange(12) == 3))
    runs = captured([1], model, **settings)
    steering[0] = 0.0
    findings = runs[0].diagnose()
    assert not any(finding.is_cause or finding.is_workaround for finding in findings)
    assert "cannot be repeated" in findings.summary
    assert "cannot be repeated" in runs.report(progress=False)


def test_three_rules_are_all_named_and_their_fix_can_be_pasted():
    names = [f"a_processor_with_a_very_long_name_number_{number}" for number in range(5)]
    processors = [banning(4 if number < 2 else 0, name) for number, name in enumerate(names)]
    runs = captured([2], logits_processor=processors, bad_words_ids=[[4]])
    findings = runs[0].diagnose("4 5")
    assert causes(findings) == {*names[:2], "bad_words_ids"}
    assert repr(findings).endswith(findings.fix.sentence)
    for text in (findings.fix.sentence, runs.report("4 5", progress=False).notes[-1]):
        pasted = text.partition("Pass ")[2].partition(". ")[0]
        keywords = eval(f"dict({pasted})", dict(zip(names, processors, strict=True)))
        assert keywords == {"bad_words_ids": None, "logits_processor": processors[2:]}
    [fix] = runs[0].why_not("3 4", fix=True).fixes
    assert f"A rerun with {pasted} returns it." == fix.sentence


def test_long_values_that_differ_only_at_their_ends_are_two_causes():
    model, start = counting_model(), [[10, 11, token % 9] for token in range(20)]
    with beamviz.capture(WORDS) as runs:
        for last in (4, 5):
            model.generate(torch.tensor([[2]]), max_new_tokens=16, bad_words_ids=[*start, [last]])
    assert [group.rows for group in runs.report(progress=False).groups] == [(0,), (1,)]


def test_mistakes_in_the_prompt_and_in_the_settings_add_up():
    model, ids = counting_model(), torch.tensor([[1, 2], [2, 0], [3, 0]])
    with beamviz.capture(WORDS) as runs:
        model.generate(ids, attention_mask=ids != 0, max_new_tokens=16, suppress_tokens=[4])
    report = runs.report(progress=False)
    assert report.causes == {"rule_pressure": [0, 1, 2], "right_padding": [1, 2]}
    assert report.notes[-1].endswith("suppress_tokens=None. With it, 3 of 3 rows pass.")
    padding, ban = runs[1].diagnose()[:2]
    assert [finding.fixed.results[0].tokens[:2] for finding in (padding, ban)] == [(3, 3), (1, 2)]


def test_a_limit_that_only_keeps_the_end_token_out_is_no_cause():
    inputs = TOKENIZER.apply_chat_template(
        [{"role": "user", "content": "你好 😀"}], add_generation_prompt=True, return_tensors="pt"
    )
    whole = stand_in.model().generate(**inputs, max_new_tokens=300)[0, inputs["input_ids"].shape[1] :]
    assert whole[-1] == stand_in.END
    with beamviz.capture(TOKENIZER) as runs:
        stand_in.model().generate(**inputs, max_new_tokens=len(whole) - 1)
    assert runs[0].results[0].finish_reason == "length"
    assert "cut_off" not in {*runs[0].diagnose().symptoms, *runs.report(progress=False).findings[0].symptoms}


def test_a_parser_that_raises_has_failed_and_a_rerun_that_still_fails_is_no_cause():
    words = ["<end>", "Q", "{", '"a": 1', " oops", "}", " Done."]

    def model(ids):
        return torch.nn.functional.one_hot((ids[:, -1] + 1) % 7, 7) * 20.0

    findings = Search(model, [1], words, num_beams=1, eos_token_id=0, max_new_tokens=4).diagnose(json.loads)
    assert (causes(findings), findings.symptoms) == (set(), ("unexpected", "cut_off"))
    [note] = [finding for finding in findings if finding.kind == "unexpected"]
    assert "JSONDecodeError: Expecting ',' delimiter" in note.sentence
    assert "That is at “oops" in note.sentence
    assert "JSONDecodeError" in captured().report(json.loads, progress=False)
    assert all(map(beamviz.analysis.expected.read_expected(json.loads), ["0", "[]", '"text"', "0.5"]))


def test_what_improved_is_told_where_nothing_meets_the_goal():
    findings = captured([2], suppress_tokens=[4])[0].diagnose("never written")
    assert causes(findings) == set()
    assert "With suppress_tokens=None it is no longer so that the text repeats itself, but" in findings.summary


def test_doing_without_a_constraint_is_a_workaround():
    [search] = captured([5], prefix_allowed_tokens_fn=lambda _, ids: [9 if len(ids) > 1 else 5])
    [finding] = [finding for finding in search.diagnose("6 7") if finding.setting]
    assert (finding.is_cause, finding.is_workaround, finding.fixed.results[0].tokens) == (False, True, (6, 7, 8, 9))


def test_the_fix_for_a_forks_own_ban_is_to_lift_it():
    fork = tiny.on_table().fork(ban="cat")
    [fix] = fork.why_not("a cat", complete=True, fix=True).fixes
    assert "fork_without(ban=' cat')" in fix.sentence
    assert fork.fork_without(ban=" cat").run().results[0].text.startswith("a cat")
    view_model = ViewModel(fork)
    view_model.apply_fix(fix)
    assert view_model.search.run().results[0].text.startswith("a cat")


def test_samples_that_are_cut_off_are_so_at_the_limit():
    def model(ids):
        return torch.tensor([[0.13, 0.87]]).log().expand(len(ids), 2)

    settings = {"do_sample": True, "num_beams": 1, "num_return_sequences": 100, "seed": 0}
    search = Search(model, [1], eos_token_id=0, min_new_tokens=1, max_new_tokens=10, **settings)
    assert [finding.step for finding in search.diagnose(rerun=False) if finding.kind == "cut_off"] == [10]
    assert search.diagnose(lambda text: True, rerun=False).symptoms == ()


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_advice_has_the_keywords_of_the_client_and_works_there(field):
    chat = [{"role": "user", "content": "你好 😀"}]
    with serving("llama.cpp") as served:
        create = client_of(served).chat.completions.create
        with beamviz.capture() as runs:
            create(model="tiny", messages=chat, temperature=0, **{field: 2})
        pasted = runs[0].diagnose()[0].sentence.partition("Pass ")[2].partition(",")[0]
        assert pasted.startswith(f"{field}=")
        assert (
            create(model="tiny", messages=chat, temperature=0, **eval(f"dict({pasted})")).choices[0].finish_reason
            == "stop"
        )
        typed = runs[0]._branch.backend.as_typed({"repetition_penalty": None, "stop_strings": None, "do_sample": False})
    assert typed == {"extra_body": {"repeat_penalty": 1.0}, "stop": None, "temperature": 0}


def test_many_harmless_settings_neither_crowd_out_the_limit_nor_stay_among_the_causes():
    harmless = [banning(0, f"harmless_{number}") for number in range(9)]
    [search] = captured([2], logits_processor=harmless, max_new_tokens=2)
    assert causes(search.diagnose("7 8")) == {"max_new_tokens"}

    def lowering(name):
        def processor(ids, scores):
            return scores - 30 * (torch.arange(12) == 4)

        processor.__name__ = name
        return processor

    [search] = captured([2], logits_processor=[*harmless, lowering("one"), lowering("two")])
    assert str(search.why_not("3 4")).startswith(("The causes are one and two: ", "The causes are two and one: "))


def test_draws_that_run_out_of_memory_are_a_trial_that_could_not_be_made():
    model, bias = empty_at_times(0.99)

    def small_model(ids):
        if len(ids) > 1:
            raise torch.OutOfMemoryError
        return model(ids)

    search = Search(small_model, [1], do_sample=True, num_beams=1, eos_token_id=0, seed=0, **bias)
    assert "No rerun was made with sequence_bias=None: The device ran out of memory" in search.diagnose().summary


def test_a_control_that_cannot_be_run_is_not_taken_for_one_that_passes(monkeypatch):
    plain = Search(tiny.model("gpt2"), [3, 4, 5], **SOUND).run().results[0]
    search = Search(tiny.model("gpt2"), [3, 4, 5], suppress_tokens=[plain.tokens[0]], **SOUND).run()
    original = Call._run

    async def run(call, changes, *, exact):
        if not changes:
            raise RerunFailed("The device ran out of memory.")
        return await original(call, changes, exact=exact)

    monkeypatch.setattr(Call, "_run", run)
    monkeypatch.setattr(Call, "was_extended", lambda call: False)
    findings = search.diagnose(expected=lambda text: text.split()[:1] == [str(plain.tokens[0])])
    assert causes(findings) == set()
    assert "the unchanged call could not be run again" in findings.summary
    assert "cannot be repeated" not in findings.summary


@pytest.mark.parametrize("settings", [{"num_beams": 3}, {"do_sample": True, "top_k": 0, "temperature": 1.0}])
def test_advice_lowers_num_return_sequences_where_generate_would_refuse_it(settings):
    model, prompt = tiny.model("gpt2"), [4, 5, 6]
    search = Search(model, prompt, **SOUND | settings, num_return_sequences=2).run()
    case = Case.of(search._branch)
    for plainer in decoding_method(case):
        keywords = eval(f"dict({plainer.advice.removeprefix('Pass ').rstrip('.')})")
        call = SOUND | settings | {"num_return_sequences": 2} | keywords
        assert len(model.generate(torch.tensor([prompt]), **call)) == 1


@pytest.mark.parametrize(("least", "is_cause"), [(20, True), (4, False)])
def test_a_least_length_that_only_makes_the_model_repeat_itself_is_a_cause(least, is_cause):
    table = torch.zeros(6, 6)
    table[[0, 2, 3, 3, 4, 5, 5], [2, 3, 1, 4, 5, 1, 2]] = torch.tensor([1, 1, 0.99, 0.01, 1, 0.6, 0.4])
    settings = {"num_beams": 1, "eos_token_id": 1, "max_new_tokens": 40, "min_new_tokens": least}
    findings = Search(lambda ids: table.log()[ids[:, -1]], [0], **settings).diagnose()
    assert causes(findings) == ({"min_new_tokens"} if is_cause else set())


def drifting(model):
    """Give a model a hook that favours the token in a list, so that it can change without being seen to."""
    favoured = [9]

    def hook(module, inputs, logits):
        return logits.index_fill(-1, torch.tensor(favoured), 50.0)

    model.lm_head.register_forward_hook(hook)
    return favoured


def test_a_mistake_is_not_blamed_for_a_text_that_changes_by_itself():
    model = tiny.build("gpt2")
    favoured, bos = drifting(model), model.config.bos_token_id
    search = Search(model, [bos, bos, 5, 6], num_beams=1, max_new_tokens=2, eos_token_id=None).run()
    favoured[0] = 8
    findings = search.diagnose()
    assert [each.is_cause for each in findings if each.kind == "double_bos"] == [False]


def test_the_model_is_not_blamed_for_a_text_that_an_unchanged_rerun_returns():
    model = tiny.build("gpt2")
    favoured = drifting(model)
    search = Search(model, [5, 6], num_beams=1, max_new_tokens=1, suppress_tokens=[3]).run()
    assert search.why_not([8], complete=True).verdict == "model_error"
    favoured[0] = 8
    assert search.why_not([8], complete=True).verdict == "undecided"


def test_a_cause_that_explains_no_symptom_does_not_end_the_search():
    table = torch.tensor([[0.1, 0.8, 0.1], [0.7, 0.1, 0.2], [0.4, 0.3, 0.3]]).log()
    settings = {"num_beams": 1, "max_new_tokens": 40, "eos_token_id": 2, "temperature": 0.7}
    findings = Search(lambda ids: table[ids[:, -1]], "a", list("ab."), **settings).diagnose()
    assert causes(findings) == {"temperature"}
    assert [each.kind for each in findings if each.is_workaround] == ["loop"]


def test_a_few_repeats_after_a_forbidden_end_are_enough():
    table = torch.tensor([[0, 0, 1], [1, 0, 0], [0, 0.99, 0.01]]).log()
    search = Search(
        lambda ids: table[ids[:, -1]], [0], num_beams=1, eos_token_id=1, max_new_tokens=20, min_new_tokens=8
    )
    assert causes(search.diagnose()) == {"min_new_tokens"}


def test_a_report_names_the_notes_of_a_row_that_passed():
    runs = captured([3], suppress_tokens=[4], max_new_tokens=2)
    report = runs.report(progress=False)
    assert report.ok
    assert "which passed (rule_pressure)" in str(report)
    assert "which passed" not in str(runs.report(ignore="rule_pressure", progress=False))
