"""`Audit`, the result of an audit. It reads its rows from the journal, so its memory does not grow with them."""

import json
import os
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

import pandas as pd
import plotly.graph_objects as go

from beamviz.answers.base import Answer
from beamviz.api import Search
from beamviz.auditing.job import FIELDS, Job
from beamviz.auditing.journal import Journal, describe_keywords, shown_outputs
from beamviz.auditing.metrics import Metric
from beamviz.auditing.ranking import summarise_ranking
from beamviz.auditing.summary import counted_cause, summarise
from beamviz.auditing.sweep import compare_settings
from beamviz.record.atomic import replacing
from beamviz.render.audit_chart import audit_figure, sweep_figure
from beamviz.render.dataframe import write_csv
from beamviz.render.report import ReportRow, as_page
from beamviz.render.sentences.audit import audit_cause, summary_text, sweep_text
from beamviz.text.code import as_keywords
from beamviz.text.html import literal
from beamviz.text.words import count

if TYPE_CHECKING:
    from beamviz.widget import Explorer

#: The table has the fields of the journal, except that it shows the keywords that were tried as text, and special
#: tokens in the place of the outputs that they belong to.
_RESULT_COLUMNS = ["tried" if name == "tried_keywords" else name for name in FIELDS if name != "special_tokens"]
_COLUMNS = ("row", "source", "reference", *_RESULT_COLUMNS)
_DTYPES = {
    **dict.fromkeys(("step", "token", "rank", "output_length", "result_rank"), "Int64"),
    **dict.fromkeys(("margin", "score", "best_score", "probability", "output_score"), "float64"),
}


class Audit(Answer):
    """What `audit` found. ``str()`` is a table of verdicts, with advice.

    Attributes
    ----------
    summary
        The counts and means behind that table, as plain data.
    """

    _fields = ("summary",)

    def __init__(self, job: Job, journal: Journal, metric: Metric | None, encodings: dict[str, str]) -> None:
        self._job = job
        self._journal = journal
        self.summary = summarise(journal.entries(), job)
        self.summary["encodings"] = encodings
        if job.list_length is not None:
            self.summary["ranking"] = summarise_ranking(journal.entries(), job.widths, job.list_length)
        if metric is not None:
            shows_width = len(job.widths) > 1 or job.grid == ({},)
            varied = [name for name in job.points[0] if name != "num_beams" or shows_width]
            # Only the points that sample have a seed.
            names = [as_keywords({name: point[name] for name in varied if name in point}) for point in job.points]
            self.summary["sweep"] = compare_settings(journal.entries(), names, metric)

    def __repr__(self) -> str:
        lines = []
        if self._job.grid[0]:
            lines.append(f"With {as_keywords(self._job.grid[0])}:")
        for path, encoding in self.summary["encodings"].items():
            lines.append(f"{path} was read as {encoding}; if that is wrong, pass encoding=.")
        lines.append(summary_text(self.summary))
        if "sweep" in self.summary:
            lines += ["", *sweep_text(self.summary["sweep"])]
        return "\n".join(lines)

    def html(self) -> str:
        return f"<pre>{literal(repr(self))}</pre>"  # its columns are lined up with spaces

    def figure(self) -> go.Figure:
        """Chart the verdicts, the steps at which references are pruned, and the rules that ban them.

        With several widths, it also shows what a wider search changes, which for ranked lists is hit@k, NDCG@k and the
        lost hits. With a metric, it instead shows how each setting differs from the first, with an interval.
        """
        return sweep_figure(self.summary["sweep"]) if "sweep" in self.summary else audit_figure(self.summary)

    def to_dataframe(self) -> pd.DataFrame:
        """A row per input, width and setting, with its `Explanation`'s fields. A bad row's verdict is ``error``."""
        return pd.DataFrame(self._records(), columns=_COLUMNS).astype(_DTYPES)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the same table as CSV. Lists become JSON, and text that would be run as a formula is escaped."""
        write_csv(path, _COLUMNS, (list(map(_as_cell, cells)) for cells in self._records()))

    def to_html(self, path: str | os.PathLike[str], trees: int = 20) -> None:
        """Write the offline page of `Report.to_html`, for the greatest width and the first setting of the grid.

        The journal holds no trees, so the first `trees` rows that missed their reference are run again to draw theirs.
        """
        job, rows = self._job, list(self._report_rows(trees))
        match = job.match.phrase if job.match else None
        causes = [
            audit_cause(cause, group, match, [row.number for row in rows if cause in row.kinds], len(rows))
            for cause, group in self.summary["widths"][job.widths[-1]]["causes"].items()
        ]
        found = sum(row.status == "found" for row in rows)
        notes = [f"At width {job.widths[-1]}, {found} of {count(len(rows), 'row')} passed."]
        with replacing(path) as file:
            file.write(as_page(causes, notes, rows).encode(errors="replace"))

    def search(self, row: int, num_beams: int | None = None, **settings: Any) -> Search:
        """Run one row again as a `Search`, and ask it why it did not return the reference.

        By default it has the greatest width and the first setting of the grid. An output that passes the audit's
        ``match`` is not questioned.
        """
        if not 0 <= row < self.summary["rows"]:
            raise ValueError(f"There is no row {row}; the rows run from 0 to {self.summary['rows'] - 1}.")
        entry = next(islice(self._journal.entries(), row, None))
        if all(result["error"] for result in entry["results"]):
            raise ValueError(entry["results"][0]["error"])
        point = self._job.grid[0] | {"num_beams": num_beams or self._job.widths[-1]} | settings
        search = Search._around(self._job.open(entry["source"], point), []).run()
        if not self._job.matching_rank(search._record, entry["reference"]):
            answer = search.why_not(entry["reference"], complete=self._job.complete)
            if self._job.has_own_test and answer.verdict == "found":
                search.why_not(entry["reference"], complete=True)
        return search

    def explore(self, row: int, num_beams: int | None = None, **settings: Any) -> "Explorer":
        """Open one row in the widget, with its reference drawn."""
        from beamviz.widget import Explorer  # the command line audits without it

        return Explorer(self.search(row, num_beams, **settings))

    def _report_rows(self, trees: int) -> Iterator[ReportRow]:
        """Describe every row at the greatest width and the first setting. The first `trees` misses get their record."""
        for number, entry in enumerate(self._journal.entries()):
            result, record = entry["results"][len(self._job.widths) - 1], None
            if trees > 0 and result["verdict"] not in ("found", "error"):
                record = self.search(number).record
                trees -= 1
            output = (result | shown_outputs(result))["output"] or ""
            sentences = (f"The reference is: {_as_cell(entry['reference'])}", result["error"] or result["explanation"])
            kinds = tuple(filter(None, [counted_cause(entry, result, self._job)]))
            yield ReportRow(number, _as_cell(entry["source"]), output, result["verdict"], kinds, sentences, record)

    def _records(self) -> Iterator[list[Any]]:
        for entry in self._journal.entries():
            for result in entry["results"]:
                setting = as_keywords(self._job.grid[result.get("setting", 0)]) or None
                cells = entry | result | {"setting": setting, "tried": describe_keywords(result["tried_keywords"])}
                cells |= shown_outputs(result)
                yield [cells.get(name) for name in _COLUMNS]


def _as_cell(value: Any) -> Any:
    """Messages, token ids and samples are shown as JSON."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
