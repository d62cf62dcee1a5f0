"""What the Prompt view shows: the prompt's tokens, their scores, and the place of a finding or an attribution."""

import weakref
from collections.abc import Sequence

from beamviz.answers.attribution import Attribution
from beamviz.api import Finding, Search
from beamviz.record.record import Prompt, Record
from beamviz.render import prompt as drawing
from beamviz.render.prompt_media import media_html
from beamviz.render.prompt_tokens import PromptPiece, prompt_pieces
from beamviz.text.html import text_html
from beamviz.text.words import quote

_SCORE = '<button data-do="score">{}</button>'
_WITHOUT_HIGHLIGHT = '<button data-do="unmark">Show the surprise</button>'


class PromptView:
    """Keeps the scores of each prompt, and builds the view's HTML when what it shows has changed."""

    def __init__(self) -> None:
        self._log_probs: weakref.WeakKeyDictionary[Prompt, list[float | None]] = weakref.WeakKeyDictionary()
        self._problems: weakref.WeakKeyDictionary[Prompt, str] = weakref.WeakKeyDictionary()  # as HTML
        self._shown: tuple[object, ...] | None = None
        self._payload: dict[str, str] = {}

    def was_scored(self, prompt: Prompt) -> bool:
        """Whether `score` has been called for a prompt, with or without success."""
        return prompt in self._log_probs or prompt in self._problems

    def score(self, search: Search) -> None:
        """Score a search's prompt. If that fails or is stopped, the view says so, and shows the tokens untinted."""
        prompt = search.record.prompt
        self._problems[prompt] = f"Scoring did not finish. {_SCORE.format('Score the prompt')}"
        try:
            self._log_probs[prompt] = search.score_prompt()
        except ValueError as error:
            self._problems[prompt] = text_html(f"Surprise is not shown. {error}", "bv-words")
        else:
            del self._problems[prompt]

    def payload(
        self, record: Record, findings: Sequence[Finding], highlight: Finding | Attribution | None
    ) -> dict[str, str]:
        """The ``prose`` of a frame. Without a `highlight`, the places of all the `findings` are outlined."""
        prompt = record.prompt
        shown = (prompt, prompt in self._log_probs, self._problems.get(prompt), list(findings), highlight)
        if shown != self._shown:
            self._payload = self._build(record, findings, highlight)
            self._shown = shown
        return self._payload

    def _build(
        self, record: Record, findings: Sequence[Finding], highlight: Finding | Attribution | None
    ) -> dict[str, str]:
        prompt, pieces = record.prompt, prompt_pieces(record)
        lines = [drawing.token_counts(pieces)] if pieces else []
        legend = drawing.marks_legend(pieces)
        tints = anchor = None
        marked: set[int] = set()
        if isinstance(highlight, Attribution):
            tints = drawing.attribution_tints(record, pieces, highlight)
            lines.append(f"{text_html(repr(highlight), 'bv-words')} {_WITHOUT_HIGHLIGHT}")
            if tints is None:
                lines.append("The tokens do not spell the words as they were typed, so their effects cannot be placed.")
            else:
                legend += drawing.attribution_legend()
                anchor = _strongest(pieces, tints)
        else:
            if prompt in self._log_probs:
                tints = drawing.surprise_tints(pieces, self._log_probs[prompt])
                legend += drawing.surprise_legend()
            elif pieces:
                lines.append(self._problems.get(prompt, "Scoring the prompt…"))
            outlined = findings if highlight is None else [highlight]
            marked = {position for finding in outlined for position in finding.positions}
            legend += '<b class="bv-found">a finding</b>' if marked else ""
            anchor = None if highlight is None else min(marked, default=None)

        top = f'<span data-do="{drawing.ANCHOR}"></span>' if anchor is None else ""
        heading = "".join(f"<div>{line}</div>" for line in lines)
        parts = [top, f"<header>{heading}</header>", media_html(prompt)]
        if pieces:
            parts.append(drawing.pieces_html(record, pieces, tints, marked, anchor))
        elif prompt.is_all_text:
            parts.append(f'<p class="bv-facts">The tokens of this prompt are not known.</p>{text_html(prompt.text)}')
        if prompt.encoder_decoder:
            start = quote(record.vocabulary.spell(prompt.start), 400)
            parts.append(f"<footer>{text_html(f'The decoder starts with {start}.', 'bv-words')}</footer>")
        return {"html": f'<div class="bv-prompt">{"".join(parts)}</div>', "legend": legend}


def _strongest(pieces: Sequence[PromptPiece], tints: Sequence[drawing.Tint]) -> int:
    """The position of the first piece with the strongest tint."""
    index = max(range(len(pieces)), key=lambda index: abs(tints[index].strength))
    return pieces[index].positions[0]
