"""The score chart. A height is a text's sum of log-probabilities, minus the best sum among texts of the same length."""

import math
from collections.abc import Iterable, Sequence

from beamviz.answers.explanation import Explanation
from beamviz.render import style
from beamviz.render.layers import Layer, LineLayer, box
from beamviz.render.scene import Chart, Node, ScoreLine
from beamviz.render.style import NodeStyle
from beamviz.render.visible_nodes import VisibleNodes

CHART_TITLE = "score behind the best (log-probability)"
# With more beams or steps than these, the lines would be a tangle, so a band stands for the kept beams.
_MOST_BEAMS, _MOST_STEPS = 8, 20


def chart_of(shown: VisibleNodes, wanted: Explanation | None) -> Chart:
    """Chart the drawn texts of one search, with each step's cut line."""
    record, best = shown.record, shown.node_index.best
    steps = record.steps[: shown.position] if record.shape.by_depth and not record.shape.samples else []
    cuts = [(step.depth, step.cut - best[step.depth]) for step in steps if step.cut is not None and step.depth in best]
    has_band = bool(cuts) and (record.settings.num_beams > _MOST_BEAMS or len(steps) > _MOST_STEPS)
    nodes = [node for node in shown.nodes.values() if not has_band or node.style.bold or node.highlight]
    lines = score_lines(nodes, best)
    heights = [0.0]
    for depth, total in enumerate(() if wanted is None else wanted.sums, 1):
        if depth not in best or not math.isfinite(total):
            break
        heights.append(total - best[depth])
    if len(heights) > 1:
        lines.append(ScoreLine(style.WANTED, 0, heights))
    return with_span(lines, cuts, has_band)


def score_lines(nodes: Iterable[Node], best: dict[int, float]) -> list[ScoreLine]:
    """A line for each run of nodes in one style. The nodes of a path come from its end back, as they were added."""
    runs: list[list[Node]] = []
    for node in nodes:
        if node.candidate is None or node.parent is None or node.style is style.BANNED or node.depth not in best:
            continue
        if runs and runs[-1][-1].parent == node.key and runs[-1][-1].style is node.style:
            runs[-1].append(node)
        else:
            runs.append([node])
    lines = []
    for run in runs:
        end = run[0].candidate
        assert end is not None
        path = end.last(len(run))
        assert path[0].parent is not None
        heights = [each.score - best[each.depth] for each in (path[0].parent, *path)]
        lines.append(ScoreLine(run[0].style, path[0].depth - 1, heights))
    return lines


def with_span(lines: list[ScoreLine], cuts: list[tuple[int, float]], has_band: bool) -> Chart:
    """Choose the range of the y axis, which always includes the lowest point of the best text."""
    heights = [each for line in lines if line.style not in (style.PRUNED, style.WANTED) for each in line.heights[1:]]
    heights = sorted(heights + [height for _, height in cuts])
    low = -0.5
    if heights:  # the lowest few may fall outside the chart, since they would flatten the rest
        low = min(low, max(heights[0], 1.2 * heights[len(heights) // 12]))
    low = min([low, *(min(line.heights) for line in lines if line.style.bold)])
    high = min(-low, max([0.0, *(max(line.heights) for line in lines)]))
    pad = (high - low) * 0.12
    return Chart(lines, cuts, has_band, (low - pad, high + pad))


def chart_marks(chart: Chart, xs: Sequence[float], focus: int | None) -> list[Layer]:
    """The layers of the chart, from back to front. `xs` has the x of each length of text, and one more at its end."""
    reach = min(11, (xs[-1] - xs[0]) / len(xs) / 3)  # of a cut line, to either side
    cuts = [(xs[depth], round(height, 3)) for depth, height in chart.cuts if depth < len(xs) - 1]
    focused = LineLayer("focus", style.GREY, 1, opacity=0.3, fill=0.12)
    if focus is not None:
        focused.marks = [box(0, xs[focus] - reach, chart.span[0], xs[focus] + reach, chart.span[1])]
    grid = LineLayer("grid", style.GREY, 1, opacity=0.25, marks=[(0, 0, y, xs[-1], y) for y in chart_ticks(chart)])
    kept = LineLayer("cuts", style.CUT.colour, style.CUT.width, style.CUT.dash)
    if chart.has_band and cuts:
        outline = [value for point in [(xs[0], 0), *cuts, (cuts[-1][0], 0)] for value in point]
        kept = LineLayer("band", style.BLUE, 0, fill=0.16, marks=[(0, *outline)])
    else:
        kept.marks = [(0, x - reach, y, x + reach, y) for x, y in cuts]
    layers: dict[NodeStyle, LineLayer] = {}
    for node_style, first, heights in chart.lines:
        if node_style not in layers:
            layers[node_style] = LineLayer(f"sums-{len(layers)}", node_style.colour, node_style.width, node_style.dash)
        points = zip(xs[first : first + len(heights)], heights, strict=False)
        layers[node_style].marks.append((0, *(value for x, y in points for value in (x, round(y, 3)))))
    drawn = [focused, grid, kept, *sorted(layers.values(), key=lambda layer: layer.width)]
    return [layer for layer in drawn if layer.marks]


def chart_ticks(chart: Chart) -> list[float]:
    """Two or three round values for the chart's y axis."""
    low, high = chart.span
    power = 10 ** math.floor(math.log10((high - low) / 3))
    stride = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= (high - low) / 3)
    return [round(i * stride, 6) for i in range(math.ceil(low / stride), math.floor(high / stride) + 1)]
