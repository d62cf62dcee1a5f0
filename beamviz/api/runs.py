"""`Runs`, the list of searches that `capture` fills and `load` reads back."""

import operator
import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, overload

from beamviz.analysis.expected import Expected, read_expected_rows
from beamviz.answers.line import Line
from beamviz.api.report import Report
from beamviz.api.report_maker import ReportMaker, read_ignored
from beamviz.api.run_source import RowSearches, RunSource
from beamviz.api.search import NoticeWarning, Path, Search
from beamviz.backends.server.server import Server
from beamviz.record.atomic import replacing
from beamviz.record.runs_archive import SavedRun, runs_to_bytes
from beamviz.render import runs_table
from beamviz.search.reruns import describe_failure
from beamviz.text.words import listed_rows

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = ["prompt", "output", "problem", "flags"]


class Runs(Sequence[Search]):
    """A finished `Search` for each prompt of each captured call, in order; made by `capture`.

    It shows as a table of prompts and outputs. A search is built when it is first taken from the list. Taking one
    that cannot be stepped raises a `ValueError` with the reason that the table gives.

    Attributes
    ----------
    latest_report
        What `report` last returned. The widget shows it.
    """

    def __init__(self, source: RunSource) -> None:
        self._source = source
        self._rows = RowSearches(source)
        self._lock = self._rows.lock
        self.latest_report: Report | None = None

    def __len__(self) -> int:
        with self._lock:
            return len(self._source)

    @overload
    def __getitem__(self, index: int) -> Search: ...
    @overload
    def __getitem__(self, index: slice) -> list[Search]: ...
    def __getitem__(self, index: int | slice) -> Search | list[Search]:
        length = len(self)
        if isinstance(index, slice):
            return [self[each] for each in range(length)[index]]
        if not -length <= operator.index(index) < length:
            raise IndexError(f"There is no run {index}; {length} were captured.")
        with self._lock:
            is_new = index % length not in self._rows.built()
            search = self._rows.open_or_read(index % length)
        if is_new:
            search._warn()
        return search

    @property
    def notices(self) -> tuple[str, ...]:
        """A sentence for each reason why calls that were made during the block are not among the runs."""
        return self._source.notices()

    @property
    def servers(self) -> list[Server]:
        """The `Server` behind the captured calls to each served model, whose ``max_requests`` can be set."""
        with self._lock:
            return list(dict.fromkeys(filter(None, map(self._source.server, range(len(self))))))

    @property
    def lines(self) -> list[Line]:
        """What the table shows for each run. It is for building your own front end."""
        with self._lock:
            lines = self._source.lines()
            for index, search in self._rows.built().items():
                lines[index] = replace(lines[index], problem=None, notices=search.notices)
            return lines

    def __repr__(self) -> str:
        return runs_table.as_text(self.lines, self.notices)

    def _repr_html_(self) -> str:
        return runs_table.as_html(self.lines, self.notices)

    def to_dataframe(self) -> "pd.DataFrame":
        """A row per run: its ``prompt``, its first ``output``, any ``problem`` with stepping it, and ``flags``."""
        import pandas as pd  # slow to import

        return pd.DataFrame(
            [(line.prompt, line.output, line.problem, line.flags) for line in self.lines], columns=_COLUMNS
        )

    def report(
        self,
        expected: Expected | Sequence[Expected | None] | None = None,
        *,
        example: str | None = None,
        choices: Any = None,
        ignore: Collection[str] = (),
        progress: bool = True,
    ) -> Report:
        """Pass or fail each row, and group the failures by cause. After an interrupt, it returns what is done.

        Parameters
        ----------
        expected
            As for `Search.diagnose`: one for all the rows, or a list with one for each.
        example, choices
            As for `Search.diagnose`.
        ignore
            What does not count: kinds of cause, names of settings, symptoms, or ``not_checked``.
        progress
            Whether to show a bar.
        """
        lines = self.lines
        if not lines:
            raise ValueError(" ".join(self.notices) or runs_table.NOTHING)
        judges = read_expected_rows(expected, len(lines))
        ignored = read_ignored(ignore, lines)
        if choices is not None and any(map(self._source.is_served, range(len(lines)))):
            raise ValueError("choices is not supported for served calls; give expected a function that tests them.")
        part = ReportMaker(self._rows, dict(enumerate(lines)), ignored, choices).make(judges, example, progress)
        self.latest_report = Report._of([part], ignored, self.notices, self._source.missed_calls())
        return self.latest_report

    def save(self, path: Path) -> None:
        """Write all the runs, with their branches and answers, to one file; see `load`.

        No request is sent. Every run keeps its prompt, settings and outputs, and a warning names any that has no tree.
        """
        saved = []
        probed: dict[object, int] = {}
        without_tree: dict[str, list[int]] = {}
        for index, line in enumerate(self.lines):
            try:
                search = self._rows.open_without_requests(index)
                # The probe by which `load` recognises a model costs a forward pass, so only its first row gets one.
                branch = search._branch
                model = (branch.session.fingerprint, branch.record.vocabulary) if branch.has_model else index
                archives = search._archives(runs_model=model not in probed)
            except (ValueError, RuntimeError, MemoryError) as error:
                problem = line.problem or describe_failure(error.__cause__ or error)
                without_tree.setdefault(problem, []).append(index)
                saved.append(SavedRun(replace(line, problem=problem), [], None))
            else:
                saved.append(SavedRun(line, archives, probed.setdefault(model, index)))
        with replacing(path) as file:
            file.write(runs_to_bytes(saved, self.notices))
        for problem, rows in without_tree.items():
            message = f"The file has the prompt, settings and outputs of {listed_rows(rows)}, but no tree. {problem}"
            warnings.warn(message, NoticeWarning, stacklevel=2)
