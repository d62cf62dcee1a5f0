"""Shows one text as running prose. The less likely the model found a token, the stronger its background tint."""

import math
from html import escape

from beamviz.record.characters import readable
from beamviz.record.record import Record
from beamviz.render import style
from beamviz.render.node_index import IndexedCandidate, NodeIndex, node_index_of
from beamviz.text.words import visible_mid_text

_SHADES = 5


def writes_one_text(record: Record) -> bool:
    """Whether a search writes only one text, as greedy search does. Such a search reads better as prose."""
    return record.shape.by_depth and record.settings.num_beams == 1 and record.settings.samples == 1


def prose(record: Record, end: IndexedCandidate, selected: int | None = None) -> str:
    """The HTML of the text that ends in `end`, with a clickable span per token. `selected` is a key to outline.

    The tokens of one character share a span, which is tinted by their joint probability and has their number in
    ``data-tokens``. Where a fork banned a token that was likelier than the one written, that token is struck out.
    """
    vocabulary = record.vocabulary
    forced = record.steering.force
    node_index = node_index_of(record)
    bans = {candidate.parent: candidate for candidate in node_index.banned_by_forks}
    parts = []
    for group in _characters(node_index, end):
        first, last = group[0], group[-1]
        data = b""
        log_prob = 0.0
        is_selected = False
        for candidate in group:
            data += vocabulary.piece(candidate.token)
            log_prob += candidate.log_prob
            is_selected = is_selected or candidate.key == selected
            ban = bans.get(candidate.parent)
            if ban and ban.log_prob > candidate.log_prob and candidate.depth > len(forced):
                banned = readable(b"".join(map(vocabulary.piece, node_index.character(ban))))
                parts.append(f'<del data-tip="banned by you">{_shown(banned)}</del>')
        if first.depth == 1 and vocabulary.trims:
            data = data.removeprefix(b" ")
        classes = []
        if last.token in vocabulary.special:
            classes.append("bv-special")
        if record.steering.is_chosen(first.depth - 1) and forced[first.depth - 1] == first.token:
            classes.append("bv-forced")
        if is_selected:
            classes.append("bv-on")
        attributes = f' class="{" ".join(classes)}"' if classes else ""
        if len(group) > 1:
            attributes += f' data-tokens="{len(group)}"'
        attributes += tint(log_prob)
        parts.append(f'<span data-do="node:{last.key}"{attributes}>{_shown(readable(data))}</span>')
    return "".join(parts)


def _characters(node_index: NodeIndex, end: IndexedCandidate) -> list[list[IndexedCandidate]]:
    """Split the path to `end` into groups of candidates that hold whole characters."""
    path = list(end.path_to_root())[::-1]
    groups = []
    while path:
        length = len(node_index.character(path[-1]))
        groups.append(path[-length:])
        del path[-length:]
    return groups[::-1]


def tint(log_prob: float) -> str:
    """The HTML style attribute for a log-probability. A likely token gets none, so ordinary text stays plain."""
    shade = round(_SHADES * (1 - math.exp(min(log_prob, 0.0))) ** 3) / _SHADES
    return f' style="background-color:{style.rgba(style.ORANGE, round(0.34 * shade, 2))}"' if shade else ""


def _shown(text: str) -> str:
    """Escape a token's text. A line break is kept and gets a "↵" to click on; other invisible characters are named."""
    return '<span class="bv-break">↵</span>\n'.join(escape(visible_mid_text(line)) for line in text.split("\n"))
