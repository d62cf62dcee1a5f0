"""Choose the strategy that the settings ask for, and tell whether `generate` has one like it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from beamviz.record.record import Record
from beamviz.record.settings import Setting, Settings
from beamviz.record.vocabulary import Vocabulary
from beamviz.strategies.beam import BeamSearch
from beamviz.strategies.diverse import DiverseSearch
from beamviz.strategies.exact import ExactSearch
from beamviz.strategies.following import FollowedSamples, FollowedText, Target
from beamviz.strategies.following_beams import FollowedBeams
from beamviz.strategies.forced import Constraint, ForcedWords
from beamviz.strategies.protocol import Plan, Strategy, Traits
from beamviz.strategies.samples import Samples
from beamviz.strategies.single import SingleBeam
from beamviz.strategies.stochastic import StochasticSearch

_CAN_RAISE_SCORES = ("guidance_scale", "exponential_decay_length_penalty", "watermarking_config")


def variants(settings: Settings) -> list[str]:
    """List the settings that ask for a kind of search that `generate` in transformers 5 does not have."""
    names = []
    strategy = settings.strategy
    if strategy != "beam":
        names.append(f"strategy={getattr(strategy, '__name__', strategy)!r}")
    if settings.num_beam_groups > 1:
        names.append("num_beam_groups")
    if settings.value("force_words") is not None or settings.value("force_words_ids") is not None:
        names.append("force_words" if settings.force_words else "force_words_ids")
    if settings.candidates_per_beam is not None:
        names.append("candidates_per_beam")
    return names


def choose(settings: Settings, plan: Plan, vocabulary: Vocabulary) -> Strategy:
    """Build the strategy for a search, or raise a `ValueError` that names the settings that conflict."""
    asked = variants(settings)
    strategy = settings.strategy
    if len(asked) > 1:
        raise ValueError(f"{asked[0]} and {asked[1]} cannot be combined; choose one.")
    if not asked and settings.samples > 1:
        return Samples(plan)
    if not asked:
        return BeamSearch(plan) if plan.width > 1 else SingleBeam(plan)
    if callable(strategy):
        return strategy(plan)
    if strategy == "stochastic":
        return StochasticSearch(plan)
    if strategy == "beam" and settings.num_beams == 1:
        raise ValueError(f"{asked[0]} needs num_beams of 2 or more.")
    if asked == ["candidates_per_beam"]:
        return BeamSearch(plan, settings.candidates_per_beam)
    if plan.do_sample:
        raise ValueError(f"{asked[0]} cannot be combined with do_sample=True; pass do_sample=False.")
    if strategy == "exact":
        _check_bound(settings)
        return ExactSearch(plan, settings.node_budget, settings.result_count)
    if asked == ["num_beam_groups"]:
        return _diverse_search(settings, plan)
    return ForcedWords(plan, _constraints(settings, vocabulary), asked[0])


def follow(settings: Settings, plan: Plan, targets: Sequence[Target]) -> Strategy:
    """Build the strategy that reproduces a captured call. `targets` are the token sequences that it returned."""
    if settings.num_beams > 1:
        return FollowedBeams(plan, targets)
    return FollowedSamples(plan, targets) if len(targets) > 1 else FollowedText(plan, targets)


def traits_of(strategy: Strategy) -> Traits:
    """Return a strategy's traits. A user's strategy may have none, or only a `rule` attribute with its rule's name."""
    declared = getattr(strategy, "traits", Traits())
    return replace(declared, rule=getattr(strategy, "rule", declared.rule))


def _diverse_search(settings: Settings, plan: Plan) -> DiverseSearch:
    groups, penalty = settings.num_beam_groups, settings.diversity_penalty
    if plan.width % groups:
        raise ValueError(f"num_beams={plan.width} cannot be split evenly into num_beam_groups={groups}.")
    if not penalty:
        raise ValueError("num_beam_groups needs a diversity_penalty above 0, or all groups would be the same.")
    return DiverseSearch(plan, groups, penalty)


def _check_bound(settings: Settings) -> None:
    """Refuse the settings under which exact search could not prove its result to be the best."""
    raising = [name for name in _CAN_RAISE_SCORES if settings.value(name) not in (None, [], (), 1)]
    bias = settings.sequence_bias
    bias_pairs = bias.items() if isinstance(bias, Mapping) else bias
    if any(amount > 0 for _, amount in bias_pairs):
        raising.append("sequence_bias")
    if raising:
        raise ValueError(
            f'strategy="exact" cannot be combined with {raising[0]}: its bound needs sums that never rise.'
        )


def _constraints(settings: Settings, vocabulary: Vocabulary) -> list[Constraint]:
    """Convert `force_words_ids` and `force_words` into constraints. An inner list gives alternatives."""
    constraints: list[Constraint] = []
    for item in _as_list(settings.force_words_ids):
        has_alternatives = isinstance(item, list | tuple) and item and isinstance(item[0], list | tuple)
        alternatives = item if has_alternatives else [item]
        constraints.append(tuple(_checked_ids(ids) for ids in alternatives))
    for item in _as_list(settings.force_words):
        constraints.append(tuple(_encode_word(word, vocabulary) for word in _as_list(item)))
    if not constraints or not all(constraints):
        raise ValueError("force_words and force_words_ids must not be empty or hold an empty list.")
    return constraints


def _encode_word(word: object, vocabulary: Vocabulary) -> tuple[int, ...]:
    if not isinstance(word, str) or not word.strip():
        raise ValueError(f"force_words must hold texts, or lists of alternative texts, not {word!r}.")
    if missing := vocabulary.unwritable(word):
        raise ValueError(f"force_words holds {word!r}, but the tokenizer has no token for {missing[0]!r}.")
    # Inside a text, a word follows a space.
    return tuple(vocabulary.encode(" " + word if word[0].isalnum() else word, start=False))


def _checked_ids(ids: object) -> tuple[int, ...]:
    if not isinstance(ids, list | tuple) or not ids or not all(type(token) is int for token in ids):
        raise ValueError(f"force_words_ids must hold lists of ids, or lists of such alternatives, not {ids!r}.")
    return tuple(ids)


def _as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


class NoEquivalent(Exception):
    """Says why no `generate` call runs a search."""


def equivalent_settings(record: Record) -> Settings:
    """The settings under which `generate` runs this very search, or `NoEquivalent`."""
    if beyond := variants(record.settings):
        raise NoEquivalent(f"generate has no built-in counterpart of {beyond[0]}")
    if record.steering.force:
        raise NoEquivalent("the fork forces a text; put that text in the prompt for a similar search")
    if any(map(record.steering.steps_before, record.steering.bans)):
        raise NoEquivalent("a ban begins after the first step; ban the same text in a fork from step 0 instead")
    if record.changed_at:
        raise NoEquivalent(f"the fork changes the rules after step {record.changed_at}; fork from step 0 instead")
    if not record.steering.bans:
        return record.settings
    if any(len(banned) == 1 and banned[0] in record.settings.eos for banned in record.steering.bans):
        raise NoEquivalent("bad_words_ids cannot ban an EOS token; use min_new_tokens")
    words = [*record.settings.bad_words_ids, *map(list, record.steering.bans)]
    return Settings({**record.settings, "bad_words_ids": Setting(words, "caller")})
