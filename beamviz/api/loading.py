"""Open a file that `Search.save` or `Runs.save` wrote."""

import os
from collections.abc import Mapping
from typing import Any

from beamviz.answers.line import Line
from beamviz.api.run_source import RunSource
from beamviz.api.runs import Runs
from beamviz.api.search import Device, Path, Search
from beamviz.backends.hf.loading import LOAD_OPTIONS
from beamviz.backends.loading import load_backend
from beamviz.backends.protocol import Backend, Fingerprint
from beamviz.backends.server.server import Server
from beamviz.record import archive
from beamviz.record.container import unpack
from beamviz.record.runs_archive import SavedRun, read_runs
from beamviz.search import resume
from beamviz.text.code import Unsaved


def load(path: Path, model: Any = None, tokenizer: Any = None, device: Device = None, **code: Any) -> Any:
    """Open a saved `Search`, or saved `Runs`.

    Without its model a search can be shown and read. With its model it can also take new steps.

    Parameters
    ----------
    path
        A file written by `Search.save` or `Runs.save`.
    model, tokenizer, device
        As for `Search`. A model other than the one that made the search is refused.
    **code
        The settings that held code, such as ``logits_processor``, which a file does not keep; and the options for
        loading a model by name.
    """
    if isinstance(model, Server):
        raise ValueError("A file cannot be opened with a Server. Open it without one, or start a new Search.")
    document, arrays = unpack(path)
    with archive.reporting_damage(path):
        if "runs" in document:
            runs, notices = read_runs(document, arrays)
            archives = [saved for run in runs for saved in run.archives]
        else:
            archives = archive.read_archives(document, arrays)
    records = [record for saved in archives for record in saved.records]
    options = {name: code.pop(name) for name in LOAD_OPTIONS if name in code}
    unsaved = {
        name for record in records for name, setting in record.settings.items() if isinstance(setting.value, Unsaved)
    }
    if unknown := code.keys() - unsaved:
        raise TypeError(
            f"{min(unknown)} is not a setting that this file left out; to change settings, fork the search."
        )
    backend = None
    if model is not None and records:
        if isinstance(model, str | os.PathLike):
            options.setdefault("dtype", records[0].execution.dtype)
        images = any(record.prompt.kind == "image" for record in records)
        backend = load_backend(model, tokenizer, device, images=images, **options)
        if "choices" in code:
            code["choices"] = backend.read_choices(code["choices"])
    if "runs" in document:
        return Runs(_SavedRows(runs, notices, backend, code))
    return _open_search(archives, backend, code)


class _SavedRows(RunSource):
    """The rows of a file. With a `backend`, each is refused when it is opened unless that model made it."""

    def __init__(
        self,
        runs: list[SavedRun],
        notices: tuple[str, ...],
        backend: Backend | None,
        code: Mapping[str, Any],
    ) -> None:
        self._runs = runs
        self._notices = notices
        self._backend = backend
        self._code = code
        self._fingerprints: dict[int, Fingerprint] = {}  # by the row whose probe the model has passed

    def __len__(self) -> int:
        return len(self._runs)

    def lines(self) -> list[Line]:
        return [run.line for run in self._runs]

    def notices(self) -> tuple[str, ...]:
        return self._notices

    def open(self, index: int) -> Search:
        saved = self._runs[index]
        if not saved.archives or saved.probe_row is None:
            raise ValueError(saved.line.problem)
        if self._backend is not None and saved.probe_row not in self._fingerprints:
            resume.check_model(self._runs[saved.probe_row].archives[0], self._backend)
            self._fingerprints[saved.probe_row] = self._backend.take_fingerprint()
        search = _open_search(saved.archives, self._backend, self._code, self._fingerprints.get(saved.probe_row))
        if self._backend is not None and saved.probe_row != index:
            search.branches[0]._model_probe = {}  # if it is saved alone, it gets a probe of its own
        return search


def _open_search(
    archives: list[archive.Archive],
    backend: Backend | None,
    code: Mapping[str, Any],
    fingerprint: Fingerprint | None = None,
) -> Search:
    searches: list[Search] = []
    numbers: dict[Search, int] = {}
    for saved in archives:
        for index, branch in enumerate(resume.branches_for(saved, backend, code, fingerprint)):
            if searches:
                branch.lock = searches[0].lock
            search = Search._around(branch, searches)
            search._model_probe = saved.model_probe
            if index == saved.current:
                current = search
            numbers[search] = saved.numbers[index] if saved.numbers else len(numbers)
    searches.sort(key=numbers.__getitem__)
    return current
