"""Put an audit's summary into words: its table of verdicts, its advice, its ranked lists and its sweep."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from beamviz.answers.explanation import VERDICTS
from beamviz.render.sentences.report import ReportCause
from beamviz.text.words import count, listed_rows

ALL_VERDICTS = (*VERDICTS, "error")
_ALWAYS_SHOWN = ("found", "search_error", "model_error")

_PROBLEMS = {
    "model": "the model scores its own output above the reference",
    "num_beams": "the search loses a reference that scores better",
    "max_new_tokens": "the reference is longer than the limit",
    "do_sample": "the reference is not drawn",
    "choices": "the reference is not one of the choices",
}


def summary_text(summary: dict[str, Any]) -> str:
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
        lines += [*(line(name, cells) for name, cells in _ranking_rows(ranking)), " ".join(_ranking_sentences(ranking))]
    widest = widths[max(widths)]
    if pruned_at_step := Counter(widest["pruned_at_step"]).most_common(3):
        steps = ", ".join(f"step {step} ({count(n, 'row')})" for step, n in pruned_at_step)
        lines.append(f"At width {max(widths)}, references fall most often at {steps}.")
    if widest["banned_by"]:
        bans = (f"{rule} ({count(n, 'row')})" for rule, n in widest["banned_by"].items())
        lines.append(f"Banned by {', '.join(bans)}.")
    return "\n".join([*lines, *summary["first_errors"], summary["advice"]])


def _ranking_rows(ranking: dict[str, Any]) -> list[tuple[str, list[str]]]:
    """Give the rows that the ranking adds to the summary's table, each with a cell for every width."""
    widths, k = ranking["widths"].values(), ranking["k"]
    return [
        (f"hit@{k}", [f"{each['hit']:.3f}" for each in widths]),
        (f"NDCG@{k}", [f"{each['ndcg']:.3f}" for each in widths]),
        ("lost hits" if _is_exact(ranking) else "lost hits, at most", [str(each["lost"]) for each in widths]),
    ]


def _ranking_sentences(ranking: dict[str, Any]) -> list[str]:
    """Give the exact ranking's figures, where hits were lost, and the width that is enough."""
    sentences, k = [], ranking["k"]
    if exact := ranking["exact"]:
        sentences.append(f"The exact ranking has hit@{k} {exact['hit']:.3f} and NDCG@{k} {exact['ndcg']:.3f}.")
        if exact["unproved"]:
            sentences.append(f"It is not proved in {count(exact['unproved'], 'row')}; raise node_budget.")
    for width, figures in ranking["widths"].items():
        if figures["lost"]:
            steps = ", ".join(f"{number} at step {step}" for step, number in sorted(figures["lost_at_step"].items()))
            verb = "loses" if _is_exact(ranking) else "may lose"
            sentences.append(f"Width {width} {verb} {count(figures['lost'], 'hit')}{steps and ': '}{steps}.")
    if ranking["smallest_width"] is not None:
        sentences.append(f"Of these widths, the smallest that loses no hit is {ranking['smallest_width']}.")
    elif ranking["rows"]:
        sentences.append("Try wider searches." if exact else "Try wider searches, or pass exact=True to be sure.")
    return sentences


def _is_exact(ranking: dict[str, Any]) -> bool:
    return ranking["exact"] is not None and not ranking["exact"]["unproved"]


def sweep_text(report: dict[str, Any]) -> list[str]:
    """Format a report from `compare_settings` as the lines of a table."""
    width = max((len(row["setting"]) for row in report["settings"]), default=0) + 2
    score_width = max(8, len(report["metric"]) + 2)
    has_samples = any(row["distinct_2"] is not None for row in report["settings"])
    sample_columns = f"{'outputs':>9}{'distinct-2':>12}" if has_samples else ""
    lines = [f"{'':<{width}}{sample_columns}{report['metric']:>{score_width}}   against the first (95%)"]
    for index, row in enumerate(report["settings"]):
        line = f"{row['setting']:<{width}}"
        if has_samples:
            diversity = "-" if row["distinct_2"] is None else f"{row['distinct_2']:.1%}"
            line += f"{row['outputs']:>9}{diversity:>12}"
        line += f"{row['score']:>{score_width}.2f}"
        if index > 0:
            low, high = row["interval"]
            line += f"   {row['difference']:+.2f} ({low:+.2f} to {high:+.2f})"
        lines.append(line)
    if has_samples:
        lines.append("distinct-2 is the share of the word pairs in a row's samples that are distinct.")
    if report["note"]:
        lines.append(report["note"])
    return [*lines, report["advice"]]


def audit_advice(width: int, totals: dict[str, Any], match: str | None) -> str:
    """Advise on the `totals` of one width. `match` is the `Match.phrase` of the audit's test, if it has one."""
    verdicts = totals["verdicts"]
    found, judged = verdicts["found"], sum(verdicts.values()) - verdicts["error"]
    if not judged:
        return "No row could be judged."
    if found == judged:
        return f"At width {width} every {'row has a match' if match else 'reference is found'}."
    if match:
        words = [f"At width {width}, an output {match} in {found} of {count(judged, 'row')}."]
    else:
        words = [f"At width {width}, the search finds {found} of {count(judged, 'reference')}."]
    if totals["contain_reference"]:
        words.append(
            f"In {count(totals['contain_reference'], 'row')} the output contains the reference among other words, "
            'as a chat answer often does: pass match="contains" (--match contains) to count that as found.'
        )
    words += [_cause_advice(cause, group, match) for cause, group in totals["causes"].items()]
    if any(
        group["tried"] and group["rows"] < judged and (group["found"] or group["better"])
        for group in totals["causes"].values()
    ):
        words.append("The other rows were not rerun; grid= tries a change on all of them.")
    if totals["causes"].get("model", {"rows": 0})["rows"] > (judged - found) / 2:
        words.append("Most of the misses lie with the model: work on the model or the prompt.")
    return " ".join(words)


def audit_cause(cause: str, group: dict[str, Any], match: str | None, rows: Sequence[int], total: int) -> ReportCause:
    """Word one of the summary's causes for the page of a report. It has these `rows`, out of a `total`."""
    headline = f"{len(rows)} of {count(total, 'row')}: {_problem(cause)}."
    details = (_cause_advice(cause, group, match), f"It affects {listed_rows(rows)}.")
    return ReportCause(cause, None, tuple(rows), headline, details)


def _cause_advice(cause: str, group: dict[str, Any], match: str | None) -> str:
    """Write a sentence of advice that claims no more than the reruns of a cause's rows showed."""
    rows, goal = count(group["rows"], "row"), "a match" if match else "the reference"
    found, tried = group["found"], group["tried"]
    if cause == "model":
        return f"In {rows} {_problem(cause)}, and no one setting is the cause."
    if group["reruns"] and not tried:
        gain = f" With that put right, a rerun gave {goal} in {found} of them." if found else ""
        return f"In {rows} the set-up is broken ({cause}), and their explanations say what to change.{gain}"
    problem = f"In {rows} {_problem(cause)}"
    if not tried:
        return f"{problem}. The table's explanations say more, as for {listed_rows(group['first_rows'])}."
    better = "an output that goes on where it was cut off" if cause == "max_new_tokens" else "a better-scoring output"
    gains = [f"{what} in {number}" for what, number in ((goal, found), (better, group["better"])) if number]
    if gains:
        return f"{problem}: pass {tried}, which in a rerun gave {' and '.join(gains)} of them."
    if cause == "max_new_tokens":
        return f"{problem}: pass {tried} to have them judged; in a rerun it returned none of them."
    return f"{problem}, but a rerun with {tried} gained nothing there."


def _problem(cause: str) -> str:
    """Say what the verdicts of a cause's rows showed. Only a rerun can show that its remedy works."""
    return _PROBLEMS.get(cause, f"{cause} is in the way")
