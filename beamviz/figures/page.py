"""One offline page. Each candidate is written once, with the steps during which it shows, so the size stays linear."""

import html
import json
import string
from importlib import resources
from typing import Any

from plotly.offline import get_plotlyjs

from beamviz.analysis.narrate import step_sentence
from beamviz.figures import scene, style
from beamviz.figures.figure import usual_rows
from beamviz.figures.frame import Window, frame, on_white
from beamviz.figures.layout import Cell, Layout
from beamviz.figures.listing import hypothesis_list, settings_table
from beamviz.figures.traces import Trace, tree_traces
from beamviz.record.record import Record
from beamviz.record.vocabulary import visible

_LABEL_CELLS = 10
_DATA = ("x", "y", "text", "hovertext")


def render(record: Record) -> str:
    """The page's HTML."""
    last = len(record.steps)
    layout = Layout(record, last)
    tallest = max(len(layout.column(depth).cells) for depth in range(layout.depth + 1))
    rows = min(style.MOST_ROWS, max(tallest, usual_rows(record)))
    whole = Window(0, layout.depth + 1, 1, 0, rows, max(0, tallest - rows))
    styles: dict[str, Trace] = {}
    unit = record.shape.column
    data = {
        "pieces": _pieces(record, layout, styles),
        "styles": styles,
        "layout": on_white(frame(list(styles.values()), whole, 700, [], unit)["layout"]),
        "depths": [0, *(step.depth for step in record.steps)],
        "sentences": [step_sentence(record, position) for position in range(last + 1)],
        "position": record.position or last,
        "columnPixels": style.COLUMN_PX,
    }
    files = resources.files(__package__)
    latest = {
        (explanation.text, explanation.tokens): record.fullest(explanation) for explanation in record.explanations
    }
    answers = "".join(f"<p>{html.escape(str(explanation))}</p>" for explanation in latest.values())
    return string.Template((files / "page.html").read_text("utf-8")).substitute(
        model=html.escape(visible(record.execution.model)),
        prompt=html.escape(visible(record.prompt.text)),
        results=hypothesis_list(record, record.results(last) or record.beams(last)),
        heading="Results" if record.results(last) else "Live beams",
        answers=f"<h2>Why not?</h2>{answers}" if answers else "",
        settings=settings_table(record),
        css=(files / "listing.css").read_text("utf-8"),
        plotly=get_plotlyjs(),
        script=(files / "page.js").read_text("utf-8"),
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )


def _pieces(record: Record, layout: Layout, styles: dict[str, Trace]) -> list[dict[str, Any]]:
    """Parts of traces, each with its column and the steps from and until which it shows. Fills `styles`."""
    end = len(record.steps) + 1
    evicted_at = {key: step.number for step in record.steps for key in step.evicted}
    winner = record.tree.path(record.leader(end - 1))
    pieces = []

    def add(depth: int, start: int, stop: int, traces: list[Trace]) -> None:
        for trace in traces:
            styles.setdefault(trace["uid"], {k: v for k, v in trace.items() if k not in (*_DATA, "customdata")})
        parts = {trace["uid"]: {name: trace[name] for name in _DATA if name in trace} for trace in traces}
        pieces.append({"column": depth, "from": start, "until": stop, "parts": parts})

    for depth in range(layout.depth + 1):
        column = layout.column(depth)
        charted = {cell.row for cell in scene.charted(column)}
        spans: dict[tuple[int, int, bool], list[Cell]] = {}
        for cell in column.cells:
            spans.setdefault((cell.step, evicted_at.get(cell.key, end), False), []).append(cell)
            if cell.key in evicted_at:
                spans.setdefault((evicted_at[cell.key], end, True), []).append(cell)
        for (start, stop, gone), cells in spans.items():
            boxes = [scene.cell_box(record, column, depth, cell, evicted_at if gone else ()) for cell in cells]
            placed = [(depth, cell) for cell in cells if cell.row in charted]
            add(depth, start, stop, tree_traces(boxes, _LABEL_CELLS) + scene.score_traces(record, placed, boxes))
    for depth, key in enumerate(winner[: layout.depth + 1]):
        if found := layout.column(depth).find(key):
            add(
                depth,
                found.step,
                end,
                scene.path_traces([(depth, found)], record.shape.winner if record.complete else "best beam"),
            )
    return pieces
