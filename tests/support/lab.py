"""Starts a real JupyterLab on the loopback address, and a Chromium to drive it."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
from playwright.sync_api import sync_playwright

from tests.support import ROOT
from tests.support.waiting import wait_for_jupyter

_QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


def find_chromium():
    """The browser named by BEAMVIZ_CHROMIUM, or one on the PATH."""
    names = ("chromium", "chromium-browser", "google-chrome")
    return os.environ.get("BEAMVIZ_CHROMIUM") or next(filter(None, map(shutil.which, names)), None)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=_QUIET)
        try:
            yield browser
        finally:
            browser.close()


class Lab:
    """A running Jupyter server, which serves the notebooks in `folder`. `pid` is the id of its process."""

    def __init__(self, folder, url, token, pid):
        self.folder, self.url, self.token, self.pid = folder, url, token, pid

    def open_file(self, page, name, host="lab"):
        """Open a notebook of the folder in JupyterLab or Notebook 7, and wait for its kernel."""
        route = f"lab/workspaces/{Path(name).stem}/tree" if host == "lab" else "notebooks"
        page.goto(f"{self.url}{route}/{name}?token={self.token}")
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'", timeout=90_000
        )

    def open(self, page, *cells, widgets=1, host="lab"):
        """Write a notebook, run it in ``lab``, ``notebook`` or ``classic``, and wait for its widgets to paint."""
        name = secrets.token_hex(4)
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
        nbformat.write(notebook, self.folder / f"{name}.ipynb")
        if host == "classic":
            page.goto(f"{self.url}nbclassic/notebooks/{name}.ipynb?token={self.token}")
            page.wait_for_function("!!(window.Jupyter?.notebook?.kernel?.info_reply.status && Jupyter.WidgetManager)")
            page.evaluate("Jupyter.notebook.execute_all_cells()")
        else:
            self.open_file(page, f"{name}.ipynb", host)
            command(page, "notebook:run-all-cells")
        page.wait_for_function(f"document.querySelectorAll('.bv-plot[data-frame]').length >= {widgets}", timeout=90_000)
        wait_until_idle(page)
        return self.folder / f"{name}.ipynb"


def command(page, name, **arguments):
    """Run a JupyterLab command, without waiting for it to finish."""
    page.evaluate("([name, args]) => { window.jupyterapp.commands.execute(name, args) }", [name, arguments])


def frame_numbers(page):
    """The number of the last frame that each viewer on the page has painted."""
    return page.eval_on_selector_all("[data-frame]", "plots => plots.map(plot => Number(plot.dataset.frame))")


def wait_until_idle(page):
    """Wait until no new frame has come for a moment."""
    last = None
    while last != (now := frame_numbers(page)):
        last = now
        page.wait_for_timeout(500)


def shut_down_kernel(page):
    page.evaluate("window.jupyterapp?.shell.currentWidget?.sessionContext?.shutdown()")


@contextlib.contextmanager
def jupyter_lab(folder):
    """Run a server whose settings and runtime files are all inside `folder`, and yield its `Lab`."""
    folder, token = Path(folder), secrets.token_hex(16)
    home = folder / ".jupyter"
    for name, values in _SETTINGS.items():
        path = home / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    folders = {"JUPYTER_CONFIG_DIR": "config", "JUPYTER_RUNTIME_DIR": "runtime", "IPYTHONDIR": "ipython"}
    folders |= {"JUPYTERLAB_SETTINGS_DIR": "settings", "JUPYTERLAB_WORKSPACES_DIR": "workspaces"}
    environment = os.environ | {name: str(home / subfolder) for name, subfolder in folders.items()}
    environment |= {"JUPYTER_TOKEN": token, "PYTHONPATH": str(ROOT)}
    options = ["--no-browser", "--ip=127.0.0.1", "--port=0", "--allow-root", "--expose-app-in-browser"]
    options += ["--LabApp.extension_manager=readonly", "--LabApp.news_url=None"]
    options += ["--JupyterNotebookApp.expose_app_in_browser=True"]
    with (folder / "lab.log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options], cwd=folder, env=environment, stdout=log, stderr=log
        )
    try:
        yield Lab(folder, wait_for_jupyter(server, home / "runtime", folder / "lab.log")["url"], token, server.pid)
    finally:
        server.terminate()
        server.wait(30)
