"""`verify` gives `generate` the user's own arguments, so it also catches a search that misread them."""

import threading

import pytest
import torch

from beamviz import Search
from beamviz.backends import idle_settings
from beamviz.backends.hf.inputs import text
from tests.support import tiny


def test_it_names_the_width():
    assert "num_beams=4" in repr(Search(tiny.model("gpt2"), [4, 5]).verify())


def test_a_misread_prompt_is_caught(monkeypatch):
    read = text.read_arrays
    monkeypatch.setattr(text, "read_arrays", lambda given: read({"input_ids": given["input_ids"]}))
    assert not Search(tiny.model("gpt2"), {"input_ids": [4, 5, 6], "attention_mask": [0, 1, 1]}).verify()


def test_a_dropped_keyword_is_caught(monkeypatch):
    monkeypatch.setattr(idle_settings, "IDLE", {"repetition_penalty"})
    with pytest.warns(UserWarning, match="no effect"):
        search = Search(tiny.model("gpt2"), [4, 5], repetition_penalty=3.0)
    assert not search.verify()


def test_later_edits_of_the_prompt_do_not_reach_it():
    prompt = torch.tensor([[4, 5]])
    search = Search(tiny.model("gpt2"), prompt)
    prompt[0, 0] = 9
    assert search.verify()


def test_it_raises_only_value_errors(monkeypatch):
    def broken(ids, scores):
        raise KeyError("oops")

    with pytest.raises(ValueError, match="KeyError"):
        Search(tiny.model("gpt2"), [4, 5], logits_processor=[broken]).verify()
    search = Search(tiny.model("gpt2"), [4, 5]).run()
    monkeypatch.setattr(type(tiny.model("gpt2")), "forward", lambda *args, **kwargs: 1 / 0)
    with pytest.raises(ValueError, match="generate itself fails"):
        search.verify()


def test_threads_disturb_neither_it_nor_the_global_random_numbers():
    model, verdicts = tiny.model("llama"), []
    searches = [Search(model, [4, 5], num_beams=2, do_sample=True, seed=seed).run() for seed in range(6)]
    threads = [threading.Thread(target=lambda s=search: verdicts.append(s.verify())) for search in searches]
    torch.manual_seed(0)
    drawn = []
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        drawn.append(float(torch.rand(())))
    torch.manual_seed(0)
    assert drawn == [float(torch.rand(())) for _ in drawn]
    assert list(map(bool, verdicts)) == [True] * 6
