"""The answers to "Which words?": about the selected token, and about the pair of tokens that a comparison flips."""

import functools

import ipywidgets as w

from beamviz.answers.attribution import Attribution
from beamviz.api import Search
from beamviz.render.sentences.tokens import token_at
from beamviz.widget import panels
from beamviz.widget.controls import Part, RunAction, Shared, button, row, styled
from beamviz.widget.view_model import ViewModel


class AttributionPanel(Part):
    """The prompt, with each word tinted by how much it favours the selected token."""

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        self._shown: Attribution | None = None
        self.widget = w.VBox()

    def update(self) -> None:
        """Show the attribution until the selection changes."""
        view_model, found = self._view_model, self._view_model.attribution
        if found is not self._shown:
            rows = [] if found is None else [_answer(view_model, self._run_action, view_model.search, found)]
            self.widget.children = rows
            self._shown = found


class FlipPanel(Part):
    """In a comparison, a button that asks which words of each prompt decide the first token that differs."""

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        self._shown: tuple[object, int] | None = None
        self.widget = styled(w.VBox(), "bv-flip")

    def update(self) -> None:
        """Show the button or, once it has been pressed, the answer for each side."""
        view_model = self._view_model
        shown = (view_model.comparison, len(view_model.flip_attributions))
        if shown != self._shown:
            self.widget.children = self._rows()
            self._shown = shown

    def _rows(self) -> list[w.Widget]:
        view_model, comparison = self._view_model, self._view_model.comparison
        if comparison is None or comparison.flip is None:
            return []
        if answers := view_model.flip_attributions:
            headings = ["In A: ", "In B: "] if len(answers) > 1 else ["A and B have the same prompt. "]
            pairs = zip(headings, comparison.searches, answers, strict=False)
            return [_answer(view_model, self._run_action, search, found, heading) for heading, search, found in pairs]
        records = [search.record for search in comparison.searches]
        if not all(record.prompt.is_all_text for record in records) or not view_model.has_model:
            return []
        a, b = (token_at(record, record.winner, comparison.flip) for record in records)
        question = w.HTML(panels.block("bv-pair", f"At token {comparison.flip}, A has {a} and B has {b}."))
        return [
            row(question, button("Which words?", self._run_action, self._ask, "Leave out each word of the prompts"))
        ]

    def _ask(self) -> None:
        view_model, comparison = self._view_model, self._view_model.comparison
        if comparison is None:
            return
        self._apply_edits()
        if view_model.comparison is None:  # the edits have made a new A
            view_model.compare_with(comparison.searches[1])
        self._show_status("Leaving out each part of the prompts…")
        view_model.attribute_flip()


def _answer(
    view_model: ViewModel, run_action: RunAction, search: Search, found: Attribution, heading: str = ""
) -> w.VBox:
    text = w.HTML(f"{heading}{found.html()}")
    show = button("Show in the prompt", run_action, functools.partial(view_model.show_attribution, search, found))
    return styled(w.VBox([text, row(show)]), "bv-attribution", "bv-report")
