"""The picture that a saved notebook keeps of a widget, whose own state it does not keep."""

import base64
from typing import Any

from IPython.display import display

from beamviz.figures.listing import text_html
from beamviz.figures.svg import to_svg


class Still:
    """An output that follows each display of a widget, and is rewritten when the figure has come to rest."""

    def __init__(self) -> None:
        self._handles: list[Any] = []

    def display(self, figure: dict[str, Any], caption: str) -> None:
        """Add the output to the current cell."""
        self._handles.append(display(_bundle(figure, caption), raw=True, display_id=True))

    def update(self, figure: dict[str, Any], caption: str) -> None:
        """Rewrite every such output."""
        for handle in filter(None, self._handles):
            handle.update(_bundle(figure, caption), raw=True)


def _bundle(figure: dict[str, Any], caption: str) -> dict[str, str]:
    data = base64.b64encode(to_svg(figure).encode()).decode()
    image = f'<img class="beamviz-still" alt="The tree of the search" src="data:image/svg+xml;base64,{data}">'
    return {"text/html": f"{image}<p>{text_html(caption, 'bv-words')}</p>", "text/plain": "<picture of the search>"}
