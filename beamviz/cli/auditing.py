"""The audit command, which runs a model on a whole test set."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from beamviz.cli.options import Device, Json, Limit, Model, Pairs, check_targets, read_grid, read_model, read_settings
from beamviz.cli.printing import print_answer


def audit(
    model: Model,
    table: Annotated[Path, typer.Argument(help="CSV, TSV, JSON, .xlsx or Parquet; or a text file of sources.")],
    references: Annotated[Path | None, typer.Argument(help="A text file of references, line by line.")] = None,
    prefix: Annotated[str, typer.Option(help="Put before every source.")] = "",
    chat: Annotated[
        bool, typer.Option("--chat", help="Send each text source as a user's message, through the chat template.")
    ] = False,
    widths: Annotated[str | None, typer.Option("--num-beams", "-b", help="A width, or several, as in 1,4,8.")] = None,
    max_new_tokens: Limit = None,
    pairs: Pairs = None,
    out: Annotated[Path | None, typer.Option(help="A JSON Lines journal; run again with it to resume.")] = None,
    csv: Annotated[Path | None, typer.Option(help="Also write the rows for a spreadsheet.")] = None,
    html: Annotated[Path | None, typer.Option(help="Also write an offline page of the causes and rows.")] = None,
    source: Annotated[str, typer.Option(help="The name of the source column.")] = "source",
    reference: Annotated[str, typer.Option(help="The name of the reference column.")] = "reference",
    encoding: Annotated[str | None, typer.Option(help="The input's encoding, where it cannot be told.")] = None,
    match: Annotated[
        str | None, typer.Option(metavar="contains", help="Count an output that contains its reference as found.")
    ] = None,
    grid: Annotated[
        list[str] | None, typer.Option(help="A setting and values to try, as in length_penalty=0,1,2. May be repeated.")
    ] = None,
    metric: Annotated[
        str | None, typer.Option(help="Compare settings and widths on chrf, bleu, wer, hit@10 or ndcg@10.")
    ] = None,
    choices: Annotated[Path | None, typer.Option(help="A UTF-8 file of the texts to rank, one on each line.")] = None,
    exact: Annotated[bool, typer.Option("--exact", help="Also find the true best results of each row.")] = False,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Judge every reference of a test set. Runs on several GPUs or machines under torchrun."""
    if os.environ.get("RANK", "0") == "0":  # under torchrun, only the first rank writes files
        check_targets(out, csv, html, reading=(table, references, choices))
    num_beams = None if widths is None else _read_widths(widths)
    settings = read_settings(pairs, num_beams=num_beams, max_new_tokens=max_new_tokens)
    if choices is not None:
        try:
            settings["choices"] = [
                line.rstrip() for line in choices.read_text("utf-8-sig").splitlines() if line.strip()
            ]
        except UnicodeDecodeError as error:
            raise ValueError(f"{choices} is not in UTF-8. Save it in that encoding.") from error
    from beamviz import auditing

    rows = table if references is None else (table, references)
    options: dict[str, Any] = {
        "prefix": prefix,
        "chat": chat,
        "out": out,
        "source": source,
        "reference": reference,
        "encoding": encoding,
        "match": match,
        "device": device,
        "grid": read_grid(grid) if grid else None,
        "metric": metric,
        "exact": exact,
    }
    served_or_name = read_model(model, settings)
    result = auditing.audit(served_or_name, rows, **options | settings)
    if result is None:  # not the first rank
        return
    print_answer(result, result.summary if as_json else None)
    if csv:
        result.to_csv(csv)
    if html:
        result.to_html(html)
    any_row_failed = any(totals["verdicts"]["error"] for totals in result.summary["widths"].values())
    raise typer.Exit(1 if any_row_failed else 0)


def _read_widths(text: str) -> list[int]:
    parts = text.split(",")
    if not all(part.strip().isdecimal() for part in parts):
        raise ValueError(f"--num-beams takes whole numbers, as in 1,4,8, not {text!r}.")
    return [int(part) for part in parts]
