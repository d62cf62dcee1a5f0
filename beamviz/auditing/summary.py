"""Summarise an audit in a few numbers and some advice, in one pass over its journal."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from beamviz.answers.explanation import VERDICTS
from beamviz.auditing.journal import all_results
from beamviz.auditing.matching import CONTAINS, Match
from beamviz.auditing.outputs import output_texts
from beamviz.auditing.ranking import ranking_rows, ranking_sentences
from beamviz.auditing.remedies import CauseTally
from beamviz.backends.user_call import is_chat
from beamviz.text.words import count

ALL_VERDICTS = (*VERDICTS, "error")
_ALWAYS_SHOWN = ("found", "search_error", "model_error")
_ERRORS_SHOWN = 3


@dataclass
class Tally:
    """Counts and sums over the rows at one width.

    `lost_better_outputs` counts the outputs that score below the reference, or below the output of another width.
    `contain_reference` counts, by verdict, a chat model's misses that ``match="contains"`` would accept.
    """

    verdicts: Counter[str] = field(default_factory=Counter)
    pruned_at_step: Counter[int] = field(default_factory=Counter)
    rules: Counter[str] = field(default_factory=Counter)
    causes: dict[str, CauseTally] = field(default_factory=dict)
    contain_reference: Counter[str] = field(default_factory=Counter)
    outputs: int = 0
    score: float = 0.0
    length: int = 0
    lost_better_outputs: int = 0

    def as_dict(self) -> dict[str, Any]:
        """Return the counts and means as they appear in `Audit.summary`."""
        return {
            "verdicts": {verdict: self.verdicts[verdict] for verdict in ALL_VERDICTS},
            "pruned_at_step": dict(sorted(self.pruned_at_step.items())),
            "banned_by": dict(self.rules.most_common()),
            "causes": {cause: group.as_dict() for cause, group in self.causes.items()},
            "contain_reference": self.contain_reference.total(),
            "mean_score": self.score / self.outputs if self.outputs else None,
            "mean_length": self.length / self.outputs if self.outputs else None,
            "lost_better_outputs": self.lost_better_outputs,
        }


def summarise(
    entries: Iterable[dict[str, Any]], widths: Iterable[int], match: Match | None, is_chat_model: bool
) -> dict[str, Any]:
    """Build `Audit.summary`: the counts and means for each width, the first errors, and advice."""
    tallies = {width: Tally() for width in widths}
    errors: list[str] = []
    rows = 0
    for entry in entries:
        rows += 1
        results = entry["results"][: len(tallies)]  # those of the first setting in a grid
        scored = [result for result in results if result["output_score"] is not None]
        for result in results:
            tally = tallies[result["num_beams"]]
            tally.verdicts[result["verdict"]] += 1
            if _chat_answer_contains(entry, result, match, is_chat_model):
                tally.contain_reference[result["verdict"]] += 1
            if cause := counted_cause(entry, result, match, is_chat_model):
                tally.causes.setdefault(cause, CauseTally()).add(result)
            if result["rank"] is not None:
                tally.pruned_at_step[result["step"]] += 1
            if result["verdict"] == "banned":
                tally.rules[result["rule"]] += 1
        for result in scored:
            tally = tallies[result["num_beams"]]
            tally.outputs += 1
            tally.score += result["output_score"]
            tally.length += result["output_length"]
            outscored = any(
                other["output"] != result["output"] and other["output_score"] > result["output_score"]
                for other in scored
            )
            tally.lost_better_outputs += outscored or result["verdict"] == "search_error"
        if len(errors) < _ERRORS_SHOWN:
            errors += [result["error"] for result in all_results(entry) if result["error"]][:1]
    by_width = {width: tally.as_dict() for width, tally in tallies.items()}
    return {
        "rows": rows,
        "widths": by_width,
        "first_errors": errors,
        "advice": _advice(max(tallies), tallies[max(tallies)], match),
    }


def counted_cause(
    entry: dict[str, Any], result: dict[str, Any], match: Match | None, is_chat_model: bool
) -> str | None:
    """Give the cause of one of a row's results. A model is not blamed for a chat answer that contains the reference."""
    cause = result.get("cause")
    return None if cause == "model" and _chat_answer_contains(entry, result, match, is_chat_model) else cause


def _chat_answer_contains(
    entry: dict[str, Any], result: dict[str, Any], match: Match | None, is_chat_model: bool
) -> bool:
    """Whether a chat answer is a miss by the default test, although it contains its reference."""
    reference = entry["reference"]
    if match is not None or not (is_chat_model or is_chat(entry["source"])):
        return False
    if result["verdict"] in ("found", "error") or not isinstance(reference, str):
        return False
    return any(CONTAINS.accepts(output, reference) for output in output_texts(result))


def _advice(width: int, tally: Tally, match: Match | None) -> str:
    verdicts = tally.verdicts
    judged = verdicts.total() - verdicts["error"]
    if not judged:
        return "No row could be judged."
    if verdicts["found"] == judged:
        return f"At width {width} every {'row has a match' if match else 'reference is found'}."
    groups = sorted(tally.causes.items(), key=lambda item: (item[0] == "model", -item[1].rows))
    if match:
        words = [f"At width {width}, an output {match.phrase} in {verdicts['found']} of {count(judged, 'row')}."]
    else:
        words = [f"At width {width}, the search finds {verdicts['found']} of {count(judged, 'reference')}."]
    if tally.contain_reference:
        words.append(
            f"In {count(tally.contain_reference.total(), 'row')} the output contains the reference among other words, "
            'as a chat answer often does: pass match="contains" (--match contains) to count that as found.'
        )
    words += [group.advice(cause, "a match" if match else "the reference") for cause, group in groups]
    if verdicts["model_error"] - tally.contain_reference["model_error"] > (judged - verdicts["found"]) / 2:
        words.append("That is most of the misses: work on the model or the prompt.")
    return " ".join(words)


def as_text(summary: dict[str, Any]) -> str:
    """Write the summary as a small table and a few sentences."""
    widths, rows = summary["widths"], summary["rows"]

    def line(name: str, cells: Iterable[str]) -> str:
        return f"{name:<20}" + "".join(f"{cell:>14}" for cell in cells)

    lines = [line(count(rows, "row"), (f"width {width}" for width in widths))]
    for verdict in ALL_VERDICTS:
        counts = [tally["verdicts"][verdict] for tally in widths.values()]
        if verdict in _ALWAYS_SHOWN or any(counts):
            lines.append(line(verdict, (f"{n} ({n / rows:.1%})" for n in counts)))
    for name, form in (("mean_score", ".3f"), ("mean_length", ".1f"), ("lost_better_outputs", "d")):
        values = [tally[name] for tally in widths.values()]
        lines.append(line(name.replace("_", " "), ("-" if value is None else format(value, form) for value in values)))
    if ranking := summary.get("ranking"):
        lines += [*(line(name, cells) for name, cells in ranking_rows(ranking)), " ".join(ranking_sentences(ranking))]
    widest = widths[max(widths)]
    if pruned_at_step := Counter(widest["pruned_at_step"]).most_common(3):
        steps = ", ".join(f"step {step} ({count(n, 'row')})" for step, n in pruned_at_step)
        lines.append(f"At width {max(widths)}, references fall most often at {steps}.")
    if widest["banned_by"]:
        bans = (f"{rule} ({count(n, 'row')})" for rule, n in widest["banned_by"].items())
        lines.append(f"Banned by {', '.join(bans)}.")
    return "\n".join([*lines, *summary["first_errors"], summary["advice"]])
