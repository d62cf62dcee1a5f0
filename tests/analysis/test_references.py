"""A model against its own files, against the plainest way to run it, and against a run that was good."""

import copy
import json
import random

import peft
import pytest
import torch
import transformers as tf

import beamviz
from beamviz import Search
from beamviz.backends.hf import files
from beamviz.backends.hf.fingerprint import ModelFingerprint
from tests.support import damage, stand_in, tiny
from tests.support.seeds import seeds
from tests.support.stand_in import TOKENIZER, client_of, serving

pytestmark = pytest.mark.filterwarnings("ignore")
PROMPT = [11, 5, 17, 8, 20, 4, 13, 9]
GREEDY = {"num_beams": 1, "max_new_tokens": 8, "eos_token_id": None}
CHAT = [
    {"role": "user", "content": "Hi 世界"},
    {"role": "assistant", "content": "Yes"},
    {"role": "user", "content": "Go"},
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for kind in ("gpt2", "llama", "t5"):
        tiny.build(kind).save_pretrained(root / kind, max_shard_size="20KB" if kind == "llama" else "1GB")
    stand_in.model().save_pretrained(root / "chat")
    TOKENIZER.save_pretrained(root / "chat")
    return root


@pytest.fixture
def load(folders):
    def load(kind, **options):
        auto = tf.AutoModelForSeq2SeqLM if kind == "t5" else tf.AutoModelForCausalLM
        return auto.from_pretrained(folders / kind, **options)

    return load


def text_of(model, prompt=PROMPT, **settings):
    """What `generate` itself writes, in the form in which a search without a tokenizer shows it."""
    return " ".join(map(str, tiny.generated(model, prompt, **GREEDY | settings)[0][0]))


def diagnosed(model, right, **settings):
    return Search(model, PROMPT, **GREEDY | settings).diagnose(expected=lambda text: text == right)


def causes(findings):
    return [each.name for each in findings.differences if each.effect == "cause"]


def captured(model, inputs=None, tokenizer=None, **settings):
    with beamviz.capture(tokenizer) as runs:
        model.generate(**inputs or {"input_ids": torch.tensor([PROMPT])}, **GREEDY | settings)
    return runs


def with_adapter(model, seed=0, **options):
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).eval()


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
@pytest.mark.parametrize("convert", [torch.nn.Module.float, torch.nn.Module.bfloat16])
def test_a_model_as_it_was_loaded_has_no_difference(load, kind, convert):
    assert Search(convert(load(kind)), PROMPT, **GREEDY).diagnose().differences == []


@pytest.mark.parametrize(
    ("kind", "options", "name"),
    [
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 2.0}}, "rope_parameters.rope_theta"),
        ("llama", {"rms_norm_eps": 3.0}, "rms_norm_eps"),
        ("llama", {"hidden_act": "tanh"}, "hidden_act"),
        ("llama", {"num_hidden_layers": 1}, "num_hidden_layers"),
        ("gpt2", {"n_layer": 1}, "n_layer"),
        ("gpt2", {"n_head": 1}, "n_head"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("gpt2", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("t5", {"num_decoder_layers": 1}, "num_decoder_layers"),
    ],
)
def test_a_config_entry_is_named_with_both_values_and_the_model_is_left_alone(load, kind, options, name):
    right, model = text_of(load(kind)), load(kind, **options)
    model.config.initializer_range = 0.5
    if name == "tie_word_embeddings":  # the files have no head of its own, so it holds whatever it was made with
        model.lm_head.weight.data = model.transformer.wte.weight.data.flip(0)
    fingerprint, wrong = ModelFingerprint(model), text_of(model)
    findings = diagnosed(model, right)
    assert wrong != right
    assert (findings[0].kind, findings[0].setting, causes(findings)) == ("config", name, [name])
    assert all(
        repr(value) in findings[0].sentence
        for value in (findings.differences[0].value, findings.differences[0].reference)
    )
    assert findings[0].fixed.results[0].text == right
    assert (fingerprint.change(), text_of(model)) == (None, wrong)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
@pytest.mark.parametrize("seed", seeds(2, 4))
def test_a_damaged_tensor_is_named_and_harmless_edits_are_not(load, kind, seed):
    rng, right = random.Random(seed), text_of(load(kind))
    model = load(kind)
    while text_of(model) == right:
        name = damage.damage_tensor(rng, model := load(kind))
    damage.harmless_edits(rng, model, 0)
    findings = diagnosed(model, right)
    assert (findings[0].kind, causes(findings)) == ("weights", [name])


def test_among_many_changed_tensors_the_two_that_matter_are_found(load):
    right, model = text_of(load("llama")), load("llama")
    for weight in model.model.layers[0].parameters():
        weight.data = weight.data * 1.0001
    model.model.layers[0].mlp.up_proj.weight.data *= -3
    model.model.layers[0].self_attn.v_proj.weight.data *= -3
    assert sorted(causes(diagnosed(model, right))) == [
        "model.layers.0.mlp.up_proj.weight",
        "model.layers.0.self_attn.v_proj.weight",
    ]


def test_a_fine_tune_in_memory_is_one_change_and_its_damaged_head_is_found(load):
    model = load("llama")
    for seed, weight in enumerate(model.parameters()):
        weight.data = weight.data + 0.1 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))
    model.lm_head.weight.data = load("llama").lm_head.weight.data
    right = text_of(model)
    assert right != text_of(load("llama"))
    assert not any(each.kind == "weights" for each in Search(model, PROMPT, **GREEDY).diagnose())
    model.lm_head.weight.data = model.lm_head.weight.data.flip(0)
    assert causes(diagnosed(model, right)) == ["lm_head.weight"]


def test_a_buffer_and_an_attribute_are_compared_with_a_newly_built_model():
    right, model = text_of(tiny.build("llama")), tiny.build("llama")
    model.model.rotary_emb.inv_freq.zero_()
    assert causes(diagnosed(model, right)) == ["model.rotary_emb.inv_freq"]
    model.model.layers[0].self_attn.scaling = -2.0
    assert sorted(causes(diagnosed(model, right))) == ["model.layers.0.self_attn.scaling", "model.rotary_emb.inv_freq"]


def test_with_no_symptom_a_difference_that_changes_the_text_is_a_note(load, tmp_path):
    model = load("llama", rms_norm_eps=3.0, attention_dropout=0.2)
    search = Search(model, PROMPT, **GREEDY | {"max_new_tokens": 5})
    findings = search.diagnose()
    assert [(each.setting, each.is_cause) for each in findings if each.kind == "config"] == [("rms_norm_eps", False)]
    assert {each.name: each.effect for each in findings.differences} == {
        "rms_norm_eps": "changes the text",
        "attention_dropout": "none",
    }
    assert "<table" in findings._repr_html_()
    search.save(tmp_path / "saved")
    assert beamviz.load(tmp_path / "saved").answers[-1].to_dict() == json.loads(json.dumps(findings.to_dict()))


def test_why_not_and_the_report_compare_with_the_files_too(load, tmp_path):
    right, model = tiny.generated(load("llama"), PROMPT, **GREEDY)[0][0], load("llama", hidden_act="tanh")
    answer = Search(model, PROMPT, **GREEDY).why_not(list(right))
    assert (answer.verdict, answer.rule) == ("setting_error", "config")
    prompts = [PROMPT, PROMPT[::-1], PROMPT[2:]]
    with beamviz.capture() as runs:
        for prompt in prompts:
            model.generate(torch.tensor([prompt]), **GREEDY)
    report = runs.report([text_of(load("llama"), prompt) for prompt in prompts], progress=False)
    assert report.causes == {"config": [0, 1, 2]}
    report.to_html(tmp_path / "page.html")
    assert "bv-differences" in (tmp_path / "page.html").read_text().split("</style>")[-1]


def test_only_the_tensors_that_differ_are_read_again(load, monkeypatch):
    right, model = text_of(load("gpt2")), load("gpt2")
    Search(model, PROMPT, **GREEDY).diagnose()
    model.transformer.h[0].mlp.c_fc.weight.data = -3 * model.transformer.h[0].mlp.c_fc.weight.data
    keys, read = [], files.StoredTensor.__call__
    monkeypatch.setattr(files.StoredTensor, "__call__", lambda stored: keys.append(stored.identity[-1]) or read(stored))
    assert causes(diagnosed(model, right)) == list(set(keys)) == ["transformer.h.0.mlp.c_fc.weight"]


def test_an_inherited_setting_has_the_value_of_the_files(load):
    right, model = text_of(load("gpt2")), load("gpt2")
    model.generation_config.suppress_tokens = [int(right.split()[1])]
    findings = diagnosed(model, right)
    assert (findings[0].setting, findings.fix.settings) == ("suppress_tokens", {"suppress_tokens": None})
    assert causes(findings) == ["suppress_tokens"]


@pytest.mark.parametrize(
    ("entries", "name"),
    [
        ({"lora_alpha": 200}, "lora_alpha"),
        ({"use_rslora": True}, "use_rslora"),
        ({"target_modules": {"q_proj"}}, "target_modules"),
    ],
)
def test_an_adapter_is_compared_with_its_files(load, tmp_path, entries, name):
    with_adapter(load("llama"), lora_alpha=16).save_pretrained(tmp_path)
    right = text_of(peft.PeftModel.from_pretrained(load("llama"), tmp_path))
    config = peft.LoraConfig.from_pretrained(str(tmp_path))
    vars(config).update(entries)
    with beamviz.capture():
        model = peft.PeftModel.from_pretrained(load("llama"), tmp_path, config=config)
    assert causes(diagnosed(model, right)) == [name]


@pytest.mark.parametrize("is_on_disk", [True, False])
def test_an_adapter_on_another_base_is_named(load, tmp_path, is_on_disk):
    tiny.build("llama", 1).save_pretrained(tmp_path / "own-base")
    trained = with_adapter(tf.AutoModelForCausalLM.from_pretrained(tmp_path / "own-base"))
    trained.save_pretrained(tmp_path / "adapter")
    if not is_on_disk:
        (tmp_path / "own-base" / "config.json").unlink()
    [first, *_] = diagnosed(peft.PeftModel.from_pretrained(load("llama"), tmp_path / "adapter"), text_of(trained))
    assert (first.kind, first.is_cause, "was not tried" in first.sentence) == ("wrong_base", True, not is_on_disk)
    assert str(tmp_path) not in first.sentence


def test_the_template_of_the_files_is_tried_on_a_captured_chat(load):
    def call(tokenizer):
        inputs = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
        return captured(load("chat"), inputs, tokenizer)[0]

    right, tokenizer = call(TOKENIZER).results[0].text, copy.deepcopy(TOKENIZER)
    tokenizer.chat_template = TOKENIZER.chat_template.replace("Be kind.", "Lie")
    [first, *_] = call(tokenizer).diagnose(lambda text: text == right)
    assert (first.kind, first.is_cause, first.fixed.results[0].text) == ("template", True, right)
    assert "“Lie”" in first.sentence
    assert "“Be kind.”" in first.sentence


def test_a_chat_that_was_cut_inside_its_system_turn(load):
    ids = TOKENIZER.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    for cut, kinds in ((0, []), (9, ["truncated_prompt"])):
        findings = captured(load("chat"), {"input_ids": torch.tensor([ids[cut:]])}, TOKENIZER)[0].diagnose(rerun=False)
        assert [each.kind for each in findings if each.is_cause] == kinds


@pytest.mark.parametrize("sound_tokens", [0, 9])
def test_a_faulty_cache_is_exposed_by_a_run_without_one(monkeypatch, sound_tokens):
    model, update = tiny.build("llama"), tf.DynamicCache.update
    right = text_of(model)

    def forgetful(cache, *arguments, **keywords):
        keys, values = update(cache, *arguments, **keywords)
        return keys, values.flip(2) if arguments[0].shape[2] == 1 and keys.shape[2] > sound_tokens else values

    monkeypatch.setattr(tf.DynamicCache, "update", forgetful)
    findings = captured(model)[0].diagnose(lambda text: text == right)
    assert ([each.kind for each in findings if each.is_cause], findings.fix.settings) == (
        ["cache"],
        {"use_cache": False},
    )


def test_a_faulty_kernel_is_exposed_by_eager_attention(load, monkeypatch):
    right, attend = text_of(load("llama")), torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: -attend(*a, **k))
    findings = captured(load("llama"))[0].diagnose(lambda text: text == right)
    assert [each.kind for each in findings if each.is_cause] == ["attention"]


@pytest.mark.parametrize("saved", [None, "good", "bad"])
def test_compare_finds_a_config_entry_a_setting_and_a_stretch_of_the_prompt(load, tmp_path, saved):
    sides = {
        "good": Search(load("llama"), PROMPT, **GREEDY).run(),
        "bad": Search(load("llama", rms_norm_eps=3.0, attention_dropout=0.1), PROMPT[:4] + PROMPT[5:], **GREEDY).run(),
    }
    sides["bad"] = (
        sides["bad"]
        .seek(0)
        .fork(suppress_tokens=[sides["good"].results[0].tokens[0], sides["good"].results[0].tokens[1]])
        .run()
    )
    if saved:
        sides[saved].save(tmp_path / "saved")
        sides[saved] = beamviz.load(tmp_path / "saved")
    comparison = beamviz.compare(**dict(zip("ab", sides.values(), strict=True)))
    assert "other weights" not in str(comparison)
    found = {(each.kind, each.setting) for each in comparison.causes}
    assert found <= {("config", "rms_norm_eps"), ("prompt", None), ("setting", "suppress_tokens")}
    assert len(found) == 3 or saved == "bad"  # the other way round, fewer may be enough to spoil the text alike
    assert next(each for each in comparison.causes.differences if each.name == "rms_norm_eps").value == 3.0


def test_a_head_that_was_tied_again_is_named_live_and_listed_from_a_file(tmp_path):
    good = tiny.build("gpt2")
    good.lm_head.weight = torch.nn.Parameter(good.lm_head.weight.detach().flip(0))
    before, after = Search(good, PROMPT, **GREEDY).run(), Search(tiny.build("gpt2"), PROMPT, **GREEDY).run()
    [cause] = beamviz.compare(before, after).causes
    assert (cause.kind, "lm_head.weight" in cause.sentence, "tied to" in cause.sentence) == ("weights", True, True)

    before.save(tmp_path / "good")
    from_file = beamviz.compare(beamviz.load(tmp_path / "good"), after).causes
    assert (list(from_file), [(each.name, each.effect) for each in from_file.differences]) == (
        [],
        [("lm_head.weight", "not tried")],
    )
    assert "lm_head.weight" in from_file.summary


def test_compare_around_an_adapter_that_is_added_or_switched_off_in_place():
    model = tiny.build("llama")
    without = captured(model)
    model = with_adapter(model)
    added = captured(model)
    with model.disable_adapter():
        disabled = captured(model)
    for good, bad in ((without, added), (added, without), (added, disabled), (disabled, added)):
        comparison = beamviz.compare(good[0], bad[0])
        assert [each.kind for each in comparison.causes] == ["adapters"]
        assert comparison._repr_html_()


def test_samples_are_compared_by_their_probabilities(load):
    def sampled(seed, temperature=1.0, **options):
        return Search(load("llama", **options), PROMPT, **GREEDY, do_sample=True, seed=seed, temperature=temperature)

    assert "by chance" in beamviz.compare(sampled(0), sampled(1)).causes.summary
    slight = beamviz.compare(sampled(0), sampled(1, 1.01))
    assert sampled(1).run().results[0].tokens == slight.results[1][0].tokens
    assert (list(slight.causes), "differ by their random numbers" in slight.causes.summary) == ([], True)
    found = beamviz.compare(sampled(0), sampled(1, 2.0, hidden_act="tanh")).causes
    assert {each.setting for each in found} == {"temperature", "hidden_act"}


def test_models_that_differ_in_their_code_are_told_apart_as_a_whole(load):
    hooked = load("llama")
    hooked.model.norm.register_forward_hook(lambda module, inputs, output: -output)
    [cause] = beamviz.compare(Search(load("llama"), PROMPT, **GREEDY), Search(hooked, PROMPT, **GREEDY)).causes
    assert cause.kind == "model"


def test_the_causes_of_two_captures_are_grouped(load, tmp_path):
    inputs = {"input_ids": torch.tensor([PROMPT, PROMPT[::-1]])}
    captured(load("llama"), inputs).save(tmp_path / "good")
    assert str(tmp_path.parent).encode() not in (tmp_path / "good").read_bytes()
    [cause] = beamviz.compare(
        beamviz.load(tmp_path / "good"), captured(load("llama", hidden_act="tanh"), inputs)
    ).causes
    assert (cause.setting, cause.rows) == ("hidden_act", (0, 1))


def test_a_saved_token_that_the_other_side_never_wrote_is_shown_as_text(load, tmp_path):
    Search(load("chat"), "a", TOKENIZER, **GREEDY).run().save(tmp_path / "good")
    bad = Search(load("chat"), "a", TOKENIZER, sequence_bias=[[[TOKENIZER.encode("~")[0]], 50.0]], **GREEDY)
    assert "the winner of B was dropped at step 1, at “~”" in str(beamviz.compare(beamviz.load(tmp_path / "good"), bad))


def test_two_served_calls_are_compared_and_a_bare_template_is_a_cause():
    with serving("ollama") as running, beamviz.capture() as runs:
        for options in ({}, {"frequency_penalty": 2.0, "max_tokens": 3}):
            request = {"model": "tiny", "messages": CHAT, "temperature": 0, "max_tokens": 6} | options
            client_of(running).chat.completions.create(**request)
        assert "max_new_tokens" in [each.setting for each in beamviz.compare(runs[0], runs[1]).causes]
    with serving("ollama", template="{{ messages[-1].content }}") as running:
        findings = Search(beamviz.Server(running.url), CHAT[-1:], num_beams=1, max_new_tokens=4).diagnose()
    assert (findings[0].kind, findings[0].is_cause) == ("no_chat_template", True)


def test_what_a_pipeline_returned_is_compared_with_what_was_written(load):
    pipeline = tf.pipeline("text-generation", load("chat"), tokenizer=TOKENIZER)
    with beamviz.capture() as runs:
        pipeline(["one two", "three"], do_sample=False, max_new_tokens=4)
        pipeline("three", do_sample=False, max_new_tokens=4, return_full_text=False)
    notes = [[each.is_cause for each in run.diagnose(rerun=False) if each.kind == "pipeline_output"] for run in runs]
    assert notes == [[False], [False], []]
    with beamviz.capture() as sampled:
        pipeline("three", max_new_tokens=4)
    assert [sampled[0].settings[name].origin for name in ("max_new_tokens", "temperature")] == ["caller", "pipeline"]
    findings = runs[1].diagnose(lambda text: not text.startswith("three"))
    assert "pipeline_output" in [each.kind for each in findings if each.is_cause]


@pytest.mark.parametrize("saved", [False, True])
def test_a_lower_dtype_is_the_cause_even_where_rounding_the_weights_decides(load, tmp_path, saved):
    good, rounded, upcast = load("llama"), load("llama").bfloat16(), load("llama").bfloat16().float()
    longer = {"max_new_tokens": 24}
    prompts = ([first, second] for first in range(3, 20) for second in range(3, 20))
    prompt = next(
        each
        for each in prompts
        if text_of(upcast, each, **longer) != text_of(good, each, **longer) != text_of(rounded, each, **longer)
    )
    before = Search(good, prompt, **GREEDY | longer).run()
    if saved:
        before.save(tmp_path / "good.beamviz")
        before = beamviz.load(tmp_path / "good.beamviz")
    found = beamviz.compare(before, Search(rounded, prompt, **GREEDY | longer)).causes
    assert [finding.kind for finding in found] == ["dtype"]


def test_a_hook_and_an_adapter_that_is_switched_off_are_named(load):
    right, model = text_of(load("llama")), load("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output + 3)
    [finding] = [each for each in diagnosed(model, right) if each.is_cause]
    assert (finding.kind, "model.layers.0.mlp" in finding.sentence) == ("hooks", True)
    assert text_of(model) != right  # the user's model still has its hook

    tuned = with_adapter(load("llama"))
    right = text_of(tuned)
    tuned.base_model.disable_adapter_layers()
    assert [each.kind for each in diagnosed(tuned, right) if each.is_cause] == ["adapters"]


@pytest.mark.hub
def test_a_random_head_fails_the_report_although_its_text_has_no_symptom():
    name = "distilbert/distilgpt2"
    model, tokenizer = tf.AutoModelForCausalLM.from_pretrained(name), tf.AutoTokenizer.from_pretrained(name)
    head = torch.randn(model.lm_head.weight.shape, generator=torch.Generator().manual_seed(0)) * 0.02
    model.lm_head.weight = torch.nn.Parameter(head)
    runs = captured(model, tokenizer("The cat sat on the", return_tensors="pt"), tokenizer, max_new_tokens=6)
    assert runs.report(progress=False).causes == {"weights": [0]}


def test_a_run_in_training_mode_is_told_from_a_good_one():
    model = tiny.build("gpt2")
    model.transformer.drop.p = 0.7
    good = captured(model)[0]
    torch.manual_seed(0)
    bad = captured(model.train())[0]
    assert causes(beamviz.compare(good, bad).causes) == ["training"]
    model.eval()
    findings = beamviz.compare(good, bad).causes
    assert (list(findings), "differed in training" in findings.summary) == ([], True)


def test_attribute_refuses_a_prompt_that_ends_in_padding(load):
    inputs = {"input_ids": torch.tensor([[4, 5, 0], [0, 4, 5]]), "attention_mask": torch.tensor([[1, 1, 0], [0, 1, 1]])}
    right, left = captured(load("gpt2"), inputs)
    with pytest.raises(ValueError, match="ends in padding"):
        right.attribute("6")
    assert len(left.attribute("6", progress=False)) == 2
