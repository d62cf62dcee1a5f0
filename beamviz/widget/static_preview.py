"""The picture that stands in for the widget when a saved notebook is read without a kernel."""

import base64
import bisect

from IPython.display import DisplayHandle, display

from beamviz.render.scene import Scene
from beamviz.render.svg import scene_svg
from beamviz.text.html import text_html
from beamviz.widget.canvas import Canvas
from beamviz.widget.frame import Frame

_WIDEST_PX = 1400
# Without a kernel, JupyterLab shows an error in place of the widget. This hides it; the caption says what to do.
_NO_ERROR = "<style>:has(+ * .beamviz-still) > .jupyter-widgets:not(:has(*)) { display: none; }</style>"


class StaticPreview:
    """A plain HTML output under each display of a widget.

    A notebook saves it, though it does not save the widget's state. It is rewritten whenever the browser is idle, and
    canvas.js hides it while the widget is live.
    """

    def __init__(self, canvas: Canvas) -> None:
        self._canvas = canvas
        self._handles: list[DisplayHandle | None] = []  # None outside IPython

    def display(self, frame: Frame) -> None:
        """Add the output to the current cell."""
        self._handles.append(display(self._bundle(frame), raw=True, display_id=True))

    def update(self, frame: Frame) -> None:
        """Rewrite all of this widget's previews to show a frame."""
        if handles := list(filter(None, self._handles)):
            bundle = self._bundle(frame)
            for handle in handles:
                handle.update(bundle, raw=True)
            self._canvas.send({"type": "preview", "html": bundle["text/html"]})

    def _bundle(self, frame: Frame) -> dict[str, str]:
        if frame.scene is None:
            shown = f'<div class="mathjax_ignore" style="white-space: pre-wrap">{frame.output["prose"]["html"]}</div>'
        else:
            drawn = scene_svg(frame.scene, [], _columns(frame.scene, frame.output["scrollTarget"].get("x", 0)))[0]
            data = base64.b64encode(drawn.encode()).decode()
            shown = f'<img alt="The tree of the search" src="data:image/svg+xml;base64,{data}">'
        words = f"<p>{text_html(frame.caption(), 'bv-words')}<br><i>Run the cell to step this search.</i></p>"
        html = f'<div class="beamviz-still {self._canvas.preview_class}">{_NO_ERROR}{shown}{words}</div>'
        return {"text/html": html, "text/plain": "<picture of the search>"}


def _columns(scene: Scene, x: int) -> range:
    """The columns to draw: all of them or, if the tree is too wide, those around `x`."""
    right = min(scene.columns[-1], max(_WIDEST_PX, x + _WIDEST_PX // 2))
    return range(bisect.bisect_left(scene.columns, right - _WIDEST_PX), bisect.bisect_left(scene.columns, right))
