"""Diagnosis by experiment, on tables and tiny models: each cause is found where it is planted, and nowhere else."""

import copy
import re

import pytest
import torch
import transformers as tf

import beamviz
from beamviz import Search
from beamviz.analysis.diagnose import investigate
from tests.support import tiny
from tests.support.models import adapted
from tests.support.tiny import on_table

pytestmark = pytest.mark.filterwarnings("ignore::beamviz.NoticeWarning")


def finding(search, kind, **options):
    return next((each for each in search.diagnose(**options) if each.kind == kind), None)


def first_cause(search, kind, **options):
    """The kind leads, and is gone from the fixed search."""
    found = search.diagnose(**options)[0]
    assert (found.kind, found.is_cause) == (kind, True), found
    assert kind not in [each.kind for each in found.fixed.diagnose(**options) if each.is_cause]
    return found


def assert_no_advice(findings):
    for each in findings:
        assert (each.is_cause, each.fixed) == (False, None)
        assert not re.search(r"\b(Pass|Use|Load|Set|Call) ", each.sentence), each


def counting(ids):
    """Writes 1 2 3, and then 4 5 6 for ever."""
    return -(torch.arange(9.0) - torch.where(ids[:, -1:] == 6, 4, ids[:, -1:] + 1)).abs() * 3


def reciting(ids):
    """Writes 1 to 9 and then EOS, which is 0. It is nearly sure of each."""
    return torch.nn.functional.one_hot((ids[:, -1] + 1) % 10, 40) * 12.0 + torch.arange(1, 41) / 99


def test_a_sound_call_has_no_findings_and_keeps_its_cursor_and_branches():
    search = on_table(repetition_penalty=1.1, bad_words_ids=[[3, 4]])
    assert repr(search.diagnose()).startswith("No findings. If the text is fluent but wrong")
    cut = on_table(max_new_tokens=2)
    (found,) = cut.diagnose()
    assert (search.position, cut.position, len(cut.branches)) == (0, 0, 1)
    assert found.fixed is found.fixed is cut.branches[1]


def test_a_limit_is_a_cause_only_if_the_longer_rerun_ends():
    found = first_cause(on_table(max_new_tokens=2), "cut_off")
    assert "max_new_tokens=2, which you set, cut the text off" in found.sentence
    assert "A rerun with that writes “a cat </s>”" in found.sentence
    assert (found.step, found.setting, found.symptoms) == (2, "max_new_tokens", ("cut_off",))
    endless = Search(counting, [0], num_beams=1, max_new_tokens=5).diagnose()
    assert [each.kind for each in endless] == ["cut_off"]
    assert_no_advice(endless)
    assert repr(endless).startswith("No cause was found. Reruns were made with max_new_tokens=69.")


def test_a_limit_is_named_with_its_origin():
    model = tiny.build("gpt2")
    model.generation_config.max_length = 5
    assert "max_length=5, inherited from the model" in finding(Search(model, [4], min_length=5), "cut_off").sentence


def test_a_loop_that_no_setting_starts_has_only_a_workaround():
    [found] = Search(counting, [0], num_beams=1, max_new_tokens=18).diagnose()
    assert (found.kind, found.is_cause, found.is_workaround) == ("loop", False, True)
    assert "“4 5 6” 5 times, and never leaves that loop from step 7 on" in found.sentence.replace("·", "")
    assert_no_advice(found.fixed.diagnose())  # in particular, no advice to undo the fix


def test_a_loop_has_no_workaround_where_a_model_that_was_trained_to_end_never_does():
    findings = Search(counting, [0], num_beams=1, max_new_tokens=18).diagnose(example="0 1 2 3")
    assert [finding.is_workaround for finding in findings if finding.kind == "loop"] == [False]


def test_a_refrain_that_ends_is_no_loop():
    verse = [1, 2, 3, 4] * 5 + [0]

    def singing(ids):
        return torch.nn.functional.one_hot(torch.tensor([verse[ids.shape[1] - 1]] * len(ids)), 9) * 9.0

    assert Search(singing, [5], num_beams=1, eos_token_id=0, max_new_tokens=30).diagnose() == []
    cut_inside = Search(singing, [5], num_beams=1, eos_token_id=0, max_new_tokens=16).diagnose()
    assert [each.kind for each in cut_inside] == ["cut_off"]


def halting(ids, scores):
    return torch.ones(len(ids), dtype=torch.bool)


def sticking(ids, scores):
    return scores.scatter(1, ids[:, -1:], 50.0)


@pytest.mark.parametrize(
    ("planted", "symptom"),
    [
        ({"min_new_tokens": 24}, "cut_off"),
        ({"suppress_tokens": [0]}, "cut_off"),
        ({"sequence_bias": [[[7], 30.0]]}, "loop"),
        ({"forced_bos_token_id": 0}, "empty"),
        ({"logits_processor": [sticking]}, "loop"),
        ({"exponential_decay_length_penalty": (1, 9.0)}, "ended_early"),
        ({"temperature": 9.0, "do_sample": True, "top_k": 0, "seed": 2}, "gibberish"),
        ({"stopping_criteria": [halting]}, "unexpected"),
    ],
)
def test_a_guilty_setting_is_found_among_innocent_ones(planted, symptom):
    innocent = {"bad_words_ids": [[33]], "no_repeat_ngram_size": 30, "eos_token_id": 0, "max_new_tokens": 24}
    search = Search(reciting, [1], num_beams=1, **innocent | planted)
    found = search.diagnose("8 9" if symptom == "unexpected" else None)[0]
    assert found.is_cause
    assert found.setting == {"logits_processor": "sticking"}.get(name := next(iter(planted)), name)
    assert symptom in found.symptoms
    assert found.sentence.startswith(found.setting)
    assert found.fixed.results[0].tokens == (*range(2, 10), 0)


def test_a_forced_loop_is_blamed_even_if_the_model_loops_later_by_itself():
    found = Search(counting, [0], num_beams=1, max_new_tokens=18, sequence_bias=[[[8], 50.0]]).diagnose()[0]
    assert (found.setting, found.is_cause, found.symptoms) == ("sequence_bias", True, ("loop",))


@pytest.mark.parametrize("chosen", [{}, {"do_sample": False}])
def test_a_temperature_without_sampling_is_a_cause_unless_greedy_decoding_was_chosen(chosen):
    (found,) = on_table(temperature=0.7, **chosen).diagnose()
    assert (found.kind, found.setting, found.is_cause) == ("idle_rule", "temperature", not chosen)
    assert on_table(temperature=0.7, max_new_tokens=2, **chosen).diagnose()[0].kind == "cut_off"


def test_the_summary_says_that_a_call_samples():
    assert "do_sample=True (which you set)" in repr(on_table(num_beams=1, do_sample=True, seed=0).diagnose())


def test_two_settings_that_each_do_the_harm():
    settings = {"suppress_tokens": [5], "bad_words_ids": [[5]], "repetition_penalty": 1.01, "eos_token_id": 0}
    findings = Search(reciting, [1], num_beams=1, **settings).diagnose("4 5")
    assert {each.setting for each in findings if each.is_cause} == {"suppress_tokens", "bad_words_ids"}
    assert findings.fix.settings == {"suppress_tokens": None, "bad_words_ids": None}


def test_the_budget_is_kept_and_reported(monkeypatch):
    monkeypatch.setattr(investigate, "MOST_EXPERIMENTS", 1)
    findings = Search(reciting, [1], num_beams=1, suppress_tokens=[30], bad_words_ids=[[31]]).diagnose("39")
    assert_no_advice(findings)
    assert "the budget of 1 reruns was spent" in findings.summary


def test_identical_samples_name_the_inherited_setting():
    model = tiny.build("llama")
    model.generation_config.update(do_sample=True, top_k=1)
    settings = {"num_beams": 1, "num_return_sequences": 3, "max_new_tokens": 8, "seed": 0}
    found = first_cause(Search(model, [4, 5], **settings), "setting")
    assert found.sentence.startswith("top_k=1 (inherited from the model's generation_config) makes the samples all the")
    sure = Search(reciting, [1], eos_token_id=0, do_sample=True, temperature=0.5, **settings | {"max_new_tokens": 12})
    assert sure.diagnose() == []


@pytest.mark.parametrize("seed", range(6))
def test_an_unlucky_draw_convicts_no_harmless_setting(seed):
    search = on_table(num_beams=1, do_sample=True, seed=seed, top_p=0.999, repetition_penalty=1.01)
    assert {each.setting for each in search.diagnose("the dog") if each.is_cause} <= {"do_sample"}


@pytest.mark.parametrize("expected", ["a cat", re.compile(r"^a c"), lambda text: "cat" in text])
def test_expected_takes_a_text_a_pattern_or_a_function(expected):
    assert on_table().diagnose(expected) == []
    assert on_table(bad_words_ids=[[5]]).diagnose(expected)[0].setting == "bad_words_ids"


@pytest.mark.parametrize("bad", [{"expected": ""}, {"expected": 3}, {"expected": lambda text: "no"}, {"example": 3}])
def test_bad_arguments(bad):
    with pytest.raises((ValueError, TypeError), match=next(iter(bad))):
        on_table().diagnose(**bad)


def test_it_says_plainly_when_no_cause_is_found():
    findings = on_table(repetition_penalty=1.01).diagnose("bird")
    assert [each.kind for each in findings] == list(findings.symptoms) == ["unexpected"]
    assert repr(findings).startswith("No cause was found. Reruns were made with ")
    assert "repetition_penalty=None" in findings.summary


@pytest.mark.parametrize("width", [1, 2])
def test_rule_pressure_is_a_note_until_it_is_shown_to_harm(width):
    search = on_table(num_beams=width, bad_words_ids=[[2]])
    (note,) = search.diagnose()
    assert "removed 60% of the probability. The model wanted “·the”, at 60%, and wrote “·a”" in note.sentence
    assert_no_advice([note])
    assert finding(on_table(num_beams=width, bad_words_ids=[[3]]), "rule_pressure") is None
    greedy = on_table(num_beams=1, bad_words_ids=[[2]])
    assert first_cause(greedy, "rule_pressure", expected="the dog").step == 1


@pytest.mark.parametrize(("kind", "ids"), [("gpt2", [0, 0, 4, 5]), ("t5", [4, 5, 0, 0])])
def test_unmasked_padding(kind, ids):
    def search(prompt):
        return Search(tiny.model(kind), prompt, pad_token_id=0, max_new_tokens=6)

    unmasked = search({"input_ids": ids, "attention_mask": [1] * 4}).run()
    hidden = search({"input_ids": ids, "attention_mask": [int(token > 0) for token in ids]}).run()
    assert finding(unmasked, "unmasked_padding").is_cause == (unmasked.results[0].text != hidden.results[0].text)
    tiny.assert_same(finding(unmasked, "unmasked_padding", rerun=False).fixed.run().results, tiny.pairs(hidden))
    assert finding(hidden, "unmasked_padding") is None
    bare = search(ids).run()  # for a decoder-only model, generate makes a mask
    assert (finding(bare, "unmasked_padding") is None) == (kind == "gpt2")


def test_double_bos():
    search = Search(tiny.model("llama"), [1, 1, 5], bos_token_id=1, max_new_tokens=6)
    assert first_cause(search, "double_bos").fixed.record.prompt.start == (1, 5)


def test_stateful_processor():
    class NoRepeats:
        def __init__(self):
            self.seen = None

        def __call__(self, ids, scores):
            self.seen = ids[:, -1:] if self.seen is None else torch.cat([self.seen, ids[:, -1:]], 1)
            return scores.scatter(1, self.seen, -9.0)

    def search(width):
        return Search(tiny.model("gpt2"), [4], num_beams=width, max_new_tokens=8, logits_processor=[NoRepeats()])

    first_cause(search(4), "stateful_processor")
    assert finding(search(1), "stateful_processor") is None


@pytest.mark.more
def test_rounding_is_a_cause_only_where_float32_removes_a_symptom():
    model, differing = tiny.build("llama"), 0
    head = model.lm_head.weight.data
    head[1::2] = head[::2][: len(head) // 2] * 1.004  # pairs of tokens that bfloat16 can hardly tell apart
    exact = copy.deepcopy(model.bfloat16()).float()
    for token in range(3, 23):
        search = Search(model, [token], num_beams=1, max_new_tokens=4, eos_token_id=None).run()
        right = Search(exact, [token], num_beams=1, max_new_tokens=4, eos_token_id=None).run().results[0]
        if right.tokens != search.results[0].tokens:
            differing += 1
            assert finding(search, "rounding") is None
            assert first_cause(search, "rounding", expected=right.text).fixed.results[0].tokens == right.tokens
    assert differing
    assert model.dtype == torch.bfloat16


def test_rounding_by_batch_and_flags_in_the_table():
    model, ids = tiny.build("gpt2"), torch.tensor([[4, 5, 6], [7, 0, 0]])
    # Stands in for a kernel whose rounding depends on the size of the batch.
    model.lm_head.register_forward_hook(
        lambda _, __, logits: logits + 9 * (len(logits) > 1) * (torch.arange(tiny.VOCAB) == 9)
    )
    with beamviz.capture() as runs:
        model.generate(ids, attention_mask=ids > 0, max_new_tokens=3, min_new_tokens=3, pad_token_id=0)
        model.generate(ids[:1], max_new_tokens=3, min_new_tokens=3)
    assert list(runs.to_dataframe()["flags"]) == [("cut_off",), ("right_padding", "cut_off"), ("cut_off",)]
    assert "⚠ right_padding" in repr(runs)
    assert finding(runs[0], "rounding") is None
    alone = runs[2].results[0]
    assert first_cause(runs[0], "rounding", expected=alone.text).fixed.results[0].tokens == alone.tokens
    assert finding(runs[2], "rounding") is None


def test_a_fixed_row_changes_nothing_else():
    model, ids = tiny.model("gpt2"), torch.tensor([[0, 0, 0, 7, 8], [4, 5, 6, 0, 0]])
    settings = {"max_length": 8, "suppress_tokens": [2], "pad_token_id": 0}
    with beamviz.capture() as runs:
        model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
        model.generate(ids, attention_mask=ids > 0, prefix_allowed_tokens_fn=lambda row, _: [10 + row], **settings)
    masked = model.generate(ids[:1], attention_mask=ids[:1] > 0, **settings)[0, 5:]
    assert finding(runs[0], "unmasked_padding").fixed.results[0].tokens == tuple(masked.tolist())
    assert finding(runs[3], "right_padding").fixed is None
    stopped = on_table(num_beams=1, max_new_tokens=1, stopping_criteria=[lambda ids, scores: ids[:, -1] == 2])
    assert stopped.diagnose() == []


def test_training_mode_is_that_of_the_call():
    model, ids = tiny.build("gpt2"), torch.tensor([[4, 5]])
    model.transformer.drop.p = 0.7
    torch.manual_seed(0)
    with beamviz.capture() as runs:
        model.train().generate(ids, max_new_tokens=9, min_new_tokens=3)
        sound = model.eval().generate(ids, max_new_tokens=9, min_new_tokens=3)
    assert first_cause(runs[0], "training_mode").fixed.results[0].tokens == tuple(sound[0, 2:].tolist())
    assert finding(runs[1], "training_mode") is None
    assert finding(Search(tiny.build("llama").train(), [4]), "training_mode") is None  # it has no dropout
    first_cause(Search(model.train(), [4, 5], num_beams=1, max_new_tokens=9, min_new_tokens=3), "training_mode")
    assert model.training


@pytest.mark.parametrize("method", ["LoraConfig", "IA3Config", "PromptTuningConfig"])
def test_an_adapter_is_switched_off_in_a_copy(method):
    model = adapted("llama", method)
    trainable = [weight.requires_grad for weight in model.parameters()]
    base = Search(tiny.model("llama"), [4, 5], num_beams=1, max_new_tokens=6).run().results[0]
    search = Search(model, [4, 5], num_beams=1, max_new_tokens=6)
    assert first_cause(search, "setting", expected=base.text).setting == "adapter"
    assert finding(search, "idle_adapter") is None
    assert [weight.requires_grad for weight in model.parameters()] == trainable
    assert search.verify()


@pytest.mark.parametrize("how", ["zero", "unscaled"])
def test_idle_adapter(how):
    model = adapted("llama", "LoraConfig")
    for module in model.modules():
        if hasattr(module, "lora_B") and how == "zero":
            torch.nn.init.zeros_(module.lora_B["default"].weight)
        elif hasattr(module, "lora_B"):
            module.scaling["default"] = 0
    found = Search(model, [4, 5], max_new_tokens=4).diagnose()[0]
    assert (found.kind, found.is_cause) == ("idle_adapter", True)


def test_overflow_names_the_first_layer():
    model = tiny.build("llama")
    mlp = model.model.layers[1].mlp
    mlp.up_proj.weight.data *= 2**15
    mlp.down_proj.weight.data /= 2**15
    found = first_cause(Search(model.half(), [4, 5], num_beams=1, max_new_tokens=3), "overflow")
    assert "model.layers.1.mlp.up_proj overflows in float16 at step 1" in found.sentence
    assert model.dtype == torch.float16
    mlp.up_proj.weight.data[0, 0] = torch.nan
    assert "model.layers.1.mlp.up_proj.weight holds NaN" in Search(model, [4, 5]).diagnose()[0].sentence


def test_nan_from_a_processor_is_not_blamed_on_the_model():
    def spoiling(ids, scores):
        return scores * torch.nan

    search = Search(tiny.model("llama"), [4, 5], num_beams=1, max_new_tokens=3, logits_processor=[spoiling])
    assert [each.setting for each in search.diagnose() if each.is_cause] == ["spoiling"]


def test_a_check_of_ones_own_serves_diagnose_and_the_table():
    def starts_badly(case):
        if case.prompt_ids[0] == 9:
            yield beamviz.Suspect("bad_start", "The prompt is a nine.", "Start with a one.", prompt=[1])

    beamviz.checks.append(starts_badly)
    try:
        found = first_cause(Search(reciting, [9], num_beams=1, eos_token_id=0), "bad_start", expected="5")
        assert found.sentence.startswith("The prompt is a nine. Start with a one. A rerun with that writes")
        innocent = Search(reciting, [9, 5], num_beams=1, eos_token_id=0).diagnose("39")
        assert innocent[0].kind == "bad_start"
        assert_no_advice(innocent)
        with beamviz.capture() as runs:
            tiny.model("gpt2").generate(torch.tensor([[9]]), max_new_tokens=1)
        assert "bad_start" in runs.to_dataframe()["flags"][0]
    finally:
        beamviz.checks.remove(starts_badly)


def test_without_reruns_the_model_is_not_run():
    model = tiny.build("gpt2")
    search = Search(model, [4, 5], fast=False, max_new_tokens=3, eos_token_id=None).run()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tf.GPT2LMHeadModel, "forward", None)
        (note,) = search.diagnose(rerun=False)
    assert (note.kind, note.is_cause, note.fixed.position) == ("cut_off", False, 0)


def test_a_setting_whose_value_does_nothing_is_not_rerun():
    idle = {"encoder_repetition_penalty": 1.0, "encoder_no_repeat_ngram_size": 0, "remove_invalid_values": False}
    summary = on_table(repetition_penalty=1.01, **idle).diagnose("bird").summary
    assert summary == on_table(repetition_penalty=1.01).diagnose("bird").summary


@pytest.mark.parametrize("name", ["temperature", "repetition_penalty", "no_repeat_ngram_size"])
def test_a_default_of_the_model_that_is_switched_off_with_none_is_tried_again(name):
    model = copy.deepcopy(tiny.build("gpt2"))
    setattr(model.generation_config, name, 2 if name == "no_repeat_ngram_size" else 2.0)
    search = Search(model, [4, 5, 6], num_beams=1, do_sample=True, seed=0, max_new_tokens=4, **{name: None})
    assert f"{name}=2" in str(search.diagnose(lambda text: False))
