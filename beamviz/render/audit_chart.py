"""Plotly figures for an audit: its summary, and the comparison of the settings in a sweep."""

import textwrap
from typing import Any

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from beamviz.render import style
from beamviz.render.sentences.audit import ALL_VERDICTS

# One colour and one pattern for each of ALL_VERDICTS.
_COLOURS = (style.GREEN, style.ORANGE, style.BLUE, style.RED, style.GREY, style.TEAL, style.INK, style.GREY, style.PINK)
_PATTERNS = ("", "/", "", "x", ".", "|", "+", "\\", "-")
# The items of the summary that are plotted against the width, with the titles of their panels.
_AGAINST_WIDTH = {
    "mean_score": "Mean score",
    "mean_length": "Mean output length",
    "lost_better_outputs": "Lost better outputs",
}


def audit_figure(summary: dict[str, Any]) -> go.Figure:
    """Plot the verdicts, the steps at which references were pruned, and the rules that banned them.

    If the audit ran at several widths, a second row of panels shows how the outputs change with the width.
    """
    by_width = summary["widths"]
    widest = max(by_width)
    ranking = summary.get("ranking")
    has_several_widths = len(by_width) > 1 or ranking is not None
    panels = (
        {"hit": f"hit@{ranking['k']}", "ndcg": f"NDCG@{ranking['k']}", "lost": "Lost hits"}
        if ranking
        else _AGAINST_WIDTH
    )
    titles = ["Verdicts", f"Where references fall (width {widest})", "Rules that ban them"]
    if has_several_widths:
        titles += panels.values()
    rows = 2 if has_several_widths else 1
    figure = make_subplots(rows, 3, subplot_titles=titles, vertical_spacing=0.2, horizontal_spacing=0.08)
    width_names = list(map(str, by_width))

    for verdict, colour, pattern in zip(ALL_VERDICTS, _COLOURS, _PATTERNS, strict=True):
        shares = [totals["verdicts"][verdict] / summary["rows"] for totals in by_width.values()]
        if any(shares):
            marker = {"color": style.rgba(colour), "pattern": {"shape": pattern, "fillmode": "overlay"}}
            figure.add_bar(x=width_names, y=shares, name=verdict, marker=marker, row=1, col=1)
    figure.update_xaxes(title="num_beams", type="category", row=1, col=1)
    figure.update_yaxes(tickformat=".0%", row=1, col=1)

    plain = {"showlegend": False, "marker_color": style.rgba(style.BLUE), "name": ""}
    pruned = by_width[widest]["pruned_at_step"]
    figure.add_bar(x=list(pruned), y=list(pruned.values()), row=1, col=2, **plain)
    figure.update_xaxes(title="step", row=1, col=2)

    bans = by_width[widest]["banned_by"] or {"none": 0}
    figure.add_bar(x=list(map(style.escape, bans)), y=list(bans.values()), row=1, col=3, **plain)
    figure.update_yaxes(range=[0, max(1, *bans.values()) * 1.05], row=1, col=3)

    if has_several_widths:
        for column, name in enumerate(panels, 1):
            values = [totals[name] for totals in (ranking or summary)["widths"].values()]
            figure.add_scatter(x=width_names, y=values, row=2, col=column, **plain)
            if ranking and name in (ranking["exact"] or ()):
                figure.add_hline(ranking["exact"][name], 2, column, line_dash="dot", annotation_text="exact")
            figure.update_xaxes(title="num_beams", type="category", row=2, col=column)

    figure.update_annotations(font_size=13)
    return figure.update_layout(
        barmode="stack",
        template="plotly_white",
        height=580 if has_several_widths else 340,
        legend={"orientation": "h", "y": 1.1, "yanchor": "bottom", "traceorder": "normal"},
        margin={"l": 50, "r": 20},
    )


def sweep_figure(report: dict[str, Any]) -> go.Figure:
    """Plot how much each setting's score differs from the first one's, with its 95% interval."""
    rows = report["settings"]
    differences = [row["difference"] for row in rows]
    above = [abs(row["interval"][1] - row["difference"]) for row in rows]
    below = [abs(row["interval"][0] - row["difference"]) for row in rows]
    colours = [style.rgba(style.ORANGE if row["setting"] == report["best"] else style.BLUE) for row in rows]
    points = go.Scatter(
        x=differences,
        y=list(range(len(rows))),
        mode="markers",
        marker={"color": colours, "size": 9},
        error_x={"array": above, "arrayminus": below, "color": style.rgba(style.GREY)},
        name="",
    )
    names = []
    for row in rows:
        diversity = "" if row["distinct_2"] is None else f", distinct-2 {row['distinct_2']:.0%}"
        names.append(style.escape(f"{row['setting']}: {row['score']:.2f}{diversity}"))
    return go.Figure(points).update_layout(
        template="plotly_white",
        height=170 + 28 * len(rows),
        title={"text": "<br>".join(map(style.escape, textwrap.wrap(report["advice"], 100))), "font": {"size": 13}},
        xaxis={
            "title": style.escape(f"{report['metric']} against the first (95% interval)"),
            "zerolinecolor": "grey",
        },
        yaxis={"tickvals": points.y, "ticktext": names, "autorange": "reversed", "zeroline": False},
    )
