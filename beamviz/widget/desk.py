"""What the viewer has open and what they can do with it, apart from any control that does it."""

import time
from typing import Any

from beamviz.analysis.narrate import close_calls
from beamviz.api import Comparison, Search, compare
from beamviz.figures import figure, overlay
from beamviz.figures.frame import Window, columns_for
from beamviz.models.inputs import Source
from beamviz.record.entries import Fate
from beamviz.record.record import Steering
from beamviz.record.step import NextToken
from beamviz.search import forking
from beamviz.search.engine import Engine

_RUN_SLICE = 0.4  # seconds of stepping between frames, so that Pause is heard during "Run to end"


class Desk:
    """The search on show, the others that can be switched to, and the view."""

    def __init__(self, search: Search) -> None:
        self._searches: list[Search] = []
        self.view = figure.View(width=760)
        self.show(search)

    @property
    def searches(self) -> list[Search]:
        """Every branch of every search that has been on show, in an order that only ever grows."""
        families = dict.fromkeys(search.branches[0] for search in (*self._searches, self.search))
        self._searches += [branch for first in families for branch in first.branches if branch not in self._searches]
        return self._searches

    def show(self, search: Search) -> None:
        """Switch to a search."""
        self.search, self.record = search, search._record
        self.view = figure.View(self.view.width, wanted=next(reversed(search.explanations), None))
        self.mode: str | None = None  # "play" or "run" while the search moves by itself
        self.following: list[NextToken] | None = None
        self.comparison: Comparison | None = None

    def figure(self) -> tuple[dict[str, Any], Window]:
        """What the canvas should show."""
        if self.comparison is None:
            return figure.build(self.record, self.view)
        records, parting = self.comparison._records, self.comparison._parting
        return overlay.build(records, parting, self.view.first, self.view.first_row, self.view.width)

    def follow(self) -> None:
        """Let the window follow the cursor again, and drop a selection that lies ahead of it."""
        self.view.first = self.view.first_row = self.comparison = None
        if (key := self.view.selected) is not None and key != self.record.root:
            found = self.record.entry(key, int(self.record.tree[key]["depth"]))
            if found is None or found[0].number > self.record.position:
                self.view.selected = None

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
        self.view.wanted, self.view.selected = answer, None
        if answer.tokens:
            self.view.first = (answer.step or len(answer.tokens)) - columns_for(self.view.width) // 2

    def fork(self, **request: Any) -> None:
        """Fork, and show the fork once it has written whatever it was made to."""
        branch = self.search.fork(**request)
        self.show(branch)
        while not branch.done and branch.position < len(self.record.steering.force):
            branch.step()

    def ban_selected(self) -> None:
        """Fork from just before the selected node, with its token banned."""
        assert self.view.selected is not None
        tokens = self.record.tree.tokens(self.view.selected)
        self._adopt(forking.fork(self.search._engine, None, tokens[-1], None, {}, len(tokens) - 1))
        self.step()

    def restart(self, prompt: Any, changes: dict[str, Any]) -> None:
        """Start over with other settings and, unless it is None, another prompt. The old search stays at hand."""
        engine = self.search._engine
        if prompt is None:
            self._adopt(engine.branch(0, changes, Steering(), forking.describe_changes(changes)))
        else:
            settings = self.record.settings.carried() | changes
            self.show(
                Search._around(
                    Engine.create(engine.stepper.session.subject, Source(prompt), settings, engine.holdings), []
                )
            )

    def compare_with(self, other: Search | None) -> None:
        """Overlay another search, or go back to this one alone."""
        self.mode = None
        self.follow()
        self.comparison = None if other is None else compare(self.search, other)

    def _adopt(self, engine: Engine) -> None:
        self.show(Search._around(engine, self.search._family))
