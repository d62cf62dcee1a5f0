"""`Search.odds` agrees with the exact odds, which are found by listing every text of a small table model."""

import math
import re
import statistics

import pytest

import beamviz
from beamviz import Search
from tests.support import tiny
from tests.support.seeds import more
from tests.support.tiny import on_table

SAMPLING = {"num_beams": 1, "do_sample": True}


def has_a_three(text):
    return "3" in text.split()[1:]


def truth(model, limit):
    """Compute the exact probability of `has_a_three`."""
    texts = tiny.every_text(model, [1], 0, limit)
    return sum(math.exp(total) for tokens, total in texts.items() if 3 in tokens[1:])


def sampled(model, limit, samples, seed):
    return Search(model, [1], **SAMPLING, eos_token_id=0, max_new_tokens=limit, num_return_sequences=samples, seed=seed)


@pytest.mark.parametrize("seed", range(6))
def test_the_bounds_hold_and_meet_given_budget(seed):
    model = tiny.random_table(seed)
    search = sampled(model, 4, 10, seed)
    exact = truth(model, 4)
    widths = []
    for budget in (0, 3, 20, 100):
        odds = search.odds(has_a_three, budget, rollouts=0, progress=False)
        assert odds.bounds[0] - 1e-6 <= exact <= odds.bounds[1] + 1e-6
        assert odds.bounds[0] <= odds.interval[0] <= odds.estimate <= odds.interval[1] <= odds.bounds[1]
        widths.append(odds.bounds[1] - odds.bounds[0])
    assert widths == sorted(widths, reverse=True)
    assert widths[0] > 0.01 > 1e-5 > widths[-1]


@pytest.mark.parametrize(("sharpness", "budget"), [more(0.5, 0), more(1.5, 0), (1.5, 10)])
def test_the_estimate_is_unbiased_covers_and_beats_counting(sharpness, budget):
    model = tiny.random_table(2, sharpness=sharpness)
    trials = 200
    exact = truth(model, 5)
    errors, counted = [], []
    covered = 0
    for seed in range(trials):
        search = sampled(model, 5, 40, seed)
        odds = search.odds(has_a_three, budget, rollouts=0, progress=False)
        errors.append(odds.estimate - exact)
        counted.append(statistics.mean(has_a_three(result.text) for result in search.run().results) - exact)
        covered += odds.interval[0] <= exact <= odds.interval[1]
    assert abs(statistics.mean(errors)) < 3 * statistics.stdev(errors) / math.sqrt(trials)
    assert covered >= 0.95 * trials - 2 * math.sqrt(trials * 0.95 * 0.05)
    assert statistics.stdev(errors) < 0.9 * statistics.stdev(counted)


def test_the_odds_are_under_the_rules_and_given_what_is_forced():
    def exact(search):
        return search.odds(lambda text: text.startswith("a cat"), 500, rollouts=0, progress=False).bounds

    assert exact(on_table(**SAMPLING, seed=0)) == pytest.approx((0.36, 0.36))
    assert exact(on_table(**SAMPLING, seed=0, temperature=0.5))[0] == pytest.approx(0.16 / 0.52 * 0.81 / 0.8158)
    assert exact(on_table(**SAMPLING, seed=0, top_p=0.5)) == pytest.approx((0, 0), abs=1e-6)
    allowed = {"prefix_allowed_tokens_fn": lambda _, ids: [1, 3, 4, 5], "num_return_sequences": 30}  # never "the"
    assert exact(on_table(**SAMPLING, seed=0, **allowed)) == pytest.approx((0.9, 0.9))
    forced = on_table(**SAMPLING, seed=0, num_return_sequences=50).fork(force="a")
    assert exact(forced) == pytest.approx((0.9, 0.9))
    low, high = forced.odds("a cat", rollouts=0).bounds
    assert 0.8 < low < high <= 1


def test_choices_turning_points_pictures_and_saving(tmp_path):
    search = on_table(**SAMPLING, num_return_sequences=200, seed=0)
    odds = search.odds(["cat", "DOG", "he"], 500, progress=False)
    assert [each.estimate for each in odds.choices.values()] == pytest.approx([0.57, 0.268, 0, 0.162], abs=1e-5)
    turns = {(point.prefix, point.token): (point.before, point.after) for point in odds.turning_points}
    assert turns["the", " dog"] == pytest.approx((0.35, 0), abs=0.1)
    assert turns["", " a"] == pytest.approx((0.57, 0.9), abs=0.1)
    assert turns["", " a"][0] == odds.estimate
    assert not search.odds(re.compile("^(the|a)"), progress=False).turning_points  # the wording changes nothing
    cooler = search.seek(0).fork(top_k=1).odds(["cat", "DOG", "he"], progress=False)
    both = beamviz.compare(odds, cooler)
    assert (both.difference, "cannot tell" in str(both)) == (pytest.approx(-0.57), False)
    search.odds("cat", progress=False)
    search.save(tmp_path / "saved")
    loaded = beamviz.load(tmp_path / "saved")
    assert loaded.answers == search.answers
    assert loaded.odds("cat").estimate == search.answers[-1].estimate
    assert {"all pass", "all fail", "some pass"} <= {trace.name for trace in loaded.seek(5).figure().data}
    assert "<b>" not in search.odds("<b>", rollouts=0).html()


def test_failures_that_the_limit_cut_off_are_counted():
    search = on_table(**SAMPLING, num_return_sequences=60, max_new_tokens=2, seed=0).run()
    texts = [result.text for result in search.results]
    dogs, ended = sum("dog" in text for text in texts), sum("</s>" in text for text in texts)
    assert dogs > 1 < ended
    odds = search.odds("cat", rollouts=0)
    assert (odds.failed, odds.cut_off) == (dogs + ended, dogs)
    assert f"Of the {dogs + ended} samples that fail, {dogs} were cut off by the length limit" in repr(odds)
    assert "cut off" not in repr(search.odds(["cat", "dog"], rollouts=0))  # more tokens cannot undo another choice


@pytest.mark.parametrize(
    ("ask", "cause"),
    [
        (lambda: on_table().odds("cat"), "num_beams=1, do_sample=True"),
        (lambda: on_table(**SAMPLING).odds([]), "a text to look for"),
        (lambda: on_table(**SAMPLING).odds(["cat", "Cat"]), "differ only in case"),
        (lambda: on_table(**SAMPLING).odds(lambda text: "no"), "true or false, not 'no'"),
        (lambda: on_table(**SAMPLING).odds(lambda text: 0.1), "true or false, not 0.1"),
        (lambda: on_table(**SAMPLING).odds("cat", -1), "budget must be"),
        (lambda: on_table(**SAMPLING).run().seek(1).fork(top_k=1).odds("cat"), "fork from step 0"),
    ],
)
def test_mistakes(ask, cause):
    with pytest.raises(ValueError, match=cause):
        ask()


@pytest.mark.hub
def test_a_wrong_city_is_a_turning_point(search_with):
    chat = [{"role": "user", "content": "What is the capital of Australia?"}]
    settings = {**SAMPLING, "num_return_sequences": 200, "max_new_tokens": 12, "seed": 0}
    odds = search_with("HuggingFaceTB/SmolLM2-135M-Instruct", chat, **settings).odds("Canberra", progress=False)
    assert 0.7 < odds.estimate < 0.9
    assert any(point.prefix == "The capital of Australia is" and point.after < 0.3 for point in odds.turning_points)
