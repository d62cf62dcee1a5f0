"""Two searches as one tree: the beams that either kept, marked by who kept them."""

from typing import Any

import plotly.graph_objects as go

from beamviz.analysis.comparing import Parting, survivors
from beamviz.figures import scene, style
from beamviz.figures.frame import Window, clamp, columns_for, frame, label_cells, on_white
from beamviz.figures.style import Look, rgba
from beamviz.figures.traces import SCORE_AXES, Box, lines, texts, tree_traces
from beamviz.record.record import Record
from beamviz.record.vocabulary import clip

_COLOURS = (style.BLUE, style.ORANGE)


def build(
    records: tuple[Record, Record], parting: Parting, first: int | None, first_row: int | None, width: int
) -> tuple[dict[str, Any], Window]:
    """The overlaid figure, by default around the step where the searches part."""
    columns = columns_for(width)
    deepest = max((step.depth for record in records for step in record.steps), default=0)
    last_first = max(0, deepest - columns + 1)
    first = clamp((parting.step or 0) - 2 if first is None else first, last_first)
    looks = (
        Look(f"only A: {clip(parting.labels[0], 30)}", _COLOURS[0], 0.18, 1.5),
        Look(f"only B: {clip(parting.labels[1], 30)}", _COLOURS[1], 0.18, 1.5, "dash"),
    )
    winners = [
        set(r.tree.path(found[0].key)) if found else set() for r, found in zip(records, parting.results, strict=True)
    ]
    boxes = [scene.prompt_box(records[0])] * (not first)
    sums: tuple[list, list] = ([], [])
    row_of = {records[0].root: 0}
    for depth in range(1, min(first + columns, deepest) + 1):
        cells = _merged(records, depth, row_of)
        for row, (key, (parent, token, log_prob, held)) in enumerate(cells.items()):
            if depth < first:
                continue
            side = min(held)
            label = records[side].label(key, token)
            words = [
                f"{'AB'[s]}: sum {score:.3f}" + ", on its winner's path" * (key in winners[s])
                for s, (score, _) in held.items()
            ]
            look, badge = (
                style.BOTH if len(held) == 2 else looks[side],
                "".join("AB"[s] for s in held if key in winners[s]),
            )
            badge *= first <= depth < first + columns
            boxes.append(
                Box(depth, row, row_of[parent], look, label, log_prob, scene.tooltip(label, words), badge=badge)
            )
            for s, (score, gain) in held.items():
                sums[s].append([(depth - 1, score - gain), (depth, score)])
        row_of = {key: row for row, key in enumerate(cells)}

    tallest = int(max((box.y for box in boxes), default=0)) + 1
    rows = min(style.MOST_ROWS, max(tallest, 4))
    last_row = max(0, tallest - rows)
    window = Window(first, columns, last_first, clamp(first_row or 0, last_row), rows, last_row)
    traces = tree_traces([box for box in boxes if 0 <= box.y - window.first_row < rows], label_cells(width))
    for side, dash in enumerate(("solid", "dash")):
        traces += lines(f"sums-{side}", sums[side], rgba(_COLOURS[side], 0.9), 1.6, dash, **SCORE_AXES)
    if parting.step is not None:
        traces += texts(
            "parting", [((parting.step, window.first_row + rows - 0.1), "▲ they part here")], "middle center", 11
        )
    note = [((first - 0.45, window.first_row + rows + 0.55), "A and B mark each search's winner")]
    traces += texts("caption", note, "middle right", 10, opacity=0.7)
    scores = [score for side in sums for _, (depth, score) in side if depth in window.depths]
    return frame(traces, window, width, scores + [0.0] * (not first), "step", lane=1.4), window


def standalone(records: tuple[Record, Record], parting: Parting, first: int | None, width: int) -> go.Figure:
    """The figure as a Plotly object."""
    figure, _ = build(records, parting, first, None, width)
    return go.Figure(figure["data"], on_white(figure["layout"]))


def _merged(records: tuple[Record, Record], depth: int, row_of: dict[int, int]) -> dict[int, tuple]:
    """Key -> (parent, token, log-probability, {side: (sum, gain)}), in the order of rows."""
    cells: dict[int, tuple] = {}
    for side, record in enumerate(records):
        kept = survivors(record, depth)
        nodes = record.tree[kept["key"]]
        facts = zip(*(nodes[name].tolist() for name in ("parent", "token", "log_prob")), strict=True)
        for (key, score, gain), fact in zip(kept[["key", "score", "gain"]].tolist(), facts, strict=True):
            cells.setdefault(key, (*fact, {}))[3].setdefault(side, (score, gain))
    return dict(sorted(cells.items(), key=lambda item: (row_of[item[1][0]], -max(item[1][3].values())[0])))
