"""Boxes and edges as a handful of Plotly traces: one polygon trace per look, since traces cost more than points."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from beamviz.analysis.narrate import percent
from beamviz.figures import style
from beamviz.figures.style import HALF_HEIGHT, HALF_WIDTH, Look, escape, rgba
from beamviz.record.entries import Fate
from beamviz.record.vocabulary import clip

Trace = dict[str, Any]
Point = tuple[float, float]
SCORE_AXES = {"xaxis": "x", "yaxis": "y2"}


@dataclass(frozen=True)
class Box:
    """A token on the page. `hover` is Plotly markup; the other texts are plain."""

    x: int
    y: float
    parent_y: float | None
    look: Look
    label: str
    log_prob: float | None
    hover: str
    key: int | None = None
    badge: str = ""
    count: int | None = None  # of samples; it is shown in place of the probability


def lines(
    uid: str, paths: Iterable[Sequence[Point]], colour: str, width: float, dash: str = "solid", **more: Any
) -> list[Trace]:
    """One trace of separate polylines, or none if there are none. A `name` puts it in the legend."""
    xs: list[float | None] = []
    ys: list[float | None] = []
    for path in paths:
        xs += [round(x, 3) for x, _ in path] + [None]
        ys += [round(y, 4) for _, y in path] + [None]
    line = {"color": colour, "width": width, "dash": dash, "simplify": False}
    trace = {"type": "scatter", "uid": uid, "mode": "lines", "x": xs, "y": ys, "line": line, "hoverinfo": "skip"}
    return [trace | {"showlegend": "name" in more} | more] if xs else []


def points(uid: str, at: Sequence[Point], mode: str, **more: Any) -> list[Trace]:
    """One trace of texts, markers or hover targets, or none if there are none."""
    trace = {
        "type": "scatter",
        "uid": uid,
        "mode": mode,
        "x": [round(x, 3) for x, _ in at],
        "y": [round(y, 4) for _, y in at],
    }
    hover = "text" if "hovertext" in more else "skip"
    return [trace | {"hoverinfo": hover, "showlegend": "name" in more} | more] if at else []


def texts(
    uid: str, items: Sequence[tuple[Point, str]], position: str, size: int, family: str = style.SANS, **more: Any
) -> list[Trace]:
    """One trace of plain texts."""
    font = {"family": family, "size": size, "color": style.INK}
    words = [escape(text) for _, text in items]
    return points(uid, [at for at, _ in items], "text", text=words, textposition=position, textfont=font, **more)


def outline(x: float, y: float, grow: float = 0) -> list[Point]:
    """A box's corners, closed."""
    dx, dy = HALF_WIDTH + grow * style.ROW_PX / style.COLUMN_PX, HALF_HEIGHT + grow
    return [(x - dx, y - dy), (x + dx, y - dy), (x + dx, y + dy), (x - dx, y + dy), (x - dx, y - dy)]


def edge(x: float, parent_y: float, y: float) -> list[Point]:
    """The line from a parent's right side to its child's left."""
    start, end = x - 1 + HALF_WIDTH, x - HALF_WIDTH
    return [(start, parent_y), (start + 0.03, parent_y), (end - 0.03, y), (end, y)]


def tree_traces(boxes: Sequence[Box], cells: int) -> list[Trace]:
    """Edges, boxes, labels of up to `cells` characters, and hover targets."""
    by_look: dict[Look, list[Box]] = {}
    for box in boxes:
        by_look.setdefault(box.look, []).append(box)
    order = {look: place for place, look in enumerate(style.LOOKS.values())}
    looks = sorted(by_look, key=lambda look: (order.get(look, -1), look.name))
    traces: list[Trace] = []
    for look in reversed(looks):
        links = [edge(box.x, box.parent_y, box.y) for box in by_look[look] if box.parent_y is not None]
        traces += lines(
            _uid("edge", look), links, rgba(look.colour, 0.5 if look.faint else 0.9), 1 if look.faint else 1.5
        )
    for look in looks:
        named = {} if look in (style.PROMPT, style.WANTED) else {"name": escape(f"{look.glyph} {look.name}".strip())}
        shapes = [outline(box.x, box.y) for box in by_look[look]]
        fill = {"fill": "toself", "fillcolor": rgba(look.colour, look.fill)}
        traces += lines(_uid("box", look), shapes, rgba(look.colour), look.width, look.dash, **fill, **named)
    return traces + _word_traces(boxes, cells)


def _word_traces(boxes: Sequence[Box], cells: int) -> list[Trace]:
    left, right = HALF_WIDTH - 0.02, HALF_WIDTH - 0.015
    traces: list[Trace] = []
    for uid, faint in (("labels", False), ("labels-faint", True)):
        labels = [((b.x - left, b.y), _fit(b, cells)) for b in boxes if b.look.faint == faint]
        traces += texts(uid, labels, "middle right", 11, style.MONO, opacity=0.68 if faint else 1)
    shares = [
        ((b.x + right, b.y), percent(b.log_prob) if b.count is None else f"×{b.count}")
        for b in boxes
        if b.log_prob is not None
    ]
    glyphs = [((b.x + HALF_WIDTH + 0.01, b.y), b.look.glyph) for b in boxes if b.look.glyph]
    badges = [((b.x - HALF_WIDTH - 0.005, b.y - 0.26), b.badge) for b in boxes if b.badge]
    struck = [[(b.x - left, b.y), (b.x + 0.17, b.y)] for b in boxes if b.look == style.LOOKS[Fate.BANNED]]
    keys = ["" if box.key is None else f"node:{box.key}" for box in boxes]  # as text: JavaScript has no int64
    return [
        *traces,
        *texts("shares", shares, "middle left", 9, opacity=0.75),
        *texts("glyphs", glyphs, "middle right", 12),
        *texts("badges", badges, "middle left", 12),
        *lines("struck", struck, rgba(style.RED), 1.4),
        *points("targets", [(b.x, b.y) for b in boxes], "none", hovertext=[b.hover for b in boxes], customdata=keys),
    ]


def _fit(box: Box, cells: int) -> str:
    cells += 3 * (box.log_prob is None)
    return clip(box.label[::-1], cells)[::-1] if box.look == style.PROMPT else clip(box.label, cells)  # a prompt's end


def _uid(kind: str, look: Look) -> str:
    # Plotly uses a uid as a CSS class, so it may not hold a user's text.
    return "-".join([kind, re.sub("[^A-Za-z0-9]", "", look.name[:14] + look.colour)])
