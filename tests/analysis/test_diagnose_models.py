"""Diagnosis on pretrained models: real mistakes get their true cause first, and sound calls get no advice."""

import copy
import re

import numpy as np
import peft
import pytest
import soundfile
import torch
import transformers as tf

import beamviz
from beamviz import Search
from tests.support import fine_tunes
from tests.support.speech import CLIP, WHISPER
from tests.support.tiny import DISTILGPT2, GERMAN, T5

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore")]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIGHTHOUSE = "The old lighthouse keeper opened the door and"
GREEDY = {"num_beams": 1, "max_new_tokens": 6}


def asking(question):
    return [{"role": "user", "content": question}]


def captured(model, tokenizer, inputs, **settings):
    with beamviz.capture(tokenizer) as runs:
        model.generate(**inputs, **settings)
    return runs[0]


def cause(search, kind, **options):
    findings = search.diagnose(**options)
    assert (findings[0].kind, findings[0].is_cause) == (kind, True), findings
    return findings[0]


def assert_sound(search, **options):
    findings = search.diagnose(**options)
    assert not any(each.is_cause or each.fixed for each in findings), findings
    assert not any(re.search(r"\b(Pass|Use|Load|Set) ", each.sentence) for each in findings), findings
    return findings


# Mistakes.


@pytest.mark.parametrize("with_example", [False, True])
def test_unlearned_eos(with_example):
    options = {"example": fine_tunes.example(fine_tunes.SHORT)} if with_example else {}

    def search(learns_eos):
        model, tokenizer = fine_tunes.fine_tuned(fine_tunes.SHORT, learns_eos=learns_eos)
        return Search(model, fine_tunes.SHORT.format("Italy"), tokenizer, num_beams=1, max_new_tokens=30)

    findings = search(False).diagnose(**options)
    assert [each.kind for each in findings if each.is_cause] == ["unlearned_eos"], findings
    assert "no_repeat_ngram_size" not in repr(findings)
    assert search(True).diagnose(**options) == []


def test_format_mismatch():
    model, tokenizer = fine_tunes.fine_tuned(fine_tunes.SHORT, learns_eos=True)
    example = fine_tunes.example(fine_tunes.SHORT, "Peru")
    for prompt in ("Capital of Italy?", "Question: Capital of Italy?\nAnswer:", "Q: Capital of Italy? A:"):
        search = Search(model, prompt, tokenizer, num_beams=1, max_new_tokens=12)
        findings = search.diagnose(example=example)
        assert findings[0].kind == "format_mismatch"
        assert findings[0].is_cause == (search.run().results[0].text != " It is Rome.")
        assert not findings[0].is_cause or findings[0].fixed.results[0].text == " It is Rome."


def test_idle_adapter(pretrained):
    base, tokenizer = pretrained(DISTILGPT2)
    model = peft.get_peft_model(copy.deepcopy(base), fine_tunes.lora_config()).eval()
    search = Search(model, fine_tunes.SHORT.format("Italy"), tokenizer, **GREEDY)
    assert "all 6 of its lora_B matrices are zero" in cause(search, "idle_adapter").sentence
    answer = search.why_not(" It is Rome.")
    assert (answer.verdict, answer.rule) == ("setting_error", "idle_adapter")


def test_no_generation_prompt_and_truncated_prompt(pretrained):
    model, tokenizer = pretrained(SMOL)
    inputs = tokenizer.apply_chat_template(asking("What is the capital of France?"), return_tensors="pt")
    search = captured(model, tokenizer, inputs, max_new_tokens=20)
    assert cause(search, "no_generation_prompt").fixed.results[0].text == "The capital of France is Paris."
    answer = search.why_not("The capital of France is Paris.", fix=True)
    assert (answer.verdict, answer.rule) == ("setting_error", "no_generation_prompt")
    assert search.seek(0).fork(**answer.fixes[0].settings).run().results[0].text == "The capital of France is Paris."

    long = asking("I have been travelling through Europe by train for many weeks now, " * 4 + "so where is Rome?")
    options = {"add_generation_prompt": True, "truncation": True, "max_length": 56, "return_tensors": "pt"}
    cause(captured(model, tokenizer, tokenizer.apply_chat_template(long, **options), **GREEDY), "truncated_prompt")


def test_dropped_tools(pretrained):
    def get_weather(city: str):
        """Look up the weather.

        Args:
            city: Where.
        """

    model, tokenizer = pretrained(SMOL)
    messages = asking("What is the weather in Paris?")
    cause(Search(model, messages, tokenizer, tools=[get_weather], **GREEDY), "dropped_tools")
    with beamviz.capture() as runs:
        options = {"tools": [get_weather], "add_generation_prompt": True, "return_tensors": "pt"}
        model.generate(**tokenizer.apply_chat_template(messages, **options), max_new_tokens=2)
    assert runs.to_dataframe()["flags"][0][0] == "dropped_tools"


@pytest.mark.parametrize("prompt", [LIGHTHOUSE, "Hello there"])
def test_untrained_weights(prompt, pretrained):
    trained, tokenizer = pretrained(DISTILGPT2)
    torch.manual_seed(0)
    search = Search(tf.AutoModelForCausalLM.from_config(trained.config).eval(), prompt, tokenizer, **GREEDY)
    assert "a blind guess has 10.8" in cause(search, "untrained_weights").sentence
    assert search.why_not(" saw a man").rule == "untrained_weights"


def test_weights_that_were_loaded_into_another_class(pretrained):
    torch.manual_seed(0)
    model = tf.GPTJForCausalLM.from_pretrained(DISTILGPT2, tie_word_embeddings=True)
    cause(Search(model, "It was", pretrained(DISTILGPT2)[1], num_beams=1, max_new_tokens=20), "untrained_weights")


def test_wrong_tokenizer(pretrained):
    (model, tokenizer), other = pretrained(DISTILGPT2), pretrained(SMOL)[1]
    fixed = cause(Search(model, LIGHTHOUSE, other, **GREEDY), "wrong_tokenizer").fixed
    assert fixed.results[0].text == " saw a man standing in the"
    # A captured call does not say which tokenizer made its ids.
    cause(captured(model, None, other(LIGHTHOUSE + " looked out", return_tensors="pt"), **GREEDY), "wrong_tokenizer")
    for odd in (
        "zebra quantum pickle velvet tundra oboe fjord syrup gasket",
        "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b",
    ):
        assert_sound(captured(model, None, tokenizer(odd, return_tensors="pt"), max_new_tokens=3))


def test_unknown_tokens(search_with):
    assert "no token for “你”" in cause(search_with(T5, GERMAN + "你好世界"), "unknown_tokens").sentence


@pytest.mark.parametrize("mean_resizing", [True, False])
def test_untrained_tokens(mean_resizing, pretrained):
    model, tokenizer = map(copy.deepcopy, pretrained(DISTILGPT2))
    tokenizer.add_tokens(["<|question|>", "<|answer|>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=mean_resizing)
    cause(Search(model, "<|question|>Where is Rome?<|answer|>", tokenizer, **GREEDY), "untrained_tokens")
    without_them = Search(model, "<|endoftext|>" + LIGHTHOUSE, tokenizer, **GREEDY)
    if mean_resizing:
        assert_sound(without_them)
    else:  # the new rows score about 0, and all the old ones far less
        assert "<|" not in cause(without_them, "untrained_tokens").fixed.results[0].text


def test_overflow(pretrained):
    model, tokenizer = pretrained(T5)
    model = copy.deepcopy(model)
    layer = model.encoder.block[3].layer[1].DenseReluDense
    layer.wi.weight.data *= 2048
    layer.wo.weight.data /= 2048
    inputs = tokenizer(GERMAN + "The house is old.", return_tensors="pt")
    found = cause(captured(model.half(), tokenizer, inputs, max_new_tokens=10), "overflow")
    assert "encoder.block.3.layer.1.DenseReluDense.wi" in found.sentence
    assert found.fixed.results[0].text == "Das Haus ist alt."


def test_training_mode_and_inherited_top_k(pretrained):
    model, tokenizer = pretrained(DISTILGPT2)
    model, inputs = copy.deepcopy(model), tokenizer(LIGHTHOUSE, return_tensors="pt")
    torch.manual_seed(0)
    with beamviz.capture() as runs:
        model.train().generate(**inputs, max_new_tokens=6)
    model.eval()
    assert cause(runs[0], "training_mode").fixed.results[0].text == " saw a man standing in the"
    model.generation_config.top_k = 1
    search = captured(model, tokenizer, inputs, do_sample=True, num_return_sequences=3, max_new_tokens=6)
    assert cause(search, "setting").setting == "top_k"


def test_no_speech_and_wrong_language():
    silence = Search(WHISPER, audio=(np.zeros(48_000, np.float32), 16_000), language="en", num_beams=1)
    assert "no-speech token 94%" in cause(silence, "no_speech").sentence
    right = Search(WHISPER, audio=CLIP, language="en", num_beams=1, max_new_tokens=40).run()
    assert right.diagnose() == []
    wrong = Search(WHISPER, audio=CLIP, language="de", num_beams=1, max_new_tokens=40)
    assert cause(wrong, "wrong_language").fixed.results[0].text == right.results[0].text
    assert wrong.why_not(right.results[0].text).rule == "wrong_language"

    pipe = tf.pipeline("automatic-speech-recognition", WHISPER, device="cpu")
    with beamviz.capture() as runs:
        pipe.model.generate(
            torch.tensor(right.record.prompt.inputs["input_features"]), language="de", max_new_tokens=40
        )
    assert cause(runs[0], "wrong_language").fixed.results[0].text == right.results[0].text


def test_audio_that_was_never_scaled():
    samples, rate = soundfile.read(CLIP, dtype="float32")
    processor = tf.AutoProcessor.from_pretrained(WHISPER)
    model = tf.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    square_wave = np.sign(np.sin(np.arange(rate) / 8)).astype(np.float32)  # the loudest sound that is in range
    with beamviz.capture(processor.tokenizer) as runs:
        for clip in (samples, samples * 32768, square_wave):
            features = processor(clip, sampling_rate=rate, return_tensors="pt").input_features
            model.generate(features, language="en", max_new_tokens=6)
    flagged = ["unscaled_audio" in flags for flags in runs.to_dataframe()["flags"]]
    assert flagged == [False, True, False]
    [found] = [finding for finding in runs[1].diagnose(rerun=False) if finding.kind == "unscaled_audio"]
    assert found.is_cause
    assert found.fixed.run().results[0].text == runs[0].results[0].text


@pytest.mark.parametrize(("repeats", "is_cut"), [(1, False), (20, True)])
def test_audio_that_is_longer_than_the_window(repeats, is_cut):
    import soundfile
    import soxr

    samples, rate = soundfile.read(CLIP, dtype="float32")
    samples = np.tile(soxr.resample(samples, rate, 16_000), repeats)
    processor = tf.AutoProcessor.from_pretrained(WHISPER)
    inputs = processor(samples, sampling_rate=16_000, return_tensors="pt")
    model = tf.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    search = captured(model, processor, inputs, language="en", max_new_tokens=3)
    assert ("truncated_prompt" in [each.kind for each in search.diagnose(rerun=False)]) == is_cut

    with beamviz.capture(processor) as runs:  # here the capture sees the whole clip
        for clip in (samples, [samples[: 30 * 16_000]]):
            model.generate(**processor(clip, sampling_rate=16_000, return_tensors="pt"), max_new_tokens=3)
    causes = [[each.kind for each in search.diagnose(rerun=False) if each.is_cause] for search in runs]
    assert causes == [["truncated_prompt"] * is_cut, []]


def test_a_source_that_the_tokenizer_cut_off(pretrained):
    model, tokenizer = pretrained(T5)
    sources = [GERMAN + "Two dogs play in the snow" + rest for rest in (" all day.", " near a red house.")]
    sources.append(GERMAN + "Thank you.")
    with beamviz.capture(tokenizer) as runs:
        inputs = tokenizer(sources, truncation=True, max_length=12, padding=True, return_tensors="pt")
        tokenizer(text_target=["Danke."], truncation=True)
        model.generate(**inputs, max_new_tokens=30)
    assert inputs["input_ids"][0].tolist() == inputs["input_ids"][1].tolist()
    report = runs.report(progress=False)
    assert report.causes == {"truncated_prompt": [0, 1]}
    for row in (0, 1):
        [whole] = model.generate(**tokenizer(sources[row], return_tensors="pt"), max_new_tokens=30)
        assert report.findings[row][0].fixed.results[0].text == tokenizer.decode(whole, skip_special_tokens=True)
    assert runs[1].why_not(tokenizer.decode(whole, skip_special_tokens=True)).rule == "truncated_prompt"


@pytest.mark.parametrize("width", [1, 3])
def test_a_rule_that_leaves_nearly_nothing(width, search_with):
    search = search_with(
        DISTILGPT2, "I like the", num_beams=width, max_new_tokens=3, prefix_allowed_tokens_fn=lambda *_: [90]
    )
    found = search.diagnose()[0]
    assert (found.kind, found.setting, found.is_workaround) == ("rule_pressure", "prefix_allowed_tokens_fn", True)
    assert "removed 100% of the probability" in found.sentence


def test_right_padding_and_trailing_space(pretrained):
    model, tokenizer = pretrained(DISTILGPT2)
    ids, eos = tokenizer.encode("My favourite fruit is"), [tokenizer.eos_token_id]
    masked = {"input_ids": ids + eos * 5, "attention_mask": [1] * len(ids) + [0] * 5}
    for prompt in (masked, ids + eos * 5):
        search = Search(model, prompt, tokenizer, **GREEDY)
        assert cause(search, "right_padding").fixed.results[0].text == " the sweet, sweet, and"
    assert_sound(Search(model, {name: row[-5:] + row[:-5] for name, row in masked.items()}, tokenizer, **GREEDY))
    spaced = Search(model, "Once upon a ", tokenizer, **GREEDY)
    assert cause(spaced, "trailing_space").fixed.results[0].text.startswith(" time")


def test_no_chat_template_ignored_eos_and_trailing_eos(search_with):
    italy = asking("What is the capital of Italy?")
    bare = search_with(SMOL, italy[0]["content"], num_beams=1)
    assert cause(bare, "no_chat_template").fixed.results[0].text == "The capital of Italy is Rome."
    going_on = search_with(SMOL, italy, num_beams=1, eos_token_id=0, max_new_tokens=14)
    assert cause(going_on, "ignored_eos").fixed.results[0].text == "The capital of Italy is Rome."
    assert search_with(SMOL, italy, num_beams=1).diagnose() == []
    cause(search_with(DISTILGPT2, LIGHTHOUSE + "<|endoftext|>", **GREEDY), "trailing_eos", expected="saw a man")


def test_the_complete_fix_gives_its_higher_limit_to_a_row_that_only_its_template_cuts_off(pretrained):
    model, tokenizer = pretrained(SMOL)
    with beamviz.capture(tokenizer) as runs:
        for prompt in ("What is the capital of Italy?", "What is the capital of Peru?", "The capital of France is"):
            model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=4)
    report = runs.report(progress=False)
    assert report.causes == {"no_chat_template": [0, 1], "cut_off": [0, 1]}
    assert report.endswith("With it, 3 of 3 rows pass and none gets worse.")


def test_missing_special_tokens(pretrained):
    model, tokenizer = pretrained(T5)
    inputs = tokenizer(GERMAN + "Thank you", add_special_tokens=False, return_tensors="pt")
    whole = Search(model, GERMAN + "Thank you", tokenizer, num_beams=1).run().results[0].text
    search = captured(model, tokenizer, inputs, max_new_tokens=20)
    assert cause(search, "missing_special_tokens", expected=lambda text: text == whole).fixed.results[0].text == whole


@pytest.mark.parametrize("rule", [{"sequence_bias": [[[1073, 5853], -10.0]]}, {"bad_words_ids": [[1073, 5853]]}])
def test_idle_rule(rule, search_with):
    found = cause(
        search_with(DISTILGPT2, "For breakfast I had a cup of", num_beams=2, max_new_tokens=4, **rule), "idle_rule"
    )
    assert "never applies to “coffee”" in found.sentence
    assert "coffee" not in found.fixed.results[0].text
    elsewhere = search_with(DISTILGPT2, "The cat sat on the", max_new_tokens=4, **rule)
    assert "idle_rule" not in [each.kind for each in elsewhere.diagnose(rerun=False)]


def test_right_padding_and_a_penalty_are_both_causes_in_one_batch(pretrained):
    model, tokenizer = pretrained(SMOL)
    countries = ["France", "the United Kingdom", "Japan", "Papua New Guinea", "Italy", "South Korea"]
    chats = [asking(f"What is the capital of {country}?") for country in countries]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    with beamviz.capture(tokenizer) as runs:
        batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
        model.generate(**batch, repetition_penalty=1.3, max_new_tokens=24)
    report = runs.report(progress=False)
    assert {group.setting or group.kind for group in report.groups} == {"right_padding", "repetition_penalty"}
    assert report.notes[-1].endswith("With it, 6 of 6 rows pass.")


def test_a_length_penalty_is_blamed_and_not_the_trie(pretrained):
    model, tokenizer = pretrained(T5)
    wanted = "Das Haus ist sehr alt und wunderbar."
    labels = [tokenizer.encode(text) for text in (wanted, "Das Haus", *(f"Nummer {number}" for number in range(298)))]

    def allowed(_, ids):
        written = ids[1:].tolist()
        return sorted({label[len(written)] for label in labels if label[:-1][: len(written)] == written}) or [0]

    settings = {"num_beams": 4, "prefix_allowed_tokens_fn": allowed, "length_penalty": 0.0}
    search = Search(model, GERMAN + "The house is old.", tokenizer, **settings)
    assert [each.setting for each in search.diagnose(wanted) if each.is_cause or each.fixed] == ["length_penalty"]


@pytest.mark.slow
def test_added_tokens_that_were_trained_are_no_cause(pretrained):
    model, tokenizer = map(copy.deepcopy, pretrained(DISTILGPT2))
    tokenizer.add_tokens(["<|user|>", "<|bot|>"])
    torch.manual_seed(0)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    added = tokenizer.encode("<|user|><|bot|>")
    options = {"target_modules": ["c_attn", "c_fc"], "trainable_token_indices": added, "task_type": "CAUSAL_LM"}
    model = peft.get_peft_model(model, peft.LoraConfig(lora_alpha=32, **options)).eval()
    prompt = "<|user|>Capital of Italy?<|bot|>"
    text = prompt + " It is Rome.<|endoftext|>"
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 3e-3)
    for _ in range(20):
        for ids in (tokenizer.encode(text), pretrained(DISTILGPT2)[1].encode(text)):
            labels = torch.tensor([[-100] * (len(ids) - 5) + ids[-5:]])
            model(torch.tensor([ids]), labels=labels).loss.backward()
        optimizer.step(), optimizer.zero_grad()

    tuned = Search(model, prompt, tokenizer, num_beams=1).run()
    assert (tuned.results[0].text, tuned.diagnose()) == (" It is Rome.", [])
    with_base_tokenizer = Search(model.merge_and_unload(), prompt, pretrained(DISTILGPT2)[1], num_beams=1).run()
    assert with_base_tokenizer.results[0].text == " It is Rome."
    assert [each.kind for each in assert_sound(with_base_tokenizer)] == ["split_tokens"]


def test_audio_at_the_wrong_rate_blames_no_default():
    import soxr

    samples, rate = soundfile.read(CLIP, dtype="float32")
    search = Search(
        WHISPER, audio=(soxr.resample(samples, rate, 48_000), 16_000), language="en", num_beams=1, max_new_tokens=30
    )
    right = Search(WHISPER, audio=CLIP, language="en", num_beams=1, max_new_tokens=30).run().results[0].text
    findings = search.diagnose(expected=right)
    assert not any(each.setting for each in findings if each.is_cause or each.is_workaround), findings
    assert "unclear_audio" in [each.kind for each in findings], findings


# Sound calls.


def test_a_chat_model_may_complete_a_pattern_or_a_format_of_its_own(search_with):
    for limit in (1, 20):
        search = search_with(SMOL, "hot -> cold\nbig -> small\nup -> down\nfast ->", num_beams=1, max_new_tokens=limit)
        assert "no_chat_template" not in [each.kind for each in search.diagnose()]
    assert_sound(search.seek(0).fork(max_new_tokens=1))
    tuned = search_with(SMOL, "### Question: What is the capital of France?\n### Answer:", **GREEDY, stop_strings="\n")
    assert "no_chat_template" not in [each.kind for each in tuned.diagnose()]


def test_a_base_model_that_ships_a_template_is_no_chat_model(pretrained):
    model, tokenizer = pretrained(DISTILGPT2)
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = "{% for m in messages %}<turn>{{ m.content }}</turn>{% endfor %}"
    findings = Search(model, "Hello?", tokenizer, max_new_tokens=1).diagnose(rerun=False)
    assert [each.kind for each in findings] == ["cut_off"]


def test_a_verse_with_a_refrain(search_with):
    verse = "Row your boat, row your boat, row your boat, row your boat, row your boat."
    search = search_with(SMOL, asking(f"Repeat this exactly: {verse}"), num_beams=1, max_new_tokens=80).run()
    assert search.results[0].finish_reason == "eos"
    assert search.results[0].text.lower().count("row your boat") >= 4
    assert search.diagnose() == []


@pytest.mark.slow
def test_a_continuation_that_never_ends_and_a_loop_once_fixed(search_with):
    bicycle = search_with(DISTILGPT2, "The history of the bicycle begins in", num_beams=1, max_new_tokens=20)
    assert [each.kind for each in assert_sound(bicycle)] == ["cut_off"]
    loop = bicycle.fork(max_new_tokens=84).diagnose()[0]
    assert (loop.kind, loop.is_workaround) == ("loop", True)
    assert_sound(loop.fixed)


def test_a_base_model_that_would_end_by_chance(search_with):
    story = "After a long day at work, Maria decided to"
    search = search_with(DISTILGPT2, story, num_beams=1, max_new_tokens=24, repetition_penalty=1.2)
    assert search.fork(max_new_tokens=96).run().results[0].finish_reason == "eos"
    assert_sound(search)


def test_a_models_own_summarization_settings(pretrained):
    model, tokenizer = pretrained(T5)
    settings = dict(model.config.task_specific_params["summarization"])
    text = "The tower was built in 1889 for a fair in Paris. It is made of iron. Millions of people visit it each year."
    assert_sound(Search(model, settings.pop("prefix") + text, tokenizer, **settings))


@pytest.mark.slow
def test_half_precision_is_not_blamed_for_a_sound_answer():
    findings = Search(SMOL, asking("Explain how a rainbow forms."), num_beams=1, max_new_tokens=64).diagnose()
    assert [each.kind for each in findings] == ["cut_off"]
    assert "float32" not in findings[0].sentence


def test_a_tool_call_under_a_grammar(pretrained):
    import xgrammar
    import xgrammar.contrib.hf

    model, tokenizer = pretrained(SMOL)
    schema = {"type": "object", "properties": {"name": {"enum": ["get_weather"]}}, "required": ["name"]}
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(tokenizer))
    grammar = xgrammar.contrib.hf.LogitsProcessor(compiler.compile_json_schema(schema, any_whitespace=False))
    search = Search(model, asking("What is the weather in Paris?"), tokenizer, num_beams=1, logits_processor=[grammar])
    assert "the grammar (xgrammar)" in repr(assert_sound(search))


def test_a_rule_is_shown_at_the_first_step_that_it_decided(search_with):
    def counting(**settings):
        return search_with("distilbert/distilgpt2", "1, 2, 3, 4, 5,", num_beams=1, max_new_tokens=6, **settings).run()

    spoiled = counting(repetition_penalty=2.0)
    pairs = zip(spoiled.results[0].tokens, counting().results[0].tokens, strict=True)
    first = next(step for step, (a, b) in enumerate(pairs, 1) if a != b)
    assert f"At step {first}," in spoiled.diagnose(expected="6, 7, 8")[0].sentence
