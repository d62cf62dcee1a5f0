"""The pieces of HTML that the widget shows around the tree."""

from html import escape

from beamviz.record.record import Record
from beamviz.render.hover import candidate_facts, later_remarks
from beamviz.render.image import describe
from beamviz.render.listing import tokens_html
from beamviz.render.node_index import IndexedCandidate, node_index_of
from beamviz.text.html import text_html
from beamviz.text.words import quote, visible

_SELECTED_TOKENS = 12


def block(kind: str, text: str) -> str:
    """A sentence in a box of a given CSS class, or nothing if it is empty."""
    return f'<div class="{kind}">{text_html(text, "bv-words")}</div>' if text else ""


def model(record: Record) -> str:
    """The model's short name. Its full name, dtype and device show on hover."""
    run = record.execution
    name = text_html(visible(run.model.rstrip("/").rpartition("/")[2]), "bv-words")
    return f'<b title="{escape(run.model)}, {escape(run.dtype)} on {escape(run.device)}">{name}</b>'


def execution(record: Record) -> str:
    """Where the model runs, which execution path it takes, and why."""
    run = record.execution
    path = f"{run.path.replace('_', '-')} path"
    return block("bv-facts", visible(f"{run.model}, {run.dtype} on {run.device}, by the {path}: {run.reason}"))


def caption(record: Record, position: int) -> str:
    """The caption of the static preview: the prompt, the settings, and the best text after step `position`."""
    prompt, terms = describe(record)
    best = quote(record.vocabulary.text(record.tree.tokens(record.leader(position))), 200)
    state = "Result" if record.stop_reason(position) else f"Best beam after step {position}"
    return f"Prompt: {prompt}. {terms}." + (f" {state}: {best}" if position else "")


def selection(record: Record, candidate: IndexedCandidate, can_fork: bool) -> str:
    """The panel for the selected node: its text, its fate and, if `can_fork`, the buttons that need a model."""
    close = '<button data-do="deselect" class="bv-close" aria-label="Let go of this node" data-tip="Esc">×</button>'
    parts = [f'<div class="bv-heading">Selected{close}</div>']
    if candidate.parent is None:
        return f'<div class="bv-selected">{parts[0]}the prompt</div>'
    facts = candidate_facts(record, candidate)
    remarks = later_remarks(record, node_index_of(record), candidate, record.position)
    fate = "; ".join(filter(None, [facts.rule_effect, facts.fate, facts.ending, *remarks]))
    text = tokens_html(record, candidate.tokens(), max(0, candidate.depth - _SELECTED_TOKENS))
    parts.append(f'<div>{text}</div><div class="bv-facts">{escape(fate)}</div>')
    if can_fork:
        parts.append('<button data-do="continue">Continue from this node</button>')
        parts.append('<button data-do="ban" data-tip="Fork from just before this node">Ban this token</button>')
    if can_fork and record.prompt.is_all_text:
        parts.append('<button data-do="words" data-tip="Leave out each word of the prompt">Which words?</button>')
    return f'<div class="bv-selected">{"".join(parts)}</div>'
