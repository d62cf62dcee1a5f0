"""The search returns what generate returns."""

import pytest
import torch
import transformers as tf

from beamviz import Search
from beamviz.backends.hf import compat
from tests.support import tiny
from tests.support.seeds import seeds

PATHS = [(kind, False) for kind in tiny.MAIN]
PATHS += [(kind, None) for kind in tiny.CONFIGS if kind not in (*tiny.REFERENCE_ONLY, *compat.FIXED_ATTENTION)]


@pytest.mark.skipif(compat.REORDERS_EVERY_CACHE, reason="make test-oldest has such a release")
def test_a_cache_that_generate_does_not_reorder_is_refused_by_name():
    model, settings = tiny.model("mamba"), {"num_beams": 4, "max_new_tokens": 8}
    with pytest.raises(ValueError, match="does not reorder the cache of MambaForCausalLM"):
        Search(model, [4, 5], **settings).run()
    for way_out in ({"use_cache": False}, {"num_beams": 1}):
        assert Search(model, [4, 5], **settings | way_out).run().verify()


@pytest.mark.parametrize(("kind", "fast"), PATHS)
@pytest.mark.parametrize("half", seeds(1, 2))
def test_random_settings(kind, fast, half):
    model = tiny.model(kind)
    first = 100 * list(tiny.CONFIGS).index(kind)
    for seed in range(first + half, first + (40 if kind in tiny.MAIN else 8), 2):
        prompt, settings = tiny.random_case(seed)
        search = Search(model, prompt, fast=fast, **settings).run()
        assert search.execution.path == ("reference" if fast is False else "shared_prefix"), search.execution
        tiny.assert_same(search.results, tiny.generated(model, prompt, **settings))
        assert search.verify(), seed


@pytest.mark.parametrize("fast", [False, None])
@pytest.mark.parametrize("kind", tiny.MAIN)
def test_long_enough_to_drop_dead_branches_and_outgrow_a_window(kind, fast):
    model, prompt = tiny.model(kind), [5, 9, 3, 7]
    settings = {"num_beams": 5, "max_new_tokens": 90, "min_new_tokens": 80, "no_repeat_ngram_size": 3}
    search = Search(model, prompt, fast=fast, **settings).run()
    tiny.assert_same(search.results, tiny.generated(model, prompt, **settings))
    assert len(search.steps) >= 80


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_half_precision_adds_up_in_float32(kind, dtype):
    model = tiny.build(kind).to(dtype)
    for seed in range(8):
        prompt, settings = tiny.random_case(seed)
        search = Search(model, prompt, **settings).run()
        assert search.execution.path == "reference"
        tiny.assert_same(search.results, tiny.generated(model, prompt, **settings), tolerance=1e-6)


def test_inherited_defaults_and_their_order():
    model = tiny.build("gpt2")
    model.generation_config.update(num_beams=3, max_length=12, repetition_penalty=1.3, length_penalty=2.0, min_length=6)
    config = tf.GenerationConfig(length_penalty=0.5, min_length=8)
    search = Search(model, [4, 5], generation_config=config, min_length=7).run()
    origins = {
        name: search.settings[name].origin for name in ("num_beams", "length_penalty", "min_length", "do_sample")
    }
    assert origins == {
        "num_beams": "model",
        "length_penalty": "generation_config",
        "min_length": "caller",
        "do_sample": "default",
    }
    tiny.assert_same(search.results, tiny.generated(model, [4, 5], num_beams=3, length_penalty=0.5, min_length=7))


def test_defaults_are_four_beams_and_twenty_tokens():
    search = Search(tiny.model("gpt2"), [4, 5], suppress_tokens=[2]).run()
    assert [len(result.tokens) for result in search.results] == [20] * 4
    assert search.settings["num_beams"].origin == "beamviz"


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bloom"])
def test_left_padding(kind):
    model = tiny.model(kind)
    prompt = {"input_ids": [[0, 0, 5, 6]], "attention_mask": [[0, 0, 1, 1]]}
    search = Search(model, prompt, num_beams=3, repetition_penalty=1.2).run()
    tiny.assert_same(search.results, tiny.generated(model, [0, 0, 5, 6], num_beams=3, repetition_penalty=1.2))


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_without_a_cache(kind):
    search = Search(tiny.model(kind), [5, 6], num_beams=3, use_cache=False).run()
    tiny.assert_same(search.results, tiny.generated(tiny.model(kind), [5, 6], num_beams=3, use_cache=False))


def test_a_decoder_prompt():
    model, start = tiny.model("bart"), torch.tensor([[2, 7, 9]])
    search = Search(model, {"input_ids": [[5, 6]], "decoder_input_ids": start}, max_new_tokens=8).run()
    best = model.generate(torch.tensor([[5, 6]]), decoder_input_ids=start, num_beams=4, max_new_tokens=8)
    assert search.results[0].tokens == tuple(best[0, 3:].tolist())


def test_a_users_stopping_criteria():
    class AfterTwoOdd(tf.StoppingCriteria):
        def __call__(self, input_ids, scores, **kwargs):
            return (input_ids[:, -2:] % 2 == 1).all(1)

    settings = {"num_beams": 4, "length_penalty": 0.0, "stopping_criteria": tf.StoppingCriteriaList([AfterTwoOdd()])}
    search = Search(tiny.model("llama"), [4, 6], **settings).run()
    tiny.assert_same(search.results, tiny.generated(tiny.model("llama"), [4, 6], **settings))
    assert "stopping_criteria" in {result.finish_reason for result in search.results}


def test_verify_shows_the_first_difference():
    model = tiny.build("gpt2")
    search = Search(model, [4, 5], max_new_tokens=8).run()
    model.load_state_dict(tiny.model("gpt2", seed=1).state_dict())
    verification = search.verify()
    assert not verification
    assert verification.step == 1
    assert "Result 1 differs at token" in repr(verification)
