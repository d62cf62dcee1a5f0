"""Read `audit`'s ``match``, which says when an output counts as right, and describe it for the journal."""

import functools
import hashlib
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any

from beamviz.analysis.expected import as_bool, read_expected
from beamviz.text.code import describe_code

MatchArgument = str | re.Pattern[str] | Callable[[str, str], Any]


@dataclass(frozen=True)
class Match:
    """A test of an output against its reference.

    Attributes
    ----------
    accepts
        The test, a function of an output and its reference.
    phrase
        What an output does that passes it, as in "The output contains the reference".
    identity
        What a journal knows it by.
    """

    accepts: Callable[[str, str], bool]
    phrase: str
    identity: str


def _contains(output: str, reference: str) -> bool:
    return bool(reference.strip()) and read_expected(reference)(output)


CONTAINS = Match(_contains, "contains the reference", "contains")


def read_match(match: MatchArgument | None) -> Match | None:
    """Check the user's ``match``. None stands for the default, under which `why_not` alone decides."""
    if match is None:
        return None
    if isinstance(match, str):
        if match != "contains":
            raise ValueError(
                f'match must be "contains" or, in Python, a compiled pattern or a function, not {match!r}.'
            )
        return CONTAINS
    if isinstance(match, re.Pattern) and isinstance(match.pattern, str):
        is_expected = read_expected(match)
        identity = f"re.compile({match.pattern!r}, {match.flags})"
        return Match(lambda output, _: is_expected(output), "matches the pattern", identity)
    if not callable(match):
        raise TypeError(f'match must be "contains", a compiled pattern of text or a function, not {match!r:.60}.')
    _check_signature(match)
    checksum = hashlib.sha256(repr(_behaviour(match)).encode()).hexdigest()[:16]
    identity = f"the function {describe_code(match)} with the checksum {checksum}"
    return Match(functools.partial(_ask, match), "passes the function given as match", identity)


def _check_signature(function: Callable[..., Any]) -> None:
    try:
        signature = inspect.signature(function)
    except ValueError:  # some built-in functions have none
        return
    try:
        signature.bind("output", "reference")
    except TypeError:
        raise TypeError(f"The function given as match must take (output, reference), not {signature}.") from None


def _ask(function: Callable[[str, str], Any], output: str, reference: str) -> bool:
    return as_bool(function(output, reference), "The function given as match")


def _behaviour(function: Any) -> list[Any]:
    """List a function's code and the simple values that it uses. Its name may be no more than "lambda"."""
    if isinstance(function, functools.partial):
        return [_behaviour(function.func), _simple((*function.args, *sorted(function.keywords.items())))]
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return _behaviour(function.__call__) if inspect.ismethod(function.__call__) else [describe_code(function)]
    function = getattr(function, "__func__", function)
    outer = inspect.getclosurevars(function)
    defaults = (function.__defaults__, *sorted((function.__kwdefaults__ or {}).items()))
    return _simple((function.__code__, defaults, *sorted({**outer.globals, **outer.nonlocals}.items())))


def _simple(value: object) -> Any:
    """Reduce a value to what is the same in every process. A list or a dict is left out, since it may be a cache."""
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, _simple(value.co_consts)]
    if isinstance(value, tuple):
        return [_simple(item) for item in value]
    if isinstance(value, frozenset):
        return sorted(repr(_simple(item)) for item in value)
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if inspect.isfunction(value):
        return _simple(value.__code__)
    return value if isinstance(value, str | bytes | int | float) else None
