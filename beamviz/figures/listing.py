"""Texts and settings as HTML, for the widget's panels and the exported page alike."""

from collections.abc import Sequence
from html import escape

from beamviz.analysis.narrate import END_WORDS, arithmetic, by_count, count, steering_words
from beamviz.figures.style import group_name
from beamviz.record.entries import End
from beamviz.record.record import Record
from beamviz.record.settings import brief
from beamviz.record.step import Hypothesis
from beamviz.record.vocabulary import visible

_OPEN = 16
_ORIGINS = {
    "caller": "set by you",
    "model": "inherited from the model",
    "generation_config": "from your generation_config",
    "pipeline": "from the pipeline",
    "default": "generate's default",
    "beamviz": "beamviz's default",
}


def text_html(text: str, kind: str = "bv-text") -> str:
    """A user's or a model's text, shown literally. MathJax, old and new, is told to keep out."""
    return f'<span class="{kind} tex2jax_ignore mathjax_ignore">{escape(text)}</span>'


def tokens_html(record: Record, tokens: Sequence[int], skip: int = 0) -> str:
    """Generated tokens as running text, special ones included, less the first `skip`."""
    return text_html("…" * bool(skip) + (visible(record.vocabulary.spell(tokens[skip:], start=not skip)) or "∅"))


def hypothesis_list(record: Record, hypotheses: Sequence[Hypothesis], skip: int = 0) -> str:
    """Beams or results, each with its arithmetic."""
    penalty, grouped = record.settings.length_penalty, record.settings.num_beam_groups > 1
    items = []
    for entry in by_count(record, hypotheses):
        facts = [f"group {group_name(entry.group)}"] if grouped else []
        if record.shape.samples:
            facts.append(count(entry.count, "sample"))
        if entry.finish_reason is None:
            facts.append(f"sum {entry.log_prob:.3f}")
        else:
            facts += [
                arithmetic(entry.log_prob, len(entry.tokens), penalty),
                END_WORDS[End[entry.finish_reason.upper()]],
            ]
        facts += ["≈ looks like a better beam"] * (entry.key in record.twins)
        items.append(
            f'<li>{tokens_html(record, entry.tokens, skip)} <span class="bv-facts">{" · ".join(facts)}</span></li>'
        )
    if not items:
        return '<p class="bv-facts">none</p>'
    listed = f'<ol class="bv-list">{"".join(items[:_OPEN])}</ol>'
    if rest := items[_OPEN:]:  # closed, so that the browser need not lay them out at every step
        more = f'<ol class="bv-list" start="{_OPEN + 1}">{"".join(rest)}</ol>'
        listed += f'<details><summary class="bv-facts">{len(rest)} more</summary>{more}</details>'
    return listed


def settings_table(record: Record) -> str:
    """Every effective setting with its origin, after whatever is forced or banned."""
    rows = (
        f"<tr><td>{text_html(name)}</td><td>{text_html(brief(s.value))}</td>"
        f'<td class="bv-facts">{escape(_ORIGINS.get(s.origin, s.origin))}</td></tr>'
        for name, s in record.settings.items()
    )
    steered = (
        f'<tr><td>{text_html(kind)}</td><td>{text_html(text)}</td><td class="bv-facts">by a fork</td></tr>'
        for kind, text in steering_words(record)
    )
    return f'<table class="bv-table">{"".join([*steered, *rows])}</table>'
