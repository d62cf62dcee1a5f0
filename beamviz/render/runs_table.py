"""Captured runs as a table, for a terminal and for a notebook."""

from collections.abc import Sequence

from beamviz.answers.line import Line
from beamviz.text.html import table, text_html
from beamviz.text.words import visible

NOTHING = (
    "No call was captured. It must be made inside the block, and through model.generate, a pipeline or the openai "
    "client."
)
_MOST = 50  # how many runs are listed


def as_text(lines: Sequence[Line], notices: Sequence[str]) -> str:
    """A line per run, and one more for each note. The `notices` about the whole capture come last."""
    if not lines:
        return "\n".join(notices) or NOTHING
    prompts = ["prompt", *(line.shown_prompt(50) for line in lines[:_MOST])]
    width = max(map(len, prompts))
    rows = [f"run  {prompts[0]:<{width}}  output"]
    for number, (prompt, line) in enumerate(zip(prompts[1:], lines, strict=False)):
        rows.append(f"{number:>3}  {prompt:<{width}}  {line.shown_output(60)}".rstrip())
        if line.note:
            rows.append(f"     {visible(line.note)}")
    return "\n".join(filter(None, [*rows, _rest(lines), *notices]))


def as_html(lines: Sequence[Line], notices: Sequence[str]) -> str:
    """Show the runs as an HTML table, with the `notices` under it."""
    paragraphs = "".join(f"<p>{text_html(notice, 'bv-words')}</p>" for notice in notices)
    if not lines:
        return paragraphs or f"<p>{NOTHING}</p>"
    columns = 4 if any(line.note for line in lines) else 3
    rows = [
        [str(number), line.shown_prompt(160), line.shown_output(240), line.note][:columns]
        for number, line in enumerate(lines[:_MOST])
    ]
    return table(["run", "prompt", "output", "note"][:columns], rows) + _rest(lines) + paragraphs


def _rest(lines: Sequence[Line]) -> str:
    return f"… and {len(lines) - _MOST:,} more, which to_dataframe() lists." if len(lines) > _MOST else ""
