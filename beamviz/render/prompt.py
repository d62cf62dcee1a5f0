"""Shows the exact tokens of a prompt as HTML, tinted by how much each surprised the model or by an attribution."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from html import escape
from typing import NamedTuple

from beamviz.answers.attribution import Attribution
from beamviz.record.record import Record
from beamviz.render import style
from beamviz.render.prompt_places import attribution_parts, squeezed
from beamviz.render.prompt_tokens import PromptPiece
from beamviz.text.numbers import probability
from beamviz.text.words import count, quote, visible_mid_text

#: The click target of the place that the view should scroll to.
ANCHOR = "anchor"

# Most words of a prompt are far less likely than those of an output, so each shade is a factor of ten.
_SHADES = 5
_STRONGEST = 0.55  # opacity
_SMALLEST_SCALE = 0.5  # of an attribution's colours, so that small effects stay pale
_KINDS = {"template": "written by the chat template", "special": "a special token", "padding": "padding"}
_MOST_LISTED = 8  # tokens of a piece, in its tooltip


class Tint(NamedTuple):
    """A piece's background, and what its tooltip says of it. `strength` is from -1, for blue, to 1, for orange."""

    strength: float = 0.0
    meaning: str = ""


def surprise_tints(pieces: Sequence[PromptPiece], log_probs: Sequence[float | None]) -> list[Tint]:
    """Tint each piece by the joint probability of its tokens, as `Search.score_prompt` gives them."""
    tints = []
    for piece in pieces:
        values = [log_probs[position] for position in piece.positions]
        total = sum(value for value in values if value is not None)
        if None in values:
            tints.append(Tint())
        elif math.isnan(total):
            tints.append(Tint(meaning="the model's score is NaN"))
        else:
            joint = "joint probability" if len(values) > 1 else "probability"
            tints.append(Tint(_surprise(total), f"{joint} {probability(total)}"))
    return tints


def attribution_tints(record: Record, pieces: Sequence[PromptPiece], attribution: Attribution) -> list[Tint] | None:
    """Tint each piece by the effect of the part that it is in. Return None if the tokens spell another text."""
    texts = ["" if piece.is_masked else squeezed(piece.text) * piece.copies for piece in pieces]
    part_at = attribution_parts(attribution, record.prompt.messages, "".join(texts))
    if part_at is None:
        return None
    scale = max(_SMALLEST_SCALE, *(abs(effect or 0) for effect in attribution.effects))
    tints = []
    offset = 0
    for text in texts:
        parts = {part_at[each] for each in range(offset, offset + len(text)) if each in part_at}
        effects = {part: effect for part in sorted(parts) if (effect := attribution.effects[part]) is not None}
        lines = [f"effect of {quote(attribution.pieces[part].strip(), 40)}: {effects[part]:+.2f}" for part in effects]
        largest = max(effects.values(), key=abs, default=0.0)  # a token can hold several parts
        tints.append(Tint(largest / scale, "\n".join(lines)))
        offset += len(text)
    return tints


def pieces_html(
    record: Record,
    pieces: Sequence[PromptPiece],
    tints: Sequence[Tint] | None,
    marked: Collection[int],
    anchor: int | None,
) -> str:
    """Write a span for each piece. The `marked` positions are outlined, and `ANCHOR` goes before position `anchor`."""
    parts = []
    for piece, tint in zip(pieces, tints or [Tint()] * len(pieces), strict=True):
        if anchor is not None and anchor in piece.positions:
            parts.append(f'<span data-do="{ANCHOR}"></span>')
        classes = f"bv-in-{piece.kind}"
        if piece.is_masked:
            classes += " bv-masked"
        if any(position in marked for position in piece.positions):
            classes += " bv-found"
        shown = "<small>↵</small>\n".join(escape(visible_mid_text(line)) for line in piece.text.split("\n")) or "∅"
        if piece.copies > 1:
            shown += f" ×{piece.copies:,}"
        tip = escape(_tooltip(record, piece, tint))
        parts.append(f'<span class="{classes}"{_background(tint.strength)} data-tip="{tip}">{shown}</span>')
    return f'<div class="bv-tokens tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def token_counts(pieces: Sequence[PromptPiece]) -> str:
    """Say how many tokens there are, and how many of them are special, padding or masked."""
    kinds: Counter[str] = Counter(piece.kind for piece in pieces for _ in piece.positions)
    others = []
    if kinds["special"]:
        others.append(count(kinds["special"], "special token"))
    if kinds["padding"]:
        others.append(f"{kinds['padding']:,} of padding")
    including = f", including {' and '.join(others)}" if others else ""
    words = f"The model was given {count(kinds.total(), 'token')}{including}."
    if masked := sum(len(piece.positions) for piece in pieces if piece.is_masked):
        words += f" The attention mask hides {masked:,}."
    return words


def marks_legend(pieces: Sequence[PromptPiece]) -> str:
    """Explain the marks that some of the pieces have."""
    kinds = {piece.kind for piece in pieces}
    entries = [f'<b class="bv-in-{kind}">{kind}</b>' for kind in _KINDS if kind in kinds]
    if any(piece.is_masked for piece in pieces):
        entries.append('<b class="bv-masked">masked</b>')
    return "".join(entries)


def surprise_legend() -> str:
    """Explain the tints of `surprise_tints`."""
    shades = (
        f"<b{_background(shade / _SHADES)}>{probability(-shade * math.log(10))}</b>" for shade in range(1, _SHADES + 1)
    )
    return f"<span>probability {''.join(shades)}</span>"


def attribution_legend() -> str:
    """Explain the tints of `attribution_tints`."""
    return f"<span><b{_background(0.7)}>speaks for the text</b><b{_background(-0.7)}>against it</b></span>"


def _surprise(log_prob: float) -> float:
    return round(min(_SHADES, -log_prob / math.log(10))) / _SHADES


def _background(strength: float) -> str:
    opacity = round(_STRONGEST * abs(strength), 2)
    colour = style.ORANGE if strength > 0 else style.BLUE
    return f' style="background-color:{style.rgba(colour, opacity)}"' if opacity else ""


def _tooltip(record: Record, piece: PromptPiece, tint: Tint) -> str:
    first, last = piece.positions[0], piece.positions[-1]
    lines = [quote(piece.text)]
    if first == last:
        lines.append(f"position {first}, id {piece.tokens[0]}")
    elif piece.copies > 1:
        lines.append(f"positions {first} to {last}, each with id {piece.tokens[0]}")
    else:
        listed = [f"{quote(record.vocabulary.name(token))} (id {token})" for token in piece.tokens[:_MOST_LISTED]]
        more = " and more" if len(piece.tokens) > _MOST_LISTED else ""
        lines.append(f"positions {first} to {last}: {', '.join(listed)}{more}")
    lines += [_KINDS.get(piece.kind, ""), "hidden by the attention mask" if piece.is_masked else "", tint.meaning]
    return "\n".join(filter(None, lines))
