"""From the cells of a record to what is drawn of them: boxes in the tree, and lines in the score chart."""

import textwrap
from collections.abc import Container, Sequence

from beamviz.figures import style
from beamviz.figures.hover import explain_cell
from beamviz.figures.layout import Cell, Column
from beamviz.figures.style import escape, rgba
from beamviz.figures.traces import SCORE_AXES, Box, Trace, edge, lines, outline, points, texts
from beamviz.record.entries import SURVIVING, Fate
from beamviz.record.record import Record
from beamviz.record.vocabulary import visible

_MOST_LINES = 32  # per step; more would only fill the band that these span
_PRUNED_DOTS = 4  # per step; the rest lie further below the cut

Placed = tuple[int, Cell]  # a cell and its depth


def tooltip(title: str, sentences: Sequence[str]) -> str:
    """Plain text as Plotly markup."""
    wrapped = [part for sentence in sentences for part in textwrap.wrap(sentence, 64)]
    return "<br>".join([f"<b>{escape(title)}</b>", *map(escape, wrapped)])


def prompt_box(record: Record) -> Box:
    """The root, which shows how the prompt ends."""
    text = visible(record.prompt.text[-300:])
    return Box(0, 0, None, style.PROMPT, text[-40:], None, tooltip("prompt", [text]), record.root)


def cell_box(record: Record, column: Column, depth: int, cell: Cell, evicted: Container[int]) -> Box:
    """A candidate's box, as it looks once the keys in `evicted` have left the pool."""
    if not depth:
        return prompt_box(record)
    if cell.row not in column.words:
        label = record.label(cell.key, cell.token)
        column.words[cell.row] = label, tooltip(label, explain_cell(record, cell))
    (label, hover), look, badge = column.words[cell.row], style.LOOKS[Fate(cell.fate)], ""
    if cell.key in evicted and cell.fate in (Fate.FINISHED, Fate.CUT_OFF):
        look, hover = style.LOOKS[Fate.EVICTED], hover + "<br>later evicted by a better text"
    if record.settings_at(cell.step).num_beam_groups > 1 and not look.faint:
        look, badge = style.group_look(cell.group) if cell.fate == Fate.KEPT else look, style.group_name(cell.group)
    step = record.steps[cell.step - 1]
    count = int(step.entries["priority"][cell.place]) if step.counted and cell.fate != Fate.BANNED else None
    if cell.key in record.twins:
        badge, hover = badge + "≈", hover + "<br>≈ in nearly the same state as a better beam"
    return Box(depth, cell.row, cell.parent_row, look, label, cell.log_prob, hover, cell.key, badge, count)


def segment(depth: int, cell: Cell) -> list[tuple[float, float]]:
    """A cell's line in the score chart, from its parent's sum to its own."""
    return [(depth - 1, cell.score - cell.gain), (depth, cell.score)]


def charted(column: Column) -> list[Cell]:
    """The cells that the score chart shows: of very many beams, an even sample from the best to the last."""
    if column.charted is None:
        ranked = sorted((cell for cell in column.cells if cell.fate != Fate.BANNED), key=lambda cell: -cell.score)
        kept = [cell for cell in ranked if cell.fate in SURVIVING]
        if len(kept) > _MOST_LINES:
            kept = [kept[i * (len(kept) - 1) // (_MOST_LINES - 1)] for i in range(_MOST_LINES)]
        column.charted = kept + [cell for cell in ranked if cell.fate not in SURVIVING][:_PRUNED_DOTS]
    return column.charted


def score_traces(record: Record, placed: Sequence[Placed], boxes: Sequence[Box]) -> list[Trace]:
    """Each beam's sum against the cut line. The cells that have one of `boxes` share its tooltip."""
    placed = [(depth, cell) for depth, cell in placed if depth]
    steps = [record.steps[number - 1] for number in sorted({cell.step for _, cell in placed})] * record.shape.by_depth
    cuts = [[(s.depth - 0.36, s.cut), (s.depth + 0.36, s.cut)] for s in steps if s.cut is not None and not s.counted]
    sums: list[Trace] = []
    for group in sorted({cell.group for _, cell in placed}):
        kept = [segment(depth, cell) for depth, cell in placed if cell.fate in SURVIVING and cell.group == group]
        sums += lines(f"sums-{group}", kept, rgba(style.group_look(group).colour, 0.85), 1.4, **SCORE_AXES)
    dropped = [(depth, cell.score) for depth, cell in placed if cell.fate not in SURVIVING]
    ends = [((d + 0.02, c.score), style.LOOKS[Fate(c.fate)].glyph) for d, c in placed if c.fate == Fate.FINISHED]
    close = [((s.depth + 0.37, s.cut), "⚠") for s in steps if s.close_call and s.cut is not None]
    drawn = {(box.x, box.y): box for box in boxes}
    hovered = [(depth, cell.score, drawn[depth, cell.row]) for depth, cell in placed if (depth, cell.row) in drawn]
    dots = {"size": 5, "color": rgba(style.GREY, 0.8)}
    return [
        *sums,
        *lines("cuts", cuts, rgba(style.RED), 1.4, "dot", name="cut line", **SCORE_AXES),
        *points("dropped", dropped, "markers", marker=dots, **SCORE_AXES),
        *texts("ends", ends + close, "middle right", 11, **SCORE_AXES),
        *points(
            "score-targets",
            [(depth, score) for depth, score, _ in hovered],
            "none",
            hovertext=[box.hover for *_, box in hovered],
            customdata=[f"node:{box.key}" for *_, box in hovered],
            **SCORE_AXES,
        ),
    ]


def path_traces(path: Sequence[Placed], name: str) -> list[Trace]:
    """One path, picked out in the tree and in the chart."""
    path = [(depth, cell) for depth, cell in path if depth]
    shapes = [part for d, cell in path for part in (edge(d, cell.parent_row, cell.row), outline(d, cell.row))]
    sums = [segment(depth, cell) for depth, cell in path if cell.fate != Fate.BANNED]
    colour = rgba(style.ORANGE)
    return lines("path", shapes, colour, 2.4, name=name) + lines("path-sums", sums, colour, 2.6, **SCORE_AXES)
