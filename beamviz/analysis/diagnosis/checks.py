"""Run the checks on a search, and mend what they find."""

from beamviz.analysis.diagnosis.fault import Fault
from beamviz.analysis.diagnosis.outputs import output_faults
from beamviz.analysis.diagnosis.prompts import prompt_faults
from beamviz.analysis.diagnosis.rules import rule_faults
from beamviz.analysis.reruns import fitted, typed
from beamviz.models.inputs import Source
from beamviz.models.prepare import context_of
from beamviz.record.settings import MAX_STEPS
from beamviz.search.engine import Engine


def faults_on_record(engine: Engine) -> list[Fault]:
    """What can be told of a complete search without running the model again. Of samples, the commonest is judged."""
    record, session = engine.record, engine.stepper.session
    has_result = len(record.returned(len(record.steps)))
    winner = record.tree.tokens(record.leader(len(record.steps))) if has_result else ()
    context = context_of(session.prepared.model)
    room = min(MAX_STEPS, context - len(record.prompt.start) if context else MAX_STEPS)
    return [
        *prompt_faults(session.subject, record.prompt, record.settings, record.vocabulary.text(winner)),
        *(rule_faults(engine, winner) if winner else ()),
        *output_faults(session.subject, record.settings, winner, engine.stepper.plan.max_steps, room),
    ]


def mended(engine: Engine, fault: Fault) -> Engine:
    """The search with a fault mended, not yet run."""
    if fault.mended is not None:
        branch = fault.mended()
    elif fault.prompt is not None:
        branch = engine.with_prompt(Source(fault.prompt), {})
    else:
        branch = engine.branch(0, fitted(engine.record.settings, fault.changes), engine.record.steering, "")
    branch.record.name = f"{fault.kind} mended" + (f": {typed(fault.changes)}" if fault.changes else "")
    return branch
