"""The commands that run a model on one prompt: run, why-not, diagnose, odds, attribute and compare."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import beamviz
from beamviz.cli.options import (
    Audio,
    Chat,
    Device,
    Json,
    Limit,
    Model,
    Pairs,
    Prompt,
    Width,
    check_targets,
    read_model,
    read_settings,
    settings_for,
)
from beamviz.cli.printing import print_answer, print_search
from beamviz.text.words import visible

if TYPE_CHECKING:
    from beamviz.api import Search


def run(
    model: Model,
    prompt: Prompt,
    num_beams: Width = None,
    max_new_tokens: Limit = None,
    pairs: Pairs = None,
    chat: Chat = False,
    audio: Audio = False,
    device: Device = None,
    save: Annotated[Path | None, typer.Option(help="Also save the search, for beamviz.load and export.")] = None,
    html: Annotated[Path | None, typer.Option(help="Also write an offline page.")] = None,
    as_json: Json = False,
) -> None:
    """Run a search, and print its tree and results."""
    check_targets(save, html)
    settings = read_settings(pairs, num_beams=num_beams, max_new_tokens=max_new_tokens)
    search = _open_search(model, prompt, chat, audio, device, settings)
    print_search(search.run(), as_json)
    if save:
        search.save(save)
    if html:
        search.to_html(html)
    raise typer.Exit(0 if search.results else 1)


def why_not(
    model: Model,
    prompt: Prompt,
    wanted: Annotated[str, typer.Argument(help="The text that you wanted, without the prompt.")],
    num_beams: Width = None,
    max_new_tokens: Limit = None,
    pairs: Pairs = None,
    complete: Annotated[
        bool | None, typer.Option("--complete/--beginning", help="Whether it is a whole output.")
    ] = None,
    max_width: Annotated[
        int | None, typer.Option(help="Find the smallest width that returns it, up to this one.")
    ] = None,
    fix: Annotated[bool, typer.Option("--fix", help="Look for changes of settings that return it.")] = False,
    chat: Chat = False,
    audio: Audio = False,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Say why a search did or did not return a text. Any verdict exits with 0."""
    settings = read_settings(pairs, num_beams=num_beams, max_new_tokens=max_new_tokens)
    search = _open_search(model, prompt, chat, audio, device, settings)
    answer = search.why_not(wanted, complete=complete, max_width=max_width, fix=fix)
    print(json.dumps(answer.to_dict()) if as_json else repr(answer))


def diagnose(
    model: Model,
    prompt: Prompt,
    num_beams: Width = None,
    max_new_tokens: Limit = None,
    pairs: Pairs = None,
    chat: Chat = False,
    audio: Audio = False,
    device: Device = None,
    as_json: Json = False,
    expected: Annotated[str | None, typer.Option(help="A text that the output should contain.")] = None,
    example: Annotated[str | None, typer.Option(help="One text as the model was trained on it.")] = None,
) -> None:
    """Say what is wrong with a call, and what it writes once that is fixed. Exits with 0 in either case."""
    settings = read_settings(pairs, num_beams=num_beams, max_new_tokens=max_new_tokens)
    search = _open_search(model, prompt, chat, audio, device, settings)
    findings = search.diagnose(expected, example)
    data = [finding.to_dict() for finding in findings]
    print_answer(findings, data if as_json else None)


def odds(
    model: Model,
    prompt: Prompt,
    outcome: Annotated[list[str], typer.Argument(help="A text to look for, or several choices.")],
    samples: Annotated[int, typer.Option(help="How many samples to draw.")] = 200,
    budget: Annotated[int, typer.Option(help="How many of the likeliest prefixes to expand.")] = 0,
    max_new_tokens: Limit = None,
    pairs: Pairs = None,
    chat: Chat = False,
    audio: Audio = False,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Say how often sampling writes a text, and at which tokens that is decided."""
    sampling = {"num_beams": 1, "do_sample": True, "num_return_sequences": samples}
    settings = sampling | read_settings(pairs, max_new_tokens=max_new_tokens)
    search = _open_search(model, prompt, chat, audio, device, settings)
    answer = search.odds(outcome if len(outcome) > 1 else outcome[0], budget)
    from beamviz.record.answers_archive import answer_data

    print_answer(answer, answer_data(answer) if as_json else None)


def attribute(
    model: Model,
    prompt: Prompt,
    text: Annotated[str, typer.Argument(help="The beginning of an output.")],
    instead_of: Annotated[str | None, typer.Option(help="A beginning to set it against.")] = None,
    pairs: Pairs = None,
    chat: Chat = False,
    device: Device = None,
    as_json: Json = False,
    spans: Annotated[list[str] | None, typer.Option("--span", help="A part of the prompt to leave out.")] = None,
) -> None:
    """Say which words of the prompt make the model write a text."""
    settings = {"num_beams": 1} | read_settings(pairs)
    search = _open_search(model, prompt, chat, audio=False, device=device, settings=settings)
    table = search.attribute(text, instead_of, spans=spans)
    lines = [f"{effect:+7.2f}  {visible(word)}" for word, effect in table.itertuples(index=False)]
    print_answer("\n".join([*lines, repr(search.answers[-1])]), table.to_dict("records") if as_json else None)


def compare(
    model: Model,
    prompt: Prompt,
    model_b: Annotated[str | None, typer.Option(help="B's model, if it is another.")] = None,
    prompt_b: Annotated[str | None, typer.Option(help="B's prompt, if it is another.")] = None,
    set_b: Annotated[list[str] | None, typer.Option(help="A setting that B changes, as NAME=VALUE.")] = None,
    text: Annotated[str | None, typer.Option(help="In place of B: what another engine wrote.")] = None,
    num_beams: Width = None,
    max_new_tokens: Limit = None,
    pairs: Pairs = None,
    chat: Chat = False,
    audio: Audio = False,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Say where two runs diverge, and whether rounding explains it."""
    has_text = text is not None
    has_b = model_b is not None or prompt_b is not None or bool(set_b)
    if has_text == has_b:
        raise ValueError("Give either --text, or what B changes: --model-b, --prompt-b or --set-b.")
    settings = read_settings(pairs, num_beams=num_beams, max_new_tokens=max_new_tokens)
    if text is not None:
        departure = beamviz.compare(_open_search(model, prompt, chat, audio, device, settings), text)
        print_answer(departure, departure.to_dict() if as_json else None)
        return
    if prompt_b is None:
        prompt_b = prompt
    model_b, settings = model_b or model, {"device": device} | settings
    a = _open_search(model, prompt, chat, audio, None, settings_for(model, model_b, settings))
    b = _open_search(
        model_b, prompt_b, chat, audio, None, settings_for(model_b, model, settings) | read_settings(set_b)
    )
    comparison = beamviz.compare(a, b)
    data = comparison.to_dict()
    print_answer(f"{comparison}\n{a.answers[-1]}" if "tokens" in data else comparison, data if as_json else None)


def _open_search(
    model: str, prompt: str, chat: bool, audio: bool, device: str | None, settings: dict[str, Any]
) -> "Search":
    """Load the model and set up a search, without running it."""
    if chat and audio:
        raise ValueError("--chat and --audio cannot be combined.")
    from beamviz.api import Search

    arguments: dict[str, Any]
    if audio:
        arguments = {"audio": prompt}
    elif chat:
        arguments = {"prompt": [{"role": "user", "content": prompt}]}
    else:
        arguments = {"prompt": prompt}
    arguments["device"] = device
    settings = dict(settings)
    return Search(read_model(model, settings), **arguments | settings)
