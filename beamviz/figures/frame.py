"""The window on a search, and the axes that frame it."""

import math
from dataclasses import dataclass
from typing import Any

from beamviz.figures import style

_LEFT, _RIGHT, _BOTTOM = 46, 4, 6
_SCORES_PX, _OVERVIEW_PX, _GAP = 140, 34, 14


@dataclass(frozen=True)
class Window:
    """The columns and rows that are drawn, and the largest `first` and `first_row` that still show something new."""

    first: int
    columns: int
    last_first: int
    first_row: int
    rows: int
    last_first_row: int

    @property
    def depths(self) -> range:
        """The columns in the window."""
        return range(self.first, self.first + self.columns)


def columns_for(width: int) -> int:
    """How many columns fit in a width in pixels."""
    room = width - _LEFT - _RIGHT
    return max(2, room // style.COLUMN_PX, min(6, room // style.TIGHT_COLUMN_PX))


def clamp(value: int, highest: int) -> int:
    """`value`, kept within 0 and `highest`."""
    return max(0, min(value, highest))


def label_cells(width: int) -> int:
    """How many characters fit in a box beside its probability."""
    box_px = 2 * style.HALF_WIDTH * (width - _LEFT - _RIGHT) / columns_for(width)
    return int((box_px - 27) / style.CHARACTER_PX)


def frame(
    traces: list[dict], window: Window, width: int, scores: list[float], unit: str, lane: float = 0, overview: int = 0
) -> dict[str, Any]:
    """A figure: the tree, with `lane` more rows, over a chart of `scores` and an overview of so many steps.

    The legend comes last, so that the tree stays put when it grows.
    """
    tree_px = (window.rows + lane) * style.ROW_PX + 6
    below = (_OVERVIEW_PX + 2 * _GAP + 16) * bool(overview)
    plot_px = tree_px + _GAP + _SCORES_PX + below
    legend_px = _legend_height([trace["name"] for trace in traces if trace["showlegend"]], width)
    plain = {"showgrid": False, "zeroline": False, "showline": False, "ticks": ""}
    low, high, ticks = _score_range(scores)
    layout = {
        "height": round(plot_px + legend_px + 22 + _BOTTOM),
        "width": width,
        "margin": {"l": _LEFT, "r": _RIGHT, "t": 22, "b": legend_px + _BOTTOM, "autoexpand": False},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "font": {"family": style.SANS, "size": 11, "color": style.INK},
        "showlegend": True,
        "legend": {"orientation": "h", "x": 0, "y": -2 / plot_px, "yanchor": "top", "traceorder": "normal"}
        | {"itemclick": False, "itemdoubleclick": False, "bgcolor": "rgba(0,0,0,0)"},
        "hovermode": "closest",
        "hoverdistance": 60,
        "hoverlabel": {
            "align": "left",
            "bgcolor": "#2b2f36",
            "bordercolor": "#8c919b",
            "font": {"color": "#ffffff", "size": 12},
        },
        "dragmode": "pan" if window.last_first or window.last_first_row else False,
        "xaxis": plain
        | {
            "range": [window.first - 0.5, window.first + window.columns - 0.44],
            "side": "top",
            "anchor": "y",
            "tickvals": list(window.depths),
            "ticktext": [f"{unit} {depth}" if depth else "prompt" for depth in window.depths],
            "tickangle": 0,
        },
        "yaxis": plain
        | {
            "range": [window.first_row + window.rows + lane - 0.4, window.first_row - 0.6],
            "domain": [1 - tree_px / plot_px, 1],
            "showticklabels": False,
            "fixedrange": not window.last_first_row,
        },
        "yaxis2": plain
        | {
            "range": [low, high],
            "domain": [below / plot_px, (below + _SCORES_PX) / plot_px],
            "tickvals": ticks,
            "showgrid": True,
            "gridcolor": style.rgba(style.GREY, 0.22),
            "fixedrange": True,
            "title": {"text": "sum of log-probs", "standoff": 4, "font": {"size": 11}},
        },
    }
    if overview:
        strip = [18 / plot_px, (18 + _OVERVIEW_PX) / plot_px]
        marks = [mark for mark in _round_marks(0, overview, 8) if mark == int(mark)]
        layout["xaxis3"] = plain | {
            "range": [-0.5, overview + 0.5],
            "anchor": "y3",
            "fixedrange": True,
            "tickvals": marks,
        }
        layout["yaxis3"] = plain | {
            "range": [0, 1.15],
            "domain": strip,
            "anchor": "x3",
            "fixedrange": True,
            "showticklabels": False,
        }
    return {"data": traces, "layout": layout}


def _legend_height(names: list[str], width: int) -> int:
    """Plotly sets a legend that does not fit in one row as a grid, with cells as wide as its widest entry."""
    spans, room = [48 + 6.6 * len(name) for name in names], width - _LEFT - _RIGHT
    rows = 1 if sum(spans) <= room else math.ceil(len(spans) / max(1, room // max(spans)))
    return 10 + 19 * rows


def on_white(layout: dict[str, Any]) -> dict[str, Any]:
    """A layout for use outside the widget, where no theme recolours its text."""
    return layout | {"paper_bgcolor": "white", "template": "none"}


def _score_range(scores: list[float]) -> tuple[float, float, list[float]]:
    low, high = min(scores, default=-1.0), max(scores, default=0.0)
    low = min(low, high - 0.5)
    pad = (high - low) * 0.08
    return low - pad, high + pad, _round_marks(low - pad, high + pad, 4)


def _round_marks(low: float, high: float, about: int) -> list[float]:
    rough = (high - low) / about
    power = 10 ** math.floor(math.log10(rough))
    stride = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough * 0.8)
    return [round(i * stride, 6) for i in range(math.ceil(low / stride), math.floor(high / stride) + 1)]
