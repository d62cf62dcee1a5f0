"""Turn an audit's journal into the causes and rows that the page of a report shows."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from beamviz.auditing.job import Job
from beamviz.auditing.journal import shown_outputs
from beamviz.auditing.remedies import CauseTally
from beamviz.auditing.summary import counted_cause
from beamviz.record.record import Record
from beamviz.render.report import ReportRow
from beamviz.render.sentences.report import ReportCause
from beamviz.text.words import count, listed_rows


def report_rows(
    job: Job, entries: Iterable[dict[str, Any]], record_of: Callable[[int], Record], trees: int
) -> tuple[list[ReportCause], list[ReportRow]]:
    """Describe every row at the greatest width and the first setting. The first `trees` misses get their record."""
    rows: list[ReportRow] = []
    tallies: dict[str, CauseTally] = {}
    for number, entry in enumerate(entries):
        result = max(entry["results"][: len(job.widths)], key=lambda result: result["num_beams"])
        cause = counted_cause(entry, result, job.match, job.is_chat_model)
        if cause:
            tallies.setdefault(cause, CauseTally()).add(result)
        record = None
        if trees > 0 and result["verdict"] not in ("found", "error"):
            record = record_of(number)
            trees -= 1
        output = (result | shown_outputs(result))["output"] or ""
        sentences = (f"The reference is: {_as_text(entry['reference'])}", result["error"] or result["explanation"])
        kinds = (cause,) if cause else ()
        rows.append(ReportRow(number, _as_text(entry["source"]), output, result["verdict"], kinds, sentences, record))

    causes = []
    for cause, tally in sorted(tallies.items(), key=lambda item: -item[1].rows):
        numbers = tuple(row.number for row in rows if cause in row.kinds)
        headline = f"{'The model' if cause == 'model' else cause} loses {tally.rows} of {count(len(rows), 'row')}."
        advice = tally.advice(cause, "a match" if job.match else "the reference")
        causes.append(ReportCause(cause, None, numbers, headline, (advice, f"It affects {listed_rows(numbers)}.")))
    return causes, rows


def _as_text(value: object) -> str:
    """Messages and token ids are shown as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
