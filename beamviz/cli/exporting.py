"""The export command, which converts a saved search without loading a model."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from beamviz.cli.options import Json, check_targets
from beamviz.cli.printing import print_search
from beamviz.text.words import visible

if TYPE_CHECKING:
    from beamviz.api import Search


_FONT_SIZE = 11


def export(
    saved: Annotated[Path, typer.Argument(help="A saved search.")],
    target: Annotated[
        Path | None, typer.Argument(help="A .html page, .csv table, or .svg, .pdf or .png picture; else it is printed.")
    ] = None,
    steps: Annotated[str | None, typer.Option(help="The steps in a picture, as in 3-8.")] = None,
    chart: Annotated[bool, typer.Option(help="Whether a picture has the score chart.")] = True,
    font_size: Annotated[float, typer.Option(help="The size of a picture's tokens, in pixels.")] = _FONT_SIZE,
    as_json: Json = False,
) -> None:
    """Turn a saved search into a page, a table or a picture. Needs no model."""
    suffix = None if target is None else target.suffix.lower()
    is_picture = suffix in (".svg", ".pdf", ".png")
    if not is_picture and suffix not in (None, ".html", ".csv"):
        raise ValueError(f"Cannot tell what to write to {target}; end its name with .html, .csv, .svg, .pdf or .png.")
    has_picture_options = steps is not None or not chart or font_size != _FONT_SIZE
    if has_picture_options and not is_picture:
        raise ValueError("--steps, --no-chart and --font-size are for pictures: .svg, .pdf or .png.")
    if steps is not None and not re.fullmatch(r"\d+-\d+", steps):
        raise ValueError(f"--steps takes the first and the last step, as in 3-8, not {visible(steps)}.")
    check_targets(target, reading=(saved,))
    from beamviz import api

    search = api.load(saved)
    if isinstance(search, api.Runs):
        raise ValueError(f"{saved} holds a whole capture. Open it with beamviz.load, and save the run that you want.")
    search.seek(len(search.steps))
    if target is None:
        print_search(search, as_json)
        return
    if suffix == ".html":
        search.to_html(target)
    elif suffix == ".csv":
        _write_table(search, target)
    else:
        span = None if steps is None else [int(number) for number in steps.split("-")]
        search.to_image(target, steps=span, chart=chart, font_size=font_size)
    print(json.dumps({"written": str(target)}) if as_json else f"Wrote {visible(str(target))}")


def _write_table(search: "Search", target: Path) -> None:
    from beamviz.render.dataframe import write_csv

    table = search.to_dataframe().astype(object)
    # A spreadsheet would round a 64-bit key if it were a number, so keys are written as hexadecimal text.
    table[["key", "parent"]] = table[["key", "parent"]].map(lambda key: f"0x{key % 2**64:016x}")
    write_csv(target, list(table.columns), table.where(table.notna(), None).itertuples(index=False))
