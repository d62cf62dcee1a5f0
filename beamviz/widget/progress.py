"""Tells the browser how a slow action is getting on, so that it can show a bar and a Stop button."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from beamviz.search.progress import Progress, tracking
from beamviz.text.words import count
from beamviz.widget.canvas import Canvas

_QUIET_SECONDS = 0.8  # a quicker action sends nothing
_SECONDS_BETWEEN_REPORTS = 0.4


class ProgressReporter:
    """Reports from a thread of its own, since the action may spend all its time in one pass of the model.

    The kernel reads no message until the action ends. So Stop interrupts the kernel, which raises `KeyboardInterrupt`
    in the action if that runs in the main thread. It does not where the front end sends messages to a subshell.
    """

    def __init__(self, canvas: Canvas) -> None:
        self._canvas = canvas
        self._status = ""

    def show_status(self, status: str) -> None:
        """Say what the action in progress is doing."""
        self._status = status

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Report on the work inside the block."""
        self._status = "Running the model…"
        finished = threading.Event()
        can_stop = threading.current_thread() is threading.main_thread()
        with tracking() as progress:
            try:
                threading.Thread(target=self._report, args=(progress, finished, can_stop), daemon=True).start()
                yield
            finally:
                finished.set()

    def _report(self, progress: Progress, finished: threading.Event, can_stop: bool) -> None:
        started = time.monotonic()
        if finished.wait(_QUIET_SECONDS):
            return
        while not finished.is_set():
            steps = f"{count(progress.steps, 'step')}, " if progress.steps > 1 else ""
            words = f"{self._status} {steps}{time.monotonic() - started:.0f} s"
            self._canvas.send({"type": "progress", "words": words, "fraction": progress.fraction, "canStop": can_stop})
            finished.wait(_SECONDS_BETWEEN_REPORTS)
        self._canvas.send({"type": "progress"})
