"""The editable prompt and settings."""

from typing import Any

import ipywidgets as w

from beamviz.figures.listing import settings_table
from beamviz.record.record import Record
from beamviz.record.settings import STRATEGIES
from beamviz.widget.controls import Act, button, row, styled, text_field
from beamviz.widget.desk import Desk

#: Setting -> (its label, the value that means "off").
_NUMBERS: dict[str, tuple[str, float]] = {
    "num_beams": ("beams", 4),
    "max_new_tokens": ("max tokens", 0),
    "length_penalty": ("length_penalty", 1.0),
    "min_new_tokens": ("min_new_tokens", 0),
    "no_repeat_ngram_size": ("no_repeat_ngram_size", 0),
    "repetition_penalty": ("repetition_penalty", 1.0),
    "temperature": ("temperature", 1.0),
    "seed": ("seed", 0),
    "num_beam_groups": ("num_beam_groups", 1),
    "diversity_penalty": ("diversity_penalty", 0.0),
}


class Form:
    """The top row, with the prompt, and the Settings tab. Only fields that the viewer changed are applied."""

    def __init__(self, desk: Desk, act_above: Act, act: Act) -> None:
        self._desk = desk
        self._record: Record | None = None
        self._filled: dict[str, Any] = {}
        self.prompt = styled(w.Textarea(rows=1, continuous_update=False, placeholder="prompt"), "bv-grow")
        clip = desk.record.prompt.audio
        players = [w.Audio(value=clip, format="wav", autoplay=False, loop=False)] if clip else []
        fields = {name: _number_field(label, off) for name, (label, off) in _NUMBERS.items()}
        self.fields = fields = fields | {
            "early_stopping": w.Dropdown(
                description="early_stopping", options=[(repr(v), v) for v in (False, True, "never")]
            ),
            "strategy": w.Dropdown(description="strategy", options=STRATEGIES),
            "do_sample": w.Checkbox(description="do_sample", indent=False),
            "force_words": text_field("forced words, separated by commas"),
        }
        fields["seed"].add_class("bv-long")
        self._table = w.HTML()
        restart = "Start over with these; the present search stays as a branch"
        self.top = row(
            *players,
            self.prompt,
            fields["num_beams"],
            fields["max_new_tokens"],
            button("Apply", act_above, self.apply, restart),
        )
        self.widget = w.VBox(
            [
                row(
                    *(
                        fields[name]
                        for name in (
                            "length_penalty",
                            "early_stopping",
                            "min_new_tokens",
                            "no_repeat_ngram_size",
                            "repetition_penalty",
                        )
                    )
                ),
                row(
                    *(
                        fields[name]
                        for name in (
                            "do_sample",
                            "temperature",
                            "seed",
                            "strategy",
                            "num_beam_groups",
                            "diversity_penalty",
                        )
                    )
                ),
                row(
                    fields["force_words"],
                    button("Apply from the start", act, self.apply, restart),
                    button(
                        "Apply from this step",
                        act,
                        lambda: desk.fork(**self._changes()),
                        "Fork at the cursor with these settings",
                    ),
                ),
                self._table,
            ]
        )

    def apply(self) -> None:
        """Start over with what is in the fields."""
        prompt, old = None, self._desk.record.prompt
        if self.prompt.value != self._filled["prompt"]:
            prompt = self.prompt.value
            if old.messages:
                prompt = [*old.messages[:-1], old.messages[-1] | {"content": prompt}]
        changes = self._changes()
        if prompt is None and not changes:
            self._desk.seek(0)
        else:
            self._desk.restart(prompt, changes)

    def update(self) -> None:
        """Fill the fields when another search comes on show; until then they hold whatever was typed."""
        record, engine = self._desk.record, self._desk.search._engine
        if record is self._record:
            return
        self._record, settings, prompt = record, record.settings, record.prompt
        values = {name: settings.value(name, off) for name, (_, off) in _NUMBERS.items()}
        words, strategy = settings.force_words, settings.strategy
        values |= {
            "early_stopping": settings.early_stopping,
            "strategy": strategy if strategy in STRATEGIES else "beam",
            "do_sample": settings.do_sample,
            "force_words": words
            if isinstance(words, str)
            else ", ".join(v if isinstance(v, str) else "|".join(v) for v in words),
        }
        if engine.has_model:
            values["max_new_tokens"] = engine.stepper.plan.max_steps
        for name, value in values.items():
            self.fields[name].value, self.fields[name].disabled = value, not engine.has_model
        self.prompt.value = (
            str(prompt.messages[-1]["content"]) if prompt.kind == "chat" and prompt.messages else prompt.text
        )
        self.prompt.rows = min(3, 1 + len(self.prompt.value) // 100)
        self.prompt.disabled = not prompt.is_all_text or not engine.has_model
        self._filled = values | {"prompt": self.prompt.value}
        self._table.value = settings_table(record)

    def _changes(self) -> dict[str, Any]:
        changes = {name: field.value for name, field in self.fields.items() if field.value != self._filled[name]}
        if changes.get("do_sample") or changes.get("strategy") == "stochastic":
            changes["seed"] = self.fields["seed"].value  # the one on show, not a new random one
        if "force_words" in changes:
            groups = [
                [word.strip() for word in item.split("|")] for item in changes["force_words"].split(",") if item.strip()
            ]
            changes["force_words"] = [group if len(group) > 1 else group[0] for group in groups] or None
        return changes


def _number_field(label: str, off: float) -> w.Widget:
    field = w.FloatText(description=label, step=0.1) if isinstance(off, float) else w.IntText(description=label)
    return styled(field, "bv-number")
