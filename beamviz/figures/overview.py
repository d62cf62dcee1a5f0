"""The whole search in one strip: how close each cut was, and where the window lies."""

import math

from beamviz.analysis.narrate import close_calls
from beamviz.figures import style
from beamviz.figures.frame import Window
from beamviz.figures.traces import Trace, lines, points, texts
from beamviz.record.record import Record

_AXES = {"xaxis": "x3", "yaxis": "y3"}
_MOST_BARS = 150


def overview_traces(record: Record, window: Window) -> list[Trace]:
    """A bar per step, or per run of steps in a long search; the closer the call, the taller the bar."""
    steps, stride = record.steps, math.ceil(len(record.steps) / _MOST_BARS)
    runs = (steps[start : start + stride] for start in range(0, len(steps), stride))
    shown = [min(run, key=lambda step: math.inf if step.margin is None else step.margin) for run in runs]
    heights = [0.08 + (0 if step.margin is None else 0.72 / (1 + 8 * max(step.margin, 0))) for step in shown]
    bars = [[(step.number, 0), (step.number, height)] for step, height in zip(shown, heights, strict=True)]
    left, right = window.first - 0.5, min(window.depths.stop - 1, len(steps)) + 0.5
    here = [[(left, 0), (right, 0), (right, 1.12), (left, 1.12), (left, 0)]]
    words = [f"step {s.number}" + ("" if s.margin is None else f": cut by {s.margin:.3f}") for s in shown]
    diamond = {"symbol": "diamond", "size": 7, "color": style.rgba(style.RED)}
    caption = "the whole search: a taller bar is a closer cut; click to jump"
    return [
        *lines(
            "here", here, style.rgba(style.BLUE, 0.5), 1, fill="toself", fillcolor=style.rgba(style.BLUE, 0.12), **_AXES
        ),
        *lines("closeness", bars, style.rgba(style.GREY), 2.5, **_AXES),
        *points(
            "close-calls",
            [(n, 0.95) for n in close_calls(record)],
            "markers",
            marker=diamond,
            name="close call",
            **_AXES,
        ),
        *texts("caption", [((-0.5, 1.15), caption)], "top right", 10, opacity=0.7, cliponaxis=False, **_AXES),
        *points(
            "jumps",
            [(s.number, 0.5) for s in shown],
            "none",
            hovertext=words,
            customdata=[f"step:{s.number}" for s in shown],
            **_AXES,
        ),
    ]
