"""The report on a whole script, which is made in parts so that a model is not kept after the script has dropped it."""

import gc
import random
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing.pool import ThreadPool

import numpy as np
import torch

from beamviz.api.capturing import CapturedRows
from beamviz.api.loading import load
from beamviz.api.report import Report, ReportPart
from beamviz.api.report_maker import ReportMaker, read_ignored
from beamviz.api.run_source import RowSearches
from beamviz.api.runs import Runs
from beamviz.api.runs_comparison import RunsComparison, compare_runs
from beamviz.api.search import Path
from beamviz.capturing.patch import CallLog


class ScriptReport:
    """Reports on the calls in a `log` that a running script fills."""

    def __init__(self, log: CallLog, ignore: Collection[str], max_requests: int | None) -> None:
        self._source = CapturedRows(log, None, max_requests)
        self.runs = Runs(self._source)
        self._ignore = frozenset(ignore)
        self._parts: list[ReportPart] = []

    def release_dropped_models(self) -> None:
        """Report now on the rows of any model that the script no longer holds, and free that model's memory."""
        if not (numbers := self._source.rows_of_dropped_models()):
            return
        # A new thread has none of the script's modes, such as autocast.
        with _keeping_random_state(), ThreadPool(1) as thread:
            self._parts.append(thread.apply(self._report_and_release, [numbers]))
        gc.collect()

    def finish(self, progress: bool) -> Report | None:
        """Report on the remaining rows, and join all the parts. The result is None if there are no rows at all."""
        lines = self._source.lines()
        if not lines:
            return None
        ignored = read_ignored(self._ignore, lines)
        done = {row.number for part in self._parts for row in part.rows}
        left = {number: line for number, line in enumerate(lines) if number not in done}
        last = ReportMaker(self.runs._rows, left, ignored).make(None, None, progress)
        return Report._of([*self._parts, last], ignored, self.notices(), self._source.missed_calls())

    def compare_with(self, baseline: Path) -> RunsComparison:
        """Compare the script's calls with saved ones."""
        return compare_runs(load(baseline), self.runs, None)

    def notices(self) -> tuple[str, ...]:
        """Say which calls were not captured."""
        return self._source.notices()

    def _report_and_release(self, numbers: list[int]) -> ReportPart:
        all_lines = self._source.lines()
        lines = {number: all_lines[number] for number in numbers}
        part = ReportMaker(RowSearches(self._source), lines, self._ignore).make(None, None, progress=False)
        for findings in part.findings.values():
            findings[:] = [replace(finding, _make_fixed=None) for finding in findings]  # a fix would hold the model
        self._source.release(lines)
        return part


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    """A rerun may draw random numbers, in dropout or in the user's own processors, that the script would have got."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):
        yield
    random.setstate(states[0])
    np.random.set_state(states[1])
