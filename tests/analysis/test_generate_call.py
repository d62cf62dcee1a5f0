"""The search is the user's own call: every input is honoured, or refused by name."""

import pytest
import torch
import transformers as tf

from beamviz import Search
from tests.support import tiny
from tests.support.tiny import DISTILGPT2

INHERITED = {
    "no_repeat_ngram_size": 1,
    "repetition_penalty": 3.0,
    "min_new_tokens": 7,
    "suppress_tokens": list(range(3, 20)),
    "eos_token_id": list(range(3, 20)),
    "do_sample": True,
    "max_new_tokens": 2,
}


@pytest.mark.filterwarnings("ignore::beamviz.api.NoticeWarning")
@pytest.mark.parametrize("name", INHERITED)
def test_none_switches_an_inherited_setting_off(name):
    model = tiny.build("gpt2")
    model.generation_config.update(eos_token_id=list(range(3, 24, 2)) if name == "min_new_tokens" else 2)
    model.generation_config.update(**{name: INHERITED[name]})
    expected = tiny.generated(model, [4, 5], num_beams=3, **{name: None})
    search = Search(model, [4, 5], num_beams=3, **{name: None}).run()
    tiny.assert_same(search.results, expected)
    inherited = Search(model, [4, 5], num_beams=3, seed=0)
    tiny.assert_same(inherited.fork(**{name: None}).run().results, expected)
    assert tiny.pairs(inherited.run()) != tiny.pairs(search)


@pytest.mark.hub
def test_none_for_an_inherited_ngram_size(pretrained, monkeypatch):
    model, tokenizer = pretrained(DISTILGPT2)
    monkeypatch.setattr(model.generation_config, "no_repeat_ngram_size", 2)
    search = Search(model, "one two one two one two", tokenizer, max_new_tokens=6, no_repeat_ngram_size=None)
    assert search.run().results[0].text == " one" * 6


def test_sampling_with_the_default_width_is_announced():
    with pytest.warns(UserWarning, match="beam sampling with num_beams=4"):
        search = Search(tiny.model("gpt2"), [4, 5], do_sample=True)
    assert len(search.run().results) == 4
    assert not Search(tiny.model("gpt2"), [4, 5], do_sample=True, num_beams=4).notices


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bloom", "t5"])
@pytest.mark.parametrize("mask", [[1, 1, 0, 0], [0, 0, 1, 1]])
def test_a_padded_row(mask, kind, recwarn):
    ids, settings = [5 * real + i * real for i, real in enumerate(mask)], {"num_beams": 3, "repetition_penalty": 1.3}
    search = Search(tiny.model(kind), {"input_ids": ids, "attention_mask": mask}, **settings).run()
    expected = tiny.generated(tiny.model(kind), ids, attention_mask=torch.tensor([mask]), **settings)
    tiny.assert_same(search.results, expected)
    assert any("padded on the right" in notice for notice in search.notices) == (kind != "t5" and not mask[-1])
    assert search.why_not([9, 9, 9], complete=False).sums == pytest.approx(
        search.seek(0).fork(force=[9, 9, 9]).why_not([9, 9, 9], complete=False).sums, abs=1e-4
    )


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_inputs_embeds(kind, tmp_path):
    model = tiny.model(kind)
    embeds = torch.randn(1, 3, 32, generator=torch.Generator().manual_seed(0))
    search = Search(model, {"inputs_embeds": embeds}, num_beams=3, max_new_tokens=6).run()
    expected = model.generate(inputs_embeds=embeds, num_beams=3, max_new_tokens=6)[0, kind == "t5" :]
    assert search.results[0].tokens == tuple(expected.tolist())
    tiny.assert_debuggable(search, model, tmp_path)


def test_a_first_parameter_that_is_offloaded_to_disk(tmp_path):
    tiny.model("llama").save_pretrained(tmp_path)
    places = {"model.embed_tokens": "disk"} | dict.fromkeys(
        ("model.layers", "model.norm", "model.rotary_emb", "lm_head"), "cpu"
    )
    model = tf.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    assert model.device.type == "meta"
    search = Search(model, [4, 5], max_new_tokens=6).run()
    tiny.assert_same(search.results, tiny.generated(tiny.model("llama"), [4, 5], num_beams=4, max_new_tokens=6))
    tiny.assert_debuggable(search, model, tmp_path)


def test_token_and_quantization_config_pass_through(tmp_path, monkeypatch):
    tiny.model("llama").save_pretrained(tmp_path)
    calls, config = {}, tf.BitsAndBytesConfig()
    for loader in (tf.AutoConfig, tf.AutoTokenizer, tf.AutoModelForCausalLM):

        def spy(name, loader=loader, load=loader.from_pretrained, **options):
            calls.setdefault(loader, dict(options))
            options.pop("quantization_config", None)
            return load(name, **options)

        monkeypatch.setattr(loader, "from_pretrained", spy)
    search = Search(tmp_path, [4, 5], token="hf_secret", quantization_config=config)
    assert [options["token"] for options in calls.values()] == ["hf_secret"] * 3
    assert calls[tf.AutoModelForCausalLM]["quantization_config"] is config
    search.save(tmp_path / "saved")
    assert b"hf_secret" not in (tmp_path / "saved").read_bytes()


def test_look_alikes_of_an_exact_search():
    for fast in (False, None):
        search = Search(tiny.model("llama"), [4, 5], strategy="exact", node_budget=60, max_new_tokens=6, fast=fast)
        twins = search.run().look_alikes(0.3).twins
        assert twins
        assert all(search.nodes[key]["depth"] == search.nodes[twin]["depth"] for key, twin in twins.items())
