"""Make any text safe to show, and write the phrases that many sentences share.

Invisible characters are made visible, and characters that would break a line or reorder the text around them are
replaced. Absolute paths are shortened, since no page or file should give them away.
"""

import re
from collections.abc import Sequence
from pathlib import PureWindowsPath

from wcwidth import iter_graphemes, wcswidth, wcwidth

PART_MARK = "◌"
_BYTE_RUN = re.compile("[\udc80-\udcff]+")
_SHOWN_AS = {"\n": "↵", "\t": "⇥", "\r": "␍"}
# Invisible characters that shape the visible ones: a joiner within an emoji or a Persian or Indic word, and the tags
# of a flag such as Scotland's.
_SHAPING = re.compile(
    r"((?<=[^\x00-\u05ff\u2000-\u206f])[\u200c\u200d](?=[^\x00-\u05ff\u2000-\u206f])"
    r"|(?<=\U0001f3f4)[\U000e0061-\U000e007a]{5}\U000e007f)"
)

_FOLDERS = re.compile(r"""(?<![\w:/.<])(?:[A-Za-z]:\\+|/)(?:[^\s/\\'"]+[/\\]+)+""")

_MOST_LISTED = 8


def decode_bytes(data: bytes) -> str:
    """UTF-8 text, with the bytes of incomplete characters in hexadecimal."""

    def spell(run: re.Match[str]) -> str:
        return "‹" + " ".join(f"{ord(byte) - 0xDC00:02X}" for byte in run[0]) + "›"

    return _BYTE_RUN.sub(spell, data.decode("utf-8", "surrogateescape"))


def visible(text: str, *, spaces: bool = False) -> str:
    """Replace control and direction characters with visible ones. Leading spaces become dots, or all with `spaces`."""
    if not text.isprintable():
        parts = _SHAPING.split(text)
        parts[::2] = ("".join(map(_visible_character, part)) for part in parts[::2])
        text = "".join(parts)
    if spaces:
        return text.replace(" ", "·")
    body = text.lstrip(" ")
    return "·" * (len(text) - len(body)) + body


def _visible_character(char: str) -> str:
    return char if char.isprintable() else _SHOWN_AS.get(char) or f"‹U+{ord(char):04X}›"


def with_base(text: str) -> str:
    """If a text starts with an accent or another mark of no width, put `PART_MARK` before it, so that it shows."""
    starts_with_mark = text and text[0].isprintable() and wcwidth(text[0]) == 0
    return PART_MARK + text if starts_with_mark else text


def quote(text: str, limit: int = 80) -> str:
    """Put a text in quotation marks for a sentence. One longer than `limit` loses its middle."""
    shown = visible(text)
    if len(shown) > limit:
        shown = shown[: limit // 2] + "…" + shown[-limit // 2 :]
    return f"“{shown}”"


def clip(text: str, cells: int) -> str:
    """Cut text to a width in monospace cells, where CJK and emoji take two."""
    if 2 * len(text) <= cells:
        return text
    characters = list(iter_graphemes(text))
    widths = [max(1, wcswidth(character)) for character in characters]
    if sum(widths) <= cells:
        return text
    while sum(widths) > cells - 1:
        widths.pop()
    return "".join(characters[: len(widths)]) + "…"


def visible_mid_text(text: str) -> str:
    """Like `visible`, for a piece from the middle of a text, whose leading spaces need no marking."""
    return visible("." + text)[1:]


def visible_lines(text: str) -> str:
    """Like `visible`, but keep the line breaks and the indentation."""
    return "\n".join(map(visible_mid_text, text.split("\n")))


def without_folder(name: str) -> str:
    """Shorten a model's name to its last part, if it is an absolute path."""
    path = PureWindowsPath(name)  # it takes both kinds of slash
    return path.name if path.root else name


def without_folders(message: str) -> str:
    """Shorten each absolute path in the message of an error to its last part."""
    return _FOLDERS.sub("", message)


def count(number: int, noun: str) -> str:
    """Write a number and a noun, in the plural if needed, such as ``3 beams``."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed_rows(rows: Sequence[int]) -> str:
    """Name a few rows by their numbers."""
    numbers = ", ".join(map(str, rows[:_MOST_LISTED]))
    more = f" and {len(rows) - _MOST_LISTED} more" if len(rows) > _MOST_LISTED else ""
    return f"{'row' if len(rows) == 1 else 'rows'} {numbers}{more}"


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Count the items at the start of two sequences that are the same."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))
