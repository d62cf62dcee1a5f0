"""Turns a record and a `View` into a `Scene`. The widget, the page, Plotly figures and images all use this layout."""

import bisect
from dataclasses import replace

from beamviz.record.entries import SURVIVING, Fate
from beamviz.record.record import Record
from beamviz.render import style
from beamviz.render.blocks import blocks
from beamviz.render.characters import join_characters
from beamviz.render.chart import chart_of, score_lines, with_span
from beamviz.render.folding import choose_nodes
from beamviz.render.grid import assign_rows_and_columns
from beamviz.render.phrases import phrases
from beamviz.render.prose import writes_one_text
from beamviz.render.scene import Chart, Node, Overview, Rival, Scene, ScoreLine, View
from beamviz.render.style import NodeStyle
from beamviz.render.visible_nodes import VisibleNodes, ranked_keys
from beamviz.text.numbers import probability
from beamviz.text.words import clip

_COMPARED = 8  # how many results of each search a comparison draws
_WIDE, _SHALLOW = 40, 8  # a search with at least so many texts, of at most so many tokens, is drawn as blocks
_FEWEST_PHRASED = 4  # texts, even if the phrases then scroll
_USUAL_PX, _USUAL_ROWS = 820, 16  # the room for an overview, if the view gives none
_VERDICTS: dict[int, str] = {Fate.KEPT: "kept", Fate.PRUNED: "dropped", Fate.EOS_RANKED_LOW: "dropped"}
_VERDICT_PX = 90  # the room for words such as "21% dropped"


def layout(record: Record, view: View | None = None) -> Scene:
    """Lay a search out at the level of detail that suits it. If the view has a rival, both searches share one tree.

    A wide, shallow search is drawn as blocks. Any other is drawn as tokens while it runs, and as phrases if it has
    ended and its tokens do not fit. A selection never changes the level.
    """
    view = view or View()
    if view.rival is not None:
        return _comparison(record, view, view.rival)
    position = record.position if view.position is None else view.position
    has_ended = record.stop_reason(position) is not None
    focus = view.focus if view.focus is not None and view.focus <= position else None
    if focus is None and not has_ended:
        focus = position
    column = record.steps[focus - 1].depth if focus else None
    results, live = ranked_keys(record, position)
    texts = len(results or live) if has_ended else len(results + live)
    depth = max((step.depth for step in record.steps[:position]), default=0)
    spare = _spare_px(record, position, view, depth)

    is_wide = texts >= _WIDE and depth <= _SHALLOW and not record.shape.samples
    is_too_long = has_ended and spare < 0 and not writes_one_text(record)
    is_overview = view.width is not None and (is_wide or is_too_long) if view.overview is None else view.overview
    if is_overview and texts and position:
        shown, overview = _as_blocks(record, position, view) if is_wide else _as_phrases(record, position, view, texts)
        return _overview_scene(shown, shown.nodes, overview, depth, column, chart_of(shown, view.wanted))

    shown = choose_nodes(record, position, view, focus)
    shown.add_view(view, focus)
    has_room = spare >= depth * (style.WIDE_GAP_PX - style.GAP_PX) + (0 if has_ended else _VERDICT_PX)
    is_small = view.width is not None and has_room and 2 * texts <= (view.rows or _USUAL_ROWS)
    if is_small and not has_ended and not record.shape.samples:
        _add_verdicts(shown)
    return _token_scene(shown, shown.nodes, column, chart_of(shown, view.wanted), is_small)


def _spare_px(record: Record, position: int, view: View, depth: int) -> int:
    """How much of the pane's width is left beside the tokens of the best texts. It is negative if they do not fit."""
    if view.width is None or depth * 2 * style.GAP_PX > view.width:  # saves laying out a tree that is far too long
        return -1
    shown = VisibleNodes(record, position, _USUAL_ROWS)
    shown.add_view(View(wanted=view.wanted, odds=view.odds), None)
    join_characters(shown.nodes, shown.node_index)
    return view.width - assign_rows_and_columns(shown.nodes, record.root)[1]


def _add_verdicts(shown: VisibleNodes) -> None:
    """Write beside each candidate of the newest step the probability of its whole text, and what became of it."""
    for node in shown.nodes.values():
        candidate = node.candidate
        if candidate is None or candidate.parent is None or candidate.step != shown.position or candidate.sum_is_bound:
            continue
        if verdict := _VERDICTS.get(candidate.fate):
            note = "" if candidate.fate == Fate.EOS_RANKED_LOW and node.highlight is None else node.note
            node.note = note or f"{probability(candidate.score)} {verdict}"


def _room(view: View) -> tuple[int, int]:
    return view.width or _USUAL_PX, (view.rows or _USUAL_ROWS) * style.ROW_PX + 6


def _best_texts(record: Record, position: int, view: View, texts: int | None) -> VisibleNodes:
    """The nodes of an overview: the best texts, the selected and the wanted one, and no dropped branch."""
    shown = VisibleNodes(record, position, texts)
    if view.odds is not None:
        shown.add_turning_points(view.odds)
    shown.add_view(replace(view, opened=set()), None)
    join_characters(shown.nodes, shown.node_index)
    return shown


def _as_blocks(record: Record, position: int, view: View) -> tuple[VisibleNodes, Overview]:
    shown = _best_texts(record, position, view, 1)
    return shown, blocks(shown, view, *_room(view))


def _as_phrases(record: Record, position: int, view: View, texts: int) -> tuple[VisibleNodes, Overview]:
    """Write as many of the best texts as fit in the view's rows."""
    width, height = _room(view)
    tried: dict[int, tuple[VisibleNodes, Overview]] = {}

    def overflows(number: int) -> bool:
        shown = _best_texts(record, position, view, number)
        ends = map(shown.node_index.by_key.__getitem__, shown.texts)
        tried[number] = shown, phrases(shown.nodes, record.root, record.vocabulary, ends, width)
        return tried[number][1].height > height

    fewest = texts if view.texts is None else min(texts, _FEWEST_PHRASED)
    if overflows(fewest):
        return tried[fewest]
    more = range(fewest + 1, min(texts, view.texts or texts) + 1)
    return tried[fewest + bisect.bisect_left(more, True, key=overflows)]


def _token_scene(shown: VisibleNodes, nodes: dict[int, Node], focus: int | None, chart: Chart, is_small: bool) -> Scene:
    """Position the nodes, and drop a focus that lies beyond the last column. A small tree has room for its figures."""
    gap = style.WIDE_GAP_PX if is_small else style.GAP_PX
    join_characters(nodes, shown.node_index)
    columns, width, rows = assign_rows_and_columns(nodes, shown.record.root, gap)
    if focus is not None and focus >= len(columns) - 1:
        focus = None
    unit, leader = shown.record.shape.column, nodes[shown.leader]
    return Scene(nodes, columns, width, rows * style.ROW_PX + 6, unit, focus, leader, chart, shown.done, gap)


def _overview_scene(
    shown: VisibleNodes, nodes: dict[int, Node], overview: Overview, depth: int, focus: int | None, chart: Chart
) -> Scene:
    width, height, unit = overview.width, overview.height, shown.record.shape.column
    columns = [round(index * (width - 12) / depth) for index in range(depth + 1)] + [width]
    return Scene(nodes, columns, width, height, unit, focus, nodes[shown.leader], chart, shown.done, overview=overview)


def _comparison(record: Record, view: View, rival: Rival) -> Scene:
    """Lay out the best results of two searches as one tree, coloured by which search kept each node."""
    texts = _COMPARED if view.texts else view.texts
    a, b = (VisibleNodes(each, len(each.steps), texts) for each in (record, rival.record))
    if view.rows is None:
        a.unfold()
        b.unfold()
    _add_differences(a, b, rival.step)
    best = dict(a.node_index.best)
    for depth, score in b.node_index.best.items():
        best[depth] = max(score, best.get(depth, score))

    both = NodeStyle("both", style.GREY, 1.5)
    only_a = NodeStyle(f"only A: {clip(rival.labels[0], 40)}", style.BLUE, 1.7)
    only_b = NodeStyle(f"only B: {clip(rival.labels[1], 40)}", style.TEAL, 1.6, "dash")
    merged: dict[int, Node] = {}
    lines: list[ScoreLine] = []
    for number, (side, other, only) in enumerate([(a, b, only_a), (b, a, only_b)]):
        side.add_view(View(opened=view.opened, selected=view.selected), None)
        bold = {plain: replace(plain, bold=True) for plain in (only, both)}
        for key, node in side.nodes.items():
            rank, *tie_breaks = node.order
            if node.style is not style.BANNED:
                plain = both if _was_kept(other, key) else only
                node.style = bold[plain] if rank == 0 else plain
            node.order = (rank, number, *tie_breaks)
            if node.note:
                node.note = f"{'AB'[number]} {node.note}"
            merged[key] = _merge_nodes(merged[key], node) if key in merged else node
        lines += score_lines(side.nodes.values(), best)
    chart = with_span(lines, [], has_band=False)
    scene = _token_scene(a, merged, rival.step, chart, is_small=False)
    is_too_long = view.width is not None and scene.width > view.width
    if len(merged) == 1 or not (is_too_long if view.overview is None else view.overview):
        return scene
    overview = phrases(merged, record.root, record.vocabulary, (), _room(view)[0])
    return _overview_scene(a, merged, overview, len(scene.columns) - 2, scene.focus, chart)


def _was_kept(side: VisibleNodes, key: int) -> bool:
    return key in side.node_index.by_key and side.node_index.by_key[key].fate in SURVIVING


def _add_differences(a: VisibleNodes, b: VisibleNodes, depth: int | None) -> None:
    """Draw, for each search, the best beam at `depth` that the other did not keep.

    Then have each search draw the nodes that it kept and the other draws, so that shared nodes appear in both.
    """
    for side, other in ((a, b), (b, a)):
        alone = [each for each in side.node_index.kept if each.depth == depth and not _was_kept(other, each.key)]
        if alone:
            side.add(max(alone, key=lambda candidate: candidate.score))
    for side, other in ((a, b), (b, a)):
        for key in list(other.nodes):
            if _was_kept(side, key):
                side.add(side.node_index.by_key[key])


def _merge_nodes(a: Node, b: Node) -> Node:
    """Combine two searches' versions of the same node, keeping the annotations of both."""
    node = min(a, b, key=lambda node: node.order)
    note = ", ".join(filter(None, (a.note, b.note)))
    return replace(
        node, note=note, badge=a.badge or b.badge, fold=a.fold or b.fold, highlight=a.highlight or b.highlight
    )
