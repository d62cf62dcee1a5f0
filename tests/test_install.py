"""The package as users get it: in a new environment, with its real dependencies, outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import urllib.error
from importlib.metadata import version

import pytest

from tests.support import ROOT
from tests.support.waiting import fetch, wait_for_jupyter

pytestmark = pytest.mark.hub
MAIN_JOB = """
import sys, beamviz
assert beamviz.__file__.startswith(sys.prefix), beamviz.__file__
explorer = beamviz.explore("distilbert/distilgpt2", "The cat sat on the", num_beams=4)
search = explorer.search.run()
assert search.verify() and "floor of the house" in explorer._canvas.frame
assert search.why_not(" mat").verdict == "model_error"
search.to_html("page.html")
search.to_image("tree.png")
open("rows.csv", "w").write("source,reference\\nThe cat,sat\\n")
assert beamviz.audit("distilbert/distilgpt2", "rows.csv", max_new_tokens=2).summary["rows"] == 1
"""
OUTSIDE = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, **options):
    subprocess.run(command, check=True, env=OUTSIDE, **options)


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder)
    python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
    run(python, "-m", "pip", "install", "--no-compile", f"torch=={version('torch').partition('+')[0]}")
    yield python
    shutil.rmtree(folder)


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_main_job(route, python, tmp_path):
    source = tmp_path / "source"
    for name in ("beamviz", "notebooks"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if route == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for git in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
            run("git", *git, cwd=source)
        package = f"git+{source.as_uri()}"
    run(python, "-m", "pip", "uninstall", "--yes", "jupyter-beamviz")
    run(python, "-m", "pip", "install", "--no-compile", package)
    run(python, "-c", MAIN_JOB, cwd=tmp_path)
    assert_the_tour_is_served(python, tmp_path)


def assert_the_tour_is_served(python, folder):
    """On the loopback address, behind its token, and with the address printed; as root too."""
    environment = OUTSIDE | {
        "JUPYTER_RUNTIME_DIR": str(folder / "runtime"),
        "JUPYTER_CONFIG_DIR": str(folder / "config"),
    }
    command = [python, "-m", "beamviz", "lab", "--no-browser", "--port=0"]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        info = wait_for_jupyter(server, folder / "runtime", folder / "log")
        assert info["url"].startswith("http://127.0.0.1:")
        assert info["token"] in (folder / "log").read_text()
        with fetch(f"{info['url']}api/contents?token={info['token']}") as listing:
            assert {"tour.ipynb", "clip.flac"} <= {entry["name"] for entry in json.load(listing)["content"]}
        with pytest.raises(urllib.error.HTTPError, match="403"):
            fetch(f"{info['url']}api/contents")
    finally:
        server.terminate()
        server.wait(30)
