"""Draws a search as an SVG, PDF or PNG file, for `to_image`. PDF and PNG are converted from the SVG."""

import math
import operator
import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import replace

from beamviz.answers.comparison import ComparisonSummary
from beamviz.answers.explanation import Explanation
from beamviz.record.record import Record
from beamviz.render.answers import answer_lines, every_answer
from beamviz.render.layout import layout
from beamviz.render.prose import writes_one_text
from beamviz.render.scene import View
from beamviz.render.sentences.steps import steering_words
from beamviz.render.svg import scene_svg
from beamviz.text.code import brief
from beamviz.text.words import count, quote, visible

SUFFIXES = (".svg", ".pdf", ".png")
_ROWS = 45
_WIDEST_PX = 1400  # a search whose tokens take more than this is drawn as phrases
_PNG_SCALE = 3
_MOST_PIXELS = 120e6


def image(
    record: Record, view: View, suffix: str, steps: Sequence[int] | None, chart: bool, font_size: float, words: str = ""
) -> bytes:
    """Draw a search with all of its results and answers, and return the bytes of the image file.

    Parameters
    ----------
    suffix
        The file format: one of `SUFFIXES`, in any case.
    steps
        The first and the last step to draw, or None for all of them.
    chart
        Whether to draw the score chart under the tree.
    words
        One more paragraph for the caption. It replaces the explanation of the view's wanted text.
    """
    if (suffix := suffix.lower()) not in SUFFIXES:
        raise ValueError(f"A picture's name must end in .svg, .pdf or .png, not in {quote(suffix)}.")
    if not (isinstance(font_size, int | float) and 4 <= font_size <= 72):
        raise ValueError(f"font_size must be a number from 4 to 72, not {font_size!r}.")
    view = replace(view, rows=_ROWS, texts=None, width=_WIDEST_PX)
    columns = None
    if steps is not None:
        first, last = _read_steps(record, view, steps)
        view = replace(view, overview=False)
        columns = range(first if first > 1 else 0, last + 1)  # column 0, the prompt, comes with step 1
        if record.shape.by_depth:
            view = replace(view, position=last)
    if view.rival is None and view.wanted is None and writes_one_text(record):
        chart = False  # the chart shows the distance from the best text, which is always zero here

    scene, caption = layout(record, view), _caption(record, view, words)
    footer = _other_answers(record, view, words)
    svg, width, height = scene_svg(scene, caption, columns, chart, font_size, footer)
    if suffix == ".svg":
        return svg.encode()
    if suffix == ".png" and width * height > _MOST_PIXELS:
        raise ValueError(f"A PNG of this search would be {width:,.0f} by {height:,.0f} pixels; pick steps, or use SVG.")
    import vl_convert  # a large library, which few programs need

    from beamviz.render import fonts

    if missing := fonts.characters_without_font(svg):
        examples = ", ".join(unicodedata.name(char, f"U+{ord(char):04X}").lower() for char in missing[:2])
        notice = (
            f"No installed font has {count(len(missing), 'character')} of this picture, such as {examples}. "
            f"Each is drawn as {fonts.MISSING_MARK}. Install a font for that script, such as Noto, or save as SVG."
        )
        warnings.warn(notice, stacklevel=3)
        # The picture says so too, for its other readers and for the widget, which shows no warnings.
        svg, width, height = scene_svg(scene, caption, columns, chart, font_size, [*footer, [notice]])
    svg = fonts.convertible(svg, missing, for_pdf=suffix == ".pdf")
    if suffix == ".pdf":
        return vl_convert.svg_to_pdf(svg)
    return vl_convert.svg_to_png(svg, scale=min(_PNG_SCALE, math.sqrt(_MOST_PIXELS / (width * height))))


def describe(record: Record) -> tuple[str, str]:
    """Return two lines for a caption: the quoted prompt, and the model with the settings that were chosen."""
    names = dict.fromkeys(["num_beams", *record.settings.chosen()])
    terms = [f"{name}={brief(record.settings.value(name))}" for name in names]
    terms += [f"{kind} {text}" for kind, text in steering_words(record)]
    return quote(record.prompt.own_words, 300), visible(f"{record.execution.model}; {', '.join(terms)}")


def _caption(record: Record, view: View, words: str) -> list[str]:
    """The paragraphs above the tree: the prompt, the model and its settings, and any answer that is drawn."""
    prompt, setup = describe(record)
    if view.rival is None:
        paragraphs = [prompt, setup]
    else:
        other_prompt, other_setup = describe(view.rival.record)
        if other_prompt != prompt:
            prompt = f"A: {prompt}; B: {other_prompt}"
        paragraphs = [prompt, f"A: {setup}", f"B: {other_setup}"]
    if answer := words or visible(str(view.wanted or "")):
        paragraphs.append(answer)
    if view.odds is not None:
        paragraphs += answer_lines(view.odds)
    return paragraphs


def _other_answers(record: Record, view: View, words: str) -> list[list[str]]:
    """The paragraphs of each answer that the caption lacks. A view that hides the wanted text hides all such texts."""
    sides = [("", record)] if view.rival is None else [("A: ", record), ("B: ", view.rival.record)]
    hides_wanted = view.wanted is None and view.rival is None
    blocks = []
    for prefix, side in sides:
        for answer in every_answer(side):
            is_in_caption = answer is view.wanted or answer is view.odds
            if isinstance(answer, ComparisonSummary):
                is_in_caption = answer.text == words
            if not is_in_caption and not (hides_wanted and isinstance(answer, Explanation)):
                first, *rest = answer_lines(answer)
                blocks.append([prefix + first, *rest])
    return blocks


def _read_steps(record: Record, view: View, steps: Sequence[int]) -> tuple[int, int]:
    """Check the user's `steps` argument, and return the first and the last step to draw."""
    records = [record] if view.rival is None else [record, view.rival.record]
    deepest = max((step.depth for each in records for step in each.steps), default=0)
    try:
        first, last = map(operator.index, (steps[0], steps[-1]) if isinstance(steps, range) else steps)
    except (TypeError, ValueError, IndexError):
        raise ValueError(f"steps takes the first and the last step to draw, such as (3, 8), not {steps!r}.") from None
    if not 0 <= first <= last <= deepest:
        raise ValueError(f"Cannot draw steps {first} to {last}: steps 1 to {deepest} are on record.")
    return first, last
