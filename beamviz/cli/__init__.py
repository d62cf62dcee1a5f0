"""The command line. This module lists the commands, and the modules beside it define them.

A command's docstring is its help text. ``--help`` must not wait for torch to load, so these modules import the rest of
beamviz inside the functions that need it.
"""

import os
import sys
import warnings
from typing import Annotated

import typer

import beamviz
from beamviz.cli.auditing import audit
from beamviz.cli.checking import check
from beamviz.cli.exporting import export
from beamviz.cli.jupyter import lab
from beamviz.cli.searching import attribute, compare, diagnose, odds, run, why_not
from beamviz.text.words import visible

app = typer.Typer(
    help=(
        "A debugger for decoding. Exit codes: 0 done; 1 a cause was found, there is no result, or some rows failed; "
        "2 bad input, or something was not checked; 130 interrupted."
    ),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

# `--help` lists the commands in this order.
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(lab)
app.command(context_settings={"allow_interspersed_args": False})(check)  # options after the script are its own
app.command()(run)
app.command("why-not")(why_not)
app.command()(diagnose)
app.command()(odds)
app.command()(attribute)
app.command()(compare)
app.command()(audit)
app.command()(export)


def _show_version(asked: bool) -> None:
    if asked:
        print(beamviz.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Declares the options that come before the name of a command."""


def main() -> None:
    """Run the command in `sys.argv`. A user's mistake is reported in one line with exit code 2, not as a traceback."""
    if sys.argv[1:2] != ["check"]:  # a script gets the environment that it would have had
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
        if not sys.stderr.isatty():
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"beamviz: {visible(str(message))}\n"
    try:
        app(prog_name="beamviz")
    except (ValueError, TypeError, OSError) as error:
        print(f"beamviz: {visible(str(error))}", file=sys.stderr)
        sys.exit(2)
