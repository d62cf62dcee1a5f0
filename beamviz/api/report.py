"""`Report`, which `Runs.report` returns."""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from beamviz.analysis.diagnose.kinds import NOT_CHECKED
from beamviz.answers.base import Answer, plain
from beamviz.answers.difference import Difference, merged
from beamviz.answers.finding import Findings
from beamviz.api.search import Path
from beamviz.record.atomic import replacing
from beamviz.render import report as report_view
from beamviz.render.report import ReportRow
from beamviz.render.sentences.report import ReportCause

if TYPE_CHECKING:
    import pandas as pd


@dataclass
class ReportPart:
    """What was found in some of a report's rows. `findings` has those of each row that has any, by its number."""

    causes: list[ReportCause]
    notes: list[str]
    rows: list[ReportRow]
    findings: dict[int, Findings]
    requests: int
    interrupted: bool


class Report(str, Answer):
    """Which rows passed, and what is wrong with the others, grouped by cause; made by `Runs.report`.

    It is a subclass of `str` that holds the report's text, because pytest shortens the message of
    ``assert report.ok, report`` unless that is a string. It is truthy if `ok` is true.

    Attributes
    ----------
    ok
        Whether every row passed and no cause was found.
    counts
        How many rows have ``passed``, have ``failed`` and were ``not checked``. A call that was not captured counts as
        one row that was not checked.
    causes
        The numbers of the rows that each kind of cause affects, the commonest kind first.
    groups, notes
        Each cause with its ``kind``, ``setting``, ``rows``, ``headline`` and ``details``; and the other sentences.
    findings
        For each row, what `Search.diagnose` would list, or None if it has no output to look at. A row outside the
        sample for experiments has only the findings that need no rerun.
    requests
        How many requests the report sent to servers.
    interrupted
        Whether the work was interrupted, so that some rows had no experiments.
    """

    _fields = ("ok", "counts", "requests", "notes")

    ok: bool
    counts: dict[str, int]
    causes: dict[str, list[int]]
    findings: list[Findings | None]
    requests: int
    interrupted: bool
    groups: list[ReportCause]
    notes: list[str]
    _summary: str
    _rows: list[ReportRow]
    #: The causes of what has changed since a baseline, which the page shows too.
    _baseline: Findings | None = None

    @classmethod
    def _of(cls, parts: Sequence[ReportPart], ignored: Set[str], notices: Sequence[str], missed_calls: int) -> "Report":
        """Join the parts of a report. The `notices` tell of the `missed_calls`, which have no rows."""
        rows = sorted((row for part in parts for row in part.rows), key=lambda row: row.number)
        causes = sorted((cause for part in parts for cause in part.causes), key=lambda cause: -len(cause.rows))
        notes = [*(note for part in parts for note in part.notes), *notices]
        statuses = Counter(row.status for row in rows) + Counter({"not checked": missed_calls})
        counts = {status: statuses[status] for status in ("passed", "failed", "not checked")}
        summary = ", ".join(f"{number:,} {status}" for status, number in counts.items()) + "."

        report = cls(report_view.as_text(causes, notes, summary))
        report.counts, report.groups, report.notes, report._summary, report._rows = counts, causes, notes, summary, rows
        findings = {number: found for part in parts for number, found in part.findings.items()}
        report.findings = [findings.get(row.number) for row in rows]
        report.requests = sum(part.requests for part in parts)
        report.interrupted = any(part.interrupted for part in parts)
        is_unchecked = counts["not checked"] and NOT_CHECKED not in ignored
        report.ok = not (counts["failed"] or causes or is_unchecked or report.interrupted)
        report.causes = {}
        for cause in causes:
            report.causes[cause.kind] = sorted({*report.causes.get(cause.kind, ()), *cause.rows})
        return report

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return str(self)

    def html(self) -> str:
        return report_view.as_html(self.groups, self.notes, self._summary, self.differences)

    @property
    def differences(self) -> list[Difference]:
        """How the rows' models differ from their files, each with the greatest effect that it had in any row."""
        return merged(each for findings in self.findings if findings is not None for each in findings.differences)

    def to_dataframe(self) -> "pd.DataFrame":
        """A row per run: its ``prompt``, ``output``, ``status``, ``symptoms``, ``causes`` and ``findings``."""
        import pandas as pd  # slow to import

        table = [
            (
                row.prompt,
                row.output,
                row.status,
                () if findings is None else findings.symptoms,
                row.kinds,
                row.sentences,
            )
            for row, findings in zip(self._rows, self.findings, strict=True)
        ]
        return pd.DataFrame(table, columns=["prompt", "output", "status", "symptoms", "causes", "findings"])

    def to_html(self, path: Path) -> None:
        """Write one offline page with the causes, a table of the rows, and each row's text, findings and tree."""
        notes, differences = self.notes, self.differences
        if self._baseline is not None:
            notes = [*notes, *(f"Against the baseline: {line}" for line in repr(self._baseline).splitlines())]
            differences = merged([*differences, *self._baseline.differences])
        with replacing(path) as file:
            file.write(report_view.as_page(self.groups, notes, self._rows, self._summary, differences).encode())

    def to_dict(self) -> dict[str, Any]:
        """Give the whole report as data that JSON can hold."""
        rows = [
            {"row": row.number, "prompt": row.prompt, "output": row.output, "status": row.status}
            | {"findings": [finding.to_dict() for finding in findings or ()]}
            for row, findings in zip(self._rows, self.findings, strict=True)
        ]
        return super().to_dict() | {"causes": plain(self.groups), "differences": plain(self.differences), "rows": rows}
