"""Draws a wide, shallow search as blocks. A block is a prefix, as high as the texts under it are likely."""

import math
from dataclasses import dataclass, field

from beamviz.record.entries import End
from beamviz.render import style
from beamviz.render.layers import Layer, LineLayer, TextLayer, box
from beamviz.render.node_index import IndexedCandidate
from beamviz.render.scene import Overview, View, text_px
from beamviz.render.style import NodeStyle
from beamviz.render.visible_nodes import VisibleNodes
from beamviz.text.numbers import probability
from beamviz.text.words import clip, count, quote

_LINE_PX = 16  # a lower block has no room for its label
_THINNEST_PX = 4  # of a block that must be seen, such as one of the wanted text
_NARROWEST_PX, _WIDEST_PX = 100, 260  # of a column


@dataclass(eq=False)
class _Prefix:
    """The texts that begin with a candidate. `weight` is their probability, as a multiple of the likeliest text's."""

    candidate: IndexedCandidate
    best_rank: int
    texts: int = 0
    weight: float = 0.0
    children: list["_Prefix"] = field(default_factory=list)


def blocks(shown: VisibleNodes, view: View, width: int, height: int) -> Overview:
    """Draw the results, or the live beams, that are under the block which the `view` has opened."""
    return _Painter(shown, view).paint(width, height)


class _Painter:
    def __init__(self, shown: VisibleNodes, view: View) -> None:
        self._shown, self._view = shown, view
        self._noun = "result" if shown.done else "text"
        texts = [shown.node_index.by_key[key] for key in shown.texts]
        self._unit = max(text.score for text in texts)
        self._prefixes = {shown.record.root: _Prefix(shown.node_index.root, 1)}
        for rank, text in enumerate(texts, 1):
            self._count(text, rank)
        self._columns: list[tuple[int, int, int]] = []
        self._fills: dict[NodeStyle, LineLayer] = {}
        self._outlines: dict[NodeStyle, LineLayer] = {}
        self._labels = TextLayer("labels-0", style.INK, style.FONT_PX)
        self._facts = TextLayer("facts", style.INK, style.FONT_PX, 0.7)
        self._areas = TextLayer("areas", style.INK, style.FONT_PX)  # they have no text, and take the clicks
        self._tips: dict[str, str] = {}

    def _count(self, text: IndexedCandidate, rank: int) -> None:
        """Add a text to each of its prefixes. Its end token gets no block."""
        weight = math.exp(max(text.score - self._unit, -700))
        path = [self._prefixes[self._shown.record.root]]
        for candidate in text.last(text.depth):
            if candidate.end == End.EOS and candidate.depth > 1:
                break
            if candidate.key not in self._prefixes:
                self._prefixes[candidate.key] = _Prefix(candidate, rank)
                path[-1].children.append(self._prefixes[candidate.key])
            path.append(self._prefixes[candidate.key])
        for prefix in path:
            prefix.texts += 1
            prefix.weight += weight

    def paint(self, width: int, height: int) -> Overview:
        record = self._shown.record
        key, skip = self._view.block or (record.root, 0)
        if key not in self._prefixes or skip >= len(self._prefixes[key].children):  # it was opened at another step
            key, skip = record.root, 0
        opened = self._prefixes[key]
        first = opened.candidate.depth + 1
        deepest = max(prefix.candidate.depth for prefix in self._prefixes.values())
        number = max(1, min(deepest - first + 1, width // _NARROWEST_PX))
        each = min(_WIDEST_PX, (width - 8) // number)
        self._columns = [(first + index, 6 + index * each, 2 + (index + 1) * each) for index in range(number)]

        width = min(width, max(2, number) * _WIDEST_PX + 8)
        captions = self._captions(opened, skip, width)
        top = 2 + _LINE_PX * len(captions)
        self._paint_first_column(opened, skip, top, height - top - _LINE_PX)
        layers: list[Layer] = [*self._fills.values(), *self._outlines.values(), self._areas, self._labels, self._facts]
        layers += captions
        signs = [f"height: probability of the {self._noun}s"]
        drawn = [layer for layer in layers if layer.marks]
        return Overview("blocks", width, height, drawn, self._tips, signs, ruler=self._columns)

    def _captions(self, opened: _Prefix, skip: int, width: int) -> list[TextLayer]:
        """The lines above the blocks: the way back, and the selected and the wanted text, which may have no block."""
        record, nodes, wanted = self._shown.record, self._shown.nodes, self._view.wanted
        lines = []
        if (parent := opened.candidate.parent) is not None or skip:
            back = opened.candidate if skip or parent is None else parent
            where = "the start" if parent is None else self._quote(opened.candidate.tokens())
            lines.append((style.KEPT, f"‹ Back. These follow {where}.", f"block:{back.key}:0"))
        selected = nodes.get(self._view.selected or 0)
        if selected is not None and selected.candidate is not None:
            lines.append((style.SELECTED, f"selected: {self._quote(selected.candidate.tokens())} {selected.note}", ""))
        if wanted is not None and wanted.tokens:
            node = nodes[record.key_of(wanted.tokens)]
            rank = f"wanted: #{wanted.result_rank}" if wanted.result_rank else node.note or node.badge
            lines.append((style.WANTED, f"{rank} {self._quote(wanted.tokens)}", ""))
        layers = []
        for index, (node_style, words, target) in enumerate(lines):
            text = clip(words.rstrip(), int((width - 12) / text_px("m")))
            mark = (0, 6, 9 + index * _LINE_PX, text, target, round(text_px(text)))
            layers.append(TextLayer(f"notes-{index}", node_style.colour, style.FONT_PX, bold=True, marks=[mark]))
        return layers

    def _paint_first_column(self, opened: _Prefix, skip: int, top: int, room: int) -> None:
        """Choose the scale. If even the likeliest block would be too low to read, the likeliest few fill the room."""
        children = sorted(opened.children, key=lambda child: -child.weight)[skip:]
        if children[0].weight * room < _LINE_PX * sum(child.weight for child in children):
            children = children[: room // _LINE_PX - 1]
        scale = room / sum(child.weight for child in children)
        self._paint_children(opened, skip, 0, top, scale, top + room + _LINE_PX, len(children))

    def _paint_children(
        self, parent: _Prefix, skip: int, column: int, top: float, scale: float, bottom: float, most: int
    ) -> None:
        """Paint up to `most` blocks that can be read, then those that are marked, and then one for all the others."""
        children = sorted(parent.children, key=lambda child: -child.weight)[skip:]
        readable = [child for child in children[:most] if child.weight * scale >= _LINE_PX]
        marked = [child for child in children[len(readable) :] if self._is_marked(child)]
        for child in readable + marked:
            is_to_scale = child in readable or most >= len(children)
            height = max(_THINNEST_PX, child.weight * scale if is_to_scale else 0)
            self._paint_prefix(child, column, top, top + height)
            if column + 1 < len(self._columns):
                self._paint_children(child, 0, column + 1, top, scale, top + height, len(child.children))
            top += height
        if (others := [child for child in children[len(readable) :] if child not in marked]) and bottom - top > 1:
            weight = sum(child.weight for child in others)
            bottom = min(bottom, top + max(weight * scale, 0 if column else _LINE_PX))
            target = f"block:{parent.candidate.key}:{skip + len(readable)}"
            self._paint_block(style.DEAD, column, top, bottom, f"{len(others)} more", [self._chance(weight)], target)
            self._tips.setdefault(target, f"{count(len(others), 'more token')}, with {self._chance(weight)} in all")

    def _paint_prefix(self, prefix: _Prefix, column: int, top: float, bottom: float) -> None:
        candidate, shown = prefix.candidate, self._shown
        node = shown.nodes.get(candidate.key)
        which = f"#{prefix.best_rank}" if prefix.texts == 1 else count(prefix.texts, self._noun)
        opens = prefix.children and (prefix.texts > 1 or column + 1 == len(self._columns))
        target = f"block:{candidate.key}:0" if opens else f"text:{shown.texts[prefix.best_rank - 1]}:{candidate.depth}"
        node_style = shown.nodes[shown.leader].style if prefix.best_rank == 1 else style.KEPT
        facts = [which, self._chance(prefix.weight)]
        self._paint_block(node_style, column, top, bottom, shown.node_index.label(candidate), facts, target)
        self._tips[target] = f"{self._quote(candidate.tokens())}\n{', '.join(facts)}"
        if node is not None and node.highlight is not None:
            _, left, right = self._columns[column]
            outline = LineLayer(f"glow-{len(self._outlines)}", node.highlight.colour, 1.6)
            area = box(0, left, round(top, 1), right, round(bottom - 1, 1))
            self._outlines.setdefault(node.highlight, outline).marks.append(area)

    def _paint_block(
        self, node_style: NodeStyle, column: int, top: float, bottom: float, label: str, facts: list[str], target: str
    ) -> None:
        """Paint a block with its label, and with as many of the last `facts` as fit beside that or under it."""
        _, left, right = self._columns[column]
        fill = LineLayer(f"blocks-{len(self._fills)}", node_style.colour, 0, fill=0.18)
        self._fills.setdefault(node_style, fill).marks.append(box(0, left, round(top, 1), right, round(bottom - 1, 1)))
        self._areas.marks.append((0, left, round((top + bottom) / 2), "", target, right - left, round(bottom - top)))
        if bottom - top < _LINE_PX - 0.01:
            return
        room, y = right - left - 10, round(top + _LINE_PX / 2)
        label = clip(label, int(room / text_px("m")))
        self._labels.marks.append((0, left + 5, y, label))
        beside = room - text_px(label) - 8
        if text_px(" · ".join(facts)) > beside and bottom - top >= 2 * _LINE_PX:
            beside, y = room, y + _LINE_PX - 1
        if fitting := [words for words in (" · ".join(facts), facts[-1]) if text_px(words) <= beside]:
            self._facts.marks.append((0, round(right - 5 - text_px(fitting[0])), y, fitting[0]))

    def _is_marked(self, prefix: _Prefix) -> bool:
        """Whether a prefix is part of the best text, the selected one or the wanted one."""
        node = self._shown.nodes.get(prefix.candidate.key)
        return prefix.best_rank == 1 or (node is not None and node.highlight is not None)

    def _chance(self, weight: float) -> str:
        return probability(math.log(weight) + self._unit)

    def _quote(self, tokens: tuple[int, ...]) -> str:
        return quote(self._shown.record.vocabulary.spell(tokens), 60)
