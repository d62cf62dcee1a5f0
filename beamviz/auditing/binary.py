"""Read two named columns from a workbook or a Parquet file."""

import importlib
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from beamviz.auditing.delimited import HEADER_WITHIN, find_columns, missing_columns
from beamviz.auditing.textfiles import check_size, opened

#: A row's number in its sheet, if it has one; its source and reference; and no problem.
Cells = tuple[int | None, Any, Any, None]


def read_workbook(path: Path, wanted: tuple[str, str]) -> Iterator[Cells]:
    """The rows of the one sheet that has the columns."""
    openpyxl = _library("openpyxl", path)
    with opened(path) as file, _reading(path, "a workbook"):
        with zipfile.ZipFile(file) as parts:
            check_size(path, sum(part.file_size for part in parts.infolist()))
        book, found = openpyxl.load_workbook(file, read_only=True, data_only=True), []
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs write a wrong size
            rows = enumerate(([_cell_text(cell) for cell in row] for row in sheet.iter_rows()), 1)
            for _, names in islice(rows, HEADER_WITHIN):
                if places := find_columns(names, wanted, f"{path}, sheet {sheet.title!r},"):
                    found.append((sheet.title, rows, names, places))
                    break
        if not found:
            raise missing_columns(wanted, str(path), f"its sheets are {book.sheetnames}")
        if found[1:]:
            raise ValueError(f"{path} has the columns on the sheets {[each[0] for each in found]}; keep only one.")
        _, rows, names, places = found[0]
        for number, cells in rows:
            if any(cell.strip() for cell in cells) and cells != names:
                source, reference = (cells[place] if place < len(cells) else "" for place in places)
                yield number, source, reference, None


def read_parquet(path: Path, wanted: tuple[str, str]) -> Iterator[Cells]:
    """The rows, a batch at a time."""
    parquet = _library("pyarrow.parquet", path)
    with opened(path) as file, _reading(path, "Parquet"):
        table = parquet.ParquetFile(file)
        names = table.schema_arrow.names
        if (places := find_columns(names, wanted, str(path))) is None:
            raise missing_columns(wanted, str(path), f"its columns are {names}")
        chosen = [names[place] for place in places]
        for group in range(table.num_row_groups):
            check_size(path, table.metadata.row_group(group).total_byte_size)
        for batch in table.iter_batches(256, columns=chosen):
            for source, reference in zip(*(batch[name].to_pylist() for name in chosen), strict=True):
                if source not in (None, "") or reference not in (None, ""):
                    yield None, source, reference, None


def _cell_text(cell: Any) -> str:
    """A cell as it shows, for the formats in which that differs from its value in a test set: 007, and 1.50."""
    value, form = cell.value, re.fullmatch(r"(0+)(?:\.(0+))?", getattr(cell, "number_format", None) or "")
    if type(value) in (int, float) and form:
        decimals = len(form[2] or "")
        return f"{value:0{len(form[1]) + decimals + bool(decimals)}.{decimals}f}"
    return "" if value is None else str(value).upper() if type(value) is bool else str(value)


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # these libraries raise many kinds of error for a damaged file
        if type(error) is ValueError and str(path) in str(error):
            raise
        raise ValueError(f"{path} cannot be read as {kind}: {error}") from error


def _library(name: str, path: Path) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ValueError(f"Reading {path} needs a library: pip install {name.partition('.')[0]}") from None
