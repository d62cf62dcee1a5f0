"""The input of `layout`, which is a `View`, and its output, which is a `Scene` of `Node` objects."""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from wcwidth import wcswidth

from beamviz.answers.explanation import Explanation
from beamviz.answers.odds import Odds
from beamviz.record.record import Record
from beamviz.render import style
from beamviz.render.layers import Layer
from beamviz.render.node_index import IndexedCandidate
from beamviz.render.style import NodeStyle


@dataclass(frozen=True)
class Rival:
    """The other search in a comparison.

    `labels` says what is different about search A and search B, and `step` is where they first diverge, if they do.
    """

    record: Record
    labels: tuple[str, str]
    step: int | None


@dataclass
class View:
    """The user's choices about what to draw of a record.

    Attributes
    ----------
    position
        The tree is drawn as it was after this step. The default is the record's cursor.
    focus
        The step whose pruned and banned candidates are drawn. The default is the newest step while the search is
        running, and none once it has ended.
    selected
        The key of the node that is highlighted, together with its ancestors.
    opened
        The keys of the nodes whose folded branches the user has opened.
    wanted
        A why-not answer, whose text is drawn into the tree.
    rival
        Another search to draw in the same tree.
    rows
        If the whole tree needs more rows than this, the branches that do not fit are folded. None folds nothing.
    width
        The width of the pane in pixels. If it is known, the level of detail is chosen to fit it.
    overview
        True draws phrases or blocks, and False draws tokens, whatever the room.
    block
        The key of the block that the user has opened, and how many of its children are passed over.
    texts
        How many results or beams a folded tree starts with, if it has the rows for them. None draws all of them.
    odds
        The odds of an outcome, by which the samples are coloured.
    """

    position: int | None = None
    focus: int | None = None
    selected: int | None = None
    opened: set[int] = field(default_factory=set)
    wanted: Explanation | None = None
    rival: Rival | None = None
    rows: int | None = 16
    width: int | None = None
    texts: int | None = 16
    odds: Odds | None = None
    overview: bool | None = None
    block: tuple[int, int] | None = None

    @classmethod
    def of(cls, record: Record, position: int | None = None) -> "View":
        """The default view of a record. It shows the latest odds and the latest why-not answer.

        The focus is on the step at which the wanted text was lost, if `position` has reached that step.
        """
        odds = next((each for each in reversed(record.answers) if isinstance(each, Odds)), None)
        if not record.explanations:
            return cls(position, odds=odds)
        wanted = record.latest_with_fix(record.explanations[-1])
        is_taken = wanted.step is not None and wanted.step <= (record.position if position is None else position)
        focus = wanted.step if is_taken and record.shape.by_depth else None
        return cls(position, focus, wanted=wanted, odds=odds)


@dataclass(slots=True, eq=False)
class Node:
    """A token as it is drawn in the tree.

    Attributes
    ----------
    order
        Sorts siblings from top to bottom. The first stays on the parent's row.
    candidate
        None for a token of a wanted text that the search has not reached.
    token, length
        Its token id, and how many tokens its label spells, its own being the last. That is more than one for a
        character that spans several tokens, and zero for the earlier tokens of such a character.
    badge, fold
        Superscripts after the label. `fold` can be clicked: it counts the folded branches, or closes them again.
    note
        Words at the end of the row, such as a result's rank and score.
    highlight, outline
        The styles of a tinted box behind the label and of a line around it.
    """

    key: int
    parent: int | None
    depth: int
    label: str
    style: NodeStyle
    order: tuple[float, ...]
    candidate: IndexedCandidate | None
    token: int = -1
    length: int = 1
    badge: str = ""
    fold: str = ""
    note: str = ""
    highlight: NodeStyle | None = None
    outline: NodeStyle | None = None
    row: int = 0

    @property
    def label_px(self) -> float:
        """The label's width in pixels."""
        return text_px(self.label)

    @property
    def width(self) -> float:
        """The width of the label and its superscripts, in pixels."""
        superscript = f"{self.badge} {self.fold}".strip()
        return text_px(self.label) + (2 + text_px(superscript) if superscript else 0)

    @property
    def y(self) -> int:
        """The vertical middle of the node's row, in pixels from the top."""
        return self.row * style.ROW_PX + style.ROW_PX // 2 + 3


#: The step number of a mark that no step adds. The offline page shows such marks only at the last step.
NO_STEP = 2**30


class ScoreLine(NamedTuple):
    """A line in the score chart, with a height for each length of text from `first` on."""

    style: NodeStyle
    first: int
    heights: list[float]


class Chart(NamedTuple):
    """The score chart.

    `cuts` has the length and the height of each step's cut line, and with `has_band` the area above them is filled.
    `span` is the lowest and the highest height that is shown.
    """

    lines: list[ScoreLine]
    cuts: list[tuple[int, float]]
    has_band: bool
    span: tuple[float, float]


@dataclass(frozen=True)
class Overview:
    """A search as ``phrases`` or as ``blocks``, which is its `kind`. They take the place of its tokens.

    `tips` has the tooltip of each click target, `places` the y of each drawn node, and `signs` the legend's words.
    """

    kind: str
    width: int
    height: int
    layers: list[Layer]
    tips: dict[str, str]
    signs: list[str]
    places: dict[int, int] = field(default_factory=dict)
    ruler: list[tuple[int, int, int]] = field(default_factory=list)


@dataclass(frozen=True)
class Scene:
    """A laid-out search in pixels, and its score chart.

    Attributes
    ----------
    nodes
        The nodes by key.
    columns
        The left edge of each column, starting with the prompt's, and then the right edge of the last. An overview has
        columns only in its chart.
    unit
        The word for a column, such as "step".
    focus
        The column of the step in focus.
    leader
        The last node of the best result, or of the best beam while the search is running.
    has_ended
        Whether the search has ended, so that the tree will not grow.
    gap
        The room between two columns of tokens.
    """

    nodes: dict[int, Node]
    columns: list[int]
    width: int
    height: int
    unit: str
    focus: int | None
    leader: Node
    chart: Chart
    has_ended: bool
    gap: int = style.GAP_PX
    overview: Overview | None = None

    @property
    def ruler(self) -> list[tuple[int, int, int]]:
        """The number, the left edge and the right edge of each column that has a number above it."""
        if self.overview is not None:
            return self.overview.ruler
        edges = enumerate(itertools.pairwise(self.columns[1:]), 1)
        return [(depth, left, right - self.gap + 5) for depth, (left, right) in edges]

    def place(self, node: Node) -> tuple[int, int]:
        """The point to scroll to in order to see a node."""
        if self.overview is None:
            return self.columns[node.depth], node.y
        return 0, self.overview.places.get(node.key, 0)


def text_px(text: str, size: float = style.FONT_PX) -> float:
    """The width in pixels of text in the monospace font."""
    return (len(text) if text.isascii() else max(1, wcswidth(text))) * size * style.CELL
