"""The thin browser end: it paints the figure that Python built, and reports what the viewer does."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anywidget
import traitlets
from plotly.offline import get_plotlyjs

_HERE = Path(__file__).parent


class Canvas(anywidget.AnyWidget):
    """Its one piece of state is the latest frame, which is all that a reloaded page needs."""

    _esm = (_HERE / "canvas.js").read_text("utf-8")
    _css = (_HERE / "widget.css").read_text("utf-8") + (_HERE.parent / "figures" / "listing.css").read_text("utf-8")
    frame = traitlets.Unicode("").tag(sync=True)

    def __init__(self, on_event: Callable[[dict[str, Any]], None]) -> None:
        super().__init__()
        self.number = 0
        self._on_event = on_event
        self.on_msg(self._receive)

    def show(self, figure: dict[str, Any], dwell: int = 0) -> None:
        """Send a frame. The browser reports it painted no sooner than `dwell` milliseconds later."""
        self.number += 1
        self.frame = json.dumps(
            {"number": self.number, "dwell": dwell} | figure, separators=(",", ":"), allow_nan=False
        )

    def download(self, name: str, data: bytes | None = None) -> None:
        """Have the browser save a file or, without `data`, a picture of the figure."""
        self.send({"type": "download", "name": name}, None if data is None else [data])

    def _receive(self, _: Any, event: dict[str, Any], __: Any) -> None:
        if event.get("type") == "plotly":  # asked for once per page, and never part of a saved widget state
            self.send({"type": "plotly"}, [get_plotlyjs().encode()])
        else:
            self._on_event(event)
