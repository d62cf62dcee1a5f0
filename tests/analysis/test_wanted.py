"""A wanted text is read as it was meant, however the output was decoded and whatever tokens spell it."""

import functools
import itertools
import math
import random
import re
import unicodedata
from typing import Literal

import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import beamviz
from beamviz import Search
from beamviz.analysis.expected import read_expected
from beamviz.analysis.wanted import unwritten
from tests.support import tiny
from tests.support.seeds import more
from tests.support.tiny import DISTILGPT2, GERMAN, T5, on_table

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIGHTHOUSE = "The old lighthouse keeper opened the door and"
WORDS = ["the", "there", "then", "cat", "cats", "catalog", "café", "cafe\u0301s", "Việt", "Viê\u0323t", "北京", "北方"]
WORDS += ["语言", "说话", "한국", "😀", "👩\u200d🔬", "x,", "42"]
SPECIAL = ["<pad>", "<s>", "</s>"]
PAD, BOS, EOS = range(3)


@functools.cache
def tokenizer_of(kind):
    """A small tokenizer with merges, which spells the rarer characters byte by byte."""
    rng = random.Random(0)
    corpus = [" ".join(rng.choices(WORDS[:13], k=8)) for _ in range(50)]
    if kind == "byte_level":
        core = Tokenizer(models.BPE())
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        options = {"special_tokens": SPECIAL, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
        core.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=290, show_progress=False, **options))
    else:
        pieces = [(name, 0.0) for name in (*SPECIAL, "<unk>")] + [(f"<0x{byte:02X}>", -20.0) for byte in range(256)]
        parts = {*"▁thecarnslogé北京", "▁the", "▁there", "▁cat", "▁cata", "▁ca", "log", "talog", "▁北京", "▁caf", "en"}
        core = Tokenizer(models.Unigram(pieces + [(part, -3.0) for part in sorted(parts)], 3, byte_fallback=True))
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        core.decoder = decoders.Sequence(steps)
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>")


def spelled_at_random(tokenizer, text, rng):
    """Tokens for a text that are mostly not the tokenizer's own, as a model under a grammar writes them."""
    anchor = tokenizer.encode("\n", add_special_tokens=False)
    cuts = [0, *sorted(rng.sample(range(1, len(text)), 3)), len(text)]
    parts = [text[start:stop] for start, stop in itertools.pairwise(cuts)]
    return [token for part in parts for token in tokenizer.encode("\n" + part, add_special_tokens=False)[len(anchor) :]]


def scripted(tokenizer, prompt, script, **settings):
    """A greedy search on a model that writes `script`, and gives every other token a small chance."""

    def model(ids):
        logits = torch.zeros(len(ids), len(tokenizer))
        logits[:, script[min(ids.shape[1] - len(prompt), len(script) - 1)]] = 12.0
        return logits

    settings = {"num_beams": 1, "max_new_tokens": 200} | settings
    return Search(model, prompt, tokenizer, eos_token_id=EOS, pad_token_id=PAD, **settings)


def random_call(kind, rng):
    """A tokenizer, the ids of a prompt, the text that follows, and that text's tokens."""
    prompt, text = (" ".join(rng.choices(WORDS, k=count)) for count in (rng.choice([1, 1, 4]), 5))
    start = [BOS] * rng.randrange(2)
    if kind == "word_list":
        words = [*SPECIAL, *WORDS]
        return words, start + list(map(words.index, prompt.split())), text, list(map(words.index, text.split()))
    tokenizer = tokenizer_of(kind)
    script = spelled_at_random(tokenizer, " " + text, rng)
    return tokenizer, start + tokenizer.encode(prompt, add_special_tokens=False), " " + text, script


def decodings(tokenizer, ids):
    if isinstance(tokenizer, list):
        return [" ".join(tokenizer[token] for token in ids)]
    return [tokenizer.decode(ids, skip_special_tokens=skip) for skip in (False, True)]


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece", "word_list"])
def test_every_decoded_form_of_the_output_is_found(kind):
    for seed in range(25):
        rng = random.Random(seed)
        tokenizer, prompt, _, script = random_call(kind, rng)
        is_cut_off = rng.random() < 0.5  # often in the middle of a character
        output = script[: rng.randrange(2, len(script))] if is_cut_off else [*script, EOS]
        search = scripted(tokenizer, prompt, output, max_new_tokens=len(output) if is_cut_off else 200).run()
        assert list(search.results[0].tokens) == output
        padding = [] if is_cut_off else [PAD, PAD]
        left = [] if kind == "word_list" else [PAD]
        rows = [output, prompt + output, left + prompt + output + padding]
        texts = {search.results[0].text, *(text for row in rows for text in decodings(tokenizer, row))}
        texts |= {unicodedata.normalize(form, text) for text in texts for form in ("NFC", "NFD")}
        for wanted in [*sorted(texts), *rows]:
            answer = search.why_not(wanted, complete=True)
            assert (answer.verdict, list(answer.tokens)) == ("found", output), (seed, wanted)
            assert search.why_not(wanted).verdict == "found", (seed, wanted)


@pytest.mark.parametrize("kind", ["byte_level", more("sentencepiece"), "word_list"])
def test_a_changed_text_falls_where_it_was_changed(kind):
    for seed in range(60):
        rng = random.Random(seed)
        tokenizer, prompt, text, script = random_call(kind, rng)
        search = scripted(tokenizer, prompt, [*script, EOS])
        if kind == "word_list":
            words, index = text.split(), rng.randrange(5)
            words[index] = rng.choice([word for word in ("the", "cat", "cats", "42") if word != words[index]])
            assert search.why_not(" ".join(words)).step == index + 1, seed
            continue
        index = rng.choice([i for i in range(2, len(text)) if not unicodedata.combining(text[i])])
        other = rng.choice([character for character in "tsl 京🙂" if character != text[index]])
        changed = text[:index] + other + text[index + 1 :]
        answer = search.why_not(changed)

        def decoded(tokens):
            return tokenizer.decode([BOS, *tokens]).removeprefix("<s>")  # noqa: B023

        assert unicodedata.normalize("NFC", decoded(answer.tokens)) == unicodedata.normalize("NFC", changed), seed
        assert list(answer.tokens[: answer.step - 1]) == script[: answer.step - 1], seed
        # What comes before the step was not changed, and the token that lost or the one that won reaches the change.
        assert len(decoded(script[: answer.step - 1]).rstrip("\ufffd")) <= index, seed
        ends = [decoded(tokens[: answer.step]) for tokens in (script, answer.tokens)]
        assert any(len(end) > index or end.endswith("\ufffd") for end in ends), seed


def test_a_short_prompt_is_an_echo_only_before_the_output():
    search = Search(tiny.table, "the", tiny.WORDS, num_beams=1, eos_token_id=1)
    assert search.run().results[0].text == "dog </s>"
    assert search.why_not("the dog").verdict == search.why_not([2, 4]).verdict == "found"
    assert search.why_not("the cat").tokens == search.why_not([2, 5]).tokens == (2, 5)


@pytest.mark.parametrize("wanted", ["1 2 34", "12 3 4"])
def test_typed_ids_are_not_split_or_joined_to_match_the_prompt(wanted):
    search = Search(tiny.random_table(0, vocab=40), [1, 2, 3], num_beams=1, max_new_tokens=4)
    assert search.why_not(wanted).tokens == tuple(map(int, wanted.split()))


def test_quotes_and_white_space_go_only_if_the_rest_is_a_whole_output():
    tokenizer = tokenizer_of("byte_level")
    search = scripted(tokenizer, [BOS], [*tokenizer.encode("the cat"), EOS])
    for wanted, difference in (
        ('"the cat"', "the quotes around it."),
        ("the cat\n", "the white space at its end."),
        ("“the cat ”", "the quotes around it and the white space at its end."),
    ):
        answer = search.why_not(wanted)
        assert (answer.verdict, answer.text) == ("found", "the cat")
        assert str(answer).endswith(f"the same as your text but for {difference}")
    for wanted in ('"the"', "the\n", '"the cats"'):
        answer = search.why_not(wanted)
        assert (answer.verdict, answer.text.lstrip(" ")) == ("model_error", wanted)


def test_spellings_are_scored_only_if_there_is_a_choice(monkeypatch):
    scored, score = [], unwritten.score
    monkeypatch.setattr(unwritten, "score", lambda *given, **options: scored.append(1) or score(*given, **options))
    tokenizer = tokenizer_of("byte_level")
    search = scripted(tokenizer, tokenizer.encode("then"), [*tokenizer.encode(" the cat"), EOS])
    assert [search.why_not(text).text for text in ("the cat", "the 42", " 42")] == [" the cat", " the 42", " 42"]
    assert not scored
    search.why_not("42")
    assert len(scored) == 2


def test_the_audit_leaves_a_first_space_to_the_reader():
    tokenizer = tokenizer_of("byte_level")
    for output in ("the cat", " the cat"):
        script = torch.tensor([*tokenizer.encode(output), EOS])

        def model(ids, script=script):
            return 12.0 * torch.eye(len(tokenizer))[script[min(ids.shape[1], len(script)) - 1]].expand(len(ids), -1)

        options = {"tokenizer": tokenizer, "num_beams": 1, "eos_token_id": EOS, "progress": False}
        result = beamviz.audit(model, [([BOS], "the cat")], **options)
        assert list(result.to_dataframe().verdict) == ["found"]
        assert result.search(0).explanations[0].text == output


def test_odds_are_the_same_in_either_unicode_form():
    composed, decomposed = "café", "cafe\u0301"
    for written in (composed, decomposed):
        words = ["<s>", "</s>", written, "a", "dog", "cat"]
        sampling = {"num_beams": 1, "do_sample": True, "seed": 0, "num_return_sequences": 40, "max_new_tokens": 1}
        search = Search(tiny.table, "<s>", words, **sampling).run()
        for typed in (composed, decomposed):
            for outcome in (typed, [typed, "dog"], re.compile(typed)):
                assert search.odds(outcome, rollouts=0, progress=False).estimate == pytest.approx(0.6)


@pytest.mark.parametrize("typed", ["café", "cafe\u0301"])
@pytest.mark.parametrize("written", ["café", "cafe\u0301"])
def test_an_expected_pattern_matches_in_either_unicode_form(typed, written):
    assert read_expected(re.compile(typed))(written)


def test_two_tokenizers_do_not_part_inside_a_character_that_both_write():
    def writing(kind, text):
        tokenizer = tokenizer_of(kind)
        return scripted(tokenizer, [BOS], [*tokenizer.encode(text, add_special_tokens=False), EOS])

    a = writing("byte_level", "😀 cat")
    assert beamviz.compare(a, writing("sentencepiece", "😀 cat")).flip is None
    assert "B goes on with “·the”" in str(beamviz.compare(a, writing("sentencepiece", "😀 the")))
    assert beamviz.compare(a, writing("sentencepiece", "😁 cat")).flip == 1


def test_a_greedy_call_is_answered_without_beams():
    search = on_table(num_beams=1)
    lost, worse = (str(search.why_not(text, complete=True)) for text in ("a cat", "the"))
    # Per token, 0.324 ** (1 / 3) and 0.144 ** (1 / 3); and 0.15 ** (1 / 2).
    assert lost == (
        "Greedy decoding lost “a cat”, although the model prefers it to the output, at 69% per token against 52%. "
        "At step 1 the model gave “·a” 40% and chose “·the” (60%)."
    )
    assert worse.startswith("The model prefers the output to “the”, at 52% per token against 39%. At step 2")
    others = [search.why_not(text, complete=True) for text in ("the dog", "a dog", "the dog the cat")]
    others.append(on_table(num_beams=1, suppress_tokens=[5]).why_not("a cat"))
    assert not re.search(r"beam|prun|pool|score", " ".join(map(str, others)))


def test_the_choices_of_a_constraint_on_paper():
    def allowed(_, ids):
        return [4, 5] if len(ids) == 2 else [1, 2, 3]

    def six_tokens(ids):
        return tiny.TABLE.clamp(min=1e-9).log()[ids[:, -1]]

    search = Search(six_tokens, "<s>", tiny.WORDS, num_beams=1, eos_token_id=1, prefix_allowed_tokens_fn=allowed)
    assert (
        "The texts first differ at step 2, after “the”, where yours has “·cat” and the output has “·dog”. There "
        "prefix_allowed_tokens_fn allows 2 tokens, which share the probability as follows: “·dog” 53%, “·cat” 47%."
    ) in str(search.why_not("the cat"))


def generated(pretrained, name, inputs, **settings):
    """A greedy search, and the row that `generate` returns for it."""
    model, tokenizer = pretrained(name)
    with torch.no_grad():
        row = model.generate(**inputs, num_beams=1, **settings)[0]
    return Search(model, dict(inputs), tokenizer, num_beams=1, **settings), row


@pytest.mark.hub
def test_a_typed_eos_is_a_token_like_any_other(search_with):
    search = search_with(DISTILGPT2, LIGHTHOUSE, num_beams=1, max_new_tokens=6)
    answer = search.why_not(" saw a man<|endoftext|>")
    assert (answer.verdict, answer.step, answer.token) == ("model_error", 4, 50256)
    for wanted in ('" saw a man standing in the"', '"saw a man standing in the"', " saw a man standing in the\n"):
        assert search.why_not(wanted).verdict == "found"
        assert "the same as your text but for" in str(search.explanations[-1])


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        (SMOL, [{"role": "user", "content": "What is the capital of France?"}]),
        (DISTILGPT2, "<|endoftext|>" + LIGHTHOUSE),
        (DISTILGPT2, "Hello there"),
    ],
)
def test_the_decoded_row_of_a_call(name, prompt, pretrained):
    tokenizer = pretrained(name)[1]
    if isinstance(prompt, str):
        inputs = tokenizer(prompt, return_tensors="pt")
    else:
        inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
    search, row = generated(pretrained, name, inputs, max_new_tokens=8)
    for skip in (True, False):
        text = tokenizer.decode(row, skip_special_tokens=skip)
        assert search.why_not(text).verdict == "found"
        assert beamviz.compare(search, text).step is None


@pytest.mark.hub
def test_a_decoder_prefix(pretrained):
    tokenizer = pretrained(T5)[1]
    inputs = tokenizer(GERMAN + "The door is green.", return_tensors="pt")
    inputs["decoder_input_ids"] = torch.tensor([[0, *tokenizer.encode("Das Tor", add_special_tokens=False)]])
    search, row = generated(pretrained, T5, inputs, max_new_tokens=10)
    for wanted in ("Das Tor ist grün.", "ist grün.", tokenizer.decode(row), row):
        assert search.why_not(wanted).verdict == "found"
    assert search.why_not("Das Tor war grün.").token == tokenizer.convert_tokens_to_ids("▁war")


@pytest.mark.hub
def test_a_decomposed_accent(search_with):
    prompt = "One café, two café, three café, four"
    search = search_with(DISTILGPT2, prompt, num_beams=1, max_new_tokens=1).run()
    assert search.results[0].text == " café"
    assert search.why_not(" cafe\u0301").verdict == "found"
    sampling = {"num_beams": 1, "do_sample": True, "seed": 0, "num_return_sequences": 16, "max_new_tokens": 1}
    samples = search_with(DISTILGPT2, prompt, **sampling)
    composed, decomposed = (samples.odds(text, rollouts=0, progress=False) for text in (" café", " cafe\u0301"))
    assert composed.bounds == decomposed.bounds
    assert composed.bounds[0] > 0.3


@pytest.fixture
def uncompiled():
    """outlines compiles the function that applies its mask, which takes far longer than the test."""
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.hub
@pytest.mark.usefixtures("uncompiled")
def test_the_choice_that_lost_under_outlines(pretrained, search_with):
    import outlines

    model, tokenizer = pretrained(DISTILGPT2)
    choices, prompt = ("Yes it is", "No it is not"), "Is the sky blue? Answer:"
    # outlines gives the tokenizer a padding token, so it gets one that no other test uses.
    wrapped = outlines.from_transformers(model, tf.AutoTokenizer.from_pretrained(DISTILGPT2))
    grammar = outlines.Generator(wrapped, Literal[choices]).logits_processor
    search = search_with(DISTILGPT2, prompt, num_beams=1, logits_processor=[grammar], max_new_tokens=10).run()
    [lost] = set(choices) - {search.results[0].text}
    answer = search.why_not(lost)
    assert (answer.text, answer.step, answer.rank) == (lost, 1, 2)

    with torch.no_grad():
        chances = model(**tokenizer(prompt, return_tensors="pt")).logits[0, -1].softmax(0)
    starts = {word: chances[tokenizer.encode(word)].item() for word in ("Y", "Ye", "Yes", "N", "No")}
    assert "There the grammar allows 5 tokens" in str(answer)
    for word in ("Yes", "No"):
        assert f"“{word}” {100 * starts[word] / math.fsum(starts.values()):.0f}%" in str(answer)
    assert "is banned at step 1 by the grammar (outlines)" in str(search.why_not("Maybe"))


@pytest.mark.hub
@pytest.mark.parametrize("width", [1, 2])
def test_json_that_the_model_spelled_in_its_own_tokens(width, pretrained, search_with):
    import xgrammar
    from xgrammar.contrib.hf import LogitsProcessor

    tokenizer = pretrained(DISTILGPT2)[1]
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(tokenizer))
    compiled = compiler.compile_regex(r'\{"city": "Nice", "size": [12]\}')
    rules = {"logits_processor": [beamviz.per_prefix(lambda: LogitsProcessor(compiled))]}
    rules["sequence_bias"] = [[tokenizer.encode("{"), 30.0]]
    search = search_with(DISTILGPT2, "A city as JSON:", num_beams=width, max_new_tokens=30, **rules).run()
    best = search.results[0]
    assert best.tokens[0] == tokenizer.encode("{")[0] != tokenizer.encode(best.text)[0]
    differs = next(step for step in range(1, 30) if re.search("[12]", tokenizer.decode(best.tokens[:step])))
    answer = search.why_not(best.text.translate(str.maketrans("12", "21")))
    assert answer.tokens[: differs - 1] == best.tokens[: differs - 1]
    assert f"The texts first differ at step {differs}," in str(answer)
    banned = search.why_not('{"city": "Nice", "size": 7}')
    assert (banned.verdict, banned.step, banned.rule) == ("banned", differs, "PerPrefix")
    assert width > 1 or answer.step == differs
