"""Read what a user expects of an output: a text that it contains, a pattern that it matches, or a function."""

import ast
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from numbers import Real
from typing import Any, cast

from beamviz.analysis.alignment import normalize

Expected = str | re.Pattern[str] | Callable[[str], Any]
#: These return the value that they read, which may be 0 or empty, so only raising counts against an output.
_PARSERS = (json.loads, ast.literal_eval, int, float)


@dataclass(frozen=True)
class Judge:
    """Tells whether an output is as expected. An output on which the `test` raises an error is not."""

    test: Callable[[str], Any]

    def __call__(self, output: str) -> bool:
        try:
            answer = self.test(output)
        except Exception:
            return False
        return self.test in _PARSERS or as_bool(answer, "The function given as expected")

    def error(self, output: str) -> Exception | None:
        """Give the error that the test raises on an output, if it raises one."""
        try:
            self.test(output)
        except Exception as error:
            return error
        return None


def read_expected(expected: Expected) -> Judge:
    """Make the judge of an output. A text or a pattern is compared with the output in Unicode's NFC form."""
    if isinstance(expected, str):
        if not expected.strip():
            raise ValueError("expected is empty, and every output would contain it.")
        expected = _pattern_of_text(normalize(expected.strip()))
    if isinstance(expected, re.Pattern):
        pattern = _normalized_pattern(expected)
        return Judge(lambda output: pattern.search(normalize(output)))
    if callable(expected):
        return Judge(expected)
    raise TypeError(f"expected must be a text, a compiled pattern or a function, not {expected!r:.60}.")


def read_expected_rows(expected: Expected | Sequence[Expected | None] | None, rows: int) -> list[Judge | None]:
    """Make a function for each of many rows, from one expectation for all of them or from a list with one for each."""
    is_per_row = isinstance(expected, Iterable) and not isinstance(expected, str | Mapping | Set)
    per_row: list[Any] = list(cast(Iterable[Any], expected)) if is_per_row else [expected] * rows
    if len(per_row) != rows:
        raise ValueError(f"expected has {len(per_row)} items for {rows} rows. Give one for each row, or None.")
    return [None if each is None else read_expected(each) for each in per_row]


def _pattern_of_text(text: str) -> re.Pattern[str]:
    """Match a text anywhere, but not as a part of another number: "4" is in "4.0" and not in "14", "0.4" or "4.5"."""
    before = r"(?<!\d)(?<!\d\.)" if text[0].isdigit() else ""
    after = r"(?!\d|\.\d*[1-9])" if text[-1].isdigit() else ""
    return re.compile(before + re.escape(text) + after)


def _normalized_pattern(pattern: re.Pattern[str]) -> re.Pattern[str]:
    """Normalize a pattern's literal text. Sets in brackets are left alone, since the ends of a range could change."""
    parts = re.split(r"((?<!\\)\[(?:\\.|[^\]\\])*\])", pattern.pattern)
    parts[::2] = map(normalize, parts[::2])
    return re.compile("".join(parts), pattern.flags)


def as_bool(answer: object, function: str, hint: str = "") -> bool:
    """Convert what a user's function returned. A label or a score is refused, since it would pass nearly every text.

    The error names the `function`, and ends with the `hint`.
    """
    if (isinstance(answer, str) and answer) or (isinstance(answer, Real) and float(answer) % 1):
        raise ValueError(f"{function} must return true or false, not {answer!r:.60}. {hint}".rstrip())
    return bool(answer)
