"""What everything that a question returns has in common: fields, a text, an HTML form and `to_dict`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

from beamviz.text.code import describe_code
from beamviz.text.html import literal
from beamviz.text.words import visible_mid_text


class Answer:
    """The base of every answer. A subclass gives its text as ``repr``, and is a dataclass or names its `_fields`."""

    _fields: ClassVar[tuple[str, ...]] = ()

    def to_dict(self) -> dict[str, Any]:
        """Give the fields, and the text as ``sentence``, as plain data that JSON can hold."""
        return _plain_fields(self, self._fields) | {"sentence": str(self)}

    def html(self) -> str:
        """Show the answer as HTML. Unless it has a form of its own, that is each line of its text."""
        return "".join(f"<div>{literal(visible_mid_text(line))}</div>" for line in repr(self).split("\n"))

    def _repr_html_(self) -> str:
        return self.html()


def plain(value: Any) -> Any:
    """Convert a value to plain data. A number that is not finite becomes None, and code becomes its name."""
    if isinstance(value, Answer):
        return value.to_dict()
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {key if isinstance(key, str) else str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("beamviz"):
        return _plain_fields(value)
    return plain(value.tolist()) if hasattr(value, "tolist") else describe_code(value)


def _plain_fields(value: Any, names: tuple[str, ...] = ()) -> dict[str, Any]:
    names = names or tuple(field.name for field in dataclasses.fields(value) if not field.name.startswith("_"))
    return {name: plain(getattr(value, name)) for name in names}
