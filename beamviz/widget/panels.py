"""The widget's text: what is said above, beside and under the tree."""

import math
from html import escape

from beamviz.analysis.narrate import count, percent, steering_words, step_sentence
from beamviz.api import Comparison
from beamviz.figures.hover import explain_cell
from beamviz.figures.layout import Layout
from beamviz.figures.listing import hypothesis_list, text_html, tokens_html
from beamviz.figures.text import shared_start
from beamviz.record.entries import RULED_OUT
from beamviz.record.record import Record
from beamviz.record.settings import brief
from beamviz.record.step import NextToken
from beamviz.record.vocabulary import clip, quote, visible

_FORKS: dict[str | None, str] = {"ban": "banned by you", "force": "another is forced"}
FOLD_FROM = 12  # tokens; a shorter trunk is easier to read in place


def block(kind: str, text: str) -> str:
    """A sentence in a box of a given CSS class, or nothing if it is empty."""
    return f'<div class="{kind}">{text_html(text, "bv-words")}</div>' if text else ""


def header(record: Record) -> str:
    """The model, where it runs and by which path, and the notices."""
    run = record.execution
    facts = escape(f"{run.device} · {run.dtype} · {run.path.replace('_', '-')} path")
    name = text_html(visible(run.model), "bv-words")
    line = f'<b>{name}</b> <span class="bv-facts" title="{escape(run.reason)}">{facts}</span>'
    if steered := "; ".join(f"{kind} {text}" for kind, text in steering_words(record)):
        line += " " + text_html(f"In this branch: {steered}", "bv-steering")
    return line + "".join(block("bv-notice", notice) for notice in record.notices)


def caption(record: Record) -> str:
    """What a still picture shows: the prompt, the settings, and the best text so far."""
    names = dict.fromkeys(["num_beams", *record.settings.chosen()])
    terms = [f"{name}={brief(record.settings.value(name))}" for name in names]
    terms += [f"{kind} {text}" for kind, text in steering_words(record)]
    best = quote(record.vocabulary.text(record.tree.tokens(record.leader(record.position))), 200)
    state = "Result" if record.stop_reason(record.position) else f"Best beam after step {record.position}"
    given = f"{visible(record.execution.model)} on {quote(record.prompt.own_words, 200)}; {', '.join(terms)}."
    return f"{given} {state}: {best}" if record.position else given


def sentence(record: Record) -> str:
    """What the step at the cursor did."""
    return block("bv-sentence", step_sentence(record, record.position))


def texts(record: Record, fold: bool) -> tuple[str, str, bool]:
    """The folded trunk, the lists of beams and results, and whether there is a trunk long enough to fold."""
    beams, results = record.beams(record.position), record.results(record.position)
    done = record.stop_reason(record.position) is not None
    leading = results if done and results else beams
    shared = shared_start(record, [entry.tokens for entry in leading])
    trunk = leading[0].tokens[:shared] if len(leading) > 1 else ()
    foldable = len(trunk) >= FOLD_FROM
    skip = len(trunk) * (fold and foldable)
    folded = ""
    if skip:
        who = "results" if leading is results else "live beams"
        caption = f'<span class="bv-facts">All {who} share {count(skip, "token")}:</span>'
        folded = f'<div class="bv-trunk">{caption} {tokens_html(record, trunk)}</div>'
    live = _heading("Still live at the stop" if done else "Live beams") + hypothesis_list(
        record, beams, skip * (leading is beams)
    )
    if not record.position:
        live = _heading("Live beams") + '<p class="bv-facts">Press Step, or click the figure and use ← → and space.</p>'
    finished = _heading("Results" if done else "Finished texts") + hypothesis_list(record, results)
    return folded, finished + live * bool(beams) if done else live + finished, foldable


def comparison_texts(records: tuple[Record, Record], comparison: Comparison) -> str:
    """Both searches' results."""
    lists = zip("AB", records, comparison.results, strict=True)
    return "".join(_heading(f"Results of {side}") + hypothesis_list(record, found) for side, record, found in lists)


def selection(record: Record, key: int, following: list[NextToken] | None) -> str:
    """A selected node: its text, its arithmetic, and what could come next."""
    tokens = record.tree.tokens(key)
    layout = Layout(record, record.position)
    cell = layout.column(len(tokens)).find(key) if 0 < len(tokens) <= layout.depth else None
    lines = [tokens_html(record, tokens, max(0, len(tokens) - 24)) if tokens else "the prompt"]
    lines += [text_html(line, "bv-words") for line in (explain_cell(record, cell) if cell else [])]
    return f'<div class="bv-selected">{_heading("Selected")}{"<br>".join(lines)}{_distribution(following)}</div>'


def _distribution(following: list[NextToken] | None) -> str:
    if not following:
        return ""
    rows = ['<tr class="bv-facts"><td>next</td><td>model</td><td>after rules</td></tr>']
    for entry in following:
        banned = entry.after <= RULED_OUT / 2
        name = text_html(clip(visible(entry.text), 11), "bv-text bv-struck" if banned else "bv-text")
        after = text_html(_FORKS.get(entry.rule, entry.rule or ""), "bv-facts") if banned else _bar(entry.after)
        rows.append(
            f'<tr title="{escape(entry.rule or "")}"><td>{name}</td><td>{_bar(entry.before)}</td><td>{after}</td></tr>'
        )
    return f'<table class="bv-table">{"".join(rows)}</table>'


def _bar(log_prob: float) -> str:
    width = 28 * math.exp(min(log_prob, 0))
    return f'<nobr><span class="bv-bar" style="width:{width:.1f}px"></span>{escape(percent(log_prob))}</nobr>'


def _heading(text: str) -> str:
    return f'<div class="bv-heading">{text}</div>'
