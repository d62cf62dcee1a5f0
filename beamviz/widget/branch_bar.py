"""The row under the prompt, which appears with the first fork: the branches, and what this one forces and bans."""

import functools

import ipywidgets as w

from beamviz.record.record import Record
from beamviz.render.sentences.branches import branch_names
from beamviz.render.sentences.steps import steering_words
from beamviz.text.words import quote
from beamviz.widget import panels
from beamviz.widget.controls import (
    Action,
    Part,
    Shared,
    button,
    on_change,
    row,
    set_shown,
    styled,
)


class BranchBar(Part):
    """Switches to another branch, compares with one, or makes one without a forced text or a ban."""

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        self._shown: Record | None = None
        self._branch = on_change(w.Dropdown(description="branch"), self._run_action, self._switch)
        self._rival = on_change(w.Dropdown(description="compare with"), self._run_action, self._compare)
        self._steering = row()
        self.widget = styled(row(self._branch, self._rival, self._steering), "bv-branches")

    def update(self) -> None:
        """Fill the two menus, and list the current branch's steering."""
        view_model, searches = self._view_model, self._view_model.branches
        options = [(name, index) for index, name in enumerate(branch_names([search.record for search in searches]))]
        current = searches.index(view_model.search)
        others = [(name, index) for name, index in options if index != current]
        compared = view_model.comparison.searches[1] if view_model.comparison else None
        rival = next((index for _, index in others if searches[index] is compared), -1)
        _set_options(self._branch, options, current)
        _set_options(self._rival, [("nothing", -1), *others], rival)
        set_shown(self.widget, len(searches) > 1)
        if view_model.record is not self._shown:
            self._shown = view_model.record
            self._steering.children = self._steering_controls(view_model.record)

    def _steering_controls(self, record: Record) -> list[w.Widget]:
        steered = "; ".join(f"{kind} {text}" for kind, text in steering_words(record))
        remove = self._view_model.run_without
        actions: dict[str, Action] = {}
        if record.steering.force:
            actions["Stop forcing"] = functools.partial(remove, force=True)
        for banned in record.steering.bans:
            label = f"Allow {quote(record.vocabulary.spell(banned, start=False), 20)}"
            actions[label] = functools.partial(remove, ban=[list(banned)])
        buttons = [button(label, self._run_action, action, "In a new branch") for label, action in actions.items()]
        return [w.HTML(panels.block("bv-steering", steered)), *(buttons if self._view_model.has_model else ())]

    def _switch(self, index: int) -> None:
        self._view_model.show(self._view_model.branches[index])

    def _compare(self, index: int) -> None:
        other = None if index < 0 else self._view_model.branches[index]
        if other is not None:
            self._apply_edits()
        self._show_status("Finishing both searches…")
        self._view_model.compare_with(other)


def _set_options(dropdown: w.Dropdown, options: list[tuple[str, int]], value: int) -> None:
    """Send a menu's options and value in one message. Setting the options alone would reset the value."""
    with dropdown.hold_sync():
        if list(dropdown.options) != options:
            dropdown.options = options
        dropdown.value = value
