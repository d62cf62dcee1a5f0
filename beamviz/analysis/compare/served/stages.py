"""Take a local and a served call through the stages of their comparison."""

from beamviz.analysis.compare.served.calls import ServedComparison, ServedDifference
from beamviz.analysis.compare.served.disagreement import Disagreement
from beamviz.analysis.compare.served.prompts import make_prompts_equal
from beamviz.analysis.compare.served.settings import make_settings_equal
from beamviz.experiments.calls import Call, output_of
from beamviz.search import Branch, RerunFailed


async def compare_served(local: Branch, served: Branch) -> ServedComparison:
    """Find the differences between two finished searches, and which of them are why their outputs differ."""
    calls = ServedComparison(local, served)
    calls.first_numbers = await calls.measure()
    if calls.agrees:
        return calls
    await _repeat_unchanged(calls)
    if calls.agrees:
        return calls
    prompts_are_equal = await make_prompts_equal(calls)
    if any(difference.kind == "truncated_prompt" for difference in calls.differences):
        return calls  # the server cannot be given the whole prompt, so nothing after it can be compared
    await make_settings_equal(calls)
    if _ran_out_of_context(calls):
        calls.differences.append(ServedDifference("cut_off", True, served=calls.served_prompt().context))
    elif not calls.agrees:
        await _judge_numbers(calls, prompts_are_equal)
    return calls


async def _repeat_unchanged(calls: ServedComparison) -> None:
    """If the server writes another text with nothing changed, go on from that text, so that no change is blamed."""
    if calls.served.record.settings.do_sample:
        return
    try:
        again = await Call(calls.served).rerun([])
    except RerunFailed:
        return
    if output_of(again) != output_of(calls.served):
        calls.served = again
        calls.differences.append(ServedDifference("unrepeatable", False, served=output_of(again)))


def _ran_out_of_context(calls: ServedComparison) -> bool:
    """Whether the server wrote the beginning of the local text, and had no room for the rest."""
    result = calls.served.record.best_result()
    if calls.agrees or result is None or result.finish_reason != "length":
        return False
    is_beginning = output_of(calls.local).startswith(output_of(calls.served))
    return is_beginning and calls.served_prompt().is_filled_by(len(result.tokens))


async def _judge_numbers(calls: ServedComparison, prompts_are_equal: bool) -> None:
    numbers = await calls.measure()
    if numbers is None:
        return
    if not numbers.is_rounding:
        calls.differences.append(ServedDifference("weights", prompts_are_equal, numbers=numbers))
    elif not calls.is_sampled:
        # Rounding is the cause only if it changed which token or beam was best.
        is_shown = prompts_are_equal and (numbers.flips > 0 or _has_close_beams(calls, numbers))
        calls.differences.append(ServedDifference("rounding", is_shown, numbers=numbers))


def _has_close_beams(calls: ServedComparison, numbers: Disagreement) -> bool:
    record = calls.served.record
    margins = [step.margin for step in record.steps if step.margin is not None]
    scores = [result.score for result in record.results(len(record.steps))]
    if len(scores) > 1:
        margins.append(scores[0] - scores[1])
    return record.settings.num_beams > 1 and min(margins, default=1.0) <= 2 * numbers.largest
