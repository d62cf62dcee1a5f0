"""The basics of `Search`: the fates of candidates, the cursor, limits, interrupts and bad input."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers as tf

import beamviz
from beamviz import Search
from beamviz.backends.hf.tree_attention.cache import TreeCache
from beamviz.store.tree import PrefixTree
from tests.support import tiny
from tests.support.tiny import WORDS, on_table


def fates(search, number):
    def spelled(key):
        return " ".join(WORDS[token] for token in search.nodes.tokens(key))

    return [(spelled(c.key), c.fate) for c in search.steps[number - 1].candidates]


def test_the_table_on_paper():
    search = on_table().run()
    assert fates(search, 1) == [("the", "kept"), ("a", "kept")]
    assert fates(search, 2) == [
        ("a cat", "kept"),
        ("the dog", "kept"),
        ("the cat", "pruned"),
        ("the </s>", "eos_ranked_low"),
    ]
    assert fates(search, 3)[:2] == [("a cat </s>", "finished"), ("the dog </s>", "finished")]
    assert search.steps[1].cut == pytest.approx(math.log(0.6 * 0.4))
    assert search.steps[1].margin == pytest.approx(math.log(0.4 / 0.35), abs=1e-6)
    assert [math.exp(result.log_prob) for result in search.results] == pytest.approx([0.324, 0.144])
    assert [result.finish_reason for result in search.results] == ["eos", "eos"]
    assert "early_stopping=False" in search.stop_reason
    node = search.nodes[search.results[0].key]
    assert (node["token"], node["depth"], node["parent"]) == (1, 3, search.steps[1].candidates[0].key)
    assert float(node["log_prob"]) == pytest.approx(math.log(0.9))
    assert on_table(num_beams=1).run().results[0].text == "the dog </s>"
    assert search.verify()


def test_every_text_that_entered_the_pool_is_a_result_or_was_evicted():
    seen = set()
    for seed in range(30):
        search = Search(tiny.random_table(seed), [1], num_beams=3, eos_token_id=0, max_new_tokens=7).run()
        entered = {c.key for step in search.steps for c in step.candidates if c.fate in ("finished", "cut_off")}
        evicted = {key for step in search.steps for key in step.evicted}
        assert {result.key for result in search.results} == entered - evicted
        assert evicted <= entered
        seen |= {c.fate for step in search.steps for c in step.candidates}
        if evicted:
            seen.add("later")
    assert seen == {"kept", "pruned", "finished", "eos_ranked_low", "evicted", "cut_off", "later"}


def test_fillers_can_end_a_search_and_it_says_so():
    allowed = lambda _, ids: [3, 2]  # noqa: E731
    settings = {"num_beams": 4, "early_stopping": True, "prefix_allowed_tokens_fn": allowed, "max_new_tokens": 9}
    search = Search(tiny.model("gpt2"), [5], **settings).run()
    tiny.assert_same(search.results, tiny.generated(tiny.model("gpt2"), [5], **settings))
    assert "filler" in search.stop_reason
    assert all(c.score > -1e3 for step in search.steps for c in step.candidates)


def test_ties_and_rounding_are_flagged():
    def flag(logits):
        return Search(lambda ids: torch.tensor([logits] * len(ids)), [0], num_beams=2).step().close_call

    assert [flag([1, 0, x, -3]) for x in (0.0, -5e-7, -0.1)] == ["tie", "rounding", None]


def test_rules_are_named():
    class NoDogs(tf.LogitsProcessor):
        def __call__(self, input_ids, scores):
            scores[:, 4] = -torch.inf
            return scores

    search = on_table(logits_processor=[NoDogs()], min_new_tokens=3, sequence_bias=[[[3], -0.5]]).run()
    assert {(WORDS[c.token], c.rule) for c in search.steps[1].banned} == {("dog", "NoDogs"), ("</s>", "min_new_tokens")}
    the, a = search.steps[0].candidates
    assert (the.rule, a.rule) == (None, "sequence_bias")
    assert (a.log_prob, a.score) == pytest.approx((math.log(0.4), math.log(0.4) - 0.5))
    dog = search.next_tokens(the.key)[0]
    assert (dog.text, dog.after, dog.rule) == (" dog", -math.inf, "NoDogs")
    assert dog.before == pytest.approx(math.log(0.4))


def test_next_tokens_of_a_node_that_was_never_extended():
    search = on_table().run()
    pruned = search.steps[1].candidates[2]
    assert [(t.text, round(math.exp(t.before), 2)) for t in search.next_tokens(pruned.key)] == [
        (" </s>", 0.9),
        (" the", 0.06),
        (" a", 0.04),
    ]


def test_seeking_and_drawing_run_no_model():
    calls = []
    search = Search(lambda ids: calls.append(1) or tiny.random_table(0)(ids), [1], max_new_tokens=6)
    states = [(search.beams, search.results, search.done)]
    while not search.done:
        search.step()
        states.append((search.beams, search.results, search.done))
    calls.clear()
    for position in (3, 0, 6, 1):
        search.seek(position).figure()
        assert (search.beams, search.results, search.done) == states[position]
    assert search.step() is search.steps[1]
    assert search.run().position == 6
    assert not calls
    with pytest.raises(ValueError, match="over"):
        search.step()
    with pytest.raises(ValueError, match="0 to 6"):
        search.seek(7)


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("where", ["layer", "cache", "rule", "record"])
@pytest.mark.parametrize("kind", ["llama", "t5", "mamba"])
def test_an_interrupt_leaves_the_last_whole_step(kind, where, error, monkeypatch):
    model = tiny.model(kind)
    settings = {"num_beams": 3, "max_new_tokens": 10, "min_new_tokens": 9, "do_sample": True, "seed": 4}
    in_layer = (
        type(next(m for m in model.modules() if type(m).__name__.endswith(("MLP", "LayerFF", "Mixer")))),
        "forward",
    )
    targets = {"layer": in_layer, "rule": (tf.TopKLogitsWarper, "__call__"), "record": (PrefixTree, "add_later")}
    targets["cache"] = in_layer if kind == "mamba" else (TreeCache, "append")
    owner, name = targets[where]
    original = getattr(owner, name)

    pending_errors = []

    def fail_afterwards(*args, **kwargs):
        result = original(*args, **kwargs)
        if pending_errors:
            raise pending_errors.pop()
        return result

    monkeypatch.setattr(owner, name, fail_afterwards)  # before the search, or it would count as a change of the model
    search = Search(model, [4, 5, 6], fast=None if where == "cache" else False, **settings)
    for _ in range(4):
        search.step()
    pending_errors.append(error)
    with pytest.raises(error):
        search.step()
    assert search.position == len(search.steps) == 4
    tiny.assert_same(search.run().results, tiny.generated(model, [4, 5, 6], **settings))


@pytest.mark.more
def test_limits_lie_above_real_use():
    wide = Search(tiny.random_table(0, vocab=20), [1], num_beams=256, max_new_tokens=5).run()
    long = Search(tiny.random_table(0), [1], num_beams=2, max_new_tokens=2048).run()
    assert (len(wide.results), len(long.results[0].tokens)) == (256, 2048)
    assert wide.verify()
    assert long.verify()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_beams": 10**9}, "1,024"),
        ({"max_new_tokens": 10**9}, "16,384"),
        ({"num_beams": 0}, "num_beams"),
        ({"num_beams": 2.5}, "num_beams"),
        ({"length_penalty": math.nan}, "length_penalty"),
        ({"early_stopping": "always"}, "never"),
        ({"strategy": "best"}, "stochastic"),
        ({"num_beam": 4}, "Did you mean num_beams"),
    ],
)
def test_refused_before_a_model_is_looked_for(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Search("/no/such/model", "x", **settings)


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([4], {"guidance_scale": 2.0, "strategy": "exact"}, "guidance_scale"),
        ([4], {"max_time": 1.0}, "max_time"),
        ([4], {"penalty_alpha": 0.6}, "penalty_alpha"),
        ([4], {"stop_strings": "."}, "tokenizer"),
        ([4], {"eos_token_id": 999}, "eos_token_id"),
        ([4], {"num_return_sequences": 5}, "num_return_sequences"),
        ([4], {"language": "de"}, "Whisper"),
        ([4], {"dtype": "float16"}, "already loaded"),
        ([4], {"device": "meta"}, "stays there"),
        ([4], {"max_new_tokens": 256}, "context holds 256"),
        ([4, 5], {"max_length": 2}, "leaves none"),
        ([4] * 300, {}, "context holds 256"),
        ([99], {}, "99"),
        ([0.5], {}, "whole-number"),
        ({"input_ids": [4], "pixel_values": [[0.5]]}, {}, "pixel_values"),
        ([{"role": "user", "content": [{"type": "image", "url": "x.png"}]}], {}, "holds 'image'"),
        ([[4], [5, 6]], {}, "batch of 2"),
        ("text", {}, "no tokenizer"),
        (None, {}, "no prompt"),
        ([{"role": "user", "content": "hi"}], {}, "chat template"),
    ],
)
def test_bad_input_names_its_cause(prompt, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Search(tiny.model("gpt2"), prompt, **settings)


def test_bad_models(tmp_path):
    with pytest.raises(ValueError, match="Could not load the model"):
        Search(tmp_path, "x")
    with pytest.raises(TypeError, match="model must be"):
        Search(5, "x")
    with pytest.raises(ValueError, match="must return logits of shape"):
        Search(lambda ids: torch.zeros(3), [1])
    with pytest.raises(ValueError, match="no BOS"):
        Search(tiny.table, [])
    with pytest.raises(ValueError, match="NaN"):
        Search(lambda ids: torch.full((len(ids), 4), torch.nan), [1]).step()


def test_loading_a_folder_with_dtype_and_device_map(tmp_path):
    tiny.model("llama").save_pretrained(tmp_path)
    search = Search(tmp_path, [4, 5], dtype="bfloat16", device_map={"": "cpu"}).run()
    assert (search.execution.dtype, search.execution.device) == ("bfloat16", "cpu")
    assert search.verify()


@pytest.mark.parametrize(
    ("cuda", "mps", "expected"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_the_order_of_devices(cuda, mps, expected, monkeypatch):
    from beamviz.backends.hf.loading import default_device

    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert default_device().type == expected


def test_numpy_values_and_inference_mode():
    with torch.inference_mode():
        search = Search(tiny.model("gpt2"), np.array([4, 5]), num_beams=np.int64(3), repetition_penalty=2)
        search.step()
    assert search.run().verify()


def test_global_state_and_the_model_are_untouched():
    model = tiny.build("t5")
    snapshot = lambda: (repr(model), model.config.to_json_string(), model.generation_config.to_json_string())  # noqa: E731
    before, random_state, logits = snapshot(), torch.get_rng_state(), tiny.generated(model, [4, 5], num_beams=2)
    torch.set_rng_state(random_state)
    assert Search(model, [4, 5], do_sample=True).run().verify()
    assert torch.equal(torch.get_rng_state(), random_state)
    assert snapshot() == before
    assert tiny.generated(model, [4, 5], num_beams=2) == logits
    assert torch.is_grad_enabled()


def test_importing_the_package_and_its_command_line_does_not_import_torch():
    code = "import sys, beamviz, beamviz.cli; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert all(getattr(beamviz, name) for name in beamviz.__all__)
