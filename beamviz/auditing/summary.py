"""Summarise an audit in a few numbers and some advice, in one pass over its journal."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from beamviz.auditing.journal import all_results, output_texts
from beamviz.auditing.matching import CONTAINS, Match
from beamviz.auditing.remedies import CauseTally
from beamviz.backends.user_call import is_chat
from beamviz.render.sentences.audit import ALL_VERDICTS
from beamviz.text.words import count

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
