"""Sizes, colours and escaping. Fills are translucent, so that one palette serves light and dark themes."""

from dataclasses import dataclass

from beamviz.analysis.narrate import FATE_WORDS
from beamviz.record.entries import Fate

COLUMN_PX = 122
TIGHT_COLUMN_PX = 106  # where the figure is narrow
ROW_PX = 28
MOST_ROWS = 16
HALF_WIDTH = 0.41  # of a box, in columns
HALF_HEIGHT = 0.39  # in rows
CHARACTER_PX = 6.65  # of the 11 px monospace in boxes

GREY, BLUE, ORANGE, RED, GREEN, PINK = "140,145,155", "52,125,230", "232,113,10", "225,60,60", "30,160,90", "214,60,170"
_GROUP_COLOURS = (BLUE, "150,95,225", "20,165,175", "175,150,20")
INK = "#24292f"
MONO = "Menlo, Consolas, 'DejaVu Sans Mono', monospace"
SANS = "system-ui, 'Segoe UI', Helvetica, Arial, sans-serif"
_ENTITIES = {ord(char): f"&#{ord(char)};" for char in "&<>$%"}


@dataclass(frozen=True)
class Look:
    """How a kind of box is drawn. Its outline or its glyph tells it from every other without colour."""

    name: str
    colour: str
    fill: float
    width: float
    dash: str = "solid"
    glyph: str = ""
    faint: bool = False


LOOKS = {
    Fate.KEPT: Look(FATE_WORDS[Fate.KEPT], BLUE, 0.18, 1.4),
    Fate.PRUNED: Look(FATE_WORDS[Fate.PRUNED], GREY, 0.05, 1, "dot", faint=True),
    Fate.FINISHED: Look(FATE_WORDS[Fate.FINISHED], GREEN, 0.22, 2, glyph="✓"),
    Fate.EOS_RANKED_LOW: Look(FATE_WORDS[Fate.EOS_RANKED_LOW], GREEN, 0.04, 1, "dot", "▽", faint=True),
    Fate.EVICTED: Look(FATE_WORDS[Fate.EVICTED], "170,120,70", 0.14, 1.2, "dashdot", "✕", faint=True),
    Fate.CUT_OFF: Look(FATE_WORDS[Fate.CUT_OFF], "20,165,175", 0.2, 2, glyph="✂"),
    Fate.BANNED: Look(FATE_WORDS[Fate.BANNED], RED, 0.08, 1, glyph="⊘"),
}
PROMPT = Look("prompt", GREY, 0.2, 1)
WANTED = Look("wanted text", PINK, 0.08, 1.6, "dash")
BOTH = Look("both", GREY, 0.2, 1.2)


def group_name(group: int) -> str:
    """A group's mark: A, B, C, and numbers once the letters run out."""
    return chr(ord("A") + group) if group < 26 else str(group + 1)


def group_look(group: int) -> Look:
    """The look of a group's kept beams."""
    return Look(f"kept, group {group_name(group)}", _GROUP_COLOURS[group % len(_GROUP_COLOURS)], 0.18, 1.4)


def rgba(colour: str, alpha: float = 1) -> str:
    """A CSS colour."""
    return f"rgba({colour},{alpha})"


def escape(text: str) -> str:
    """Text that Plotly shows as it is; `html.escape` would not do, as Plotly prints ``&quot;``."""
    return text.translate(_ENTITIES)
