"""How probabilities, grammars and inherited settings are named in sentences."""

import functools
import math

import pytest

from beamviz import Search, per_prefix
from beamviz.processors.grammars import is_grammar
from beamviz.search.phrases import rule_words, setting_words
from beamviz.text.numbers import probability
from tests.support import tiny


class Matcher:
    """Stands in for a library's processor, which is known by its module."""

    __module__ = "xgrammar.contrib.hf"

    def __call__(self, input_ids, scores):
        return scores


@pytest.mark.parametrize(
    ("chance", "words"),
    [
        (1.0, "over 99.9%"),
        (0.9996, "over 99.9%"),
        (0.997, "99.7%"),
        (0.99, "99%"),
        (0.6, "60%"),
        (0.0999, "10%"),
        (0.032, "3.2%"),
        (0.0045, "0.45%"),
        (1e-6, "0.0001%"),
        (1e-300, "under 0.000001%"),
    ],
)
def test_probability(chance, words):
    assert probability(math.log(chance)) == words


def test_only_the_impossible_has_no_chance():
    assert (probability(-math.inf), probability(-1e4)) == ("0%", "under 0.000001%")


def test_a_grammar_is_known_inside_its_wrappers():
    class Subclass(Matcher):
        pass

    held, plain = Matcher(), tiny.FavourEven()
    grammars = [held, Subclass(), [plain, held], per_prefix(Matcher), per_prefix(lambda: Matcher())]
    grammars += [lambda ids, scores: held(ids, scores), functools.partial(held), held.__call__]
    assert all(map(is_grammar, grammars))
    others = [None, plain, [plain], per_prefix(tiny.FavourEven), lambda ids, scores: plain(ids, scores)]
    assert not any(map(is_grammar, others))


def test_rules_are_named_with_their_origin():
    model = tiny.build("gpt2")
    model.generation_config.suppress_tokens = [7]
    processors = [per_prefix(Matcher), tiny.FavourEven()]
    record = Search(model, [4], logits_processor=processors, num_beams=1, do_sample=True, min_new_tokens=2).record
    assert rule_words(record, "PerPrefix", [7]) == setting_words(record, "PerPrefix") == "the grammar (xgrammar)"
    assert rule_words(record, "FavourEven", [7]) == "FavourEven"
    assert rule_words(record, "min_new_tokens", [7]) == "min_new_tokens=2"
    assert rule_words(record, "top_k", [7]) == "top_k=50, generate's default"
    assert rule_words(record, "suppress_tokens", [7]) == "suppress_tokens, inherited from the model's generation_config"
