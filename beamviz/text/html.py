"""Put a user's or a model's text into HTML, where it stays text."""

from html import escape

from beamviz.text.words import visible


def literal(text: str) -> str:
    """Escape a user's or a model's text for HTML, and keep MathJax from reading it as a formula."""
    return f'<span class="tex2jax_ignore mathjax_ignore" style="white-space: pre-wrap">{escape(text)}</span>'


def tinted(text: str, strength: float | None, tip: str) -> str:
    """Write text as HTML on a coloured background, with the tooltip `tip`.

    The colour is orange for a `strength` from 0 to 1, and blue for one from 0 to -1. With None there is no colour.
    """
    # The dot keeps `visible` from marking the spaces at the start of a line, and is then removed.
    shown = literal("\n".join(visible("." + line)[1:] for line in text.split("\n")))
    if strength is None:
        return shown
    rgb = "222,96,12" if strength > 0 else "52,125,230"
    colour = f"{rgb},{0.6 * min(1, abs(strength)):.2f}"
    return f'<span title="{escape(tip)}" style="background: rgba({colour}); border-radius: 2px">{shown}</span>'
