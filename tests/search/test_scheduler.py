"""Many searches in one batch give the same results as they do alone, in few forward passes."""

import pytest
import torch

import beamviz
from beamviz import Search, run_all
from beamviz.backends.hf import session
from beamviz.backends.hf.padded_batch import PaddedBatch
from beamviz.backends.hf.tree_attention import planning
from tests.support import tiny
from tests.support.seeds import more
from tests.support.settings import STRATEGIES

EXACTLY = {"max_new_tokens": 8, "min_new_tokens": 8}


@pytest.mark.filterwarnings("ignore::beamviz.api.NoticeWarning")
@pytest.mark.parametrize("budget", [2**29, 2**16])
@pytest.mark.parametrize("kind", tiny.CONFIGS)
def test_a_batch_of_searches_equals_generate(kind, budget, monkeypatch):
    monkeypatch.setattr(session, "_HOST_BUDGET", budget)
    model = tiny.model(kind)
    cases = [tiny.random_case(seed) for seed in range(12)]
    cases += [(cases[0][0], settings) for _, settings in cases[1:4]]
    searches = [Search(model, prompt, **settings) for prompt, settings in cases]
    searches[2].step()
    assert run_all(iter(searches)) == searches
    for search, (prompt, settings) in zip(searches, cases, strict=True):
        assert search.done
        tiny.assert_same(search.results, tiny.generated(model, prompt, **settings))


@pytest.mark.filterwarnings("ignore::beamviz.api.NoticeWarning")
@pytest.mark.parametrize("kind", ["gpt2", "t5", "bloom"])
def test_forks_strategies_and_other_models_share_a_batch(kind):
    def make():
        first = Search(tiny.model(kind), [4, 5], **EXACTLY).run()
        forks = [
            first.seek(at).fork(**how) for at, how in enumerate([{}, {"ban": 7}, {"force": [9]}, {"num_beams": 7}])
        ]
        others = [Search(tiny.model(kind), [6], max_new_tokens=8, **settings) for settings in STRATEGIES]
        return [*forks, *others, tiny.on_table(), Search(tiny.model("llama"), [4, 5], fast=False), first, first]

    for shared, alone in zip(run_all(make()), make(), strict=True):
        tiny.assert_same(shared.results, tiny.pairs(alone.run()))


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_each_node_runs_once_and_all_prompts_share_each_pass(kind, passes_run):
    prompts = [[4, 5], [6, 7, 8], [9]]
    searches = [Search(tiny.model(kind), ids, num_beams=width, **EXACTLY) for ids in prompts for width in range(1, 7)]
    passes_run.clear()
    run_all(searches)
    nodes = {beam.key for search in searches for position in range(1, 8) for beam in search.seek(position).beams}
    assert len(passes_run) == 8
    assert sum(passes_run[1:]) == len(nodes)


@pytest.mark.parametrize("kind", ["bloom", "mamba"])
def test_the_reference_path_batches_by_padding(kind, monkeypatch):
    model = tiny.model(kind)
    sizes = []
    extend = PaddedBatch.extend
    searches = [Search(model, [4 + n] * n, max_new_tokens=4 + n, min_new_tokens=4 + n) for n in (1, 2, 3)]
    monkeypatch.setattr(PaddedBatch, "extend", lambda self, asks: sizes.append(len(asks)) or extend(self, asks))
    assert all(search.verify() for search in run_all(searches))
    assert sizes[-6:] == [3, 3, 3, 3, 2, 1]


def test_attention_grows_with_the_samples_and_not_their_square(monkeypatch):
    def pairs_attended(samples):
        sizes.clear()
        settings = {"num_beams": 1, "do_sample": True, "num_return_sequences": samples, "temperature": 9.0, "seed": 0}
        search = Search(tiny.model("llama"), [4, 5], **settings, **EXACTLY).run()
        assert search.execution.path == "shared_prefix"
        assert search.verify()
        return sum(view.sees.size for views in sizes for view in views)

    sizes, blocks = [], planning._blocks
    monkeypatch.setattr(planning, "_blocks", lambda *args: sizes.append(blocks(*args)) or sizes[-1])
    assert pairs_attended(2000) <= 11 * pairs_attended(200)


def test_a_failing_search_leaves_the_others_at_a_whole_step():
    def fail(ids, scores):
        if ids.shape[1] == 5:
            raise KeyboardInterrupt
        return scores

    model = tiny.model("gpt2")
    sound = [Search(model, [4, n], **EXACTLY) for n in (5, 6)]
    with pytest.raises(KeyboardInterrupt):
        run_all([sound[0], Search(model, [4, 5], logits_processor=[fail], **EXACTLY), sound[1]])
    assert [len(search.steps) for search in sound] == [4, 3]
    assert all(search.run().verify() for search in sound)
    with pytest.raises(TypeError, match="not str"):
        run_all(["a prompt"])
    assert run_all([]) == []


def test_a_changed_model_is_noticed_by_every_search():
    model = tiny.build("gpt2")
    old = Search(model, [4], **EXACTLY)
    model.transformer.h[0].mlp.c_fc.weight.data[3, 5] += 1
    with pytest.raises(ValueError, match="has changed"):
        run_all([Search(model, [4], **EXACTLY), old])


def test_one_stateful_processor_serves_many_searches():
    class Countdown:
        calls = 0

        def __call__(self, ids, scores):
            self.calls += 1
            return scores.index_fill(1, torch.tensor([3 + self.calls]), 5.0)

    shared = Countdown()
    searches = [Search(tiny.model("gpt2"), [n], logits_processor=[shared], num_beams=1, **EXACTLY) for n in (4, 5)]
    assert [search.results[0].tokens for search in run_all(searches)] == [tuple(range(4, 12))] * 2


@pytest.mark.parametrize("kind", ["gpt2", more("t5"), more("bloom")])
def test_an_audit_row_is_the_same_whatever_its_neighbours(kind):
    rows = [([3 + n % 20] * (1 + n % 4), [4 + n % 7, 5]) for n in range(12)]
    table = beamviz.audit(tiny.model(kind), rows, num_beams=[1, 3], max_new_tokens=6, progress=False).to_dataframe()
    for row in table.itertuples():
        search = Search(tiny.model(kind), row.source, num_beams=row.num_beams, max_new_tokens=6, fast=False).run()
        answer = search.why_not(row.reference)
        assert (row.output, row.verdict, row.close_call) == (search.results[0].text, answer.verdict, False)
        assert row.score == pytest.approx(answer.score, abs=1e-4)
