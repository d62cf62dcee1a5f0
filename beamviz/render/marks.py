"""Turns a scene into marks: lines and pieces of text with their coordinates, grouped in layers of one style each.

All geometry is decided here. The Plotly figure, the SVG and the browser only draw the marks that they are given.
"""

import math

from beamviz.render import style
from beamviz.render.grid import NOTE_GAP_PX
from beamviz.render.layers import Layer, LineLayer, Mark, TextLayer, box
from beamviz.render.node_index import END_MARK, INNER_MARK, JOIN_MARK, SPACE_MARK
from beamviz.render.scene import NO_STEP, Node, Scene, text_px
from beamviz.render.style import NodeStyle
from beamviz.render.visible_nodes import TURNING_MARK
from beamviz.text.numbers import percent
from beamviz.text.words import PART_MARK

_HEAVY = (0.5, 0.15)  # an edge is drawn wider if at least one of these fractions of all samples takes it


class _StyleLayers:
    """The layers in which the nodes of one `NodeStyle` are drawn."""

    def __init__(self, node_style: NodeStyle, index: int) -> None:
        number = "pruned" if node_style is style.PRUNED else index  # the browser animates these layers
        self.edges = LineLayer(f"edges-{number}", node_style.colour, node_style.width, node_style.dash)
        self.heavy = [
            LineLayer(f"edges-{number}-{n}", node_style.colour, node_style.width + 3 - 1.5 * n, node_style.dash)
            for n in range(len(_HEAVY))
        ]
        self.bars = LineLayer(f"bars-{number}", node_style.colour, 2, opacity=0.6)
        self.odds = TextLayer(f"odds-{number}", node_style.colour, style.FONT_PX)
        self.labels = TextLayer(f"labels-{number}", node_style.ink, style.FONT_PX, node_style.opacity, node_style.bold)
        self.dots = TextLayer(f"dots-{number}", node_style.colour, style.FONT_PX)
        self.notes = TextLayer(f"notes-{number}", node_style.colour, style.FONT_PX, bold=node_style.bold)


def tree_marks(scene: Scene) -> list[Layer]:
    """The layers of the tree, from back to front. Coordinates are pixels."""
    if scene.overview is not None:
        return scene.overview.layers
    node_styles = sorted(dict.fromkeys(node.style for node in scene.nodes.values()), key=lambda each: each.width)
    by_style = {node_style: _StyleLayers(node_style, number) for number, node_style in enumerate(node_styles)}
    superscripts = TextLayer("badges", style.INK, style.FONT_PX, 0.7)
    struck = LineLayer("struck", style.RED, 1.2)
    samples = sum(node.candidate.count for node in scene.nodes.values() if node.depth == 1 and node.candidate)
    for node in scene.nodes.values():
        group = by_style[node.style]
        candidate = node.candidate
        x, y = scene.columns[node.depth], node.y
        width = round(node.label_px)
        step = candidate.step if candidate else NO_STEP
        labels = group.labels if node.length else group.dots
        labels.marks.append((step, x, y, node.label, f"node:{node.key}" if candidate else "", width))
        if node.parent is not None:
            edges = _by_count(group, candidate.count / samples) if candidate and samples else group.edges
            edges.marks.append((step, *_edge(scene, scene.nodes[node.parent], node)))
            if candidate is not None and node.length:
                log_prob = candidate.log_prob if node.length == 1 else candidate.joint_log_prob(node.length)
                if scene.gap == style.WIDE_GAP_PX:
                    figure = percent(log_prob) if not candidate.is_bound else "?"
                    group.odds.marks.append((step, round(x - 6 - text_px(figure)), y - 8, figure))
                else:
                    group.bars.marks.append(
                        (step, x, y + 8, x + max(1, round(style.BAR_PX * math.exp(log_prob))), y + 8)
                    )
        if node.badge or node.fold:
            superscripts.marks += _superscripts(node, step, x + width + 2, y - 6)
        if node.note:
            group.notes.marks.append((step, round(x + node.width + NOTE_GAP_PX), y, node.note))
        if node.style is style.BANNED:
            struck.marks.append((step, x - 1, y, x + width + 1, y))

    layers: list[Layer] = [*_highlights(scene)]
    for group in by_style.values():
        layers += [group.edges, *group.heavy, group.bars]
    for group in by_style.values():
        layers += [group.labels, group.dots, group.odds, group.notes]
    return [layer for layer in (*layers, superscripts, struck) if layer.marks]


def legend(scene: Scene, chart: bool = True) -> tuple[list[NodeStyle], list[str]]:
    """Return the styles that a scene uses, and a short explanation of each symbol that appears in it."""
    nodes = [node for node in scene.nodes.values() if node.parent is not None]
    node_styles = sorted(dict.fromkeys(node.style for node in nodes), key=lambda each: -each.width)
    for highlight in (style.WANTED, style.FORCED):
        if any(node.highlight is highlight for node in nodes):
            node_styles.append(highlight)
    if chart and scene.chart.cuts and not scene.chart.has_band:
        node_styles.append(style.CUT)
    node_styles = list({node_style.name: node_style for node_style in node_styles}.values())
    words = ["band: the kept beams"] if chart and scene.chart.has_band else []
    if scene.overview is not None:
        return node_styles, scene.overview.signs + words

    if nodes and scene.gap == style.GAP_PX:
        words.append("bar: probability")
    labels = "".join(node.label for node in nodes)
    signs = {END_MARK: "end", JOIN_MARK: "no space before", SPACE_MARK: "space", PART_MARK: "part of a character"}
    words += [f"{sign} {meaning}" for sign, meaning in signs.items() if sign in labels]
    if not all(node.length for node in nodes):
        words.append(f"{INNER_MARK} token of the next character")
    badges = "".join(node.badge + node.fold for node in nodes)
    signs = {"+n": "folded branches", "×n": "samples", "≈": "looks like a better beam"}
    signs[TURNING_MARK] = "turning point"
    words += [f"{sign} {meaning}" for sign, meaning in signs.items() if sign[0] in badges]
    return node_styles, words


def _by_count(group: _StyleLayers, share: float) -> LineLayer:
    """The layer for an edge that is taken by this fraction of all samples."""
    for layer, least in zip(group.heavy, _HEAVY, strict=True):
        if share >= least:
            return layer
    return group.edges


def _edge(scene: Scene, parent: Node, node: Node) -> tuple[int, ...]:
    """The points of the edge into a node: straight along a row, or down and round a corner to a lower row."""
    x, y = scene.columns[node.depth], node.y
    if parent.row == node.row:
        return round(scene.columns[parent.depth] + parent.label_px) + 3, y, x - 3, y
    bend = x - scene.gap + 7
    return bend, parent.y, bend, y - 4, bend + 1, y - 1, bend + 4, y, x - 3, y


def _superscripts(node: Node, step: int, x: int, y: int) -> list[Mark]:
    marks: list[Mark] = [(step, x, y, node.badge)] if node.badge else []
    if node.fold:
        x += round(text_px(f"{node.badge} ")) if node.badge else 0
        marks.append((step, x, y, node.fold, f"fold:{node.key}", round(text_px(node.fold))))
    return marks


def _highlights(scene: Scene) -> list[LineLayer]:
    """The layers behind the tree: the focus band, and the boxes of highlighted and outlined nodes."""
    layers: dict[tuple[NodeStyle, bool], LineLayer] = {}
    for node in scene.nodes.values():
        for node_style, is_outline in ((node.highlight, False), (node.outline, True)):
            if node_style is None:
                continue
            if (node_style, is_outline) not in layers:
                width, fill = (node_style.width, 0) if is_outline else (0, 0.16)
                layers[node_style, is_outline] = LineLayer(f"glow-{len(layers)}", node_style.colour, width, fill=fill)
            x, y = scene.columns[node.depth], node.y
            step = node.candidate.step if node.candidate else NO_STEP
            layers[node_style, is_outline].marks.append(box(step, x - 2, y - 8, round(x + node.label_px) + 2, y + 7))
    focus = LineLayer("focus", style.GREY, 0, fill=0.12)
    if scene.focus:
        right = scene.columns[scene.focus + 1] - scene.gap + 5
        focus.marks.append(box(0, scene.columns[scene.focus] - 4, 0, right, scene.height))
    return [focus, *layers.values()]
