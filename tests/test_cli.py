"""The commands, run in this process as `main` would run them from a shell."""

import json
import sys
import warnings
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import pytest

from beamviz import cli
from beamviz.render.chart import CHART_TITLE
from beamviz.render.terminal import text_tree
from tests.support import stand_in, tiny


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds a tiny model, and returns its exit code, stdout and stderr."""
    tiny.model("llama").save_pretrained(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["beamviz", *arguments])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return (stop.value.code, *capsys.readouterr())

    return run


def greedy_text():
    """What the tiny model writes greedily after "4 5", as it would be typed."""
    tokens, _ = tiny.generated(tiny.model("llama"), [4, 5], num_beams=1, max_new_tokens=9)[0]
    return " ".join(map(str, tokens))


def test_the_text_tree():
    assert text_tree(tiny.on_table(num_beams=3).run()._record).split("\n")[:8] == [
        "<s>",
        "├─ a cat </s>  [1]",
        "└─ the",
        "   ├─ ·cat </s>  [2]",
        "   └─ ·dog </s>  [3]",
        "",
        "[1] a cat </s>",
        "    -1.127 / 3^0 = -1.1270, ended with EOS",
    ]


def test_run_and_export(command):
    settings = ["-b", "3", "-n", "6", "--set", "length_penalty=0"]
    code, out, _ = command("run", "model", "4 5", *settings, "--save", "s", "--html", "s.html", "--json")
    expected = tiny.generated(tiny.model("llama"), [4, 5], num_beams=3, max_new_tokens=6, length_penalty=0.0)
    assert (code, [tuple(result["tokens"]) for result in json.loads(out)["results"]]) == (0, [t for t, _ in expected])
    assert json.loads(command("export", "s", "--json")[1]) == json.loads(out)
    assert [command("export", "s", name)[0] for name in ("t.html", "t.csv", "t.svg")] == [0, 0, 0]
    assert Path("t.html").read_bytes() == Path("s.html").read_bytes()
    assert Path("t.csv").read_text("utf-8-sig").startswith('"step"')
    assert {"1", "6", CHART_TITLE} <= set(ElementTree.parse("t.svg").getroot().itertext())
    assert command("export", "s", "t.svg", "--steps", "2-4", "--no-chart")[0] == 0
    assert CHART_TITLE not in Path("t.svg").read_text("utf-8")
    assert "as in 3-8" in command("export", "s", "t.pdf", "--steps", "3")[2]
    assert "are for pictures" in command("export", "s", "t.html", "--no-chart")[2]
    assert command("run", "model", "4 5", "--set", "do_sample=true")[1].endswith("ran with num_beams=4.\n")


def test_diagnose(command):
    arguments = ("diagnose", "model", "4 5", "-n", "2", "--json")
    (found,) = json.loads(command(*arguments)[1])
    assert (found["kind"], found["setting"]) == ("cut_off", "max_new_tokens")
    greedy = greedy_text().split()[0]
    banned = (*arguments, "-b", "1", "--set", f"suppress_tokens=[{greedy}]", "--expected", greedy)
    found = json.loads(command(*banned)[1])[0]
    assert (found["is_cause"], found["setting"]) == (True, "suppress_tokens")


def test_why_not(command):
    greedy = greedy_text()
    answer = json.loads(command("why-not", "model", "4 5", greedy, "-n", "9", "-b", "8", "--fix", "--json")[1])
    assert any("num_beams" in fix["settings"] for fix in answer["fixes"])
    code, out, _ = command("why-not", "model", "4 5", "9", "--set", "suppress_tokens=[9]", "--json")
    assert (code, json.loads(out)["rule"]) == (0, "suppress_tokens")


def test_odds(command):
    odds = json.loads(command("odds", "model", "4 5", "7", "9", "-n", "2", "--samples", "9", "--json")[1])
    assert [name for name, _ in odds["choices"]] == ["7", "9", None]


def test_attribute(command):
    assert [row["text"] for row in json.loads(command("attribute", "model", "4 5", "7", "--json")[1])] == ["4", "5"]


def test_compare(command):
    assert "prompt with “6”" in command("compare", "model", "4 5", "--prompt-b", "4 6", "-n", "3")[1]
    assert "never leaves" in command("compare", "model", "4 5", "--text", greedy_text(), "-b", "1", "-n", "9")[1]


def test_audit_with_a_grid(command):
    Path("rows.csv").write_text("source,reference\n4 5,6 7\n")
    swept = json.loads(command("audit", "model", "rows.csv", "--grid", "early_stopping=true,never", "--json")[1])
    assert [each["setting"] for each in swept["sweep"]["settings"]] == ["early_stopping=True", "early_stopping='never'"]


def test_a_file_of_choices_is_read_as_people_save_it(command):
    stand_in.model().save_pretrained("chat")
    stand_in.TOKENIZER.save_pretrained("chat")
    Path("rows.csv").write_text("source,reference\nSay,café\n", "utf-8")
    arguments = ("audit", "chat", "rows.csv", "--choices", "items.txt", "-b", "2", "-s", "num_return_sequences=2")
    summaries = []
    for text in ("café\ntea", "\ufeffcafé \r\n\r\ntea\t\r\n"):
        Path("items.txt").write_bytes(text.encode())
        summaries.append(json.loads(command(*arguments, "--json")[1]))
    assert summaries[0] == summaries[1]
    assert summaries[0]["ranking"]["widths"]["2"]["hit"] == 1
    Path("items.txt").write_text("café", "cp1252")
    code, _, error = command(*arguments)
    assert (code, "items.txt is not in UTF-8" in error) == (2, True)


def test_exit_code_1_for_no_result_or_a_failed_row(command):
    assert command("run", "model", "4", "--set", f"suppress_tokens={list(range(tiny.VOCAB))}")[0] == 1
    Path("rows.csv").write_text("source,reference\n4,5\nwords,5\n")
    code, out, _ = command("audit", "model", "rows.csv", "-n", "3", "--csv", "out.csv")
    assert (code, "Row 1" in out, Path("out.csv").exists()) == (1, True, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "model", "4", "--set", "num_beam=2"], "Did you mean num_beams"),
        (["run", "model", "4", "--set", "oops"], "NAME=VALUE"),
        (["run", "model", "4", "--save", "missing/s"], "Cannot write"),
        (["run", "model", "4", "--device", "abacus"], "abacus"),
        (["run", "./nowhere", "4"], "Could not load the model"),
        (["audit", "model", "missing.csv"], "no file"),
        (["audit", "model", "a.csv", "--csv", "a.csv"], "overwritten"),
        (["audit", "model", "a.csv", "-b", "wide"], "whole numbers"),
        (["export", "model/config.json"], "not a saved beamviz search"),
        (["export", "s", "out.docx"], ".html"),
    ],
)
def test_a_mistake_is_one_line_and_exit_code_2(arguments, message, command):
    code, out, errors = command(*arguments)
    assert (code, out) == (2, "")
    assert message in errors.splitlines()[-1]


def test_lab_keeps_the_users_changes(command, monkeypatch):
    started = []
    monkeypatch.setattr("jupyterlab.labapp.LabApp.launch_instance", started.append)
    Path("beamviz-notebooks").mkdir()
    Path("beamviz-notebooks/tour.ipynb").write_text("mine")
    assert command("lab", "--no-browser")[0] == 0
    assert (Path("tour.ipynb").read_text(), Path("lesson.ipynb").exists()) == ("mine", True)
    assert {"--allow-root", "--ip=127.0.0.1", "--no-browser"} <= set(started[0])


@pytest.mark.parametrize("is_served_first", [False, True])
def test_compare_gives_a_server_and_a_local_model_each_its_own_options(command, is_served_first):
    stand_in.TOKENIZER.save_pretrained("model")
    options = ["-b", "1", "-n", "4", "--device", "cpu", "-s", "dtype=float32", "-s", "max_requests=200", "--json"]
    stand_in.model().save_pretrained("model")
    with stand_in.serving("llama.cpp", noise=0.5) as served:
        a, b = (served.url, "model") if is_served_first else ("model", served.url)
        code, output, _ = command("compare", a, "The cat", "--model-b", b, *options)
    assert (code, [cause["kind"] for cause in json.loads(output)["causes"]]) == (0, ["weights"])
