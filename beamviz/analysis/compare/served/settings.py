"""Give the two calls the same settings, and find which of those that differed are why their outputs do."""

from typing import Any

from beamviz.analysis.compare.served.calls import SAME_TEXT, ServedComparison, ServedDifference
from beamviz.analysis.compare.served.disagreement import sampling_tables
from beamviz.analysis.remedies import switches
from beamviz.experiments import Call, Change, Experiment, minimize
from beamviz.experiments.calls import output_of
from beamviz.experiments.rates import LEAST_CHANCE, chance_of_another_token
from beamviz.record.settings import PENALTIES, SAMPLER_OFF
from beamviz.search import Overrides, RerunFailed, rerun, start_rerun

#: The samplers that transformers has too, so that their effect can be computed without a request.
_IN_TRANSFORMERS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")
_MOST_RERUNS = 16


async def make_settings_equal(calls: ServedComparison) -> None:
    """Rerun with each setting made equal or, if both sides sample, measure the effect of each."""
    if calls.local.record.settings.do_sample != calls.served.record.settings.do_sample:
        await _try_settings(calls, ["do_sample"])  # only greedy texts can be compared
    if calls.is_sampled:
        await _compare_samplers(calls)
    elif not calls.agrees:
        names = [*PENALTIES, *switches(calls.local), "stop_strings", "num_beams", "length_penalty", "early_stopping"]
        has_beams = calls.local.record.settings.num_beams > 1
        idle = () if has_beams else ("length_penalty", "early_stopping")
        await _try_settings(calls, [name for name in [*names, "max_new_tokens", "eos_token_id"] if name not in idle])


async def _try_settings(calls: ServedComparison, names: list[str]) -> None:
    """Find the fewest settings that must be made equal for the outputs to agree.

    If the outputs differ even then, as with other weights, each setting that changes a text is a cause.
    """
    sides = Call(calls.local), Call(calls.served)
    values: dict[Change, tuple[Any, Any]] = {}
    for name in dict.fromkeys(names):
        local, served = _values(calls, name)
        if local != served and (change := _equalizing(sides, name, local, served)) is not None:
            values[change] = local, served
        elif local != served:
            calls.differences.append(ServedDifference("setting", False, name, local, served))
    if not values:
        return

    experiment = Experiment(sides, SAME_TEXT, _MOST_RERUNS)
    trial, causes = await experiment.try_without_mistakes(tuple(values))
    if trial.problem is not None:
        calls.differences += [ServedDifference("setting", False, change.name, *both) for change, both in values.items()]
        return
    if trial.meets_goal and not calls.is_sampled:
        outcome = await minimize(experiment, [list(values)])
        if outcome.fixes or outcome.is_unrepeatable:
            trial, causes = next(iter(outcome.fixes), trial), outcome.causes
    calls.local, calls.served = trial.reruns
    for change in causes:
        rerun_side = calls.served if sides[1].own([change]) else calls.local
        calls.differences.append(
            ServedDifference("setting", True, change.name, *values[change], rerun_side, calls.agrees)
        )


def _equalizing(sides: tuple[Call, Call], name: str, local: Any, served: Any) -> Change | None:
    """Give the server the value of transformers or, if it cannot take that, the other way round. Sampling goes off."""
    off = switches(sides[0].branch).get(name, {name: None})
    options = [(sides[1], {name: local}), (sides[0], off if served is None else {name: served})]
    if name == "do_sample":
        options = [options[1] if local else options[0]]
    for side, keywords in options:
        try:
            start_rerun(side.branch, Overrides(keywords))
        except (ValueError, TypeError):  # neither side knows all the names of the other's settings
            continue
        return Change(name, by_call={side: Change(name, keywords)})
    return None


def _values(calls: ServedComparison, name: str) -> tuple[Any, Any]:
    """Give a setting's value in transformers and on the server, in forms that can be compared."""
    local, served = calls.local, calls.served
    if name == "max_new_tokens":
        return local.plan.max_steps, served.plan.max_steps
    if name == "eos_token_id":
        result = served.record.best_result()
        last = result.tokens[-1:] if result and result.tokens[-1] in served.record.vocabulary.special else ()
        ends = {calls.local_ids.of(token) for token in (*served.plan.eos, *last)}
        known = sorted(token for token in ends if token is not None)
        return sorted(local.plan.eos), known or sorted(local.plan.eos)
    if name in local.record.settings.user_rules:
        return local.record.settings.user_rules[name], None
    off = SAMPLER_OFF.get(name)
    return local.record.settings.value(name, off), served.record.settings.value(name, off)


async def _compare_samplers(calls: ServedComparison) -> None:
    """Two samples always differ, so each setting is judged by how far it moves the probabilities."""
    ids = calls.local_ids.of_text(calls.served.record.winner)
    served_settings = calls.served.record.settings
    draws = calls.served.session.draws
    knows_defaults = draws is None or draws.knows_defaults
    found = []
    for name in dict.fromkeys([*SAMPLER_OFF, *switches(calls.local)]):
        local, served = _values(calls, name)
        if local == served:
            continue
        if name in SAMPLER_OFF and name not in served_settings and not knows_defaults:
            found.append(ServedDifference("setting", False, name, local, is_served_unknown=True))
            continue
        if name not in _IN_TRANSFORMERS or not ids:
            found.append(await _by_same_seed(calls, name, local, served))
            continue
        tables = [await sampling_tables(calls.local, ids, changes) for changes in ({}, {name: served or None})]
        effect = chance_of_another_token(*tables)
        found.append(ServedDifference("setting", effect >= LEAST_CHANCE, name, local, served, effect=effect))
    if ids and (order := await _sampler_order(calls, ids)):
        found.append(order)
    calls.differences += sorted(found, key=lambda difference: -(difference.effect or 0))


async def _by_same_seed(calls: ServedComparison, name: str, local: Any, served: Any) -> ServedDifference:
    """A setting acts if the server writes another text without it, from a seed with which it repeats itself."""
    try:
        unchanged = await rerun(calls.served, Overrides({"seed": 0}))
        # The very same request would be answered from the cache, so the control may write one more token.
        again = await rerun(calls.served, Overrides({"seed": 0, "max_new_tokens": calls.served.plan.max_steps + 1}))
        changed = await rerun(calls.served, Overrides({"seed": 0, name: local}))
    except RerunFailed:
        return ServedDifference("setting", False, name, local, served)
    is_cause = output_of(again).startswith(output_of(unchanged)) and output_of(changed) != output_of(unchanged)
    return ServedDifference("setting", is_cause, name, local, served, changed)


async def _sampler_order(calls: ServedComparison, ids: list[int]) -> ServedDifference | None:
    """Measure what it does that a server cuts the tail before it applies the temperature."""
    settings = calls.served.record.settings
    if not calls.prompt.applies_temperature_last or settings.temperature == 1:
        return None
    values = {name: settings.value(name) or None for name in _IN_TRANSFORMERS}
    first = await sampling_tables(calls.local, ids, values)
    unheated = await sampling_tables(calls.local, ids, values | {"temperature": 1.0})
    effect = chance_of_another_token(first, (unheated / settings.temperature).log_softmax(-1))
    return ServedDifference("setting", True, "samplers", effect=effect) if effect >= LEAST_CHANCE else None
