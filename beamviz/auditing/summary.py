"""Count an audit's verdicts and causes, in one pass over its journal."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from beamviz.auditing.job import Job
from beamviz.auditing.journal import all_results, describe_keywords, output_texts
from beamviz.auditing.matching import CONTAINS
from beamviz.backends.user_call import is_chat
from beamviz.render.sentences.audit import ALL_VERDICTS, audit_advice

_ROWS_NAMED = 3


@dataclass
class _Tally:
    """Counts and sums over the rows at one width.

    `lost_better_outputs` counts the outputs that score below the reference, or below the output of another width.
    `contain_reference` counts a chat model's misses that ``match="contains"`` would accept.
    """

    verdicts: Counter[str] = field(default_factory=Counter)
    pruned_at_step: Counter[int] = field(default_factory=Counter)
    rules: Counter[str] = field(default_factory=Counter)
    causes: dict[str, dict[str, Any]] = field(default_factory=dict)
    contain_reference: int = 0
    outputs: int = 0
    score: float = 0.0
    length: int = 0
    lost_better_outputs: int = 0

    def add_cause(self, cause: str, row: int, result: dict[str, Any]) -> None:
        """Count a row under its cause. If rows were rerun with several length limits, the highest is the one kept."""
        new = {"rows": 0, "first_rows": [], "reruns": 0, "tried": {}, "found": 0, "better": 0}
        group, tried = self.causes.setdefault(cause, new), result["tried_keywords"] or {}
        group["rows"] += 1
        group["first_rows"] = [*group["first_rows"], row][:_ROWS_NAMED]
        group["reruns"] += bool(result["gain"])
        if result["gain"] in ("found", "better"):
            group[result["gain"]] += 1
        if not group["tried"] or (tried.get("max_new_tokens") or 0) > (group["tried"].get("max_new_tokens") or 0):
            group["tried"] = tried

    def as_dict(self) -> dict[str, Any]:
        """Return the counts and means as they appear in `Audit.summary`. The commonest cause comes first."""
        causes = sorted(self.causes.items(), key=lambda item: (item[0] == "model", -item[1]["rows"]))
        return {
            "verdicts": {verdict: self.verdicts[verdict] for verdict in ALL_VERDICTS},
            "pruned_at_step": dict(sorted(self.pruned_at_step.items())),
            "banned_by": dict(self.rules.most_common()),
            "causes": {cause: group | {"tried": describe_keywords(group["tried"])} for cause, group in causes},
            "contain_reference": self.contain_reference,
            "mean_score": self.score / self.outputs if self.outputs else None,
            "mean_length": self.length / self.outputs if self.outputs else None,
            "lost_better_outputs": self.lost_better_outputs,
        }


def summarise(entries: Iterable[dict[str, Any]], job: Job) -> dict[str, Any]:
    """Build `Audit.summary`: the counts and means for each width, the first errors, and advice."""
    tallies = {width: _Tally() for width in job.widths}
    errors: list[str] = []
    rows = 0
    for entry in entries:
        rows += 1
        results = entry["results"][: len(tallies)]  # those of the first setting in a grid
        scored = [result for result in results if result["output_score"] is not None]
        for result in results:
            tally = tallies[result["num_beams"]]
            tally.verdicts[result["verdict"]] += 1
            tally.contain_reference += _chat_answer_contains(entry, result, job)
            if cause := counted_cause(entry, result, job):
                tally.add_cause(cause, entry["row"], result)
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
        if len(errors) < _ROWS_NAMED:
            errors += [result["error"] for result in all_results(entry) if result["error"]][:1]
    by_width = {width: tally.as_dict() for width, tally in tallies.items()}
    advice = audit_advice(job.widths[-1], by_width[job.widths[-1]], job.match.phrase if job.match else None)
    return {"rows": rows, "widths": by_width, "first_errors": errors, "advice": advice}


def counted_cause(entry: dict[str, Any], result: dict[str, Any], job: Job) -> str | None:
    """Give the cause of one of a row's results. A model is not blamed for a chat answer that contains the reference."""
    cause = result.get("cause")
    return None if cause == "model" and _chat_answer_contains(entry, result, job) else cause


def _chat_answer_contains(entry: dict[str, Any], result: dict[str, Any], job: Job) -> bool:
    """Whether a chat answer is a miss by the default test, although it contains its reference."""
    reference = entry["reference"]
    if job.match is not None or not (job.is_chat_model or is_chat(entry["source"])):
        return False
    if result["verdict"] in ("found", "error") or not isinstance(reference, str):
        return False
    return any(CONTAINS.accepts(output, reference) for output in output_texts(result))
