"""The work of a report: open each row, experiment on it, and decide whether it passed, failed or was not checked."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from beamviz.analysis.diagnose import many_rows
from beamviz.analysis.diagnose.case import Case
from beamviz.analysis.diagnose.checks import has_users_checks
from beamviz.analysis.diagnose.findings import Diagnosis
from beamviz.analysis.diagnose.investigate import without_reruns
from beamviz.analysis.diagnose.kinds import OWN_NAMES, refuse_misspelled, unknown_name
from beamviz.analysis.diagnose.many_rows import CompleteFix, SharedCause
from beamviz.analysis.diagnose.outcomes import Row, is_ignored_cause
from beamviz.analysis.expected import Judge
from beamviz.answers.finding import Findings
from beamviz.answers.line import Line
from beamviz.api.diagnosis import findings_of
from beamviz.api.report import ReportPart
from beamviz.api.run_source import NOT_FOLLOWED, NotAllowed, RowSearches
from beamviz.api.search import Search
from beamviz.backends.hf.resolve import check_names
from beamviz.backends.protocol import ModelChanged
from beamviz.backends.server.connection import LimitReached, RequestCount, ServerError
from beamviz.record.settings import CODE, SAMPLER_OFF
from beamviz.render.answers import other_notices
from beamviz.render.report import ReportRow
from beamviz.render.sentences.report import (
    ReportCause,
    complete_fix_sentence,
    dismissed_cause,
    ignored_cause,
    more_requests,
    open_questions,
    report_cause,
    why_not_checked,
)
from beamviz.search import run
from beamviz.search.progress import progress_bar
from beamviz.search.reruns import describe_failure
from beamviz.text.words import count

_MODEL_CHANGED = "The model has changed since the call."
_NOT_SAMPLED = "Experiments stop after a sample of rows in which a cause is found."
_REQUESTS_FOR_A_FAILURE = 20  # an allowance for the reruns of one served row, which has not been measured


@dataclass(eq=False, kw_only=True)
class _Row(Row):
    """A `Row`, with the means to find out more.

    `server` counts the requests to the server that would be asked about it, which all models at one address share.
    `wants_requests` says that more could be found out if the user allowed more requests.
    """

    line: Line
    server: RequestCount | None
    search: Search | None = None
    wants_requests: bool = False


@dataclass
class ReportMaker:
    """Examines the rows that have these `lines`. What it finds is kept as it goes, so an interrupt loses little."""

    searches: RowSearches
    lines: Mapping[int, Line]
    ignored: Set[str]
    choices: Any = None
    _rows: dict[int, _Row] = field(default_factory=dict)
    _causes: list[SharedCause] | None = None
    _fixes: list[CompleteFix] = field(default_factory=list)  # that of the local rows, and that of each server
    #: The error after which a server is not asked again.
    _server_errors: dict[RequestCount | None, ServerError] = field(default_factory=dict)

    def make(self, judges: Sequence[Judge | None] | None, example: str | None, progress: bool) -> ReportPart:
        """Do the work, which a `KeyboardInterrupt` ends early. `judges` goes by the numbers of the rows."""
        for number, line in self.lines.items():
            server = self.searches.source.server(number)
            requests = None if server is None else server._connection.count
            judge = None if judges is None else judges[number]
            self._rows[number] = _Row(number, judge, self.ignored, line=line, server=requests)
        counts = {row.server: row.server.sent for row in self._rows.values() if row.server is not None}
        interrupted = False
        # The bar counts each row that is opened, each row that gets experiments, and the final trial of the fixes.
        with ExitStack() as locks, progress_bar(2 * len(self._rows) + 1, "report", progress) as advance:
            try:
                for rows in self._in_groups():
                    self._examine(rows, example, locks, advance)
                self._try_fixes()
            except KeyboardInterrupt:
                interrupted = True
                for row in self._rows.values():
                    if not row.is_investigated:
                        row.failure = row.failure or "The report was interrupted."
            return self._part(sum(each.sent - before for each, before in counts.items()), bool(counts), interrupted)

    def _in_groups(self) -> list[list[_Row]]:
        """Group the rows by server, so that one which fails stops only its own.

        A server's requests go first to the replies that are wrong, and then to the longest prompts, which it may cut.
        """
        groups: dict[tuple[bool, RequestCount | None], list[_Row]] = {}
        for row in self._rows.values():
            if self.searches.source.is_served(row.number):
                self._judge_output(row)
            can_wait = row.server is not None and not row.problems
            groups.setdefault((can_wait, row.server), []).append(row)
        for (can_wait, _), rows in groups.items():
            if can_wait:
                rows.sort(key=lambda row: -len(row.line.whole_prompt or ""))
        return [groups[key] for key in sorted(groups, key=lambda key: key[0])]

    def _judge_output(self, row: _Row) -> None:
        """Look at a row's output alone, without a search."""
        try:
            case = self.searches.source.case(row.number)
        except ValueError as error:
            row.failure = row.failure or str(error)
            return
        row.diagnosis = Diagnosis(replace(case, expected=row.judge))

    def _examine(self, rows: list[_Row], example: str | None, locks: ExitStack, advance: Callable[[], object]) -> None:
        """Open some rows, and experiment on one sample of them at a time, until a cause is found."""
        cases: dict[int, Case] = {}
        for row in rows:
            self._open(row)
            if row.search is not None:
                locks.enter_context(row.search._working())
            advance()
        for row in rows:
            if row.search is not None and (case := self._check_without_reruns(row, row.search, example)):
                cases[row.number] = case

        def deliver(number: int, result: Diagnosis | Exception) -> None:
            row = self._rows[number]
            if isinstance(result, Diagnosis):
                row.diagnosis, row.is_investigated, row.no_reruns = result, True, None
            else:
                row.failure = describe_failure(result)
            del cases[number]
            advance()

        while cases:
            quick = self._diagnoses()
            chosen = many_rows.sample_rows({number: quick[number] for number in cases})
            try:
                run(many_rows.diagnose_rows({number: cases[number] for number in chosen}, deliver), reuse_logits=False)
            except ServerError as error:
                for number in cases:
                    self._note_server_error(self._rows[number], error)
                return
            if any(cause.conclusions.keys() & set(chosen) for cause in self._grouped()):
                return

    def _open(self, row: _Row) -> None:
        is_served = self.searches.source.is_served(row.number)
        if is_served and (row.diagnosis is None or self._has_other_text(row)):
            return
        try:
            if row.server in self._server_errors:
                self._note_server_error(row, self._server_errors[row.server])
            else:
                row.search = self.searches.open(row.number)
        except ServerError as error:
            self._note_server_error(row, error)
        except (ValueError, RuntimeError, MemoryError) as error:
            reason = error.__cause__ if isinstance(error, ValueError) and error.__cause__ else error
            row.no_reruns = describe_failure(reason)
            row.wants_requests = isinstance(reason, NotAllowed)
            if not is_served:
                row.failure = row.no_reruns
                self._judge_output(row)
        if row.search is None and row.server is not None:
            with suppress(ValueError):
                row.search = self.searches.open_without_requests(row.number)
        for notice in () if row.search is None else row.search.notices:
            if notice.endswith(NOT_FOLLOWED):  # the row is then judged by its reply
                row.search, row.no_reruns = None, notice

    def _has_other_text(self, row: _Row) -> bool:
        """Whether `expected` is about an answer without the reasoning or the tool calls that its search holds."""
        if (
            row.judge is None
            or row.diagnosis is None
            or row.line.output in [each.text for each in row.diagnosis.case.outputs]
        ):
            return False
        row.no_reruns = "The server took reasoning or tool calls out of the text, and expected is about what is left."
        return True

    def _note_server_error(self, row: _Row, error: ServerError) -> None:
        """A reply is enough to judge a row. But where more was to be checked and the server failed, that is a gap."""
        self._server_errors[row.server] = error
        row.no_reruns, row.wants_requests = str(error), isinstance(error, LimitReached)
        server = self.searches.source.server(row.number)
        if server is not None and server._is_known_to_be_allowed and not row.wants_requests:
            row.failure = row.no_reruns

    def _check_without_reruns(self, row: _Row, search: Search, example: str | None) -> Case | None:
        """Run the checks that need no model, and return the row's case if it can have experiments too."""
        branch = search._branch
        branch.require_model()
        may_run = branch.backend.capabilities.can_run and row.server not in self._server_errors
        if row.server in self._server_errors:
            self._note_server_error(row, self._server_errors[row.server])
        if self.choices is not None:
            self.choices = branch.backend.read_choices(self.choices)  # a list is built only once
        try:
            case = Case.to_diagnose(branch, row.judge, example, self.choices, may_run=may_run)
        except ModelChanged:
            case = Case.to_diagnose(branch, row.judge, example, self.choices, may_run=False)
            row.no_reruns = _MODEL_CHANGED
        row.diagnosis = without_reruns(replace(case, may_run=False))
        row.no_reruns = row.no_reruns or (_NOT_SAMPLED if case.may_run else "Only its reply is known.")
        return case if case.may_run else None

    def _try_fixes(self) -> None:
        self._causes = self._grouped()
        for server in dict.fromkeys(row.server for row in self._rows.values() if row.server not in self._server_errors):
            usable = {
                number: diagnosis
                for number, diagnosis in self._diagnoses().items()
                if self._rows[number].is_investigated and self._rows[number].server is server
            }
            causes = [cause for cause in self._causes if cause.first_row in usable]
            try:
                self._fixes += filter(None, [run(many_rows.complete_fix(causes, usable), reuse_logits=False)])
            except ServerError as error:
                for number in (number for cause in causes for number in cause.conclusions):
                    self._rows[number].failure = f"Its fix was not tried on the other rows. {error}"

    def _diagnoses(self) -> dict[int, Diagnosis]:
        return {number: row.diagnosis for number, row in self._rows.items() if row.diagnosis is not None}

    def _grouped(self) -> list[SharedCause]:
        return [
            cause for cause in many_rows.group_by_cause(self._diagnoses()) if not is_ignored_cause(cause, self.ignored)
        ]

    def _part(self, requests: int, has_servers: bool, interrupted: bool) -> ReportPart:
        diagnoses = self._diagnoses()
        investigated = {number for number, row in self._rows.items() if row.is_investigated}
        grouped = self._grouped() if self._causes is None else self._causes
        causes, notes = [], []
        for cause in grouped:
            first = cause.first_row
            if cause.is_dismissed:
                notes.append(dismissed_cause(cause))
                for number, conclusion in cause.conclusions.items():
                    diagnoses[number].dismiss(conclusion)
            else:
                # A measurement is made on every row, and an experiment only on those that were rerun.
                total = len(investigated if cause.conclusions.keys() <= investigated else diagnoses)
                fix = next((fix for fix in self._fixes if cause in fix.causes), None)
                causes.append(report_cause(cause, diagnoses[first], fix, total, self.lines[first].location))

        findings = {}
        for number, diagnosis in diagnoses.items():
            search = self._rows[number].search
            findings[number] = findings_of(diagnosis, None if search is None else search._adopt_fixed)
            if search is not None and findings[number]:
                search.record.keep_answer(findings[number])
        rows = [self._report_row(row, findings.get(row.number), causes) for row in self._rows.values()]
        if interrupted:
            notes.append(f"The report was interrupted, after experiments on {count(len(investigated), 'row')}.")
        found = many_rows.group_by_cause(diagnoses)
        notes += [ignored_cause(cause) for cause in found if is_ignored_cause(cause, self.ignored)]
        notes += open_questions(list(self._rows.values()), {number for cause in causes for number in cause.rows})
        if waiting := [row for row in self._rows.values() if row.wants_requests]:
            notes.append(more_requests(len(waiting), sum(map(self._requests_needed, waiting))))
        if has_servers:
            notes.append(f"This report sent {count(requests, 'request')} of its own.")
        notes += [complete_fix_sentence(fix, diagnoses) for fix in self._fixes if len(fix.causes) > 1]
        return ReportPart(causes, notes, rows, findings, requests, interrupted)

    def _report_row(self, row: _Row, findings: Findings | None, causes: list[ReportCause]) -> ReportRow:
        kinds = tuple(dict.fromkeys(cause.kind for cause in causes if row.number in cause.rows))
        status = row.status(has_cause=bool(kinds))
        notices = row.line.notices if row.search is None else other_notices(row.search.record, findings or [])
        sentences = (*map(repr, findings or ()), *filter(None, [why_not_checked(row)]), *notices)
        output = row.line.output or row.line.spelled
        record = None if row.search is None else row.search.record
        return ReportRow(row.number, row.line.prompt, output, status, kinds, sentences, record, row.line.location)

    def _requests_needed(self, row: _Row) -> int:
        """Estimate the requests that a served row would take: one for each token that has no log-probability yet."""
        if row.diagnosis is None:
            return 0
        case = row.diagnosis.case
        is_sampled_without_scores = row.search is None and row.line.settings.get("temperature") != 0
        opening = sum(len(output.tokens) for output in case.outputs) if is_sampled_without_scores else 2
        return opening + (_REQUESTS_FOR_A_FAILURE if row.problems else 0)


def read_ignored(ignore: Collection[str], lines: Iterable[Line]) -> frozenset[str]:
    """Check that each name is one that a report on these rows could use."""
    names = frozenset({ignore} if isinstance(ignore, str) else ignore)
    known = {*OWN_NAMES, *SAMPLER_OFF}
    for line in lines:
        for setting in CODE:
            if isinstance(code := line.settings.get(setting), dict):
                known |= set(code["code"].split(", "))
    for name in sorted(names - known):
        refuse_misspelled(name)
        try:
            check_names({name: None})
        except (ValueError, TypeError):
            if not has_users_checks():  # their kinds are known only once they have been found
                raise unknown_name(name, known) from None
    return names
