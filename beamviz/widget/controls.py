"""Helpers that build ipywidgets controls, the transport, and the list of suggested fixes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import ipywidgets as w

from beamviz.text.words import quote
from beamviz.widget import panels
from beamviz.widget.view_model import ViewModel

Action = Callable[[], object]
#: Runs an action under the widget's lock, shows its error if it fails, and redraws.
RunAction = Callable[[Action], None]
#: Shows a line about the progress of a slow action.
ShowStatus = Callable[[str], None]
#: A line of text, and the buttons under it: the action of each, by its label.
Suggestion = tuple[str, dict[str, Action]]
WidgetT = TypeVar("WidgetT", bound=w.DOMWidget)


def styled(widget: WidgetT, *classes: str) -> WidgetT:
    """Add CSS classes to a widget, and return it."""
    for name in classes:
        widget.add_class(name)
    return widget


def row(*children: w.Widget) -> w.HBox:
    """Controls side by side. Enter in a field presses the first button of its row, or Apply if it is a setting."""
    return styled(w.HBox(children), "bv-row")


def button(label: str, run_action: RunAction, action: Action, tooltip: str = "", **more: Any) -> w.Button:
    """A button that runs an action."""
    widget = w.Button(description=label, tooltip=tooltip or label, **more)
    widget.on_click(lambda _: run_action(action))
    return widget


def on_change(widget: WidgetT, run_action: RunAction, action: Callable[[Any], object]) -> WidgetT:
    """Call `action` with the widget's new value whenever that changes, and return the widget."""
    widget.observe(lambda change: run_action(lambda: action(change["new"])), "value")
    return widget


def text_field(placeholder: str) -> w.Text:
    """A text field. It sends its value when it loses focus, so the value arrives before the click on a button."""
    return styled(w.Text(placeholder=placeholder, continuous_update=False), "bv-grow")


def number_field(label: str, value: str = "") -> w.Text:
    """A field for a number. It is a text field, since a number field silently drops the characters it rejects."""
    return styled(w.Text(value, description=label, placeholder="off", continuous_update=False), "bv-number")


def read_number(field: w.Text, kind: type[int] | type[float]) -> float | None:
    """Parse a `number_field`. Return None if it is empty."""
    try:
        return kind(field.value) if field.value.strip() else None
    except ValueError:
        wanted = "a whole number" if kind is int else "a number such as 1.5"
        raise ValueError(f"“{field.description}” takes {wanted}, not {quote(field.value)}.") from None


def set_shown(widget: w.DOMWidget, shown: bool) -> None:
    """Show or hide a widget."""
    widget.layout.display = None if shown else "none"


def set_class(widget: w.DOMWidget, name: str, is_set: bool) -> None:
    """Add or remove a CSS class."""
    if is_set:
        widget.add_class(name)
    else:
        widget.remove_class(name)


def set_range(slider: w.IntSlider, value: int, highest: int) -> None:
    """Set a slider's value and maximum.

    They are sent one at a time. Given both at once, the browser may clip the value to the old maximum and send it back.
    """
    slider.max = max(slider.max, highest)
    slider.value = value
    slider.max = max(1, highest)
    slider.disabled = not highest


class Shared(NamedTuple):
    """What the `Explorer` gives to each of its parts. `apply_edits` switches to the prompt and settings as typed."""

    view_model: ViewModel
    run_action: RunAction
    show_status: ShowStatus
    apply_edits: Action


class Part:
    """A part of the widget. It has a `widget` to display, and an `update` method that is called after every action."""

    def __init__(self, shared: Shared) -> None:
        self._view_model, self._run_action, self._show_status, self._apply_edits = shared


class PlaybackControls(Part):
    """The buttons and the slider that move the cursor.

    `actions` holds what the keyboard can do, under the names that canvas.js sends. Moving forward calls `apply_edits`
    first, so that a new step is never one of a prompt that the user has since changed.
    """

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        self.actions: dict[str, Action] = {
            "step": self._step,
            "back": lambda: self._view_model.seek(self._view_model.record.position - 1),
            "play": self._play_or_pause,
            "deselect": self._view_model.deselect,
        }
        self.reset = button(
            "Reset", self._run_action, lambda: self._view_model.seek(0), "Go to step 0; the steps stay on record"
        )
        self.back = styled(button("Back", self._run_action, self.actions["back"], "One step back (←)"), "bv-repeats")
        self.step = styled(
            button("Step", self._run_action, self._step, "One step on (→)", button_style="primary"), "bv-repeats"
        )
        self.play = styled(button("Play", self._run_action, self._play_or_pause, "Play or pause (space)"), "bv-play")
        self.run = button("Run to end", self._run_action, self._run_to_end)
        self.slider = on_change(styled(w.IntSlider(readout=False), "bv-grow"), self._run_action, self._view_model.seek)
        self.position = styled(w.Label(), "bv-position")
        controls = row(self.back, self.step, self.play, self.run, self.slider, self.position, self.reset)
        self.widget = styled(controls, "bv-transport")

    def update(self) -> None:
        """Set the controls from the view model. At the end Step only looks disabled, since it also applies an edit."""
        view_model, record = self._view_model, self._view_model.record
        self.reset.disabled = self.back.disabled = not record.position
        for control in (self.step, self.run):
            set_class(control, "bv-idle", view_model.search.done)
        self.play.description = "Pause" if view_model.mode else "Play"
        self.position.value = f"step {record.position}" + (f" of {len(record.steps)}" if record.complete else "")
        set_range(self.slider, record.position, len(record.steps))

    def _step(self) -> None:
        self._apply_edits()
        self._view_model.step()

    def _play_or_pause(self) -> None:
        if self._view_model.mode is None:
            self._apply_edits()
            self._view_model.start("play")
        else:
            self._view_model.mode = None

    def _run_to_end(self) -> None:
        self._apply_edits()
        self._view_model.start("run")


class SuggestionList:
    """Findings, fixes or notices, each with the buttons that act on it. `kind` is the CSS class of each line."""

    def __init__(self, run_action: RunAction, kind: str) -> None:
        self._run_action = run_action
        self._kind = kind
        self._shown: tuple[object, list[list[str]]] | None = None
        self.widget = w.VBox()

    def show(self, subject: object, suggestions: Sequence[Suggestion]) -> None:
        """List the suggestions for a record or for runs. If they are already shown, the rows are not rebuilt."""
        shown = (subject, [[text, *actions] for text, actions in suggestions])
        if shown != self._shown:
            self._shown = shown
            self.widget.children = [self._row(text, actions) for text, actions in suggestions]

    def _row(self, text: str, actions: dict[str, Action]) -> w.VBox:
        buttons = (button(label, self._run_action, action) for label, action in actions.items())
        return styled(w.VBox([w.HTML(panels.block("", text)), row(*buttons)]), "bv-advice", self._kind)
