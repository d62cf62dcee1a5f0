"""Show a report on many rows: as text, as HTML for a notebook, and as one offline page.

The page is that of a single search, with the causes and a table of the rows above it. Each row's data is compressed,
and report.js unpacks it when the reader picks that row.
"""

import base64
import gzip
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from beamviz.answers.difference import Difference, as_table
from beamviz.record.record import Record
from beamviz.render.page import branch_payload, fill_page, to_json
from beamviz.render.sentences.report import COMPLETE_FIX, ReportCause
from beamviz.render.viewer import read_asset
from beamviz.text.html import text_html
from beamviz.text.words import count, visible

#: A page has the trees of at most this many rows, those with a cause first. Its table has all the rows.
MOST_TREES = 200


@dataclass(frozen=True)
class ReportRow:
    """One prompt and its output.

    Attributes
    ----------
    status
        A word for the row's state: ``passed``, ``failed``, ``not checked``, or an audit's verdict.
    kinds
        The kinds of the row's causes.
    sentences
        Its findings, or the reason why it has none.
    record
        Its search, if it has one.
    location
        The file and the line of the user's program that made the call.
    """

    number: int
    prompt: str
    output: str
    status: str
    kinds: tuple[str, ...] = ()
    sentences: tuple[str, ...] = ()
    record: Record | None = None
    location: str = ""


def as_text(causes: Sequence[ReportCause], notes: Sequence[str], summary: str = "") -> str:
    """Any summary, a line for each cause with its details below it, and then the notes."""
    lines = [summary] if summary else []
    for cause in causes:
        lines.append(visible(cause.headline))
        lines += [textwrap.indent(visible(detail), "  ") for detail in cause.details]
    return "\n".join([*lines, *map(visible, notes)])


def as_html(
    causes: Sequence[ReportCause], notes: Sequence[str], summary: str = "", differences: Sequence[Difference] = ()
) -> str:
    """Show the causes as an HTML list, with any summary above it, and the notes and the differences under it."""
    items = "".join(
        f'<li data-kind="{escape(cause.kind)}"><b>{text_html(cause.headline, "bv-words")}</b>'
        + "".join(f"<div>{text_html(detail, 'bv-words')}</div>" for detail in cause.details)
        + "</li>"
        for cause in causes
    )
    paragraphs = "".join(
        f'<p class="{"bv-report" if note.startswith(COMPLETE_FIX) else ""}">{text_html(note, "bv-words")}</p>'
        for note in notes
    )
    top = f"<p><b>{escape(summary)}</b></p>" if summary else ""
    return top + (f'<ol class="bv-causes">{items}</ol>' if items else "") + paragraphs + as_table(differences)


def as_page(
    causes: Sequence[ReportCause],
    notes: Sequence[str],
    rows: Sequence[ReportRow],
    summary: str = "",
    differences: Sequence[Difference] = (),
) -> str:
    """Return the HTML of the offline page."""
    drawable = sorted((row for row in rows if row.record is not None), key=lambda row: not row.kinds)
    drawn = {row.number for row in drawable[:MOST_TREES]}
    if len(drawn) < len(drawable):
        notes = [*notes, f"This page has the trees of {count(len(drawn), 'row')}, those with a cause first."]
    data = {"views": [], "rows": [_row_payload(row, row.number in drawn) for row in rows]}
    models = dict.fromkeys(row.record.execution.model for row in drawable if row.record is not None)
    title = f"{count(len(rows), 'row')} from {', '.join(models)}" if models else count(len(rows), "row")
    notes = sorted(notes, key=lambda note: not note.startswith(COMPLETE_FIX))
    top = as_html(causes, notes, summary, differences) + read_asset("report.html")
    return fill_page(title, data, top, read_asset("report.css"), read_asset("report.js"))


def _row_payload(row: ReportRow, has_tree: bool) -> dict[str, Any]:
    packed = None
    if has_tree and row.record is not None:
        view = branch_payload(row.record.name, row.record) | {"prompt": _prompt_as_seen(row.record)}
        packed = base64.b64encode(gzip.compress(to_json(view).encode(errors="replace"), mtime=0)).decode()
    return {
        "number": row.number,
        "status": row.status,
        "causes": ", ".join(row.kinds),
        "prompt": visible(row.prompt.strip()),
        "output": visible(row.output.strip()),
        "location": visible(row.location),
        "sentences": [visible(sentence) for sentence in row.sentences],
        "view": packed,
    }


def _prompt_as_seen(record: Record) -> str:
    """Spell all the ids that the model was given, with their special tokens and padding."""
    ids = record.prompt.inputs.get("input_ids")
    text = record.prompt.text if ids is None else record.vocabulary.spell(ids[0].tolist(), start=False)
    return "↵\n".join(visible(line) for line in text.split("\n"))
