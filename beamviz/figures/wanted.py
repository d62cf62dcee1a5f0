"""A wanted text, dashed through the tree and the score chart. Where the search never went, it has a lane of its own."""

from beamviz.figures import style
from beamviz.figures.frame import Window
from beamviz.figures.layout import Layout
from beamviz.figures.scene import tooltip
from beamviz.figures.traces import SCORE_AXES, Box, Trace, edge, lines, outline, points, texts
from beamviz.record.explanation import Explanation
from beamviz.record.record import Record

LANE = 1.9  # rows


def wanted_scene(
    record: Record, layout: Layout, window: Window, wanted: Explanation
) -> tuple[list[Box], list[Trace], list[float]]:
    """The boxes in the lane, the dashed traces, and the sums that the chart must make room for."""
    tokens, lane = wanted.tokens, window.first_row + window.rows + 0.2
    depths = range(max(0, window.first - 1), min(len(tokens), window.depths.stop) + 1)
    keys = [record.root, *record.tree.spell(record.root, tokens[: depths.stop])]
    rows, boxes = {}, []
    for depth in depths:
        cell = layout.column(depth).find(keys[depth]) if depth <= layout.depth else None
        in_view = cell is not None and 0 <= cell.row - window.first_row < window.rows
        rows[depth] = cell.row if cell and in_view else lane
        if depth and not in_view and depth in window.depths:
            label = record.vocabulary.label(tokens[depth - 1], record.prompt.start + tokens[: depth - 1])
            words = f"sum {wanted.sums[depth - 1]:.3f}" if depth <= len(wanted.sums) else "cannot be reached"
            boxes.append(Box(depth, lane, None, style.WANTED, label, None, tooltip(label, [f"wanted text: {words}"])))
    shapes = [edge(depth, rows[depth - 1], rows[depth]) for depth in depths[1:]]
    shapes += [outline(depth, row, 0.07) for depth, row in rows.items() if depth and row != lane]
    sums = [(depth, (0.0, *wanted.sums)[depth]) for depth in depths if depth <= len(wanted.sums)]
    colour = style.rgba(style.PINK)
    traces = lines("wanted", shapes, colour, 2, "dash", name=style.WANTED.name)
    traces += lines("wanted-sums", [sums] * bool(sums), colour, 2, "dash", **SCORE_AXES)
    if wanted.step is not None and wanted.step in rows:
        words = "banned here" if wanted.verdict == "banned" else "fell here"
        traces += texts("fell", [((wanted.step, lane + 0.9), f"✖ {words}")], "middle center", 11)
        at = [point for point in sums if point[0] == min(wanted.step, len(wanted.sums))]
        cross = {"size": 11, "symbol": "x", "color": colour}
        traces += points(
            "fell-box", [(wanted.step + style.HALF_WIDTH, rows[wanted.step] - 0.36)], "markers", marker=cross
        )
        traces += points("fell-sum", at, "markers", marker=cross, **SCORE_AXES)
    return boxes, traces, [total for depth, total in sums if depth <= (wanted.step or depth)]
