"""The search is the user's own call: every input is honoured, or refused by name."""

import pytest

from beamviz import Search
from tests import tiny
from tests.tiny import DISTILGPT2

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
    inherited = Search(model, [4, 5], num_beams=3)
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
