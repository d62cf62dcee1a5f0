"""Put into words how a search compares with `generate`."""

from beamviz.analysis.verify import GenerateCheck, Verification
from beamviz.record.record import Record
from beamviz.text.words import quote


def verification(record: Record, check: GenerateCheck) -> Verification:
    """Make the answer that `Search.verify` returns."""
    return Verification(check.equal, _message(record, check), check.step, check.tie_gap is not None)


def _message(record: Record, check: GenerateCheck) -> str:
    width = f"num_beams={check.num_beams}"
    if check.equal:
        return f"Equal to generate: {check.result_count} of {check.result_count} results, with {width}."
    if check.writes_banned_token:
        stop_reason = record.steps[-1].stop_reason
        return f"The search has no result, and generate with {width} writes a banned token. {stop_reason}"
    if check.tie_gap is not None and check.mismatch is not None:
        return (
            f"The search and generate with {width} differ only by a near tie, which rounding decides. From result "
            f"{check.mismatch.rank} on, some texts change places whose scores are at most {check.tie_gap:.6f} apart."
        )

    sentences = [f"Not equal to generate with {width}.", _difference(record, check)]
    if check.beams_differ_at is not None:
        margin = record.steps[check.beams_differ_at - 1].margin
        closeness = "" if margin is None or margin < 0 else f", whose cut had a margin of {margin:.2g}"
        sentences.append(f"The beams first differ after step {check.beams_differ_at}{closeness}.")
    if record.following:
        sentences.append("The search holds what the captured call returned; generate was given this row alone.")
    if check.model_change:
        sentences.append(f"The model has changed since the search began: {check.model_change}.")
    elif record.execution.path == "shared_prefix" and record.execution.dtype != "float32":
        sentences.append("In half precision, fast=True rounds differently.")
    return " ".join(sentences)


def _difference(record: Record, check: GenerateCheck) -> str:
    mismatch = check.mismatch
    if mismatch is None:
        return f"The search has {check.result_count} results and generate has {check.generated_count}."
    if mismatch.position is None:
        return f"Result {mismatch.rank} scores {mismatch.result.score:.6f} here and {mismatch.score:.6f} in generate."
    here = quote(record.vocabulary.spell(mismatch.result.tokens))
    there = quote(record.vocabulary.spell(mismatch.tokens))
    return f"Result {mismatch.rank} differs at token {mismatch.position}: {here} here, {there} in generate."
