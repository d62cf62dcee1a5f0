"""``choices=`` and exact search, against `generate` with a dictionary as its trie and against brute force."""

import random

import pandas as pd
import pytest
import torch
import transformers as tf

import beamviz
from tests.support import tiny
from tests.support.catalogue import EOS, random_items, ranked, trie

pytestmark = pytest.mark.filterwarnings("ignore::beamviz.NoticeWarning")
PROMPT = [5, 9, 4]


def start_of(model):
    return 1 if model.config.is_encoder_decoder else len(PROMPT)


@pytest.mark.parametrize("seed", range(12))
def test_choices_give_what_generate_gives_under_a_trie(seed):
    rng = random.Random(seed)
    model, items = tiny.model(rng.choice(["gpt2", "llama", "t5", "bloom"])), random_items(seed)
    settings = {"num_beams": rng.choice([1, 3, 12, 50]), "max_new_tokens": rng.choice([4, 5, 9])}
    settings |= {"length_penalty": rng.choice([0.0, 1.0])} if settings["num_beams"] > 1 else {}
    settings |= rng.choice([{}, {"repetition_penalty": 1.3}, {"renormalize_logits": True}])
    if settings["num_beams"] == 1:
        settings |= {"do_sample": True, "top_k": 5, "seed": seed}
    search = beamviz.Search(model, PROMPT, choices=items, **settings).run()
    expected = tiny.generated(model, PROMPT, prefix_allowed_tokens_fn=trie(items, start_of(model)), **settings)
    tiny.assert_same(search.results, expected)
    assert search.verify()


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
@pytest.mark.parametrize("width", [1, 4])
def test_one_choices_serves_generate_again_and_again(kind, width):
    model, items = tiny.model(kind), random_items(0, lengths=(2,))
    choices, prompts = beamviz.Choices(items, eos_token_id=EOS), torch.tensor([PROMPT, [7, 7, 8]])
    for _ in range(3):  # each prompt is the last call's whole output, which is one token longer than its last step
        settings = {"num_beams": width, "max_new_tokens": 2}
        start = 1 if kind == "t5" else prompts.shape[1]
        expected = model.generate(prompts, prefix_allowed_tokens_fn=trie(items, start), **settings)
        with beamviz.capture() as runs:
            assert torch.equal(model.generate(prompts, logits_processor=[choices], **settings), expected)
        assert list(runs[1].results[0].tokens) == expected[1, -2:].tolist()
        assert runs[1].verify()
        prompts = expected[:, -2:] if kind == "t5" else expected


@pytest.mark.parametrize("settings", [{}, {"do_sample": True}, {"num_beams": 2}])
def test_generate_writes_an_item_even_where_other_rules_leave_it_none(settings):
    model, choices = tiny.model("gpt2"), beamviz.Choices([[9, 8]], eos_token_id=EOS)
    keywords = {"min_new_tokens": 3, "max_new_tokens": 4, "eos_token_id": EOS, "logits_processor": [choices]}
    with beamviz.capture() as runs:
        output = model.generate(torch.tensor([PROMPT]), **keywords, **settings)
    assert output[0, len(PROMPT) :].tolist()[:2] == [9, 8]
    assert set(output[0, len(PROMPT) + 2 :].tolist()) == {EOS}
    runs.report(progress=False)


def test_the_limit_fits_the_choices_and_an_item_needs_no_eos_at_the_limit():
    long_item = [3] * 30
    assert beamviz.Search(tiny.model("gpt2"), PROMPT, choices=[long_item]).run().results[0].tokens == (*long_item, EOS)
    search = beamviz.Search(tiny.table, "<s>", tiny.WORDS, choices=["a dog", "the cat", "the dog"]).run()
    assert [result.text for result in search.results] == ["the dog", "the cat", "a dog"]
    assert search.verify()


def test_with_several_end_tokens_each_item_is_one_result():
    items = random_items(1, 6)
    search = beamviz.Search(tiny.model("gpt2"), PROMPT, choices=items, num_beams=12, eos_token_id=[EOS, 1]).run()
    assert sorted(list(result.tokens[:-1]) for result in search.results) == items


@pytest.mark.parametrize(
    ("choices", "settings", "message"),
    [
        ([], {}, "choices is empty"),
        ("the cat", {}, "must be a list"),
        (["the cat", [2]], {}, "only texts, or only lists of ids"),
        ({"name": ["the cat"]}, {}, "Give the list or the column"),
        (pd.DataFrame({"name": ["the cat"]}), {}, "Give the list or the column"),
        ([2, 3], {}, "only texts, or only lists of ids"),
        (["the cat", " "], {}, "has no token"),
        (["the cow"], {}, "“cow” is not in the word list"),
        ([[2, 99]], {}, "the id 99"),
        (["the cat"], {"max_new_tokens": 1}, "has 2 tokens, which max_new_tokens=1 cuts off"),
        (["a", "the </s> cat"], {}, "Choice 1 goes on after an EOS"),
        (["a", "the cat"], {"eos_token_id": None}, "no eos_token_id"),
    ],
)
def test_choices_that_cannot_be_written_are_refused(choices, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tiny.on_table(choices=choices, **settings)


def test_a_search_with_choices_is_saved_and_resumes_only_with_the_same(tmp_path):
    model, items = tiny.model("gpt2"), random_items(2)
    tiny.assert_debuggable(beamviz.Search(model, PROMPT, choices=items), model, tmp_path, choices=items)
    with pytest.raises(ValueError, match="pass choices="):
        beamviz.load(tmp_path / "midway", model, choices=[*items[1:], [3, 3, 3, 3]])


@pytest.mark.parametrize("seed", range(8))
def test_exact_search_returns_the_true_best(seed):
    rng = random.Random(seed)
    model, items = tiny.model(rng.choice(["gpt2", "t5"])), random_items(seed, 120)
    count, penalty = rng.choice([1, 3, 10, 200]), rng.choice([0.0, 1.0])
    following = trie(items, start_of(model))

    def finite_mask(ids, scores):
        mask = torch.full_like(scores, -1e6)
        for row, text in enumerate(ids):
            mask[row, following(0, text)] = 0
        return scores.log_softmax(-1) + mask

    constraints = [{"choices": items}, {"prefix_allowed_tokens_fn": following}, {"logits_processor": [finite_mask]}]
    constraint = constraints[0 if count == 200 else seed % 3]
    settings = {"strategy": "exact", "num_return_sequences": count, "length_penalty": penalty, "max_new_tokens": 5}
    search = beamviz.Search(model, PROMPT, **settings, **constraint).run()
    tiny.assert_same(search.results, ranked(model, PROMPT, [[*item, EOS] for item in items], penalty)[:count])
    assert search.stop_reason.startswith("Proved")
    tiny.assert_same(search.seek(len(search.steps) // 2).fork().run().results, tiny.pairs(search.run()))


def test_exact_search_refuses_a_processor_that_raises_a_score_or_counts_its_calls():
    class Counting:
        calls = 0

        def __call__(self, ids, scores):
            self.calls += 1
            return scores - 0.1 * self.calls

    for processor, problem in ((lambda ids, scores: scores + 0.01, "raises a score"), (Counting(), "keeps state")):
        with pytest.raises(ValueError, match=problem):
            tiny.on_table(strategy="exact", logits_processor=[processor]).run()


@pytest.mark.hub
def test_texts_as_choices_of_real_models(pretrained, search_with):
    labels = [" Paris", " Paris, Texas", " 東京", " Rome"]
    search = search_with(tiny.DISTILGPT2, "The capital of France is", choices=labels, num_return_sequences=4).run()
    assert sorted(result.text for result in search.results) == sorted(labels)
    assert [search.why_not(result.text.strip()).result_rank for result in search.results] == [1, 2, 3, 4]
    answer = search.why_not("rom")
    assert (answer.verdict, answer.rule) == ("banned", "choices")
    assert "The nearest of them are: “·Rome”" in str(answer)

    assert search_with(tiny.T5, f"{tiny.GERMAN}Yes.", choices=["Ja.", "Nein."]).run().results[0].text == "Ja."
    with pytest.raises(ValueError, match="cannot write the choice “東京”"):
        beamviz.Choices(["Ja.", "東京"], pretrained(tiny.T5)[1])
    with pytest.raises(ValueError, match="another tokenizer"):
        search_with(tiny.T5, "Yes", choices=beamviz.Choices(labels, tf.AutoTokenizer.from_pretrained(tiny.DISTILGPT2)))
