"""Draws a long search as an outline of phrases. A run of tokens with no branch is joined, and wraps like prose."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from beamviz.record.characters import readable
from beamviz.record.vocabulary import Vocabulary
from beamviz.render import style
from beamviz.render.grid import children_of
from beamviz.render.layers import Layer, LineLayer, TextLayer, box
from beamviz.render.node_index import END_MARK, INNER_MARK, JOIN_MARK, IndexedCandidate
from beamviz.render.scene import Node, Overview, text_px
from beamviz.render.style import NodeStyle
from beamviz.text.words import visible_mid_text

_FONT_PX, LINE_PX, _INDENT_PX, _MARGIN_PX = 12, 19, 16, 8
_WIDEST_PX = 820  # longer lines are hard to read


@dataclass
class _Piece:
    """A stretch of one line, in which all the tokens look alike. `node` is its last."""

    x: float
    y: int
    text: str
    node: Node
    first_depth: int


def phrases(
    nodes: dict[int, Node], root: int, vocabulary: Vocabulary, texts: Iterable[IndexedCandidate], width: int
) -> Overview:
    """Write the nodes as phrases. Any of the `texts` that is not among them is counted where it leaves them."""
    hidden = Counter(
        next((each.key for each in text.path_to_root() if each.key in nodes), root)
        for text in texts
        if text.key not in nodes
    )
    children = children_of(nodes)
    writer = _Writer(min(width, _WIDEST_PX))
    stack: list[tuple[Node, int, int | None]] = [(nodes[root], _MARGIN_PX, None)]
    while stack:
        first, left, parent_y = stack.pop()
        run = [first]
        while len(children.get(run[-1].key, ())) == 1 and not run[-1].note:
            run.append(children[run[-1].key][0])
        below = children.get(run[-1].key, [])[::-1]
        if below and not any(node.length or node.note or hidden[node.key] for node in run):
            stack += [(child, left, parent_y) for child in below]  # the texts part within a character
            continue
        writer.start_phrase(left, parent_y, first.style)
        writer.write(_spelled(run, nodes, vocabulary))
        if run[-1].note:
            writer.add_note(run[-1].note, run[-1].style)
        if more := sum(hidden[node.key] for node in run):
            writer.add_note(f"+{more} more", style.DEAD, "tab:Results")
        indented = min(left + _INDENT_PX, writer.width // 2)
        stack += [(child, indented, writer.y) for child in below]
    return writer.overview()


def _spelled(run: list[Node], nodes: dict[int, Node], vocabulary: Vocabulary) -> list[tuple[Node, str]]:
    """The text of each node that completes a character. A run with no such node gets a sign."""
    spelled: list[tuple[Node, str]] = []
    for node in run:
        if node.parent is None or not node.length:
            continue
        data, earlier = vocabulary.piece(node.token), node
        for _ in range(node.length - 1):
            earlier = nodes[earlier.parent or 0]
            data = vocabulary.piece(earlier.token) + data
        text = node.label if node.label.endswith(END_MARK) else visible_mid_text(readable(data))
        if not spelled and node.label.startswith(JOIN_MARK) and not text.startswith(JOIN_MARK):
            text = JOIN_MARK + text
        spelled.append((node, text))
    is_blank = not any(text.strip() for _, text in spelled)
    return [(run[-1], run[-1].label or INNER_MARK)] if is_blank else spelled


def _words(spelled: list[tuple[Node, str]]) -> Iterator[list[tuple[Node, str]]]:
    word: list[tuple[Node, str]] = []
    for node, text in spelled:
        if word and text.startswith(" "):
            yield word
            word = []
        word.append((node, text))
    yield word


class _Writer:
    """Sets phrases line by line. `x` and `y` are where the next text goes."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.x, self.y = 0.0, -LINE_PX // 2 + 3
        self._left = 0
        self._pieces: list[_Piece] = []
        self._places: dict[int, int] = {}
        self._edges: dict[NodeStyle, LineLayer] = {}
        self._notes: dict[NodeStyle, TextLayer] = {}

    def start_phrase(self, left: int, parent_y: int | None, node_style: NodeStyle) -> None:
        self._left = left
        self._new_line()
        if parent_y is not None:
            layer = LineLayer(f"edges-{len(self._edges)}", node_style.colour, node_style.width, node_style.dash)
            edge = (0, left - 11, parent_y + 8, left - 11, self.y, left - 3, self.y)
            self._edges.setdefault(node_style, layer).marks.append(edge)

    def write(self, spelled: list[tuple[Node, str]]) -> None:
        """Break lines between words or, where a word is longer than a line, between tokens."""
        for word in _words(spelled):
            if (word_px := text_px("".join(text for _, text in word), _FONT_PX)) < self.width - self._left:
                self._make_room(word_px)
            for node, text in word:
                self._make_room(text_px(text, _FONT_PX))
                self._add(node, text.lstrip(" ") if self.x == self._left else text)

    def add_note(self, text: str, node_style: NodeStyle, target: str = "") -> None:
        self.x += 8
        self._make_room(text_px(text))
        layer = TextLayer(f"notes-{len(self._notes)}", node_style.colour, style.FONT_PX, bold=node_style.bold)
        mark = (0, round(self.x), self.y, text, target, round(text_px(text)))
        self._notes.setdefault(node_style, layer).marks.append(mark)
        self.x += text_px(text)

    def _new_line(self) -> None:
        self.x, self.y = self._left, self.y + LINE_PX

    def _make_room(self, px: float) -> None:
        if self.x > self._left and self.x + px > self.width - _MARGIN_PX:
            self._new_line()

    def _add(self, node: Node, text: str) -> None:
        last = self._pieces[-1] if self._pieces else None
        if last is not None and last.y == self.y and _look(last.node) == _look(node):
            last.text += text
            last.node = node
        else:
            self._pieces.append(_Piece(self.x, self.y, text, node, node.depth))
        self._places[node.key] = self.y
        self.x += text_px(text, _FONT_PX) if text else 0

    def overview(self) -> Overview:
        labels: dict[NodeStyle, TextLayer] = {}
        glows: dict[tuple[NodeStyle, bool], LineLayer] = {}
        tips = {"tab:Results": "List all the texts. One that you pick there is drawn here."}
        for piece in self._pieces:
            node, text = piece.node, piece.text.lstrip(" ")
            right = round(piece.x + text_px(piece.text, _FONT_PX))
            x = round(right - text_px(text, _FONT_PX))
            ink = node.style.colour if node.style.bold or node.style.dash != "solid" else node.style.ink
            layer = TextLayer(f"labels-{len(labels)}", ink, _FONT_PX, node.style.opacity)
            target = "" if node.candidate is None or node.parent is None else f"text:{node.key}"
            labels.setdefault(node.style, layer).marks.append((0, x, piece.y, text, target, right - x))
            tips[target] = f"tokens {piece.first_depth} to {node.depth}\nClick to select them, and zoom in to see each."
            if (marked := node.outline or node.highlight) is not None:
                glow = LineLayer(f"glow-{len(glows)}", marked.colour, 1 if node.outline else 0, fill=0.14)
                area = box(0, round(piece.x) - 1, piece.y - 8, right + 1, piece.y + 8)
                glows.setdefault((marked, bool(node.outline)), glow).marks.append(area)
        edges = sorted(self._edges.values(), key=lambda layer: layer.width)
        layers: list[Layer] = [*glows.values(), *edges, *labels.values(), *self._notes.values()]
        return Overview("phrases", self.width, self.y + LINE_PX // 2 + 3, layers, tips, [], self._places)


def _look(node: Node) -> tuple[NodeStyle | None, ...]:
    return node.style, node.highlight, node.outline
