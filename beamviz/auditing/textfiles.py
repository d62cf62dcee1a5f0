"""Open a text file in whatever encoding it was saved, or say that this cannot be told."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BINARY = {
    b"PK\x03\x04": "a workbook or zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\x1f\x8b": "compressed",
    b"PAR1": "Parquet",
}
# What other code pages look like when read as Windows-1252: long runs of accents, signs inside words,
# or the two-character traces of UTF-8.
_NOT_WESTERN = re.compile(
    r"[^\x00-\x7f]{4}|[a-zA-Z][ŠŸŽšžƒ†‡ˆ‰˜„”¡-¬¯±-³¶¸¹¼-¿×÷][a-z]|[a-z][À-Þìù][a-z]|[ÂÃ][\xa0-¿ŸœŒ„–]"
)


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """The file's lines, each ending in a plain newline if in any. The whole file is checked before the first."""
    if not path.is_file():
        raise ValueError(f"There is no file at {path}.")
    if encoding is None:
        encoding = _detect(path)
    elif problem := _problem(path, encoding):
        raise ValueError(f"{path} cannot be read as {encoding}: {problem}.")
    with path.open(encoding=encoding) as file:
        for line in file:
            yield line.removeprefix("\ufeff").removesuffix("\x1a")


def _problem(path: Path, encoding: str, suspicious: re.Pattern[str] | None = None) -> str | None:
    try:
        with path.open(encoding=encoding) as file:
            for number, line in enumerate(file, 1):
                if "\0" in line or (suspicious and suspicious.search(line)):
                    return f"line {number} would read {line.strip()[:60]!r}"
    except (UnicodeError, LookupError) as error:
        return str(error)
    return None


def _detect(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(4096)
    for magic, kind in _BINARY.items():
        if head.startswith(magic):
            raise ValueError(f"{path} is {kind}, not text. Save it as CSV, or pass a DataFrame.")
    encoding = next((name for mark, name in _MARKS if head.startswith(mark)), None)
    if encoding is None and head.count(0) > len(head) // 10:
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    problem = _problem(path, encoding or "utf-8")
    if problem is None:
        return encoding or "utf-8"
    if encoding is None and (problem := _problem(path, "cp1252", _NOT_WESTERN)) is None:
        return "cp1252"
    raise ValueError(
        f"The encoding of {path} is unclear: it is not {encoding or 'UTF-8, nor plainly Windows-1252'} ({problem}). "
        "Save it as UTF-8, or name it with encoding= (--encoding), such as cp1250 or mac_roman."
    )
