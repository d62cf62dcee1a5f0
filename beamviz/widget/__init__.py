"""The JupyterLab widget: controls, panels and the canvas."""

from beamviz.widget.explorer import Explorer
from beamviz.widget.opening import explore

__all__ = ["Explorer", "explore"]
