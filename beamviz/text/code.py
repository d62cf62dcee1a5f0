"""Write the values of settings as Python code. A value that holds code is written by its name."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Unsaved:
    """Stands for a setting that holds code, which a file does not keep."""

    description: str

    def __repr__(self) -> str:
        return f"<{self.description}>"


def describe_code(value: object) -> str:
    """The class or function names in a setting that holds code."""
    if isinstance(value, Unsaved):
        return value.description
    if isinstance(value, list | tuple):
        return ", ".join(map(describe_code, value))
    return getattr(value, "__name__", type(value).__name__)


def is_plain(value: object) -> bool:
    """Whether a value holds only numbers, strings, None and containers of those, and so no code."""
    if isinstance(value, dict):
        return is_plain(list(value.items()))
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)


def brief(value: object) -> str:
    """Write a value in at most 60 characters. Code is shown by name, since its address differs between runs."""
    text = repr(value) if is_plain(value) else f"<{describe_code(value)}>"
    return text if len(text) <= 60 else text[:59] + "…"


def as_keywords(settings: Mapping[str, Any]) -> str:
    """Settings as they would be typed in a call, however long that is."""
    return ", ".join(f"{name}={as_code(value)}" for name, value in settings.items())


def as_code(value: Any) -> str:
    """Write a value as Python. A function goes by its name, and any other object by that of its class."""
    if isinstance(value, list):
        return f"[{', '.join(map(as_code, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(as_code, value))}{',' if len(value) == 1 else ''})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_code(key)}: {as_code(item)}" for key, item in value.items()) + "}"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if is_plain(value):
        return repr(value)
    if isinstance(value, Unsaved):
        return f"<{describe_code(value)}>"
    return describe_code(value) if hasattr(value, "__name__") else f"{describe_code(value)}(...)"
