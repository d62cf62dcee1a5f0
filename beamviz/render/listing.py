"""The list of results and the table of settings as HTML, for both the widget and the offline page."""

import difflib
from collections.abc import Sequence
from html import escape

from beamviz.record.characters import Group, character_start, group_tokens
from beamviz.record.entries import End, final_score
from beamviz.record.record import Record
from beamviz.render.node_index import IndexedCandidate, node_index_of
from beamviz.render.sentences.steps import END_WORDS, LEAST_READABLE, arithmetic, steering_words
from beamviz.render.style import group_name
from beamviz.render.terminal import shared_start
from beamviz.render.visible_nodes import ranked_keys
from beamviz.text.code import brief
from beamviz.text.html import text_html
from beamviz.text.numbers import probability, written_scores
from beamviz.text.words import visible, visible_mid_text

_MOST = 512  # results that are listed
_LONG = 14  # a shared prefix of this many tokens is replaced by "…"
_CONTEXT = 4  # except for this many tokens at its end
_ORIGINS = {
    "caller": "set by you",
    "server": "the server's default",
    "model": "inherited from the model",
    "generation_config": "from your generation_config",
    "pipeline": "from the pipeline",
    "default": "generate's default",
    "beamviz": "beamviz's default",
}


def tokens_html(record: Record, tokens: Sequence[int], skip: int = 0) -> str:
    """Generated tokens as running text, including special tokens. The first `skip` are replaced by "…"."""
    skip = character_start(record.vocabulary, tokens, skip)
    text = record.vocabulary.spell(tokens[skip:], start=not skip)
    return text_html(visible(f"…{text}" if skip else text) or "∅")


def text_list(record: Record, position: int, heading: str = "") -> str:
    """List the results or, while the search is running, the texts finished so far. Clicking one selects it."""
    done = record.stop_reason(position) is not None
    keys, _ = ranked_keys(record, position)
    heading = heading or ("" if done else "Finished so far")
    if not keys:
        return f'<p class="bv-facts">{heading if done else ""} No text has finished{"" if done else " yet"}.</p>'
    node_index = node_index_of(record)
    candidates = [node_index.by_key[key] for key in keys[:_MOST]]
    texts = [candidate.tokens() for candidate in candidates]
    skip = _tokens_to_skip(record, texts)
    title, figures = _figures(record, candidates)
    rows = [f'<li class="bv-columns"><i></i><span>{heading}</span><em>{title[0]}</em><em>{title[1]}</em></li>']
    best_rank_by_text: dict[str, int] = {}
    for rank, (candidate, tokens) in enumerate(zip(candidates, texts, strict=True), 1):
        best_rank = best_rank_by_text.setdefault(record.vocabulary.spell(tokens).casefold(), rank)
        if best_rank == rank:
            words = tokens_html(record, tokens, max(skip, len(tokens) - 2 * _LONG))
        else:
            words = _difference_html(record, tokens, texts[best_rank - 1], best_rank)
        rows.append(_result(record, candidate, rank, words, figures[rank - 1], done))
    more = f'<p class="bv-facts">The tree has {len(keys) - _MOST:,} more.</p>' if len(keys) > _MOST else ""
    return f'<ol class="bv-list">{"".join(rows)}</ol>{more}'


def _figures(record: Record, texts: list[IndexedCandidate]) -> tuple[tuple[str, str], list[tuple[str, str]]]:
    """The headings of the two columns of figures, and those of each text. Long texts get a probability per token."""
    is_long = max(text.score for text in texts) < LEAST_READABLE
    chances = [probability(text.score / text.depth if is_long else text.score) for text in texts]
    scores = [final_score(text.score, text.depth, record.settings.length_penalty) for text in texts]
    written = written_scores(scores, 2)
    last = [str(text.count or written[score]) for text, score in zip(texts, scores, strict=True)]
    headings = ("per token" if is_long else "probability", "samples" if record.shape.samples else "score")
    return headings, list(zip(chances, last, strict=True))


def both_results(a: Record, b: Record) -> str:
    """The results of the two sides of a comparison."""
    return "".join(text_list(side, len(side.steps), f"Results of {name}") for name, side in (("A", a), ("B", b)))


def _result(
    record: Record, candidate: IndexedCandidate, rank: int, words: str, figures: tuple[str, str], done: bool
) -> str:
    """One row of the list. `words` is the HTML of the result's text."""
    penalty = record.settings.length_penalty
    ending = END_WORDS.get(End(candidate.end), "")
    facts = []
    if record.settings.num_beam_groups > 1:
        facts.append(f"group {group_name(candidate.group)}")
    if candidate.end == End.LENGTH:
        words += " ✂"
    elif candidate.end not in (End.EOS, End.NONE):
        facts.append(ending)
    if facts:
        words += f' <span class="bv-facts">{" · ".join(facts)}</span>'
    sums = arithmetic(candidate.score, candidate.depth, penalty)
    tip = f"sum of log-probabilities / length^length_penalty&#10;{sums}&#10;{ending}"
    winner = ' class="bv-winner"' if rank == 1 and done else ""
    return (
        f'<li{winner} tabindex="0" data-do="text:{candidate.key}" data-tip="{tip}"><i>{rank}</i>'
        f"<span>{words}</span><em>{figures[0]}</em><em>{figures[1]}</em></li>"
    )


def _tokens_to_skip(record: Record, texts: list[tuple[int, ...]]) -> int:
    """How many tokens to leave out at the start of every text, because all of them share a long prefix."""
    shared = shared_start(record, texts) if len(texts) > 1 else 0
    return shared - _CONTEXT if shared >= _LONG else 0


def _difference_html(record: Record, tokens: tuple[int, ...], better: tuple[int, ...], better_rank: int) -> str:
    """Show a text that differs from a better one only in case or tokenization, and mark the tokens that differ."""
    spell = record.vocabulary.spell
    start = shared_start(record, [tokens, better])
    skip = character_start(record.vocabulary, tokens, start - _CONTEXT) if start >= _LONG else 0
    parts = ["…"] if skip else []
    parts.append(escape(visible(spell(tokens[skip:start], start=not skip))))

    groups, better_groups = (group_tokens(record.vocabulary, text[start:]) for text in (tokens, better))
    rest: list[Group] = []  # what both texts end with
    while groups and better_groups and groups[-1] == better_groups[-1]:
        better_groups.pop()
        rest.append(groups.pop())
    rest.reverse()
    for kind, first, last, _, _ in difflib.SequenceMatcher(None, groups, better_groups).get_opcodes():
        for group in groups[first:last]:
            piece = escape(visible_mid_text(spell(group, start=False)))
            parts.append(piece if kind == "equal" else f"<mark>{piece}</mark>")

    parts += [escape(visible_mid_text(spell(group, start=False))) for group in rest[:_LONG]]
    if len(rest) > _LONG:
        parts.append("…")
    how = "tokens" if spell(tokens) == spell(better) else "case"
    return f'<span class="bv-text">{"".join(parts)}</span> <span class="bv-facts">#{better_rank} but for {how}</span>'


def settings_table(record: Record) -> str:
    """A table of what the branch forces and bans, followed by every effective setting and where it came from."""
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
