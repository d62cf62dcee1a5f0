"""The panel that the Share button opens."""

import functools
import tempfile
from pathlib import Path

import ipywidgets as w

from beamviz.api import Runs
from beamviz.record.record import Record
from beamviz.text.html import text_html
from beamviz.widget.canvas import Canvas
from beamviz.widget.controls import RunAction, button, row
from beamviz.widget.view_model import ViewModel


class ShareTab:
    """Buttons that download the search or all its `runs`, and the `generate` call that reproduces it."""

    def __init__(self, view_model: ViewModel, run_action: RunAction, canvas: Canvas, runs: Runs | None) -> None:
        self._runs = runs
        self._view_model = view_model
        self._canvas = canvas
        self._record: Record | None = None
        self.call = w.HTML()
        kinds = [
            ("Save file", ".beamviz", "Every row and branch, for beamviz.load"),
            ("Export page", ".html", "Every branch, as one offline page"),
            ("Save picture", ".png", "The whole search, as a PNG"),
            ("Save SVG", ".svg", ""),
            ("Save PDF", ".pdf", ""),
        ]
        buttons = [
            button(label, run_action, functools.partial(self._save, suffix), tip) for label, suffix, tip in kinds
        ]
        self.widget = w.VBox([row(*buttons), self.call])

    def _save(self, suffix: str) -> None:
        search, comparison = self._view_model.search, self._view_model.comparison
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"search{suffix}")
            if suffix == ".beamviz":
                (search if self._runs is None else self._runs).save(path)
            elif suffix == ".html":
                (comparison or search).to_html(path)
            elif comparison:
                comparison.to_image(path)
            else:
                search.to_image(path, overview=self._view_model.view.overview)
            self._canvas.download(path.name, path.read_bytes())

    def update(self) -> None:
        """Show the `generate` call of the current branch."""
        if self._record is not self._view_model.record:
            self._record = self._view_model.record
            self.call.value = text_html(self._view_model.search.generate_call(), "bv-text bv-code")
