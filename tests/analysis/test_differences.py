"""`compare` and `attribute` give the numbers that plain forward passes of the model give."""

import math
import random

import numpy as np
import peft
import pytest
import torch
import transformers as tf

import beamviz
from beamviz import Search
from beamviz.analysis.attribution import effects
from beamviz.answers.attribution import Attribution
from tests.support import tiny

GREEDY = {"num_beams": 1, "max_new_tokens": 6}
NAMES = [f"w{token}" for token in range(tiny.VOCAB)]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.no_grad()
def table(model, prompt, tokens):
    """The log-probabilities before each of `tokens`, from one plain pass."""
    if model.config.is_encoder_decoder:
        written = torch.tensor([[model.config.decoder_start_token_id, *tokens[:-1]]])
        return model(torch.tensor([prompt]), decoder_input_ids=written).logits[0].log_softmax(-1)
    return model(torch.tensor([[*prompt, *tokens[:-1]]])).logits[0, -len(tokens) :].log_softmax(-1)


def total(model, prompt, tokens):
    """Sum the log-probabilities of `tokens` after `prompt`."""
    return float(table(model, prompt, tokens)[range(len(tokens)), list(tokens)].sum())


@pytest.mark.parametrize("kind", ["gpt2", "t5", "bloom"])
@pytest.mark.parametrize("change", ["prompt", "weights"])
def test_tokens_are_scored_under_both(change, kind, tmp_path):
    models = [tiny.model(kind), tiny.build(kind, seed=1) if change == "weights" else tiny.model(kind)]
    prompts = [[4, 5, 6], [4, 9, 6] if change == "prompt" else [4, 5, 6]]
    a, b = (Search(model, prompt, **GREEDY).run() for model, prompt in zip(models, prompts, strict=True))
    found, tokens = beamviz.compare(a, b), a.results[0].tokens
    one, other = (table(model, prompt, tokens) for model, prompt in zip(models, prompts, strict=True))
    expected = [each[range(len(tokens)), list(tokens)] for each in (one, other)] + [(one.exp() * (one - other)).sum(1)]
    np.testing.assert_allclose(found.tokens[["log_prob_a", "log_prob_b", "kl"]].T, torch.stack(expected), atol=1e-4)
    flip = next(
        (n for n, pair in enumerate(zip(tokens, b.results[0].tokens, strict=False), 1) if len(set(pair)) > 1), None
    )
    assert (found.flip, found.step, bool(found.rounding)) == (flip, flip, False)
    assert found.labels == (
        ("prompt with “5”", "prompt with “9”") if change == "prompt" else ("its weights", "other weights")
    )
    assert "B " in str(found.figure().to_dict())
    found.to_html(tmp_path / "page.html")
    a.save(tmp_path / "saved")
    assert beamviz.load(tmp_path / "saved").answers == a.answers != []


def flipped(full, half):
    """Compare two models on one prompt after another, and return the first comparison whose winners differ."""
    pairs = (
        [Search(model, [token], max_new_tokens=20, min_new_tokens=20) for model in (full, half)]
        for token in range(3, tiny.VOCAB)
    )
    return next(each for each in (beamviz.compare(*pair) for pair in pairs) if each.flip)


def test_rounding_explains_a_flip_between_dtypes():
    found = flipped(tiny.build("llama").bfloat16().float(), tiny.build("llama").bfloat16())
    assert (found.labels, found.rounding) == (("float32", "bfloat16"), True)
    assert flipped(tiny.build("llama"), tiny.build("llama").bfloat16()).labels == found.labels
    assert flipped(tiny.build("llama").half(), tiny.build("llama").bfloat16()).labels == ("float16", "bfloat16")


def test_rounding_is_not_blamed_unless_the_weights_are_the_same(tmp_path):
    full, half = tiny.build("llama").bfloat16().float(), tiny.build("llama").bfloat16()
    for name, search in zip("ab", flipped(full, half).searches, strict=True):
        search.save(tmp_path / name)
    reopened = beamviz.compare(beamviz.load(tmp_path / "a"), beamviz.load(tmp_path / "b"))
    assert (reopened.rounding, "weights could not be compared" in str(reopened)) == (None, True)
    half.lm_head.weight.data[7, 3] *= 1.02
    found = flipped(full, half)
    assert (found.labels, found.rounding) == (("float32, its weights", "bfloat16, other weights"), False)


def test_an_adapter_against_its_base():
    torch.manual_seed(0)
    model = peft.get_peft_model(
        tiny.build("llama"), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    ).eval()
    with model.disable_adapter():
        base = Search(model, [4, 5], **GREEDY).run()
    tuned, tokens = Search(model, [4, 5], **GREEDY), base.results[0].tokens
    assert tuned.execution.path == "shared_prefix"
    found = beamviz.compare(base, tuned)
    assert found.labels == ("no adapter", "adapter default")
    assert found.tokens.log_prob_a.sum() == pytest.approx(total(tiny.model("llama"), [4, 5], tokens), abs=1e-4)
    assert found.tokens.log_prob_b.sum() == pytest.approx(total(model, [4, 5], tokens), abs=1e-4)


@pytest.mark.hub
def test_two_tokenizers_align_by_text(pretrained, search_with):
    prompt, text = "The largest city of", " Czechoslovakia in 1950"
    a = search_with("distilbert/distilgpt2", prompt, num_beams=1, max_new_tokens=5).fork(force=text).run()
    found = beamviz.compare(a, search_with(SMOL, prompt, **GREEDY))
    model, tokenizer = pretrained(SMOL)
    expected = total(model, tokenizer.encode(prompt), tokenizer.encode(a.results[0].text))
    assert (found.flip, found.tokens.log_prob_b.sum()) == (1, pytest.approx(expected, abs=1e-3))
    with pytest.raises(ValueError, match="different tokenizers"):
        found.figure()


def test_another_engines_text():
    search = tiny.on_table(num_beams=1)
    facts = [
        (each.step, each.near_tie) for each in (beamviz.compare(search, text) for text in ("the dog", "the cat", "a"))
    ]
    assert facts == [(None, False), (2, True), (1, False)]
    assert beamviz.compare(search, "the cat").margin == pytest.approx(np.log(0.4 / 0.35))
    assert "rules out “·the”" in str(beamviz.compare(search, "the the"))


@pytest.mark.parametrize("kind", ["gpt2", "t5", "bloom"])
def test_effects_are_those_of_leaving_each_word_out(kind, passes_run, tmp_path):
    model, prompt = tiny.model(kind), [4, 9, 6, 11, 7]

    def preference(ids):
        return total(model, ids, [8, 5]) - total(model, ids, [12])

    search = Search(model, " ".join(NAMES[token] for token in prompt), NAMES, **GREEDY).run()
    passes_run.clear()
    found = search.attribute("w8 w5", instead_of="w12", progress=False)
    assert len(passes_run) <= 2
    assert list(found.text) == [NAMES[token] for token in prompt]
    expected = [preference(prompt) - preference(prompt[:n] + prompt[n + 1 :]) for n in range(5)]
    np.testing.assert_allclose(found.effect, expected, atol=1e-4)
    by_ids = Search(model, prompt, **GREEDY).attribute([8, 5], [12], progress=False)
    np.testing.assert_allclose(by_ids.effect, expected, atol=1e-4)
    search.save(tmp_path / "saved")
    assert beamviz.load(tmp_path / "saved").answers == search.answers


def test_the_effects_on_a_text_that_has_no_chance():
    # Only the last word counts. "dog" has no chance after "cat", and 40% after "the".
    search = Search(tiny.table, "a the cat", tiny.WORDS, **GREEDY)
    assert list(search.attribute("dog", progress=False).effect[:2]) == [0, 0]
    assert "Without “cat”, that rises to 40%" in str(search.answers[-1])
    with pytest.raises(ValueError, match="no effect can be measured"):
        search.attribute("dog", instead_of="cat", progress=False)


def test_a_long_prompt_goes_by_sentence_and_then_by_word(monkeypatch):
    def model(ids):  # writes "yes" if the prompt holds "key"
        return torch.nn.functional.one_hot((ids == 2).any(1).long(), 5) * 4.0

    monkeypatch.setattr(effects, "MOST_WORDS", 10)
    search = Search(model, "a a a a a. a a a a a. a a key a. a a a a.", ["no", "yes", "key", "a", "a."], **GREEDY)
    found = search.attribute("yes", "no", progress=False)
    assert list(found.text[5:]) == ["a a a a a.", "a", "a", "key", "a.", "a a a a."]
    assert list(found.text[found.effect != 0]) == ["key"]
    assert found.effect.max() == pytest.approx(8)


@pytest.mark.hub
def test_a_chats_template_is_left_alone(pretrained, search_with):
    def ids(content):
        return tokenizer.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)[
            "input_ids"
        ]

    (model, tokenizer), text = pretrained(SMOL), "Paris"
    found = search_with(SMOL, [{"role": "user", "content": "Capital of France?"}], **GREEDY).attribute(
        text, progress=False
    )
    assert list(found.text) == ["Capital", "of", "France?"]
    scores = [total(model, ids(content), tokenizer.encode(text)) for content in ("Capital of France?", "Capital of")]
    assert found.effect[2] == pytest.approx(scores[0] - scores[1], abs=1e-3)
    templated = search_with(SMOL, ids("Capital of France?"), **GREEDY).attribute(text, progress=False)
    assert list(templated.text[-4:]) == ["Face", "Capital", "of", "France?"]  # after the default system message
    typed = search_with(SMOL, tokenizer.decode(ids("Capital of France?")), **GREEDY).attribute(text, progress=False)
    assert list(typed.text) == list(templated.text)
    np.testing.assert_allclose(typed.effect[-3:], found.effect, atol=1e-3)


@pytest.mark.hub
def test_a_word_is_left_out_without_its_line_break(pretrained, search_with):
    name, prompt = "distilbert/distilgpt2", "The end.\n\nDear Sir\n  or Madam"
    model, tokenizer = pretrained(name)
    found = search_with(name, prompt, **GREEDY).attribute(",", progress=False)
    assert list(found.text) == prompt.split()
    shorter = [prompt.replace(word, "") for word in ("The ", " end.", "Dear ", " Sir", "or ", " Madam")]
    whole, *rest = (total(model, tokenizer.encode(text), tokenizer.encode(",")) for text in (prompt, *shorter))
    np.testing.assert_allclose(found.effect, [whole - each for each in rest], atol=1e-3)


def test_the_largest_effects_are_told_as_percentages():
    def sentences(instead_of, *values):
        return repr(Attribution("x", instead_of, math.log(0.25), ["a", " b", " c", " d"], list(values)))

    assert sentences(None, -math.log(2), math.log(5), None, 0.01) == (
        "The model gives “x” 25%. Without “b”, that falls to 5%. Without “a”, that rises to 50%."
    )
    assert sentences("y", -math.log(4), 0.0, None, 0.0) == (
        "Given only “x” and “y”, the model gives the first 20%. Without “a”, that rises to 50%."
    )
    assert "hardly changes" in sentences(None, 0.0, 0.001, None, 0.0)
    assert 'title="+0.79"' in Attribution("x", None, -1.0, ["a", " b"], [0.791504, None]).html()


def retrieved(count, length):
    """Each passage begins with words of its own, so that it is in the prompt once."""
    rng = random.Random(0)
    passages = []
    for index in range(count):
        words = [NAMES[3 + index], NAMES[3 + index], *rng.choices(NAMES[3:], k=length - 2)]
        passages.append(" ".join(words))
    return passages


@pytest.mark.parametrize("kind", ["llama", "t5"])
@pytest.mark.parametrize("as_ids", [False, True])
def test_spans_are_left_out_whole(kind, as_ids):
    model, passages = tiny.model(kind), retrieved(3, 6)

    def ids(parts):
        return [NAMES.index(word) for word in " ".join(parts).split()]

    prompt = ids([*passages, "w4"]) if as_ids else " ".join([*passages, "w4"])
    found = Search(model, prompt, NAMES, **GREEDY).attribute([8, 5], spans=passages[::-1], progress=False)
    assert list(found.text) == passages
    without = [total(model, ids([*passages[:n], *passages[n + 1 :], "w4"]), [8, 5]) for n in range(3)]
    np.testing.assert_allclose(
        found.effect, total(model, ids([*passages, "w4"]), [8, 5]) - np.array(without), atol=1e-4
    )
    assert repr(found).startswith("The model gives “")


@pytest.mark.parametrize(
    ("spans", "words"),
    [(["w9"], "not in the prompt"), (["w4"], "2 times"), (["w4 w5", "w5 w4"], "overlap"), ("w5", "list"), ([], "list")],
)
def test_bad_spans(spans, words):
    with pytest.raises(ValueError, match=words):
        Search(tiny.model("llama"), "w4 w5 w4", NAMES, **GREEDY).attribute([8], spans=spans, progress=False)


@pytest.mark.hub
@pytest.mark.parametrize("names_them", [True, False])
def test_twenty_one_passages_take_at_most_fifteen_passes(names_them, pretrained, passes_run):
    tokenizer = pretrained(SMOL)[1]
    config = tf.LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    model = tf.LlamaForCausalLM(config).eval()
    sentence = "Station {} was opened in the spring, and it is known for its clock. "
    passages = [
        f"[{index}] " + "".join(sentence.format(index * 4 + n) for n in range(4)).strip() for index in range(21)
    ]

    def ids(parts):
        messages = [{"role": "user", "content": "\n\n".join([*parts, "Which has a clock?"])}]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    search = Search(model, ids(passages), tokenizer, **GREEDY).run()
    passes_run.clear()
    found = search.attribute([9], spans=passages if names_them else None, progress=False)
    assert len(ids(passages)) > 1400
    assert len(ids(passages)) < sum(passes_run) <= 15 * len(ids(passages))
    by_text = dict(zip(found.text, found.effect, strict=True))
    index = next(index for index in range(1, 21) if passages[index] in by_text)
    expected = total(model, ids(passages), [9]) - total(model, ids(passages[:index] + passages[index + 1 :]), [9])
    assert by_text[passages[index]] == pytest.approx(expected, abs=1e-5)
