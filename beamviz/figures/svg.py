"""A still picture of one of our figures, drawn without a browser, for notebooks that are read without a kernel."""

from collections.abc import Callable, Iterator
from typing import Any

from beamviz.figures import style

_DASHES = {"solid": "none", "dot": "2 3", "dash": "7 5", "dashdot": "7 3 2 3"}
_ANCHORS = {"right": "start", "center": "middle", "left": "end"}
Scale = Callable[[float], float]


def to_svg(figure: dict[str, Any]) -> str:
    """The figure as SVG. Its texts are already escaped with numeric entities, which XML reads too."""
    layout = figure["layout"]
    width, height, margin = layout["width"], layout["height"], layout["margin"]
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>']
    for suffix in ("", "2", "3"):
        if (yaxis := layout.get(f"yaxis{suffix}")) is None:
            continue
        xaxis = layout.get(f"xaxis{suffix}", layout["xaxis"])
        bottom, top = (height - margin["b"] - d * (height - margin["t"] - margin["b"]) for d in yaxis["domain"])
        left, right = margin["l"], width - margin["r"]
        x, y = _scale(xaxis["range"], left, right), _scale(yaxis["range"], bottom, top)
        for value in yaxis.get("tickvals", []):
            parts.append(f'<path d="M{left} {y(value):.1f}H{right}" stroke="#e4e6ea"/>')
            parts.append(_text(left - 4, y(value), f"{value:g}", "end"))
        if suffix == "2":
            title = _text(0, 0, yaxis["title"]["text"])
            parts.append(f'<g transform="translate(10 {(top + bottom) / 2:.0f}) rotate(-90)">{title}</g>')
        else:
            names = xaxis.get("ticktext") or [f"{value:g}" for value in xaxis["tickvals"]]
            parts += [
                _text(x(v), bottom + 9 if suffix else top - 8, n) for v, n in zip(xaxis["tickvals"], names, strict=True)
            ]
        parts.append(f'<clipPath id="c{suffix}"><path d="M{left} {top:.0f}H{right}V{bottom:.0f}H{left}z"/></clipPath>')
        traces = [trace for trace in figure["data"] if trace.get("yaxis", "y") == f"y{suffix}"]
        traces = [trace for trace in traces if trace.get("cliponaxis", True)]  # the caption invites a click
        parts += [
            f'<g clip-path="url(#c{suffix})">',
            *(part for trace in traces for part in _trace(trace, x, y)),
            "</g>",
        ]
    parts += _legend(
        [trace for trace in figure["data"] if trace["showlegend"]], margin["l"], height - margin["b"] + 16, width
    )
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    font = f'font-family="{style.SANS}" fill="{style.INK}"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>{"".join(parts)}</svg>'


def _scale(span: list[float], start: float, stop: float) -> Scale:
    return lambda value: start + (value - span[0]) / (span[1] - span[0]) * (stop - start)


def _text(x: float, y: float, text: str, anchor: str = "middle", size: int = 11) -> str:
    return f'<text x="{x:.0f}" y="{y + size * 0.35:.0f}" text-anchor="{anchor}" font-size="{size}">{text}</text>'


def _shape(trace: dict[str, Any], path: str) -> str:
    line = trace.get("line") or {"color": trace["marker"]["color"], "width": trace["marker"]["size"], "dash": "solid"}
    stroke = f'stroke="{line["color"]}" stroke-width="{line["width"]}" stroke-dasharray="{_DASHES[line["dash"]]}"'
    caps = ' stroke-linecap="round"' * ("marker" in trace)
    return f'<path d="{path}" fill="{trace.get("fillcolor", "none")}" {stroke}{caps}/>'


def _trace(trace: dict[str, Any], x: Scale, y: Scale) -> Iterator[str]:
    at = [None if a is None else (x(a), y(b)) for a, b in zip(trace["x"], trace["y"], strict=True)]
    spelled = [f"{point[0]:.0f} {point[1]:.0f}" if point else "M" for point in at]
    if trace["mode"] == "lines":
        yield _shape(trace, "M" + " ".join(spelled[:-1]))
    elif trace["mode"] == "markers":
        yield _shape(trace, "".join(f"M{point}h0" for point in spelled))
    elif trace["mode"] == "text":
        font, anchor = trace["textfont"], _ANCHORS[trace["textposition"].split()[1]]
        yield f'<g font-family="{font["family"]}" opacity="{trace.get("opacity", 1)}">'
        yield from (
            _text(*point, text, anchor, font["size"]) for point, text in zip(at, trace["text"], strict=True) if point
        )
        yield "</g>"


def _legend(traces: list[dict[str, Any]], left: float, top: float, width: float) -> Iterator[str]:
    x, y = left, top
    for trace in traces:
        span = 44 + 6 * len(trace["name"])
        x, y = (left, y + 18) if x + span > width else (x, y)
        swatch = (
            f"M{x} {y - 5}h22v10h-22z"
            if "fill" in trace
            else f"M{x + 11} {y}h0"
            if "marker" in trace
            else f"M{x} {y}h22"
        )
        yield _shape(trace, swatch) + _text(x + 27, y, trace["name"], "start")
        x += span
