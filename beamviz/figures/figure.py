"""The main figure: a window on the tree, over the scores."""

from dataclasses import dataclass
from typing import Any

import plotly.graph_objects as go

from beamviz.figures import scene, style
from beamviz.figures.frame import Window, clamp, columns_for, frame, label_cells, on_white
from beamviz.figures.layout import Layout
from beamviz.figures.overview import overview_traces
from beamviz.figures.traces import tree_traces
from beamviz.figures.wanted import LANE, wanted_scene
from beamviz.record.entries import Fate
from beamviz.record.explanation import Explanation
from beamviz.record.record import Record


@dataclass
class View:
    """What the viewer has chosen. Where `first` or `first_row` is None, the window follows the search."""

    width: int = 1100
    first: int | None = None
    first_row: int | None = None
    selected: int | None = None
    wanted: Explanation | None = None


def build(record: Record, view: View) -> tuple[dict[str, Any], Window]:
    """The figure at the record's cursor, and the window that it shows."""
    position = record.position
    layout = Layout(record, position)
    line = record.tree.lineage([record.leader(position) if view.selected is None else view.selected])[0][0]
    window = _window(record, layout, view, line)
    depths = range(window.first, min(window.depths.stop, layout.depth) + 1)  # one more, for the edges that lead out
    columns = {depth: layout.column(depth) for depth in depths}
    evicted = {key for step in record.steps[max(0, window.first - 1) : position] for key in step.evicted}
    rows = slice(window.first_row, window.first_row + window.rows)
    boxes = [
        scene.cell_box(record, column, depth, cell, evicted)
        for depth, column in columns.items()
        for cell in column.cells[rows]
    ]
    placed = [(depth, cell) for depth, column in columns.items() for cell in scene.charted(column)]
    path = [(d, cell) for d, column in columns.items() if d < len(line) and (cell := column.find(int(line[d])))]
    scores = [cell.score for depth, cell in placed + path if depth in window.depths and cell.fate != Fate.BANNED]

    name = (
        "selected"
        if view.selected is not None
        else record.shape.winner
        if record.stop_reason(position)
        else "best beam"
    )
    extra = scene.score_traces(record, placed, boxes) + scene.path_traces(path, name)
    if view.wanted is not None and view.wanted.tokens:
        lane_boxes, dashed, sums = wanted_scene(record, layout, window, view.wanted)
        boxes, extra, scores = boxes + lane_boxes, extra + dashed, scores + sums
    long = record.shape.by_depth and len(record.steps) >= 2 * window.columns
    extra += overview_traces(record, window) if long else []
    lane = LANE if view.wanted is not None and view.wanted.tokens else 0
    unit = record.shape.column
    traces = tree_traces(boxes, label_cells(view.width)) + extra
    return frame(traces, window, view.width, scores, unit, lane, len(record.steps) * long), window


def standalone(record: Record, first_step: int | None, first_row: int | None, width: int) -> go.Figure:
    """The figure as a Plotly object, with the latest explanation's path in it."""
    wanted = record.explanations[-1] if record.explanations else None
    figure, _ = build(record, View(width, first_step, first_row, wanted=wanted))
    return go.Figure(figure["data"], on_white(figure["layout"]))


def usual_rows(record: Record) -> int:
    """The rows that a step needs, so that the figure keeps its height from the start."""
    return min(style.MOST_ROWS, max(4, 2 * record.settings.num_beams))


def _window(record: Record, layout: Layout, view: View, line: Any) -> Window:
    columns = columns_for(view.width)
    extent = max(layout.depth, len(view.wanted.tokens) if view.wanted else 0)
    newest = record.steps[record.position - 1].depth if record.position else 0
    last_first = max(0, extent - columns + 1)
    first = clamp(newest - columns + 1 if view.first is None else view.first, last_first)
    depths = range(first, min(first + columns - 1, layout.depth) + 1)
    tallest = max((len(layout.column(depth).cells) for depth in depths), default=0)
    rows = min(style.MOST_ROWS, max(tallest, usual_rows(record)))
    first_row = view.first_row
    if first_row is None:  # keep the end of the highlighted path in sight
        depth = min(len(line) - 1, depths.stop - 1, layout.depth)
        cell = layout.column(depth).find(int(line[depth]))
        first_row = cell.row - rows // 2 if cell and cell.row >= rows else 0
    last_first_row = max(0, tallest - rows)
    return Window(first, columns, last_first, clamp(first_row, last_first_row), rows, last_first_row)
