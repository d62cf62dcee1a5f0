"""The table from which the user picks one of the runs that `capture` recorded, and the fixes for many of them."""

from dataclasses import replace
from html import escape

from beamviz.api import Finding, Runs, Search
from beamviz.render.answers import all_findings
from beamviz.render.runs_table import NOTHING
from beamviz.render.sentences.report import ReportCause
from beamviz.text.html import text_html
from beamviz.widget.controls import ShowStatus
from beamviz.widget.view_model import ViewModel


def first_steppable(runs: Runs) -> int:
    """The index of the first run that can be stepped. If there is none, raise the first run's error."""
    problems = []
    for index in range(len(runs)):
        try:
            runs[index]
        except ValueError as problem:
            problems.append(problem)
        else:
            return index
    raise problems[0] if problems else ValueError(NOTHING)


def is_finding_of(finding: Finding, group: ReportCause) -> bool:
    """Whether a finding is one row's case of a report's cause. Rows may report one setting under different kinds."""
    return finding.is_cause and finding.setting == group.setting and bool(finding.setting or finding.kind == group.kind)


class RowList:
    """Remembers the branch at which each row was left. That is what its line shows, and what further fixes add to."""

    def __init__(self, view_model: ViewModel, runs: Runs, show_status: ShowStatus) -> None:
        self.runs = runs
        self._view_model = view_model
        self._show_status = show_status
        self._lines = runs.lines
        self._current = first_steppable(runs)
        self._branches: dict[int, Search] = {}
        self._fixed: set[ReportCause] = set()
        self._cells: dict[int, tuple[object, str]] = {}  # of each row, with the state that they were written for

    def pick(self, number: int) -> None:
        """Show a row's search."""
        self._show_status(f"Opening run {number}…")
        self._view_model.show(self._branches.get(number) or self.runs[number])
        self._current = number

    def table(self) -> str:
        """Note which branch the current row is at, and give the HTML of all the rows."""
        self._branches[self._current] = self._view_model.search
        rows = []
        for number in range(len(self._lines)):
            mark = ' class="bv-on"' if number == self._current else ""
            rows.append(f'<tr tabindex="0" data-do="row:{number}"{mark}>{self._row(number)}</tr>')
        return f"<table>{''.join(rows)}</table>"

    def open_fixes(self, group: ReportCause) -> dict[int, Finding]:
        """Give the finding of each row that still has a cause and can be fixed, by the row's number."""
        return {
            number: finding
            for number in group.rows
            for finding in self._findings(number)
            if is_finding_of(finding, group) and finding.can_be_fixed
        }

    def has_fixed(self, group: ReportCause) -> bool:
        return group in self._fixed

    def fix(self, group: ReportCause) -> None:
        """Take each row that has a cause to the branch in which that is fixed too, and show one of them."""
        fixes = self.open_fixes(group)
        for number, finding in fixes.items():
            self._branches[number] = self._view_model.fixed(finding, self.runs[number]).run()
            if not all_findings(self._branches[number].record)[0]:
                self._branches[number].diagnose(rerun=False)  # so that its line tells of any symptom that is left
        self._fixed.add(group)
        self.pick(self._current if self._current in fixes else min(fixes, default=self._current))

    def _findings(self, number: int) -> list[Finding]:
        if number in self._branches:
            return all_findings(self._branches[number].record)[0]
        report = self.runs.latest_report
        return list((report.findings[number] if report is not None else None) or ())

    def _row(self, number: int) -> str:
        branch = self._branches.get(number)
        state = (id(self.runs.latest_report), branch, branch and (len(branch.steps), len(branch.answers)))
        if self._cells.get(number, (None,))[0] != state:
            self._cells[number] = state, self._write_row(number, branch)
        return self._cells[number][1]

    def _write_row(self, number: int, branch: Search | None) -> str:
        line, findings = self._lines[number], self._findings(number)
        problems = [finding.kind for finding in findings if finding.is_cause]
        name = ""
        if branch is not None and branch is not self.runs[number]:
            record, name = branch.record, branch.name
            prompt = record.prompt.own_words
            if record.prompt.kind == "ids" and "input_ids" in record.prompt.inputs:  # its text has the special tokens
                prompt = record.vocabulary.text(record.prompt.inputs["input_ids"][0].tolist())
            line = replace(line, prompt=prompt, output=record.output_text(record.winner), spelled="")
            diagnosis = all_findings(record)[1]
            problems = problems or list(diagnosis.symptoms if diagnosis is not None else ())
        elif not problems:
            problems = list(line.flags)
        warning = f"⚠ {', '.join(problems)}" if problems else ""
        status = "cannot be stepped" if line.problem else " · ".join(filter(None, [warning, name]))
        cells = (str(number), line.shown_prompt(40), line.shown_output(70), status)
        return "".join(f'<td data-tip="{escape(cell)}">{text_html(cell, "bv-words")}</td>' for cell in cells)
