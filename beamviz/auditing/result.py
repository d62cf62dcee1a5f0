"""The result of an audit. Its rows stay in the journal, so that its size does not grow with them."""

import os
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

import pandas as pd
import plotly.graph_objects as go

from beamviz.api import Search
from beamviz.auditing.chart import audit_figure
from beamviz.auditing.job import FIELDS, Job
from beamviz.auditing.journal import Journal
from beamviz.auditing.spreadsheet import write_csv
from beamviz.auditing.summary import as_text, summarise

if TYPE_CHECKING:
    from beamviz.widget import Explorer

_COLUMNS = ("row", "source", "reference", *FIELDS)
_DTYPES = dict.fromkeys(("step", "token", "rank", "output_length"), "Int64") | dict.fromkeys(
    ("margin", "score", "best_score", "probability", "output_score"), "float64"
)


class Audit:
    """What `audit` found. ``str()`` is a table of verdicts, with advice.

    Attributes
    ----------
    summary
        The counts and means behind that table, as plain data.
    """

    def __init__(self, job: Job, journal: Journal) -> None:
        self._job, self._journal = job, journal
        self.summary = summarise(journal.entries(), job.widths)

    def __repr__(self) -> str:
        return as_text(self.summary)

    def figure(self) -> go.Figure:
        """Verdicts, where references fall and which rules ban them; with several widths, what widening changes."""
        return audit_figure(self.summary)

    def to_dataframe(self) -> pd.DataFrame:
        """A row per input and width, with the fields of its `Explanation`. A bad row has the verdict ``error``."""
        return pd.DataFrame(self._records(), columns=_COLUMNS).astype(_DTYPES)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the same table for a spreadsheet, with formulas defused."""
        write_csv(path, _COLUMNS, self._records())

    def search(self, row: int, num_beams: int | None = None) -> Search:
        """Run one row again, by default at the greatest width, and ask why not its reference."""
        if not 0 <= row < self.summary["rows"]:
            raise ValueError(f"There is no row {row}; the rows run from 0 to {self.summary['rows'] - 1}.")
        entry = next(islice(self._journal.entries(), row, None))
        if all(result["error"] for result in entry["results"]):
            raise ValueError(entry["results"][0]["error"])
        search = Search._around(self._job.open(entry["source"], num_beams or self._job.widths[-1]), []).run()
        search.why_not(self._job.wanted(entry["reference"]), complete=self._job.complete)
        return search

    def explore(self, row: int, num_beams: int | None = None) -> "Explorer":
        """Open one row in the widget, with its reference drawn."""
        from beamviz.widget import Explorer  # the command line audits without it

        return Explorer(self.search(row, num_beams))

    def _records(self) -> Iterator[list[Any]]:
        for entry in self._journal.entries():
            for result in entry["results"]:
                yield [(entry | result)[name] for name in _COLUMNS]
