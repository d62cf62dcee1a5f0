"""The table of runs shows what a saved file holds literally."""

import pytest

from beamviz.answers.line import Line
from beamviz.render.runs_table import as_html


@pytest.mark.parametrize("lines", [[], [Line("a prompt", "an output", 1, None, ())]])
def test_a_notice_is_escaped(lines):
    assert "&lt;b&gt;" in as_html(lines, ["<b>"])
