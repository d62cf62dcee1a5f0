"""The fields in which the user edits the prompt and the generation settings."""

from collections.abc import Callable
from typing import Any

import ipywidgets as w

from beamviz.record.record import Record
from beamviz.record.settings import STRATEGIES
from beamviz.render.listing import settings_table
from beamviz.widget import panels
from beamviz.widget.controls import (
    RunAction,
    button,
    number_field,
    read_number,
    row,
    set_class,
    set_shown,
    styled,
    text_field,
)
from beamviz.widget.prompt_editor import PromptEditor
from beamviz.widget.view_model import ViewModel

#: The label and the type of each numeric setting.
_NUMBERS: dict[str, tuple[str, type[int] | type[float]]] = {
    "num_beams": ("beams", int),
    "max_new_tokens": ("max tokens", int),
    "num_return_sequences": ("num_return_sequences", int),
    **{name: (name, int) for name in ("min_new_tokens", "no_repeat_ngram_size", "seed", "num_beam_groups")},
    **{name: (name, float) for name in ("length_penalty", "repetition_penalty", "temperature", "diversity_penalty")},
}


#: The fields of the Settings tab.
_IN_TAB = (
    *("length_penalty", "early_stopping", "min_new_tokens", "num_return_sequences", "no_repeat_ngram_size"),
    *("repetition_penalty", "do_sample", "temperature", "seed", "strategy", "num_beam_groups", "diversity_penalty"),
)


def _field_values(record: Record, max_steps: int | None) -> dict[str, str | bool]:
    """What each field holds for a record."""
    settings = record.settings
    values: dict[str, str | bool] = {name: str(settings.value(name, "")) for name in _NUMBERS}
    values["num_return_sequences"] = str(settings.returns or "")  # without it, every finished beam is listed
    if max_steps is not None:
        values["max_new_tokens"] = str(max_steps)
    words = settings.force_words
    if not isinstance(words, str):
        words = ", ".join(group if isinstance(group, str) else "|".join(group) for group in words)
    return values | {
        "early_stopping": settings.early_stopping,
        "strategy": settings.strategy if settings.strategy in STRATEGIES else "beam",
        "do_sample": settings.do_sample,
        "force_words": words,
    }


def _read_force_words(text: str) -> list[str | list[str]] | None:
    """Parse ``a, b|c`` as ``["a", ["b", "c"]]``: commas separate the forced words, and bars their alternatives."""
    words: list[str | list[str]] = []
    for group in text.split(","):
        if "|" in group:
            words.append([word.strip() for word in group.split("|")])
        elif group.strip():
            words.append(group.strip())
    return words or None


class SettingsForm:
    """The widget's top row (`top`), which has the prompt, and the Settings tab (`widget`).

    Only the fields that the user edited are applied, so every other setting keeps its value and its origin. An edit is
    marked until it is applied: `unapplied` has the buttons for it, and `on_edit` is told whether there is any.
    """

    def __init__(self, view_model: ViewModel, run_action: RunAction, on_edit: Callable[[bool], None]) -> None:
        self._view_model = view_model
        self._on_edit = on_edit
        self._record: Record | None = None
        self._filled: dict[str, str | bool] = {}  # what each field holds if the user has not edited it
        self.prompt = PromptEditor(run_action, self._mark_edits)
        fields = {name: number_field(label) for name, (label, _) in _NUMBERS.items()}
        stopping_options = [(repr(value), value) for value in (False, True, "never")]
        fields["early_stopping"] = w.Dropdown(description="early_stopping", options=stopping_options)
        fields["strategy"] = w.Dropdown(description="strategy", options=STRATEGIES)
        fields["do_sample"] = w.Checkbox(description="do_sample", indent=False)
        fields["force_words"] = text_field("forced words, separated by commas")
        for name in ("num_beams", "max_new_tokens", "num_return_sequences", "seed"):
            fields[name].placeholder = "default"
        fields["seed"].add_class("bv-long")
        self.fields = fields
        for field in fields.values():
            styled(field, "bv-setting").observe(lambda _: self._mark_edits(), "value")

        self._edited = w.HTML()
        restart = "Start over with these; the present search stays as a branch"
        apply = button("Apply", run_action, self._apply, restart, button_style="primary")
        undo = button("Undo", run_action, self._undo_edits, "Drop the edits that are not applied")
        self._from_here = button("Apply from this step", run_action, self._apply_here, "Fork at the cursor with these")
        self.unapplied = styled(row(apply, undo, self._from_here, self._edited), "bv-unapplied")

        audio = view_model.record.prompt.audio
        players = [w.Audio(value=audio, format="wav", autoplay=False, loop=False)] if audio else []
        self._model = styled(w.HTML(), "bv-model")
        share = button("Share", run_action, lambda: view_model.choose_tab("Share"), "Save a file, a page or a picture")
        main_fields = (self.prompt.field, fields["num_beams"], fields["max_new_tokens"])
        self.top = styled(row(self._model, *players, *main_fields, share), "bv-top")

        self._table = w.HTML()
        grid = styled(w.Box([fields[name] for name in _IN_TAB]), "bv-fields")
        self.widget = w.VBox([self.prompt.widget, grid, row(fields["force_words"]), self._table])

    def apply_edits(self) -> None:
        """Start over if any field was edited. The old search stays as a branch."""
        if not self._edited_names():
            return
        edits = self._edits()
        prompt = self.prompt.read() if self.prompt.is_edited else None
        self._view_model.fork(0, prompt=prompt, **self._changes())
        self._filled |= edits
        self.prompt.accept()

    def _apply(self) -> None:
        """Apply the edits. If the old search had ended, run the new one to its end too."""
        old = self._view_model.search
        self.apply_edits()
        if old.done and self._view_model.search is not old:
            self._view_model.start("run")

    def _apply_here(self) -> None:
        edits = self._edits()
        if self.prompt.is_edited:
            raise ValueError("A new prompt cannot begin at this step. Press “Apply”.")
        self._view_model.fork(**self._changes())
        self._filled |= edits

    def update(self) -> None:
        """Fill the fields when another search is shown. A field keeps an edit that has not been applied yet."""
        if self._view_model.record is not self._record:
            self._fill(self._view_model.record)
        set_shown(self._from_here, self._view_model.record.position > 0)
        if self._view_model.tab == "Settings":
            self.prompt.show_turns()

    def _fill(self, record: Record) -> None:
        has_model = self._view_model.has_model
        values = _field_values(record, self._view_model.search.max_steps)
        edits = self._edits()
        self._filled = {}  # so that no field counts as edited while they are being filled
        for name, field in self.fields.items():
            field.disabled = not has_model
            field.value = values[name] if field.disabled else edits.get(name, values[name])
        self._filled = values
        self.prompt.fill(record, has_model, owner=self._view_model.branches[0])
        self._model.value = panels.model(record)
        self._table.value = panels.execution(record) + settings_table(record)
        self._record = record

    def _undo_edits(self) -> None:
        for name, value in self._filled.items():
            self.fields[name].value = value
        self.prompt.undo()

    def _mark_edits(self) -> None:
        """Mark the edited fields. No control may move, since the user may be halfway through a click on it."""
        edits = self._edited_names()
        for name, field in self.fields.items():
            set_class(field, "bv-edited", name in edits)
        names = ", ".join(_NUMBERS[name][0] if name in _NUMBERS else name for name in edits)
        self._edited.value = panels.block("bv-words", f"Not applied yet: {names}." if edits else "")
        self._on_edit(bool(edits))

    def _edited_names(self) -> list[str]:
        return [*self._edits(), "prompt"] if self.prompt.is_edited else list(self._edits())

    def _edits(self) -> dict[str, Any]:
        """The contents of the settings' fields that the user has edited, by name."""
        fields = self.fields
        return {name: fields[name].value for name, filled in self._filled.items() if fields[name].value != filled}

    def _changes(self) -> dict[str, Any]:
        """The edited settings, parsed into keywords for `Search.fork`."""
        changes: dict[str, Any] = {}
        for name, value in self._edits().items():
            if name in _NUMBERS:
                changes[name] = read_number(self.fields[name], _NUMBERS[name][1])
            elif name == "force_words":
                changes[name] = _read_force_words(value)
            else:
                changes[name] = value
        return changes
