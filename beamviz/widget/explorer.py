"""`Explorer`, which arranges the parts of the widget, runs their actions and redraws; and `explore`, which opens it."""

import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from html import escape
from typing import Any

import ipywidgets as w
from IPython.core.getipython import get_ipython
from IPython.display import display

from beamviz.api import NoticeWarning, Runs, Search, load
from beamviz.backends.hf.loading import without_progress_bars
from beamviz.widget import panels
from beamviz.widget.branch_bar import BranchBar
from beamviz.widget.canvas import Canvas
from beamviz.widget.controls import Action, PlaybackControls, Shared, set_class, set_shown, styled
from beamviz.widget.findings import FindingsTab
from beamviz.widget.frame import Frame
from beamviz.widget.progress import ProgressReporter
from beamviz.widget.questions import AskTab
from beamviz.widget.row_list import RowList, first_steppable
from beamviz.widget.settings_form import SettingsForm
from beamviz.widget.share import ShareTab
from beamviz.widget.static_preview import StaticPreview
from beamviz.widget.view_model import ViewModel

_PLAY_DWELL_MS = 900  # time for both halves of a step, and to read the second
_STOPPED = "Stopped. The search stands at its last whole step."


class Explorer(w.VBox):
    """A widget that steps, draws and explains a search. Make one with `explore`.

    It also redraws when code moves its search. Playing needs no thread or task: each frame that the browser reports as
    painted triggers the next step, so frames cannot pile up and delay Pause.
    """

    def __init__(self, search: Search, runs: Runs | None = None) -> None:
        super().__init__()
        self._lock = threading.RLock()
        self._acting = False
        self._view_model = view_model = ViewModel(search)
        self._canvas = Canvas(self._on_event)
        self._preview = StaticPreview(self._canvas)
        self._progress = ProgressReporter(self._canvas)
        self._show_status = self._progress.show_status
        self._form = SettingsForm(view_model, self._run_action, functools.partial(set_class, self, "bv-stale"))
        shared = Shared(view_model, self._run_action, self._show_status, self._form.apply_edits)
        self._playback = PlaybackControls(shared)
        self._branch_bar = BranchBar(shared)
        self._rows = None if runs is None else RowList(view_model, runs, self._show_status)
        self._findings = FindingsTab(shared, self._rows)
        # The viewer draws the tabs Step and Results itself. These have controls, and lie over its panel.
        self._tabs: dict[str, AskTab | FindingsTab | SettingsForm | ShareTab] = {
            "Ask": AskTab(shared),
            "Findings": self._findings,
            "Settings": self._form,
            "Share": ShareTab(view_model, self._run_action, self._canvas, runs),
        }
        self._error = w.HTML()
        tabs = [styled(tab.widget, "bv-tab") for tab in self._tabs.values()]
        middle = styled(w.Box([self._canvas.widget, *tabs, self._form.unapplied]), "bv-middle")
        self.children = (self._form.top, self._branch_bar.widget, middle, self._error, self._playback.widget)
        styled(self, "beamviz", "bv-frame")
        # A widget that is displayed twice reports each frame as painted twice, but only one step may follow.
        self._last_painted = 0
        self._explanation_count = len(search.explanations)
        self._run_action(lambda: None)

    @property
    def search(self) -> Search:
        """The search that is shown. It changes when the user forks or switches branches."""
        return self._view_model.search

    def __repr__(self) -> str:
        return f"Explorer({self.search!r})"

    def _ipython_display_(self) -> None:
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        display({"application/vnd.jupyter.widget-view+json": view, "text/plain": repr(self)}, raw=True)
        self._preview.display(self._frame)

    def _run_action(self, action: Action) -> None:
        """Run an action, redraw, and show its error if it fails."""
        with self._lock:
            if self._acting:  # called back because a redraw set a control, or an action moved the search
                return
            self._acting = True
            try:
                with self._progress.reporting():
                    problem = self._attempt(action)
                with self.search.lock:
                    failure = self._attempt(self._redraw)
                    if failure == _STOPPED:  # Stop came just too late for the action, and hit the redraw
                        failure = self._attempt(self._redraw)
                problem = failure or problem
                self._error.value = panels.block("bv-notice" if problem == _STOPPED else "bv-error", problem)
            finally:
                self._acting = False

    def _attempt(self, action: Action) -> str:
        """Run an action, and return the message of its error, or the empty string if it succeeds."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", NoticeWarning)  # the Findings tab shows them
                action()
        except (Exception, KeyboardInterrupt) as error:  # if a callback raised it, only the log would show it
            self._view_model.mode = None
            if isinstance(error, KeyboardInterrupt):
                return _STOPPED
            return str(error) if type(error) in (ValueError, TypeError) else f"{type(error).__name__}: {error}"
        return ""

    def _redraw(self) -> None:
        """Send a new frame, and bring every control up to date with the view model."""
        view_model = self._view_model
        record = view_model.record
        view_model.search.watch(self._on_search_moved)
        self._explanation_count = len(record.explanations)
        view_model.drop_hidden_selection()
        view_model.findings()  # the table of rows tells of them too
        if self._rows is not None:
            self._canvas.table = self._rows.table()
        self._findings.update()
        self._send_frame()
        for part in (self._playback, self._branch_bar, self._form):
            part.update()
        for name, tab in self._tabs.items():
            if name == view_model.tab and name in ("Ask", "Share"):  # the others are always kept up to date
                tab.update()
            set_shown(tab.widget, name == view_model.tab)

    def _send_frame(self) -> None:
        view_model = self._view_model
        view_model.view.rows, view_model.view.width = self._canvas.rows, self._canvas.width
        self._frame = Frame(view_model, self._findings.count)
        self._canvas.show(self._frame.payload, _PLAY_DWELL_MS if view_model.mode == "play" else 0)

    def _on_search_moved(self, search: Search) -> None:
        """Redraw after code outside the widget has stepped the search or asked it a question."""

        def update() -> None:
            self._view_model.follow()
            if len(search.explanations) > self._explanation_count:
                self._view_model.show_answer(search.explanations[-1])

        with self._lock:
            if search is self.search and not self._acting:
                self._run_action(update)
                self._preview.update(self._frame)

    def _on_event(self, event: dict[str, Any]) -> None:
        """Handle a message from canvas.js. A report about any frame but the latest is ignored."""
        view_model = self._view_model
        kind = event.get("type")
        current = event.get("number") == self._canvas.number
        if kind == "painted" and current and view_model.mode and self._last_painted < event["number"]:
            self._last_painted = event["number"]
            self._run_action(view_model.advance)
        elif kind == "painted" and current and view_model.shows_prompt:
            # Scoring waits until the tokens are painted, so that they can be read in the meantime.
            if not view_model.prompt_view.was_scored(view_model.record.prompt):
                self._run_action(self._score_prompt)
        elif kind == "idle" and current:  # tooltips and the preview wait, so they never delay a step
            with self._lock, self.search.lock:
                self._canvas.show_tips(self._frame.tips())
                self._preview.update(self._frame)
        elif kind == "pane" and not view_model.mode:  # while the search advances, the next frame uses the new size
            with self._lock, self.search.lock:
                self._send_frame()
        elif kind == "stop" and view_model.mode:
            self._run_action(self._playback.actions["play"])
        elif kind == "key":
            self._run_action(self._playback.actions[event["action"]])
        elif kind == "click":
            what, *words = event["target"].split(":")
            self._run_action(lambda: self._clicks()[what](*(word if word.isalpha() else int(word) for word in words)))

    def _score_prompt(self) -> None:
        self._show_status("Scoring the prompt…")
        self._view_model.prompt_view.score(self.search)

    def _attribute_selected(self) -> None:
        self._show_status("Leaving out each part of the prompt…")
        self._view_model.attribute_selected(self._form.apply_edits)

    def _clicks(self) -> dict[str, Callable[..., object]]:
        """The action for each kind of click. A target is a kind and its arguments, as in ``from:<key>:<id>``."""
        view_model = self._view_model
        clicks: dict[str, Callable[..., object]] = {
            "node": view_model.select,
            "text": view_model.pick_text,
            "step": view_model.inspect_step,
            "close": view_model.next_close_call,
            "tab": view_model.choose_tab,
            "view": view_model.choose_view,
            "detail": view_model.choose_detail,
            "block": view_model.open_block,
            "fold": view_model.toggle_fold,
            "from": view_model.continue_with_token,
            "continue": view_model.continue_selected,
            "words": self._attribute_selected,
            "ban": view_model.ban_selected,
            "score": self._score_prompt,
            "unmark": view_model.show_prompt,
            "deselect": view_model.deselect,
        }
        return clicks if self._rows is None else clicks | {"row": self._rows.pick}


def explore(model: Any, prompt: Any = None, tokenizer: Any = None, device: Any = None, **settings: Any) -> Explorer:
    """Open a widget that steps, draws and explains a search.

    The arguments can be any of these:

    - The arguments of `Search`, to start a new search.
    - A `Search` that you already have.
    - The runs from `capture`, which the widget lists for you to pick from.
    - The path of a saved search, or of saved runs. To be able to continue it, give its model as the second argument.

    The widget's ``search`` attribute is the branch that it currently shows.
    """
    if isinstance(model, str | os.PathLike) and (os.path.isfile(model) or os.fspath(model).endswith(".beamviz")):
        with _loading(prompt or settings.get("model")):
            saved = load(model, prompt, tokenizer, device, **settings)
        return explore(saved)
    is_made = isinstance(model, Search | Runs)
    if is_made and (settings or any(value is not None for value in (prompt, tokenizer, device))):
        raise TypeError("explore(search) takes no other arguments; to change settings, use search.fork(...).")
    if isinstance(model, Search):
        return Explorer(model)
    with _loading(model), warnings.catch_warnings():
        warnings.simplefilter("ignore", NoticeWarning)  # the widget shows them
        if isinstance(model, Runs):
            return Explorer(model[first_steppable(model)], model)
        search = Search(model, prompt, tokenizer, device, **settings)
    return Explorer(search)


@contextmanager
def _loading(model: object) -> Iterator[None]:
    """While a model is loaded by name in a notebook, show a progress bar where the widget will be."""
    if not isinstance(model, str | os.PathLike) or not hasattr(get_ipython(), "kernel"):
        yield
        return
    line = f'<div class="beamviz-loading"><progress></progress> Loading {escape(str(model))}…</div>'
    handle = display({"text/html": line}, raw=True, display_id=True)
    try:
        with without_progress_bars():  # they are widgets, which a saved notebook would show as errors
            yield
    finally:
        handle.update({"text/html": '<div class="beamviz-loading"></div>'}, raw=True)
