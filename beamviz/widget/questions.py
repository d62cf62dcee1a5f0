"""The Ask tab.

Every question applies the edits first, so that its answer is about the prompt and the settings in the fields.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any

import ipywidgets as w

from beamviz.answers.explanation import Explanation
from beamviz.answers.finding import Findings
from beamviz.answers.odds import Odds
from beamviz.record.record import Record
from beamviz.render.answers import answer_html, every_answer
from beamviz.render.sentences.branches import branch_names
from beamviz.search.reruns import can_rerun_from_start
from beamviz.text.code import as_keywords, brief
from beamviz.text.html import text_html
from beamviz.text.words import count, quote
from beamviz.widget import panels
from beamviz.widget.attributions import AttributionPanel, FlipPanel
from beamviz.widget.controls import (
    Part,
    Shared,
    Suggestion,
    SuggestionList,
    button,
    number_field,
    read_number,
    row,
    set_shown,
    styled,
    text_field,
)

_APPLY = "Apply this fix"
_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z“])(?![^“]*”)")  # but not inside a quoted text


class WhyNotForm(Part):
    """A field for the text that the user wanted, and the answer of `Search.why_not`."""

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        self._shown: Explanation | None = None
        self._encoder_decoder = self._view_model.record.prompt.encoder_decoder
        self.text = text_field("the text you wanted")
        options = [("as a beginning", False), ("as a whole output", True)]
        self.is_complete = w.Dropdown(options=options, value=self._encoder_decoder)
        self.max_width = number_field("up to", "16")
        self.answer = w.HTML()
        self._fixes = SuggestionList(self._run_action, "bv-report")
        ask = button(
            "Why not?", self._run_action, self._ask, "Follow this text through the search", button_style="primary"
        )
        self._clear = button("Clear", self._run_action, self._view_model.clear_answer, "Stop drawing the wanted text")
        find_fix = button(
            "Find a fix", self._run_action, self._find_fix, "Rerun with other settings, to see which return it"
        )
        find_width = row(button("Find the smallest width", self._run_action, self._find_width), self.max_width)
        controls = row(styled(self.text, "bv-line"), ask, self.is_complete, self._clear)
        self.widget = w.VBox([controls, self.answer, self._fixes.widget, row(find_fix, find_width)])

    def update(self) -> None:
        """Show the explanation of the wanted text that the tree draws, and a row for each of its fixes."""
        view_model = self._view_model
        encoder_decoder = view_model.record.prompt.encoder_decoder
        if encoder_decoder != self._encoder_decoder:  # the user picked a captured run of another kind of model
            self.is_complete.value = self._encoder_decoder = encoder_decoder
        wanted = view_model.view.wanted
        if wanted is not None and wanted is not self._shown:  # it may have been asked from code, or on another branch
            self.text.value = wanted.text
        self._shown = wanted
        set_shown(self._clear, wanted is not None)

        self.answer.value = "" if wanted is None else _answer_html(wanted)
        self._fixes.show(view_model.record, [] if wanted is None else self._suggestions(wanted))

    def _suggestions(self, wanted: Explanation) -> list[Suggestion]:
        """List what the answer advises: its fixes, the smallest width, or to start a fork again from step 0."""
        view_model, record = self._view_model, self._view_model.record
        suggestions: list[Suggestion] = []
        for fix in wanted.fixes:
            changes = [f"{name}={brief(value)}" for name, value in fix.settings.items()]
            changes += [f"allow {quote(record.vocabulary.spell(ban, start=False))}" for ban in fix.lifted_bans or ()]
            if fix.lifted_bans is not None or not record.steering.bans:  # otherwise the fix may need a ban lifted
                suggestions.append((", ".join(changes), {_APPLY: functools.partial(view_model.apply_fix, fix)}))
        wider = {"num_beams": wanted.width}
        is_listed = not record.fork_at and any(fix.settings == wider for fix in wanted.fixes)
        if wanted.width is not None and wanted.verdict != "found" and not is_listed:
            widen = functools.partial(view_model.run_with, record.fork_at, **wider)
            suggestions.append((as_keywords(wider), {_APPLY: widen}))
        if wanted.verdict != "found" and not can_rerun_from_start(record):
            sentence = f"This branch changed its rules after step {record.changed_at}, so no fix can be tried on it."
            suggestions.append((sentence, {"Rerun from step 0": view_model.run_with}))
        return suggestions if view_model.has_model else [(text, {}) for text, _ in suggestions]

    def _find_fix(self) -> None:
        self._ask(fix=True)

    def _find_width(self) -> None:
        self._ask(max_width=read_number(self.max_width, int), progress=self._progress)

    def _ask(self, **options: Any) -> None:
        if not self.text.value:
            raise ValueError("Type the text that you wanted first.")
        self._apply_edits()
        self._show_status("Trying other settings…" if "fix" in options else "Following the text through the search…")
        self._view_model.ask(self.text.value, complete=self.is_complete.value, **options)

    def _progress(self, widths: range) -> Iterator[int]:
        for width in widths:
            self._show_status(f"Rerunning with {width} of up to {widths.stop - 1} beams…")
            yield width


class OddsForm(Part):
    """A field for an outcome, and its odds beside those that were found on other branches."""

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        self.text = text_field("a text to look for, or choices as in yes|no")
        self.is_pattern = w.Checkbox(description="as a pattern", indent=False)
        self.answer = w.HTML()
        ask = button("Find the odds", self._run_action, self._ask, "Colour the tree by this outcome")
        self.samples = number_field("samples", "100")
        self.samples.placeholder = ""
        draw = button("Draw samples", self._run_action, self._draw_samples, "Switch to plain sampling, in a new branch")
        self.widget = w.VBox(
            [row(styled(self.text, "bv-line"), ask, self.is_pattern, row(self.samples, draw)), self.answer]
        )

    def update(self) -> None:
        """Show the odds by which the tree is coloured."""
        odds = self._view_model.view.odds
        if odds is None:
            self.answer.value = ""
            return
        branches = self._view_model.branches
        by_branch = {
            name: answer
            for name, branch in zip(branch_names([each.record for each in branches]), branches, strict=True)
            for answer in branch.answers
            if isinstance(answer, Odds) and answer.outcome == odds.outcome
        }
        html = odds.html()
        if len(by_branch) > 1:
            rows = "".join(answer.bar(name) for name, answer in by_branch.items())
            html += f"<table>{rows}</table>"
        self.answer.value = f'<div class="bv-report">{html}</div>'

    def _ask(self) -> None:
        text = self.text.value
        if not text.strip():
            raise ValueError("Type the text to look for first.")
        outcome: str | list[str] | re.Pattern[str] = text
        if self.is_pattern.value:
            try:
                outcome = re.compile(text)
            except re.error as error:
                raise ValueError(f"That is not a pattern: {error}.") from None
        elif "|" in text:
            outcome = text.split("|")
        self._apply_edits()
        record = self._view_model.record
        if not record.settings.is_plain_sampling or record.changed_at:
            raise ValueError("Odds need independent samples, drawn from step 0. Press “Draw samples” first.")
        self._show_status("Finding the odds, and sampling again where they turn…")
        self._view_model.find_odds(outcome)

    def _draw_samples(self) -> None:
        samples = read_number(self.samples, int)
        if samples is None:
            raise ValueError("Type the number of samples first.")
        self._apply_edits()
        self._view_model.draw_samples(int(samples))


class ForceForm(Part):
    """A field for a text to force, and the button that marks look-alike beams, with its answer for each branch."""

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        self.text = text_field("a continuation, with its leading space")
        self._look_alikes: dict[Record, str] = {}
        self._report = w.HTML()
        tooltip = "Continue the selected token or the best beam. At the end of a search, begin the output"
        force = button("Fork with this text", self._run_action, self._force, tooltip)
        tooltip = "Mark with ≈ the beams in nearly the same state as a better one"
        alike = button("Mark look-alike beams", self._run_action, self._mark_look_alikes, tooltip)
        self.widget = w.VBox([row(styled(self.text, "bv-line"), force, alike), self._report])

    def update(self) -> None:
        self._report.value = panels.block("bv-report", self._look_alikes.get(self._view_model.record, ""))

    def _force(self) -> None:
        if not self.text.value:
            raise ValueError("Type the text to continue with first.")
        self._apply_edits()
        self._view_model.force(self.text.value)
        self._view_model.chosen_tab = None
        self.text.value = ""

    def _mark_look_alikes(self) -> None:
        self._apply_edits()
        self._show_status("Hashing the beams' hidden states…")
        if not self._view_model.record.steps:
            self._view_model.search.run()
        self._look_alikes[self._view_model.record] = repr(self._view_model.search.look_alikes())


class AskTab(Part):
    """All the questions, each with its latest answer, and then the other answers that the branch has."""

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        flip, attribution = FlipPanel(shared), AttributionPanel(shared)
        why_not, odds, force = WhyNotForm(shared), OddsForm(shared), ForceForm(shared)
        self._parts = (flip, attribution, why_not, odds, force)
        self._others = w.HTML()
        children = [flip.widget, attribution.widget, why_not.widget, _heading("How often?"), odds.widget]
        self.widget = w.VBox([*children, _heading("What if?"), force.widget, self._others])

    def update(self) -> None:
        """Update each part. The other answers start open if there is no model, and so nothing to ask."""
        view_model = self._view_model
        for part in self._parts:
            part.update()
        on_show = (view_model.view.wanted, view_model.view.odds, view_model.attribution, *view_model.flip_attributions)
        answers = [
            answer
            for answer in every_answer(view_model.record)
            if not isinstance(answer, Findings) and all(answer is not shown for shown in on_show)
        ]
        blocks = "".join(f'<div class="bv-report">{answer_html(answer)}</div>' for answer in answers)
        state = "" if view_model.has_model else " open"
        summary = f"<summary>{count(len(answers), 'earlier answer')}</summary>"
        self._others.value = f'<details class="bv-saved"{state}>{summary}{blocks}</details>' if answers else ""


def _answer_html(wanted: Explanation) -> str:
    """Write the verdict in bold, and each sentence as a paragraph below it."""
    verdict = wanted.verdict.replace("_", " ").capitalize()
    sentences = " ".join(f"<div>{text_html(each, 'bv-words')}</div>" for each in _SENTENCE_END.split(wanted.sentence))
    return f'<div class="bv-answer"><b>{verdict}.</b> {sentences}</div>'


def _heading(words: str) -> w.HTML:
    return w.HTML(f'<div class="bv-heading">{words}</div>')
