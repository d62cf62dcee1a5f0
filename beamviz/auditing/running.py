"""`audit`: check the arguments, divide the rows among the processes, and write each result as it arrives."""

import functools
import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import astuple
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

from tqdm.auto import tqdm

from beamviz.api import NoticeWarning
from beamviz.auditing.distributed import ProcessGroup, process_group
from beamviz.auditing.job import Job, shared_settings
from beamviz.auditing.journal import Journal
from beamviz.auditing.matching import MatchArgument, read_match
from beamviz.auditing.metrics import read_metric
from beamviz.auditing.ranking import has_ranks
from beamviz.auditing.readers.rows import AuditRow, guessed_encodings, read_rows
from beamviz.auditing.result import Audit
from beamviz.auditing.sweep import metric_text, read_grid
from beamviz.backends.hf.inputs.chat import Tools, read_template_keywords
from beamviz.backends.hf.loading import LOAD_OPTIONS
from beamviz.backends.loading import check_setting_names, load_backend
from beamviz.processors.choices import choices_of
from beamviz.record.settings import Settings, check_values
from beamviz.text.words import count

#: How many rows are searched together. A row is always in the same batch, so its scores are rounded the same way in
#: every run.
_ROWS_PER_BATCH = 32

Result = TypeVar("Result")


def audit(
    model: Any,
    rows: Any,
    *,
    prefix: str = "",
    chat: bool = False,
    tools: Tools | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    source: str = "source",
    reference: str = "reference",
    encoding: str | None = None,
    complete: bool | None = None,
    match: MatchArgument | None = None,
    exact: bool = False,
    grid: Mapping[str, Sequence[Any]] | None = None,
    metric: str | Callable[[str, str], float] | None = None,
    tokenizer: Any = None,
    device: Any = None,
    progress: bool = True,
    **settings: Any,
) -> Audit | None:
    """Search every source and ask why its reference was not returned, to tell search errors from model errors.

    Under ``torchrun``, every rank calls this with the same arguments. Rank 0 alone reads and writes files and gets
    the result; the others get None.

    Parameters
    ----------
    model, tokenizer, device, tools, chat_template_kwargs
        As for `Search`.
    rows
        A CSV, TSV, JSON, JSON Lines, .xlsx or Parquet file, which may be compressed; two parallel text files, as a
        pair of paths; a DataFrame; or a list of pairs. A source is a text, token ids or chat messages. A row may also
        be one list of ``messages`` that ends with the assistant's turn, which is then the reference.
    prefix
        Put before every source.
    chat
        Whether to send each text source, after its prefix, as a user's message through the chat template.
    out
        A JSON Lines journal, written as the audit goes. If it exists, the audit resumes from it. By default, a
        temporary file.
    source, reference
        The names of the columns.
    encoding
        The files' encoding, if it cannot be detected.
    complete
        As for `Search.why_not`. Under ``choices``, a reference is by default a whole output.
    match
        When an output counts as ``found``: ``"contains"``, if it contains its reference; a compiled pattern, if that
        is found in it; or a function of an output and its reference that returns true or false. Only the other rows
        are explained. By default, the verdict of `Search.why_not` decides.
    exact
        Whether to find the true best ``num_return_sequences`` texts of each row too, by exact search. The summary then
        has their hit@k and NDCG@k, and counts the hits that each width loses.
    grid
        Settings, each with the values to try. Every combination is run, and compared with the first. Widths go
        narrowest first.
    metric
        What the settings and widths are compared on: ``chrf``, ``bleu``, ``wer``, ``hit@k``, ``ndcg@k``, or a function
        of an output and its reference, where more is better. With a grid it is by default ``ndcg@k`` under
        ``choices``, ``wer`` for speech, and otherwise ``chrf``.
    progress
        Whether to show a bar.
    **settings
        As for `Search`; ``num_beams`` may be a list of widths.
    """
    options = {name: settings.pop(name) for name in LOAD_OPTIONS if name in settings}
    points = read_grid(grid)
    if duplicated := settings.keys() & points[0].keys():
        raise ValueError(f"{min(duplicated)} is both in the grid and a setting; keep one.")
    widths = _read_widths(settings.pop("num_beams", None))
    if grid and "num_beams" in grid:
        widths = _read_widths(grid["num_beams"])
        points = read_grid({name: values for name, values in grid.items() if name != "num_beams"})
    if metric is not None:
        read_metric(metric)  # a wrong name or a missing library is reported before the model is loaded
    test = read_match(match)
    for name, flag in {"chat": chat, "exact": exact}.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {flag!r:.60}.")
    # Whether the sources are messages is checked later, so any message will do here.
    template_keywords = read_template_keywords([{"role": "user", "content": ""}], tools, chat_template_kwargs)
    check_setting_names(model, settings)
    check_values(settings)
    if out is not None and Path(out).suffix.lower() in (".csv", ".tsv", ".xlsx"):
        raise ValueError(f"The journal {out} is JSON Lines; name it .jsonl, and write CSV with to_csv (--csv).")
    rows = list(rows) if isinstance(rows, Iterator) else rows  # they are read several times

    with process_group() as ranks, ExitStack() as stack:
        # Reading all rows once finds a problem with the file at the start, instead of hours into the run.
        total = _on_rank_zero(ranks, lambda: _count(read_rows(rows, (source, reference), encoding)))
        if device is None and isinstance(model, str | os.PathLike) and "device_map" not in options:
            device = ranks.device()
        backend = load_backend(model, tokenizer, device, **options)
        if settings.get("choices") is not None:
            settings["choices"] = backend.read_choices(settings["choices"])
        narrowest = {"num_beams": widths[0]} if widths else {}
        effective = shared_settings(backend, settings | narrowest)
        if _draws_seed(effective):  # an audit can resume only if every run has the same seed
            settings["seed"] = 0
        points = tuple(
            point | {"seed": 0} if _draws_seed(shared_settings(backend, settings | narrowest | point)) else point
            for point in points
        )
        widths = widths or (effective.num_beams,)
        if complete is None and choices_of(effective):
            complete = True  # another item may begin with the reference
        job = Job(backend, prefix, widths, complete, settings, points, chat, template_keywords, test, exact)
        if grid and metric is None:
            metric = "wer" if backend.capabilities.is_audio else "chrf"
            metric = f"ndcg@{job.list_length}" if effective.choices and job.list_length else metric
        if metric is not None and (depth := read_metric(metric).depth) and depth > (job.list_length or 1):
            raise ValueError(f"metric={metric!r} needs a beam search with num_return_sequences={depth} or more.")
        is_templated = backend.chat_template.was_applied_to if backend.chat_template else None
        read = functools.partial(read_rows, rows, (source, reference), encoding, is_templated)
        notices = job.check() + _on_rank_zero(ranks, lambda: job.check_chats(read()))
        if ranks.rank:
            done = _on_rank_zero(ranks, lambda: 0)  # this receives what `resume` returns on rank 0
            _run_rows(ranks, job, None, iter(()), done, total, progress=False)
            return None
        for notice in notices:
            warnings.warn(notice, NoticeWarning, stacklevel=2)
        journal = _temporary_journal() if out is None else Journal(Path(out).expanduser().absolute())

        def resume() -> int:
            stack.enter_context(journal.writing(job.describe()))
            if (job.list_length or 1) > 1 and any(not has_ranks(entry) for entry in journal.entries()):
                warnings.warn(
                    f"An earlier version judged rows of {journal.path} by their first result alone. Those verdicts are "
                    "kept, and hit@k leaves those rows out; to judge them again, choose another path.",
                    NoticeWarning,
                    stacklevel=4,
                )
            return _count_finished(journal, read())

        done = _on_rank_zero(ranks, resume)
        _run_rows(ranks, job, journal, read(), done, total, progress)
        references = (metric_text(entry["reference"]) for entry in journal.entries())
        scorer = None if metric is None else read_metric(metric, references)
        return Audit(job, journal, scorer, {} if encoding else guessed_encodings(rows))


def _draws_seed(settings: Settings) -> bool:
    """Whether the search needs a seed and the user gave none, so that beamviz would draw a new one in each run."""
    return "seed" in settings and settings["seed"].origin == "beamviz"


def _read_widths(value: object) -> tuple[int, ...]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None:
        return ()
    widths = list(value) if isinstance(value, list | tuple | range) else [value]
    if not widths or None in widths:
        raise ValueError("num_beams must be a width or a list of widths.")
    return tuple(sorted({check_values({"num_beams": width})["num_beams"] for width in widths}))


def _count(rows: Iterator[AuditRow]) -> int:
    total = sum(1 for _ in rows)
    if not total:
        raise ValueError("There are no rows to audit.")
    return total


def _on_rank_zero(ranks: ProcessGroup, action: Callable[[], Result]) -> Result:
    """Run an action on rank 0, and give every rank its result or its error."""
    try:
        message = {"result": action()} if ranks.rank == 0 else None
    except (ValueError, TypeError, OSError) as error:
        ranks.exchange({"error": str(error)})
        raise
    answer = ranks.exchange(message)[0]
    if "error" in answer:
        raise ValueError(answer["error"])
    return answer["result"]


def _temporary_journal() -> Journal:
    folder = tempfile.mkdtemp(prefix="beamviz-")
    journal = Journal(Path(folder) / "audit.jsonl")
    weakref.finalize(journal, shutil.rmtree, folder, ignore_errors=True)
    return journal


def _count_finished(journal: Journal, pending: Iterator[AuditRow]) -> int:
    """Count the rows that the journal already has, and check that they are the first rows of the input."""
    done = trimmed = 0
    for done, entry in enumerate(journal.entries(), 1):
        row = next(pending, None)
        if row and journal.version < 3 and _was_trimmed(row, entry):
            trimmed += 1
        elif row is None or (row.source, row.reference) != (entry["source"], entry["reference"]):
            raise ValueError(
                f"{journal.path} holds another audit: its row {done - 1} differs from the input's. Choose another path."
            )
    if trimmed:
        warnings.warn(
            f"An earlier version ran {count(trimmed, 'row')} of {journal.path} with the source trimmed. "
            "Those results are kept; to run the rows as they are, choose another path.",
            NoticeWarning,
            stacklevel=5,
        )
    return done


def _was_trimmed(row: AuditRow, entry: dict[str, Any]) -> bool:
    """Whether an entry is this row as versions 1 and 2 stored it, and that differs from how it is read now."""
    if not isinstance(row.source, str) or row.source == entry["source"]:
        return False
    return (row.source.strip(), row.reference) == (entry["source"], entry["reference"])


def _run_rows(
    ranks: ProcessGroup,
    job: Job,
    journal: Journal | None,
    pending: Iterator[AuditRow],
    done: int,
    total: int,
    progress: bool,
) -> None:
    """Search the rows after the first `done`, a batch per rank at a time. Every rank must call this.

    Only rank 0 has the `journal` and the rows in `pending`. It sends the rows out, and writes all the results.
    """
    # A batch that was only partly written is run again in full, so that its rows get the same last digits.
    start = done if done == total else done - done % _ROWS_PER_BATCH
    pending = islice(pending, start, None)
    with tqdm(total=total, initial=done, unit="row", disable=not progress) as bar:

        def write(entry: dict[str, Any]) -> None:
            if journal is not None and entry["row"] >= done:
                journal.append(entry)
                bar.update()

        def next_batches() -> list[tuple[Any, ...]]:
            return [astuple(row) for row in islice(pending, _ROWS_PER_BATCH * ranks.size)]

        while batches := _on_rank_zero(ranks, next_batches):
            first = ranks.rank * _ROWS_PER_BATCH
            rows = [AuditRow(*row) for row in batches[first : first + _ROWS_PER_BATCH]]
            entries: list[dict[str, Any]] = []
            job.run(rows, entries.append if ranks.rank else write)
            for entry in chain.from_iterable(ranks.exchange(entries)):
                write(entry)
