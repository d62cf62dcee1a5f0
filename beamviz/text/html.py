"""Put a user's or a model's text into HTML, where it stays text."""

from collections.abc import Iterable, Sequence
from html import escape

from beamviz.text.words import visible_lines


def literal(text: str) -> str:
    """Escape a user's or a model's text for HTML, and keep MathJax from reading it as a formula."""
    return f'<span class="tex2jax_ignore mathjax_ignore" style="white-space: pre-wrap">{escape(text)}</span>'


def tinted(text: str, strength: float | None, tip: str) -> str:
    """Write text as HTML on a coloured background, with the tooltip `tip`.

    The colour is orange for a `strength` from 0 to 1, and blue for one from 0 to -1. With None there is no colour.
    """
    shown = literal(visible_lines(text))
    if strength is None:
        return shown
    rgb = "222,96,12" if strength > 0 else "52,125,230"
    colour = f"{rgb},{0.6 * min(1, abs(strength)):.2f}"
    return f'<span title="{escape(tip)}" style="background: rgba({colour}); border-radius: 2px">{shown}</span>'


def table(header: Sequence[str], rows: Iterable[Sequence[str]], kind: str = "") -> str:
    """Make a table of the CSS class `kind` from cells of plain text."""
    style = "text-align: left; vertical-align: top; max-width: 44em"
    lines = (
        "".join(f'<{tag} style="{style}">{literal(cell)}</{tag}>' for cell in cells)
        for tag, cells in [("th", header), *(("td", row) for row in rows)]
    )
    return f'<table class="{kind}"><tr>{"</tr><tr>".join(lines)}</tr></table>'


def text_html(text: str, kind: str = "bv-text") -> str:
    """Wrap a user's or a model's text in a span of CSS class `kind`, so that it is shown literally.

    The two other classes stop old and new versions of MathJax from typesetting dollar signs.
    """
    return f'<span class="{kind} tex2jax_ignore mathjax_ignore">{escape(text)}</span>'
