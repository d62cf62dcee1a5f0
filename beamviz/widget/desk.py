"""What the viewer has open and what they can do with it, apart from any control that does it."""

import time
from typing import Any

from beamviz.analysis.narrate import close_calls
from beamviz.api import Comparison, Search, compare
from beamviz.figures import figure, overlay
from beamviz.figures.frame import Window, columns_for
from beamviz.record.entries import Fate
from beamviz.record.explanation import Explanation
from beamviz.record.step import NextToken

_RUN_SLICE = 0.4  # seconds of stepping between frames, so that Pause is heard during "Run to end"


class Desk:
    """The search on show, and the view."""

    def __init__(self, search: Search) -> None:
        self.view = figure.View(width=760)
        self.show(search)

    def show(self, search: Search) -> None:
        """Switch to a search."""
        self.search, self.record = search, search._record
        self.view = figure.View(self.view.width)
        self.mode: str | None = None  # "play" or "run" while the search moves by itself
        self.following: list[NextToken] | None = None
        self.comparison: Comparison | None = None
        if search.explanations:
            self.show_answer(search.explanations[-1])

    def figure(self) -> tuple[dict[str, Any], Window]:
        """What the canvas should show."""
        if self.comparison is None:
            return figure.build(self.record, self.view)
        records, parting = self.comparison._records, self.comparison._parting
        return overlay.build(records, parting, self.view.first, self.view.first_row, self.view.width)

    def follow(self) -> None:
        """Let the window follow the cursor again."""
        self.view.first = self.view.first_row = self.comparison = None

    def seek(self, position: int) -> None:
        """Stop, and move the cursor."""
        self.mode = None
        self.search.seek(max(0, min(position, len(self.record.steps))))
        self.follow()

    def step(self) -> None:
        """Stop, and take one step if there is one."""
        self.mode = None
        self.advance()

    def advance(self) -> None:
        """One step or, when running to the end, as many as fit in a slice of time."""
        deadline = time.monotonic() + _RUN_SLICE * (self.mode == "run")
        while not self.search.done:
            self.search.step()
            if time.monotonic() >= deadline:
                break
        self.mode = None if self.search.done else self.mode
        self.follow()

    def start(self, mode: str) -> None:
        """Play or run to the end; Play at the end starts over."""
        if self.search.done and mode == "play":
            self.search.seek(0)
        self.mode = mode
        self.advance()

    def toggle(self) -> None:
        """Play, or pause."""
        if self.mode is None:
            self.start("play")
        else:
            self.mode = None

    def jump(self, number: int) -> None:
        """Bring a step to the middle of the window, moving the cursor on if it lies ahead."""
        self.seek(max(self.record.position, number))
        self.view.first = number - columns_for(self.view.width) // 2

    def next_close_call(self) -> None:
        """Move the cursor to the next narrow cut, wrapping round."""
        calls = close_calls(self.record)
        self.seek(next((number for number in calls if number > self.record.position), calls[0]))

    def select(self, key: int | None) -> None:
        """Select a node, or let go of the one that is selected."""
        self.view.selected, self.following = None if key == self.view.selected else key, None
        if (key := self.view.selected) is None:
            return
        found = self.record.entry(key, int(self.record.tree[key]["depth"]))
        ended = found is not None and found[1]["end"] and found[1]["fate"] != Fate.KEPT
        if not ended:
            has_model = self.search._engine.has_model
            self.following = self.search.next_tokens(key) if has_model else self.record.next_tokens(key)

    def ask(self, text: str, **options: Any) -> None:
        """Ask why not, and look at where the text fell."""
        answer = self.search.why_not(text, **options)
        self.seek(len(self.record.steps))
        self.view.selected = None
        self.show_answer(answer)

    def show_answer(self, answer: Explanation) -> None:
        """Draw a wanted text and look at where it fell. A width that an earlier asking found stays on show."""
        self.view.wanted = self.record.fullest(answer)
        if 0 < (step := answer.step or len(answer.tokens)) <= self.record.position or self.search.done:
            self.view.first = step - columns_for(self.view.width) // 2

    def fork(self, at: int | None = None, **request: Any) -> None:
        """Fork at a step, by default the cursor's, and show the fork once it has written whatever it was made to."""
        search, position = self.search, self.search.position
        try:
            branch = search.seek(position if at is None else at).fork(**request)
        finally:
            search.seek(position)
        self.show(branch)
        while not branch.done and branch.position < len(self.record.steering.force):
            branch.step()

    def force(self, text: str) -> None:
        """Go on with a text from the selected node, else from the best beam, or at the end from the start."""
        self.fork(0 if self.search.done else None, force=text, node=self.view.selected)

    def continue_selected(self) -> None:
        """Fork from the selected node."""
        if self.view.selected is not None:  # a second click finds it gone
            self.fork(node=self.view.selected)

    def ban_selected(self) -> None:
        """Fork from just before the selected node, with its token banned."""
        if self.view.selected is not None:
            tokens = self.search.nodes.tokens(self.view.selected)
            self.fork(len(tokens) - 1, ban=tokens[-1])
            self.step()

    def compare_with(self, other: Search | None) -> None:
        """Overlay another search, or go back to this one alone."""
        self.mode = None
        self.follow()
        self.comparison = None if other is None else compare(self.search, other)
