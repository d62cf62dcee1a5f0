"""Put into words why a bad run differs from a good one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from beamviz.analysis.compare.causes import RunCauses
from beamviz.answers.difference import NOT_TRIED, Difference, described, listed, merged
from beamviz.answers.finding import Finding, Findings
from beamviz.experiments import Change
from beamviz.experiments.calls import output_of
from beamviz.render.sentences.diagnosis import other_differences
from beamviz.text.words import listed_rows, quote


def cause_sentence(found: RunCauses, change: Change) -> str:
    """Give both values of a cause, and what the rerun showed."""
    assert found.fix is not None
    differences = found.undone_by(change)
    evidence = described(differences)
    if change.name == "model" and differences[0].value == differences[0].reference:
        evidence = _whole_model(found, differences[1:])
    which = "the whole model" if change.name == "model" else "that"
    which += " and the other causes" if found.fix.changes[1:] else ""
    rerun, other = ("good", "bad") if found.is_reversed else ("bad", "good")
    is_sampled = found.fix.reruns[0].record.settings.do_sample
    result = f"draws with the {other} run's probabilities" if is_sampled else f"writes the {other} run's text"
    return f"{evidence} With {which} as in the {other} run, the {rerun} run {result}."


def _whole_model(found: RunCauses, differences: Sequence[Difference]) -> str:
    """Say what is known of two models of one name, between which no part could be exchanged by itself."""
    if not differences:
        return "The two models differ in something that beamviz cannot see, such as their code."
    if not any(each.name == "adapters" and not each.value for each in differences):
        return described(differences)
    tensors = [each for each in found.effects if each.part == "tensor"]
    if not tensors:
        return "The good run has an adapter. The bad run has none, and none has been merged into its weights."
    return (
        f"The good run has an adapter. The bad run has none, and has other weights in {listed(tensors)}, as after a "
        "merge. Those weights do not act like the adapter. A merge into quantized weights rounds most of it away."
    )


def causes_summary(found: RunCauses) -> str:
    """Say why there is no cause, if there is none, and what became of the other differences."""
    differences, sentences = found.differences, []
    if found.agree:
        is_sampled = found.call is not None
        return (
            "The two draw with the same probabilities, so their texts differ by chance."
            if is_sampled
            else "The two write the same text."
        )
    if found.is_chance:
        return (
            f"The two differ in {listed(differences)}, which moves the probabilities. But without that this sample is "
            "the same, so the texts differ by their random numbers."
        )
    if found.is_unrepeatable:
        sentences.append("Run again unchanged, the two no longer differ, so nothing can be blamed.")
        sentences.append(f"The calls differed in {listed(differences)}." if differences else "")
    elif found.call is None:
        sentences.append("No cause was looked for, since neither run can be repeated with its model and compared.")
    elif found.fix is None:
        if found.has_only_checksums:
            sentences.append("The weights differ, which may well be the cause, but no rerun could show that.")
        else:
            sentences.append("No cause was found." if differences else "No cause was found: no difference is known.")
        sentences += [f"Some reruns could not be made: {problem.rstrip('.')}." for problem in found.problems[:2]]
    if found.improvement is not None:
        undone = [each for change in found.improvement.changes for each in found.undone_by(change)]
        text = quote(output_of(found.improvement.reruns[0]))
        sentences.append(f"With the same {listed(undone)}, the two agree for longer, and the rerun writes {text}.")
    sentences.append(other_differences(differences))
    untried_of_model = [each for each in differences if each.part == "model" and each.effect == NOT_TRIED]
    if untried_of_model and found.fix is None:
        sentences.append(described(untried_of_model))
    if found.has_only_checksums and found.fix is None:
        sentences.append("Only the checksums of the other run's tensors are known, so they cannot be put back.")
    return " ".join(filter(None, sentences))


def models_sentence(differences: Sequence[Difference]) -> str:
    """Say how the model of B differs from that of A, before any experiment."""
    return f"The models differ in {listed(differences)}; causes tells what matters." if differences else ""


def grouped_causes(by_row: Mapping[int, Findings], notes: list[str]) -> Findings:
    """Group the causes of many rows, the commonest first. Each is shown by the first of its rows."""
    groups: dict[tuple[str, str | None], dict[int, Finding]] = {}
    unexplained: dict[str, list[int]] = {}
    for row, findings in sorted(by_row.items()):
        for finding in findings:
            groups.setdefault((finding.kind, finding.setting), {})[row] = finding
        if not findings:
            unexplained.setdefault(findings.summary, []).append(row)
    causes = []
    for findings_by_row in sorted(groups.values(), key=lambda group: -len(group)):
        row, first = next(iter(findings_by_row.items()))
        sentence = f"It changes {listed_rows(list(findings_by_row))}. Row {row}: {first.sentence}"
        causes.append(replace(first, sentence=sentence, rows=tuple(findings_by_row)))
    summary = [f"In {listed_rows(rows)}: {words}" for words, rows in unexplained.items()]
    differences = merged(each for findings in by_row.values() for each in findings.differences)
    return Findings(causes, (), " ".join([*summary, *notes]), differences=differences)
