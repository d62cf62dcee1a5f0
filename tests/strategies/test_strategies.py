"""The strategies are checked against recorded outputs of transformers 4.55, brute force and known frequencies."""

import collections
import itertools
import json
import math
import re

import numpy as np
import pytest

from beamviz import Search
from beamviz.strategies import BeamSearch
from tests.support import DATA, tiny
from tests.support.seeds import more
from tests.support.tiny import on_table

RECORDED = json.loads((DATA / "transformers4.json").read_text())


def holds(tokens, constraint):
    """Whether `tokens` contain the phrase of a constraint, or one of its alternative phrases."""
    phrases = constraint if isinstance(constraint[0], list) else [constraint]
    return any(
        list(tokens[start : start + len(phrase)]) == phrase for phrase in phrases for start in range(len(tokens))
    )


def by_score_then_tokens(tokens, score):
    """A sort key that does not depend on how ties fell. Groups often tie, by writing the same text."""
    return -round(score, 3), tokens


def assert_as_recorded(search, case):
    expected = [(tuple(tokens), score) for tokens, score in case["results"]]
    if "num_beam_groups" in case["settings"]:
        ours = sorted(search.results, key=lambda result: by_score_then_tokens(result.tokens, result.score))
        tiny.assert_same(ours, sorted(expected, key=lambda pair: by_score_then_tokens(*pair)))
    else:
        tiny.assert_same(search.results[:1], expected)


@pytest.mark.parametrize("fast", [more(False), None])
@pytest.mark.parametrize("family", ["num_beam_groups", "force_words_ids"])
def test_tiny_models_match_transformers_4(family, fast):
    cases = [case for case in RECORDED if case["model"] in tiny.CONFIGS and family in case["settings"]]
    assert len(cases) == 60
    for case in cases:
        search = Search(tiny.model(case["model"]), case["prompt"], fast=fast, **case["settings"]).run()
        constraints = case["settings"].get("force_words_ids", [])
        assert all(holds(result.tokens, each) for result in search.results for each in constraints)
        if all(holds(case["results"][0][0], each) for each in constraints):
            assert_as_recorded(search, case)
        else:  # where no beam met the constraints, 4.55 returned one that does not
            assert search.results == []


@pytest.mark.hub
@pytest.mark.parametrize(
    "case", [case for case in RECORDED if "/" in case["model"]], ids=lambda case: case["prompt"][-20:]
)
def test_real_models_match_transformers_4(case, search_with):
    assert_as_recorded(search_with(case["model"], case["prompt"], **case["settings"]).run(), case)


def test_forced_words_as_plain_strings():
    search = on_table(num_beams=3, force_words=["dog", ["a cat", "the cat"]]).run()
    assert search.results
    assert all("dog" in result.text and "cat" in result.text for result in search.results)
    assert search.why_not("a cat", complete=True).rule == "force_words"
    impossible = on_table(force_words="dog dog").run()
    assert impossible.results == []
    assert "forced words" in impossible.stop_reason
    with pytest.warns(UserWarning, match="prompt already holds"):
        on_table(force_words="<s>")


def test_groups_show_in_the_record_and_the_tree():
    search = on_table(num_beam_groups=2, diversity_penalty=5.0).run()
    kept = [(tiny.WORDS[c.token], c.group) for c in search.steps[0].candidates if c.fate == "kept"]
    assert kept == [("the", 0), ("a", 1)]
    assert search.steps[0].candidates[-1].rule == "diversity_penalty"
    assert sorted(re.findall(r"#(\d) \S+ group (\w)", str(search.figure().to_dict()))) == [("1", "B"), ("2", "A")]


@pytest.mark.parametrize("penalty", [-0.5, 0.0, 1.0, 2.0])
def test_exact_search_equals_brute_force(penalty):
    shortfalls = 0
    for seed in range(24):
        function = tiny.random_table(seed, vocab=6, sharpness=1.0)
        scores = {text: total / len(text) ** penalty for text, total in tiny.every_text(function, [1], 0, 4).items()}
        search = Search(
            function,
            [1],
            strategy="exact",
            num_beams=1 + seed % 3,
            eos_token_id=0,
            max_new_tokens=4,
            length_penalty=penalty,
        ).run()
        (result,) = search.results
        assert (result.score, scores[result.tokens]) == pytest.approx((max(scores.values()),) * 2, abs=1e-5)
        assert search.stop_reason.startswith("Proved best")
        shortfalls += "falls short by" in search.stop_reason
    assert shortfalls


def test_exact_search_goes_back_for_children_beyond_its_first_expansion():
    def logits_of(ids):  # every first token is about as likely, and only the least likely leads anywhere
        logits = -0.01 * np.arange(12.0)[None].repeat(len(ids), 0)
        logits[ids[:, -1].numpy() == 11, 0] = 9
        if ids.shape[1] == 1:
            logits[:, 0] -= 9
        return logits

    search = Search(logits_of, [1], strategy="exact", num_beams=2, eos_token_id=0, max_new_tokens=3, length_penalty=0.0)
    assert search.run().results[0].tokens == (11, 0)


def test_exact_search_reports_the_shortfall_and_its_budget():
    search = on_table(strategy="exact", num_beams=1, length_penalty=0.0).run()
    assert f"falls short by {math.log(0.324 / 0.144):.4f}" in search.stop_reason
    cut_short = on_table(strategy="exact", node_budget=2).run()
    assert cut_short.stop_reason.startswith("Not proved: node_budget=2")
    assert cut_short.results[0].text == "a cat </s>"


def inclusion(probabilities, count):
    """The chance of each item being among `count` draws without replacement."""
    chances = dict.fromkeys(probabilities, 0.0)
    for order in itertools.permutations(probabilities, count):
        chance, left = 1.0, 1.0
        for item in order:
            chance, left = chance * probabilities[item] / left, left - probabilities[item]
        for item in order:
            chances[item] += chance
    return chances


@pytest.mark.slow
@pytest.mark.parametrize(("width", "temperature"), [(2, 1.0), (3, 2.0)])
def test_stochastic_inclusion_frequencies(width, temperature):
    function, runs = tiny.random_table(5, vocab=3, sharpness=1.0), 1200
    texts = tiny.every_text(lambda ids: function(ids) / temperature, [1], 0, 3)
    expected = inclusion({text: math.exp(total) for text, total in texts.items()}, width)
    search = Search(
        function, [1], strategy="stochastic", num_beams=width, eos_token_id=0, max_new_tokens=3, temperature=temperature
    )
    counts = collections.Counter()
    for seed in range(runs):
        drawn = {result.tokens for result in search.fork(seed=seed).run().results}
        assert len(drawn) == width
        counts.update(drawn)
    for text, chance in expected.items():
        assert abs(counts[text] / runs - chance) < 4 * math.sqrt(chance * (1 - chance) / runs) + 1 / runs, text


def test_a_cap_on_each_beams_candidates():
    function = tiny.random_table(2, vocab=8)
    search = Search(function, [1], num_beams=5, candidates_per_beam=2, max_new_tokens=6).run()
    for step in search.steps:
        for candidate in step.candidates:
            assert candidate.token in [entry.token for entry in search.next_tokens(candidate.parent)[:2]]
    sampled = Search(function, [1], num_beams=5, candidates_per_beam=2, do_sample=True, max_new_tokens=6)
    draws = [tuple(c.token for c in sampled.fork(seed=seed).step().candidates) for seed in range(20)]
    assert {len(tokens) for tokens in draws} == {2}
    assert len(set(draws)) > 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategy": "exact", "do_sample": True}, "do_sample"),
        ({"strategy": "exact", "sequence_bias": [[[2], 1.0]]}, "sequence_bias"),
        ({"strategy": "exact", "exponential_decay_length_penalty": (1, 1.5)}, "exponential_decay"),
        ({"strategy": "stochastic", "num_beam_groups": 2}, "stochastic.* and num_beam_groups"),
        ({"num_beam_groups": 2, "diversity_penalty": 1.0, "force_words": "dog"}, "num_beam_groups and force_words"),
        ({"num_beams": 3, "num_beam_groups": 2, "diversity_penalty": 1.0}, "evenly"),
        ({"num_beam_groups": 2}, "diversity_penalty"),
        ({"num_beams": 1, "force_words": "dog"}, "2 or more"),
        ({"force_words_ids": [3]}, "lists of ids"),
        ({"force_words": []}, "empty"),
    ],
)
def test_senseless_combinations_are_refused_by_name(settings, message):
    with pytest.raises(ValueError, match=message):
        on_table(**settings)


def test_a_users_own_strategy_and_runner():
    class FirstTwoSteps(BeamSearch):
        def settle(self, turn, entries, picks):
            outcome = super().settle(turn, entries, picks)
            return type(outcome)(outcome.entries, outcome.frontier, "Enough." if turn.depth == 2 else None)

    class CachingModel:
        def __init__(self):
            self.known = {}

        def next_logits(self, ids, paths):
            for row, key in zip(ids.tolist(), paths[:, -1].tolist(), strict=True):
                assert self.known.setdefault(key, row) == row
            return tiny.table(ids)

    search = Search(CachingModel(), "<s>", tiny.WORDS, num_beams=2, strategy=FirstTwoSteps).run()
    assert (search.stop_reason, [beam.text for beam in search.beams]) == ("Enough.", ["a cat", "the dog"])
    assert Search(CachingModel(), "<s>", tiny.WORDS, eos_token_id=1).run().verify()
