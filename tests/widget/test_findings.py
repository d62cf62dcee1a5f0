"""Findings and fixes belong to their branch or row, and add up. These tests press the controls without a browser."""

import ipywidgets as w
import pytest

import beamviz
from tests.support import scripts, stand_in, tiny
from tests.support.tiny import on_table

pytestmark = pytest.mark.filterwarnings("ignore::beamviz.NoticeWarning")


def in_view(widget):
    if widget.layout.display != "none":
        yield widget
        for child in getattr(widget, "children", ()):
            yield from in_view(child)


def buttons(explorer, label):
    return [each for each in in_view(explorer) if isinstance(each, w.Button) and each.description == label]


def words(explorer):
    return " ".join(each.value for each in in_view(explorer) if isinstance(each, w.HTML))


def opened(subject, tab="Findings"):
    explorer = beamviz.explore(subject)
    explorer._on_event({"type": "click", "target": f"tab:{tab}"})
    return explorer


@pytest.mark.hub
@pytest.mark.parametrize("label", ["Fix it", "Fix these rows"])
def test_fixing_one_cause_leaves_the_other_and_fixes_add_up(pretrained, label):
    model, tokenizer = pretrained("distilbert/distilgpt2")
    rows = [tokenizer.encode(text) for text in ("The capital of France is ", "It was a long and rather cold night in")]
    padded = scripts.torch.tensor([row + [50256] * (9 - len(row)) for row in rows])
    with beamviz.capture(tokenizer) as runs:
        model.generate(padded, attention_mask=(padded != 50256).long(), max_new_tokens=6, pad_token_id=50256)
    explorer = opened(runs)
    buttons(explorer, "Find the causes in all rows")[0].click()
    assert words(explorer).count("tokens of padding") == 1
    assert "padded on the right" not in words(explorer)

    buttons(explorer, label)[0].click()
    assert "⚠ trailing_space" in explorer._canvas.table
    [other] = buttons(explorer, label)
    other.click()
    assert not buttons(explorer, label)
    right = model.generate(**tokenizer("The capital of France is", return_tensors="pt"), max_new_tokens=6)[0, -6:]
    assert explorer.search.run().results[0].tokens == tuple(right.tolist())
    fixed = explorer.search
    for row in (1, 0):
        explorer._on_event({"type": "click", "target": f"row:{row}"})
    assert explorer.search is fixed


def test_an_edit_of_the_prompt_stays_with_its_row():
    with beamviz.capture([f" w{number}" for number in range(24)]) as runs:
        tiny.model("gpt2").generate(scripts.torch.tensor([[4, 5], [6, 7]]), max_new_tokens=2)
    explorer = opened(runs)
    [field] = [each for each in in_view(explorer) if getattr(each, "placeholder", None) == "prompt"]
    field.value = "w8"
    explorer._on_event({"type": "click", "target": "row:1"})
    assert field.value.endswith("w7")
    assert "Not applied yet" not in words(explorer)
    explorer._on_event({"type": "click", "target": "row:0"})
    assert field.value == "w8"
    assert "Not applied yet: prompt." in words(explorer)


def test_the_causes_can_be_looked_for_again_after_a_failure(monkeypatch):
    runs = scripts.captured(suppress_tokens=[4])
    explorer = opened(runs)
    with monkeypatch.context() as patch:
        patch.setattr("beamviz.analysis.diagnose.many_rows.diagnose_rows", fail_as_a_server)
        buttons(explorer, "Find the causes in all rows")[0].click()
    buttons(explorer, "Find the causes in all rows")[0].click()
    assert "spoils 3 of 5 rows" in words(explorer)


async def fail_as_a_server(*_):
    raise beamviz.backends.server.connection.ServerError("The server is down.")


def test_the_odds_of_two_prompts_name_their_prompts():
    search = on_table(num_beams=1, do_sample=True, num_return_sequences=20, seed=0)
    other = search.fork(prompt="<s> a").fork(num_return_sequences=30)
    odds = [each.odds("cat", progress=False) for each in (search, other)]
    for html in (words(opened(other, "Ask")), beamviz.compare(*odds).html()):
        assert "“&lt;s&gt;”" in html
        assert "“&lt;s&gt; a”" in html


def test_the_exports_of_a_comparison_have_answers_that_came_later(tmp_path):
    a = on_table().run()
    b = a.fork(prompt="the a").run()
    comparison = beamviz.compare(a, b)
    b.attribute("cat", progress=False)
    comparison.to_image(tmp_path / "picture.svg")
    comparison.to_html(tmp_path / "page.html")
    assert "B: The model gives" in (tmp_path / "picture.svg").read_text("utf-8")
    assert "The model gives" in (tmp_path / "page.html").read_text("utf-8").rpartition('"Answers":')[2]


def test_a_comparison_with_ollama_has_a_page(tmp_path):
    local = beamviz.Search(stand_in.model(), "The cat", stand_in.TOKENIZER, num_beams=1, max_new_tokens=3)
    with stand_in.serving("ollama") as served:
        remote = beamviz.Search(beamviz.Server(served.url), "The cat", num_beams=1, max_new_tokens=2)
        beamviz.compare(local, remote).to_html(tmp_path / "page.html")
    assert "Compared with another search" in (tmp_path / "page.html").read_text("utf-8")


@pytest.mark.hub
def test_a_fixed_row_is_still_listed_without_its_special_tokens(pretrained):
    model, tokenizer = pretrained("distilbert/distilgpt2")
    with beamviz.capture(tokenizer) as runs:
        model.generate(**tokenizer(["<|endoftext|>My dog likes to "] * 2, return_tensors="pt"), max_new_tokens=4)
    explorer = opened(runs)
    buttons(explorer, "Find the causes in all rows")[0].click()
    buttons(explorer, "Fix these rows")[0].click()
    assert explorer._canvas.table.count('data-tip="My dog likes to"') == 2
