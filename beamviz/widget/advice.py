"""Findings and fixes, each with the button that applies it."""

from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as w

from beamviz.widget import panels
from beamviz.widget.controls import Act, button, row, styled

#: A sentence and, if it can be acted on, the action.
Item = tuple[str, Callable[[], Any] | None]


class Advice:
    """A list of sentences. A button's action makes a new branch, so the search on show is kept."""

    def __init__(self, act: Act, kind: str, label: str) -> None:
        self._act, self._kind, self._label = act, kind, label
        self._shown: tuple[Any, ...] = ()
        self.widget = w.VBox()

    def show(self, owner: Any, items: Sequence[Item]) -> None:
        """List the items, unless those of the same `owner` are on show."""
        if (shown := (owner, *(sentence for sentence, _ in items))) == self._shown:
            return
        self._shown = shown
        self.widget.children = [self._row(*item) for item in items]

    def _row(self, sentence: str, action: Callable[[], Any] | None) -> w.HBox:
        buttons = [] if action is None else [button(self._label, self._act, action, "In a new branch, beside this one")]
        return styled(row(styled(w.HTML(panels.block(self._kind, sentence)), "bv-grow"), *buttons), "bv-advice")
