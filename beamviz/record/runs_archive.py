"""Convert all the runs of a capture to and from the contents of one saved file. See docs/file-format.md."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from beamviz.answers.line import Line
from beamviz.record.archive import Archive, read_archives, write_archives
from beamviz.record.container import VERSION, Arrays, Document, pack, typed


@dataclass(frozen=True)
class SavedRun:
    """One run in a file.

    Attributes
    ----------
    line
        What the table of runs shows for it.
    archives
        Its search. The list is empty if the run could not be stepped.
    probe_row
        The first run that has the same model, by whose probe that model is recognised.
    """

    line: Line
    archives: list[Archive]
    probe_row: int | None


def runs_to_bytes(runs: Sequence[SavedRun], notices: Sequence[str]) -> bytes:
    """Return the contents of a file that holds these runs."""
    documents = []
    arrays: Arrays = {}
    for index, run in enumerate(runs):
        search, own_arrays = write_archives(run.archives) if run.archives else (None, {})
        documents.append({"line": asdict(run.line), "search": search, "probe_row": run.probe_row})
        arrays |= {f"{index}/{name}": array for name, array in own_arrays.items()}
    return pack({"version": VERSION, "runs": documents, "notices": list(notices)}, arrays)


def read_runs(document: Document, arrays: Arrays) -> tuple[list[SavedRun], tuple[str, ...]]:
    """Return the runs and the notices of a file. Call it inside `reporting_damage`."""
    by_run: dict[int, Arrays] = {}
    for name, array in arrays.items():
        index, _, own_name = name.partition("/")
        by_run.setdefault(int(index), {})[own_name] = array
    runs = []
    for number, saved in enumerate(document["runs"]):
        archives = read_archives(saved["search"], by_run[number]) if saved["search"] else []
        line = dict(saved["line"])
        if document["version"] < 4:
            line = _line_from_version_3(line, archives)
        runs.append(SavedRun(typed(line, Line), archives, saved["probe_row"]))
        if archives and not runs[saved["probe_row"]].archives:
            raise ValueError("a run has no probe")
        archives[:] = [each.described_as(runs[saved["probe_row"]].archives[0].description) for each in archives]
    return runs, tuple(map(str, document["notices"]))


def _line_from_version_3(line: dict[str, Any], archives: list[Archive]) -> dict[str, Any]:
    """Version 3 has only a run's first output in its line. The others are in its search, if it has one."""
    received = [] if line["output"] is None else [line["output"]]
    if line["outputs"] > 1:
        record = archives[0].records[0] if archives else None
        received = [] if record is None else [result.text for result in record.results(len(record.steps))]
    return line | {"whole_prompt": None, "received": received[: line["outputs"]], "reasoning": [], "settings": {}}
