"""`why_not` against an answer that is worked out by spying on generate, and `compare`."""

import math
import random

import pytest
import torch

import beamviz
from beamviz import Search
from tests.support import tiny
from tests.support.tiny import on_table


def spied_answer(model, prompt, wanted, settings):
    """The verdict on a whole output, from the scores and beams that pass through generate's processors."""
    seen = []

    def spy(ids, scores):
        seen.append(([tuple(row[start:]) for row in ids.tolist()], scores.clone()))
        return scores

    seq2seq = model.config.is_encoder_decoder
    start, width, eos = 1 if seq2seq else len(prompt), settings["num_beams"], settings["eos_token_id"]
    results = tiny.generated(model, prompt, logits_processor=[spy], **settings)
    with torch.no_grad():
        given = {"decoder_input_ids": torch.tensor([[model.config.decoder_start_token_id, *wanted]])} if seq2seq else {}
        logits = model(torch.tensor([prompt if seq2seq else prompt + list(wanted)]), **given).logits[0, start - 1 : -1]
    score = float(logits.log_softmax(-1)[range(len(wanted)), wanted].sum()) / len(wanted) ** settings["length_penalty"]
    verdict = "found" if results[0][0] == wanted else "search_error" if score > results[0][1] else "model_error"
    if verdict == "model_error" and settings["length_penalty"] != 1:
        without = spied_answer(model, prompt, wanted, settings | {"length_penalty": 1.0})
        verdict = verdict if without["verdict"] == verdict else "setting_error"
    answer = {
        "verdict": verdict,
        "score": score,
        "best_score": results[0][1],
        "step": None,
        "rank": None,
        "margin": None,
    }
    sums = {(): 0.0}
    for step, (beams, scores) in enumerate(seen[: len(wanted)], 1):
        sums = {
            (*beam, t): sums[beam] + v
            for beam, row in zip(beams, scores.tolist(), strict=True)
            for t, v in enumerate(row)
        }
        ranked = sorted(sums, key=sums.get, reverse=True)
        kept = [text for text in ranked if text[-1] != eos or step == settings["max_new_tokens"]][:width]
        rank = ranked.index(wanted[:step]) + 1
        if rank > width if step == len(wanted) else wanted[:step] not in kept:
            return answer | {"step": step, "rank": rank, "margin": sums[kept[-1]] - sums[wanted[:step]]}
    return answer


@pytest.mark.parametrize("seeds", [3, pytest.param(12, marks=pytest.mark.slow)])
@pytest.mark.parametrize("fast", [False, None])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "sliding_mistral", "t5", "bart"])
def test_agrees_with_spying_on_generate(kind, fast, seeds):
    model, verdicts = tiny.model(kind), set()
    for seed in range(seeds):
        rng = random.Random(seed)
        prompt = rng.sample(range(3, tiny.VOCAB), 3)
        settings = {"num_beams": rng.choice([2, 3]), "max_new_tokens": 7, "eos_token_id": rng.randrange(3, tiny.VOCAB)}
        settings |= {"length_penalty": rng.choice([0.0, 1.0]), "forced_eos_token_id": None}
        search = Search(model, prompt, fast=fast, **settings)
        wider = [tokens for tokens, _ in tiny.generated(model, prompt, **settings | {"num_beams": 10})]
        stray = (
            *(t for t in rng.sample(range(3, tiny.VOCAB), 3) if t != settings["eos_token_id"]),
            settings["eos_token_id"],
        )
        for wanted in (*wider[::3], stray):
            answer, expected = search.why_not(wanted, complete=True), spied_answer(model, prompt, wanted, settings)
            assert {name: getattr(answer, name) for name in expected} == pytest.approx(expected, abs=2e-4), seed
            verdicts.add(answer.verdict)
        assert search.position == 0
    assert verdicts >= ({"found", "search_error", "model_error"} if seeds == 12 else {"found", "model_error"})


def test_on_paper():
    answer = on_table(num_beams=1).why_not("a cat", complete=True, max_width=4, progress=False)
    assert (answer.verdict, answer.step, answer.rank, answer.width) == ("search_error", 1, 2, 2)
    assert answer.margin == pytest.approx(math.log(0.6 / 0.4))
    search = on_table()
    assert search.why_not("a").verdict == "found"
    beginning = search.why_not("the dog")
    assert (beginning.verdict, beginning.outcome, beginning.step) == ("model_error", "kept", None)
    assert (beginning.score, beginning.best_score) == pytest.approx((math.log(0.144), math.log(0.324)))
    assert search.why_not("the dog", complete=True).outcome == "finished"
    assert search.why_not("the", complete=True).outcome == "eos_ranked_low"
    assert search.why_not("the dog the cat", complete=True).outcome == "stopped_first"
    assert len(search.explanations) == 5


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        ("cat", "no chance at step 1"),
        ("the bird", "no token for “bird”"),
        ("the </s> the", "end at step 2"),
        ("the dog " * 4, "max_new_tokens=6"),
    ],
)
def test_unreachable(wanted, words):
    answer = on_table().why_not(wanted)
    assert answer.verdict == "unreachable"
    assert words in str(answer)


def test_an_evicted_text():
    searches = (
        Search(tiny.random_table(seed), [1], num_beams=2, eos_token_id=0, max_new_tokens=8).run() for seed in range(30)
    )
    search, step = next((search, step) for search in searches for step in search.steps if step.evicted)
    answer = search.why_not(search.nodes.tokens(step.evicted[0]))
    assert (answer.verdict, answer.outcome, answer.step) == ("model_error", "evicted", None)
    assert f"evicted from the pool of finished texts at step {step.number}" in str(answer)


def test_an_ngram_that_is_in_the_output():
    answer = on_table(no_repeat_ngram_size=2).why_not("the dog the dog")
    assert (answer.verdict, answer.step) == ("banned", 4)
    assert "already in the output, at step 2" in str(answer)


@pytest.mark.parametrize("wanted", ["", "the \ud800", [], [99], None, 1.5])
def test_bad_questions(wanted):
    with pytest.raises((ValueError, TypeError), match="wanted text"):
        on_table().why_not(wanted)


def test_compare_on_paper():
    comparison = beamviz.compare(on_table(num_beams=1), on_table())
    assert (comparison.step, comparison.margin) == (2, pytest.approx(math.log(0.36 / 0.24)))
    assert [found[0].text for found in comparison.results] == ["the dog </s>", "a cat </s>"]
    assert (comparison.dropped[0].step, comparison.dropped[1].outcome) == (1, "finished")
    names = [trace.name for trace in comparison.figure().data if trace.name]
    assert "both" in names
    assert any(name.startswith("only B: num_beams=2") for name in names)
    assert beamviz.compare(on_table(), on_table()).step is None


@pytest.mark.parametrize("other", ["dtype", "model", "penalty"])
def test_compare_finds_the_first_different_step(other):
    settings = {"max_new_tokens": 40, "eos_token_id": 7, "length_penalty": 2.0}
    a = Search(tiny.model("llama"), [4, 5], **settings)
    model = {"dtype": tiny.build("llama").bfloat16(), "model": tiny.model("gpt2"), "penalty": tiny.model("llama")}[
        other
    ]
    b = Search(model, [4, 5], **settings | ({"repetition_penalty": 2.0} if other == "penalty" else {}))
    comparison = beamviz.compare(a, b)
    differs = (n for n in range(1, 40) if {x.tokens for x in a.seek(n).beams} != {x.tokens for x in b.seek(n).beams})
    assert comparison.step == next(differs)
    assert comparison.margin >= 0
    assert comparison.figure().data


def test_a_beginning_that_survives_is_told_where_its_best_continuation_was_pruned():
    # Token 3 is kept at step 1, and loses its three children (0.133 each) to those of token 2 (0.3 each). But its
    # children end for certain, and the others only with 0.3, which leaves them 0.09.
    table = torch.zeros(9, 9)
    table[0, 2:4], table[2, 4:6], table[3, 6:] = torch.tensor([0.6, 0.4]), 0.5, 1 / 3
    table[4:6, 1], table[4:6, 6:], table[[1, 6, 7, 8], 1] = 0.3, 0.7 / 3, 1.0
    settings = {"num_beams": 2, "eos_token_id": 1, "max_new_tokens": 4, "length_penalty": 0.0}
    search = Search(lambda ids: table.log()[ids[:, -1]], [0], **settings)
    later = search.why_not([3])
    assert (later.verdict, later.outcome) == ("search_error", "kept")
    assert "The search pruned that text at step 2." in later.sentence
