"""The check command, which runs an unchanged script under capture and reports on its calls."""

import contextlib
import functools
import itertools
import json
import os
import sys
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from beamviz.analysis.diagnose.kinds import refuse_misspelled
from beamviz.capturing.patch import CallLog, capturing_into
from beamviz.cli.options import Json, check_targets
from beamviz.cli.script import counting_in_children, run_script

if TYPE_CHECKING:
    from beamviz.api.script_report import ScriptReport

_OWN_OPTIONS = ("--html", "--ignore", "--json", "--max-requests", "--save", "--baseline")


def check(
    script: Annotated[str, typer.Argument(help="A Python file or, with -m, a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own arguments.")] = None,
    is_module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A cause, a setting, a symptom or not_checked, which does not count."),
    ] = None,
    html: Annotated[Path | None, typer.Option(help="Also write the report as an offline page.")] = None,
    as_json: Json = False,
    max_requests: Annotated[
        int | None, typer.Option(min=0, help="Allow this many requests to each server, even if they cost money.")
    ] = None,
    save: Annotated[Path | None, typer.Option(help="Also save the calls, as a baseline for later.")] = None,
    baseline: Annotated[
        Path | None, typer.Option(help="Saved calls that were good. A changed output fails, and its cause is sought.")
    ] = None,
) -> None:
    """Run a script, and check its calls to generate. Exits with 1 if any fails, and with 2 if any is not checked."""
    if not is_module and not os.path.exists(script):
        raise ValueError(f"There is no file {script}. To run a module, put -m before it.")
    misplaced = _misplaced_options(script, arguments or [], has_baseline=baseline is not None)
    check_targets(html, save, reading=(Path(script), *filter(None, [baseline])))
    if baseline is not None:
        _check_baseline(baseline)
    for name in ignore or ():
        refuse_misspelled(name)
    # The script may change the directory.
    page, save, baseline = (None if path is None else path.resolve() for path in (html, save, baseline))
    process, models = os.getpid(), weakref.WeakSet[Any]()

    @functools.cache
    def script_report() -> "ScriptReport":
        from beamviz.api.script_report import ScriptReport  # this imports torch, which the script must do first

        return ScriptReport(log, ignore or (), max_requests)

    def make_room(model: Any) -> None:
        if model not in models and save is None and baseline is None:  # those need every model at the end
            models.add(model)
            script_report().release_dropped_models()

    log = CallLog(before_generate=make_room)
    # With --json, the standard output holds nothing but the report.
    output = sys.stderr if as_json else sys.stdout
    with contextlib.redirect_stdout(output), capturing_into(log) as tally, counting_in_children(tally):
        script_code = run_script(script, arguments or [], is_module)
    if os.getpid() != process:  # the script has forked, and this is the child
        raise typer.Exit(script_code)
    for option in misplaced:
        print(f"beamviz: {option} went to the script. If it is for beamviz, put it before {script}.", file=sys.stderr)
    report = script_report().finish(progress=sys.stderr.isatty())
    if report is None:
        reason = " ".join(script_report().notices()) or "It must call generate, a pipeline or the openai client."
        print(f"beamviz: No call was captured in {script}. {reason}", file=sys.stderr)
        raise typer.Exit(script_code or 2)
    comparison = None if baseline is None else script_report().compare_with(baseline)
    if as_json:
        compared = {} if comparison is None else {"causes": comparison.causes.to_dict(), **comparison.to_dict()}
        print(json.dumps(report.to_dict() | ({"baseline": compared} if compared else {})))
    else:
        print(report if comparison is None else f"{report}\n\nAgainst the baseline: {comparison}")
        if comparison is not None and comparison.changed:
            print(repr(comparison.causes))
    if page is not None:
        report._baseline = None if comparison is None else comparison.causes
        report.to_html(page)
    if save is not None:
        script_report().runs.save(save)
        doubt = "" if report.ok else " Not every row passed, so it is a poor baseline."
        print(f"beamviz: The calls are saved in {save.name}.{doubt}", file=sys.stderr)
    if script_code or report.interrupted:
        raise typer.Exit(script_code or 130)
    if report.counts["failed"] or report.causes or (comparison is not None and comparison.changed):
        raise typer.Exit(1)
    if not report.ok or (comparison is not None and not comparison.ok):
        raise typer.Exit(2)


def _misplaced_options(script: str, arguments: list[str], *, has_baseline: bool) -> list[str]:
    """List the options of this command that come after the script, which may have options of the same names.

    A baseline there is refused if it is one of beamviz's, since the check would pass with nothing compared.
    """
    words = [word for argument in arguments for word in argument.split("=", 1)]
    for option, value in itertools.pairwise(words):
        if option == "--baseline" and not has_baseline and (value.endswith(".beamviz") or _holds_runs(Path(value))):
            raise ValueError(
                f"--baseline would go to the script, and nothing would be compared. Put it before {script}."
            )
    return [option for option in _OWN_OPTIONS if option in words]


def _holds_runs(path: Path) -> bool:
    with contextlib.suppress(ValueError, OSError):
        _check_baseline(path)
        return True
    return False


def _check_baseline(path: Path) -> None:
    """Refuse a wrong file before the script is run. This does not import torch, which the script must do first."""
    from beamviz.record.container import unpack

    if "runs" not in unpack(path)[0]:
        raise ValueError(f"{path} holds one search. A baseline is written by check --save, or by runs.save.")
