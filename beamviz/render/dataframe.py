"""Tables for pandas, which is slow to import, and CSV files that a spreadsheet opens without running any formula."""

import csv
import io
import os
from collections.abc import Iterable, Sequence

import pandas as pd

from beamviz.answers.attribution import Attribution
from beamviz.record.atomic import replacing
from beamviz.record.record import Record
from beamviz.text.html import text_html

_COLUMNS = ["step", "depth", "rank", "token", "text", "fate", "log_prob", "score", "cut", "rule", "group"]
_COLUMNS += ["evicted_at", "key", "parent"]
_DTYPES = {"rank": "Int64", "evicted_at": "Int64", "cut": "float64"}

_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def candidate_table(record: Record) -> pd.DataFrame:
    """A row per recorded candidate, the banned ones included."""
    evicted_at = {key: step.number for step in record.steps for key in step.evicted}
    rows = [
        vars(candidate)
        | {
            "step": step.number,
            "depth": step.depth,
            "text": record.vocabulary.name(candidate.token),
            "cut": step.cut,
            "evicted_at": evicted_at.get(candidate.key),
        }
        for step in record.steps
        for candidate in step.candidates + step.banned
    ]
    columns = [*_COLUMNS, "count"] if record.shape.samples else _COLUMNS
    return pd.DataFrame(rows, columns=columns).astype(_DTYPES)


class _EffectsTable(pd.DataFrame):
    """A table that shows its `sentences` above itself. Any table that is made from it is a plain one."""

    sentences = ""

    def __repr__(self) -> str:
        return f"{self.sentences}\n{super().__repr__()}"

    def _repr_html_(self) -> str:
        return f"<p>{text_html(self.sentences, 'bv-words')}</p>{super()._repr_html_()}"


def effects_table(answer: Attribution) -> pd.DataFrame:
    """A row for each part of the prompt that was left out."""
    pairs = zip(answer.pieces, answer.effects, strict=True)
    rows = [(piece.strip(), effect) for piece, effect in pairs if effect is not None]
    table = _EffectsTable(rows, columns=["text", "effect"])
    table.sentences = repr(answer)
    return table


def write_csv(path: str | os.PathLike[str], columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV file atomically. A text that could be taken for a formula gets an apostrophe in front of it."""
    with replacing(path) as file:
        text = io.TextIOWrapper(file, "utf-8-sig", newline="")
        # Every text is quoted, because some spreadsheets would split it at semicolons.
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(columns)
        writer.writerows(map(_escape_formula, row) for row in rows)
        text.detach()  # flushes, and leaves `file` open for `replacing` to finish


def _escape_formula(value: object) -> object:
    risky = isinstance(value, str) and (value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r")))
    return f"'{value}" if risky else value
