"""The file that an audit writes as it goes, so that it can resume after an interruption.

It is in JSON Lines: a header that describes the audit, and then one line for each finished row, in order. Lines
of earlier versions are migrated as they are read, and the file is never rewritten. See docs/file-format.md.
"""

import ast
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from beamviz.record.atomic import check_target
from beamviz.record.record import Record
from beamviz.record.step import Hypothesis
from beamviz.text.code import Unsaved, as_keywords
from beamviz.text.words import without_folder

_FORMAT = {"format": "beamviz-audit", "version": 4}
_READABLE_VERSIONS = (1, 2, 3, 4)
_LONGEST_HEADER = 2**24  # bytes


class Journal:
    """Reads and appends to the journal at `path`.

    A line counts only once its newline is written, so killing the process loses at most the row that was being written.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.version: Any = _FORMAT["version"]  # that of the file, once `writing` has read the header

    def entries(self) -> Iterator[dict[str, Any]]:
        """Yield the entry of each finished row, in the current format. A damaged line raises a `ValueError`."""
        with self.path.open("rb") as file:
            file.readline()  # the header
            for index, line in enumerate(file):
                if not line.endswith(b"\n"):
                    return
                entry = _parse_line(line)
                if entry.get("row") != index or not entry.keys() >= {"source", "reference", "results"}:
                    raise ValueError(
                        f"Line {index + 2} of {self.path} is damaged. Delete it and the lines after it to resume."
                    )
                yield entry | {"results": [_migrated(result) for result in entry["results"]]}

    def append(self, entry: dict[str, Any]) -> None:
        """Add the entry of a finished row, and wait until it is on the disk."""
        with self.path.open("ab") as file:
            file.write(_to_line(entry))
            file.flush()
            os.fsync(file.fileno())

    @contextmanager
    def writing(self, setup: dict[str, Any]) -> Iterator[None]:
        """Lock the journal for the length of the block, and start it or make it ready to resume.

        `setup` describes the audit and goes into the header. An existing journal with a different one is refused.
        """
        check_target(self.path)
        lock = filelock.FileLock(self.path.with_name(f".{self.path.name}.lock"))
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout as error:
            raise ValueError(f"Another audit is writing to {self.path}.") from error
        try:
            header = json.loads(json.dumps(_FORMAT | setup))  # as it will read back, with lists for tuples
            self._start_or_resume(header)
            yield
        finally:
            lock.release()

    def _start_or_resume(self, header: dict[str, Any]) -> None:
        self.path.touch()
        with self.path.open("r+b") as file:
            first_line = file.readline(_LONGEST_HEADER)
            if not first_line.endswith(b"\n") and _to_line(header).startswith(first_line):
                # The file is new, or the audit was killed while it was writing this header.
                file.seek(0)
                file.write(_to_line(header))
                return
            found = _parse_line(first_line)
            self._check_header(found, header)
            self.version = found["version"]
            # Cut off a last line that was only partly written.
            file.truncate(len(first_line) + sum(len(line) for line in file if line.endswith(b"\n")))

    def _check_header(self, found: dict[str, Any], expected: dict[str, Any]) -> None:
        """Raise a `ValueError` unless the header `found` in the file describes the same audit as `expected`."""
        if found.get("format") != _FORMAT["format"]:
            raise ValueError(f"{self.path} exists and is not an audit's journal; choose another path.")
        version = found.get("version")
        if version not in _READABLE_VERSIONS:
            raise ValueError(f"{self.path} is a journal of version {version}; upgrade beamviz to resume.")
        found = found | {"model": without_folder(str(found.get("model")))}  # an older journal has the whole path
        for name, value in expected.items():
            if name == "version" or (name == "weights" and version == 1):  # version 1 has no checksum
                continue
            if _without_unset(found.get(name)) == _without_unset(value):
                continue
            if name == "weights":
                raise ValueError(f"{self.path} holds another model's audit: the weights differ. Choose another path.")
            raise ValueError(
                f"{self.path} holds another audit: its {name} is {found.get(name)!r}, not {value!r}. "
                "Choose another path, or delete it to start over."
            )


def all_results(entry: dict[str, Any]) -> list[dict[str, Any]]:
    """List a row's results, and last that of its exact search, if it had one."""
    return [*entry["results"], *filter(None, [entry.get("exact")])]


def describe_keywords(keywords: dict[str, Any] | None) -> str | None:
    """Write a result's ``tried_keywords`` as they would be typed in a call, such as ``num_beams=8``."""
    if not keywords:
        return None
    values = {}
    for name, value in keywords.items():
        is_code = isinstance(value, dict) and "code" in value
        values[name] = Unsaved(value["code"]) if is_code else value
    return as_keywords(values)


def _migrated(result: dict[str, Any]) -> dict[str, Any]:
    """Bring one result of a row up to the current version.

    Version 2 has a ``tried`` string in place of ``tried_keywords``, and version 1 has neither. A resumed journal may
    hold lines of several versions, so this goes by a result's fields and not by the header.
    """
    result = dict(result)
    tried = result.pop("tried", None)
    if "tried_keywords" not in result:
        result["tried_keywords"] = _parse_tried(tried) if tried else None
    return result


def _parse_tried(tried: str) -> dict[str, Any]:
    """Parse the ``tried`` of version 2, which is one keyword: ``num_beams=8``, or ``logits_processor=<A, B>``."""
    name, _, value = tried.partition("=")
    try:
        return {name: ast.literal_eval(value)}
    except (ValueError, SyntaxError):  # the names of code, which lack their closing bracket if they were cut short
        return {name: {"code": value.removeprefix("<").removesuffix(">")}}


def _without_unset(value: object) -> object:
    """If an item of the header is a dict of settings, drop those that are None, since they count as absent."""
    return {name: item for name, item in value.items() if item is not None} if isinstance(value, dict) else value


def _to_line(entry: dict[str, Any]) -> bytes:
    return json.dumps(entry, allow_nan=False).encode() + b"\n"


def _parse_line(line: bytes) -> dict[str, Any]:
    """Parse a line, and return an empty dict if it is not a JSON object."""
    try:
        entry = json.loads(line)
    except ValueError:
        return {}
    return entry if isinstance(entry, dict) else {}


def returned_texts(record: Record) -> list[Hypothesis]:
    """List what a user would use of a finished search: the texts that it returns, without their runners-up."""
    settings, results = record.settings, record.results(len(record.steps))
    return results if settings.strategy == "stochastic" else results[: settings.result_count]


def output_fields(record: Record) -> dict[str, Any]:
    """Describe what a finished search returned. There are no fields if it returned nothing."""
    are_drawn = record.settings.do_sample or record.settings.strategy == "stochastic"
    returned = returned_texts(record) if are_drawn else list(filter(None, [record.best_result()]))
    if not returned:
        return {}
    vocabulary, first = record.vocabulary, returned[0]
    spelled = [None if each.text.strip() else vocabulary.spell(each.tokens) for each in returned]
    return {
        "output": first.text,
        "output_length": len(first.tokens),
        "output_score": first.score,
        "samples": [each.text for each in returned] if len(returned) > 1 else None,
        "special_tokens": spelled if any(spelled) else None,
    }


def output_texts(result: dict[str, Any]) -> list[str]:
    """Return every sample of a result, or else its one output. The list is empty if the search returned nothing."""
    if result.get("output") is None:
        return []
    return result.get("samples") or [result["output"]]


def shown_outputs(result: dict[str, Any]) -> dict[str, Any]:
    """Return the ``output`` and ``samples`` cells of a table, in which special tokens stand in for a blank text."""
    if not result.get("special_tokens"):
        return {}
    shown = [spelled or text for spelled, text in zip(result["special_tokens"], output_texts(result), strict=True)]
    return {"output": shown[0], "samples": shown if result["samples"] else None}
