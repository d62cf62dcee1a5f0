"""Collect the notices of a search: sentences about things that the user may not expect.

Some are known before the first step, such as a setting with no effect. Others turn up while the search runs.
"""

from beamviz.backends.idle_settings import notices
from beamviz.processors.chain import ProcessorChain
from beamviz.record.record import Record
from beamviz.record.step import Step
from beamviz.search.ranked_list import filler_sentence, masked_sentence
from beamviz.search.stepper import Stepper, StepResult
from beamviz.strategies.protocol import Departure, DepartureKind

_WHAT_DIFFERS = {
    DepartureKind.TOKEN: "it would have dropped {token}",
    DepartureKind.BANNED: "a rule removes {token}",
    DepartureKind.ENDS_HERE: "it would have gone on after {token}, where the call ended",
    DepartureKind.GOES_ON: "it would have ended with {token}, where the call went on",
    DepartureKind.RANKING: "it ranks another finished text above the call's",
}


def opening_notices(record: Record, stepper: Stepper) -> tuple[str, ...]:
    """Return the notices that are known before the first step."""
    return (*notices(record.settings), *stepper.session.notices(), *stepper.traits.notices)


def note_step(record: Record, stepper: Stepper, result: StepResult) -> None:
    """Add to the record any notices that a new step gives rise to."""
    step, departure = result.step, result.departure
    if result.is_invalid:
        record.invalid_at = step.number
        record.notice(step.stop_reason)
    for notice in _reordering_notices(stepper.chain, record.settings.num_beams):
        record.notice(notice)
    if departure and record.departs_at is None:
        record.departs_at = step.number
        record.notice(_departure_notice(record, step, departure))
    if step.stop_reason and (best := record.best_result()):
        record.notice(stepper.session.result_notice(best))
        record.notice(filler_sentence(record))
        record.notice(masked_sentence(record))


def _departure_notice(record: Record, step: Step, departure: Departure) -> str:
    """Say where a search would have differed from the captured call that it follows."""
    what = _WHAT_DIFFERS[departure.cause].format(token=f"“{record.vocabulary.label(departure.token)}”")
    if departure.margin is not None:
        what += f", by a margin of {departure.margin:.3g}" if departure.margin else ", in a tie"
    if record.prompt.captured and record.prompt.captured.is_logged:
        return f"This model differs from the logged text at step {step.number}: {what}. The search follows the log."
    batch = record.prompt.captured.batch if record.prompt.captured else 1
    opening = f"Run alone, this row differs from its batch of {batch}" if batch > 1 else "Run again, this call differs"
    doubt = ""
    if record.prompt.captured and record.prompt.captured.training:
        doubt = " The model was in training mode during the call, so dropout may explain it."
    elif (departure.margin or 0) > record.execution.tolerance:
        doubt = " That is more than rounding explains; has the model changed since?"
    return f"{opening} at step {step.number}: {what}. The search follows what the call returned.{doubt}"


def _reordering_notices(chain: ProcessorChain, beams: int) -> list[str]:
    """Warn of processors that keep state by row, which goes wrong when beam search reorders its rows."""
    sentences = []
    if beams > 1:
        for instance in chain.unchecked_by_row():
            sentences.append(
                f"{instance.snapshot.name} {instance.snapshot.state_words()}, by row, and in a beam search a row may "
                "hold another text at each step. The search returns what generate does. Decide from input_ids alone."
            )
    for name, snapshot, step in chain.broken_by_reordering():
        is_users_code = name == snapshot.name
        advice = "Pass beamviz.per_prefix(make_processor) in its place." if is_users_code else "Use num_beams=1."
        sentences.append(
            f"{name} {snapshot.state_words()}, by row, and generate reorders its beams: at step {step} a beam was "
            f"scored with another beam's state. The search returns what generate does. {advice}"
        )
    return sentences
