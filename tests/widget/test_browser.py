"""Browser tests that operate the widget in real JupyterLab and Notebook 7."""

import base64
import re

import pytest
from playwright.sync_api import expect

import beamviz
from tests.support.lab import command, frame_numbers, shut_down_kernel, wait_until_idle
from tests.support.viewing import (
    MARKUP_LABELS,
    MARKUP_SEARCH,
    TABLE,
    branches,
    is_inside,
    labels,
    point_at,
    position,
    press,
    save_until_found,
    tab,
    wait_for_frame,
    want,
    winner,
)

pytestmark = pytest.mark.browser


@pytest.mark.hub
def test_step_back_click_play_pause_and_reload(lab, page):
    path = lab.open(
        page,
        'import beamviz\nbeamviz.explore("distilbert/distilgpt2", "The cat sat on the", max_new_tokens=60)',
    )
    press(page, "Step")
    first = ["floor", "bed", "couch", "table", "back", "ground", "bench", "side"]
    assert labels(page)[1:] == [first]
    press(page, "Step")
    best = "".join(column[0] for column in labels(page)[1:])
    expect(page.locator(".bv-ranking tbody tr .bv-text").first).to_contain_text(best)
    assert "of" in labels(page)[2]
    press(page, "Back")
    assert labels(page)[1:] == [first]
    point_at(page, "couch")
    expect(page.locator(".bv-selected")).to_contain_text("rank 3, kept")
    expect(page.locator(".bv-lists")).to_contain_text("What could come next")
    for key, expected in (("ArrowRight", 2), ("ArrowRight", 3), ("ArrowLeft", 2)):
        before = frame_numbers(page)
        page.keyboard.press(key)
        wait_for_frame(page, before)
        assert position(page) == expected

    page.keyboard.press("Space")
    page.wait_for_function("document.querySelector('.bv-position').textContent.split(' ')[1] >= 6")
    paused_at = page.evaluate(
        """() => {
            document.querySelector('.bv-play').click();
            return Number(document.querySelector('.bv-ruler').lastChild.textContent);
        }"""
    )
    page.wait_for_timeout(2500)
    newest = int(page.locator(".bv-ruler span").last.inner_text())
    assert position(page) == newest <= paused_at + 1
    expect(page.locator(".bv-play")).to_have_text("Play")

    drawn = labels(page)
    with page.expect_response(lambda reply: reply.request.method == "PUT" and path.name in reply.url):
        command(page, "docmanager:save")
    saved = path.read_text()
    picture = base64.b64decode(re.search(r"svg\+xml;base64,([\w+/=]+)", saved)[1]).decode()
    assert f">{newest}<" in picture
    assert f"Best beam after step {newest}:" in saved
    assert len(saved) < 200_000
    expect(page.locator(".beamviz-still")).to_be_hidden()
    page.reload()
    page.wait_for_selector(".bv-plot[data-frame]", timeout=90_000)
    wait_until_idle(page)
    assert labels(page) == drawn
    press(page, "Step")
    assert position(page) == newest + 1
    press(page, "Run to end")
    expect(page.locator(".bv-sentence")).to_contain_text("max_new_tokens=60")
    assert "floor of the house" in save_until_found(page, path, "Result:").split("Result:")[1][:60]
    page.keyboard.press("Escape")
    tab(page, "Step")
    expect(page.locator(".bv-rankings")).to_contain_text("Step 60")
    press(page, "Zoom in")
    press(page, "Next close call")
    assert is_inside(page.locator(".bv-ruler .bv-on"), page.locator(".bv-scroll"))
    press(page, "Reset")
    assert len(labels(page)) == 1

    press(page, "Step")
    save_until_found(page, path, "Best beam after step 1:")
    shut_down_kernel(page)
    page.reload()
    expect(page.locator(".beamviz-still img")).to_be_visible(timeout=90_000)
    page.wait_for_timeout(3000)
    assert "Error displaying" not in page.locator(".jp-Notebook").inner_text()


def test_pause_works_when_steps_are_slow(lab, page):
    lab.open(
        page,
        "import beamviz, time\nfrom tests.support.tiny import *\n"
        "beamviz.explore(lambda ids: time.sleep(0.3) or table(ids), [0], max_new_tokens=500)",
    )
    page.get_by_role("button", name="Run to end").click()
    page.wait_for_function("document.querySelector('.bv-position').textContent.split(' ')[1] >= 4")
    page.evaluate(
        """() => {
            const plot = document.querySelector('.bv-tree');
            const last = () => document.querySelector('.bv-ruler').lastChild.textContent;
            window.seen = new Set([last()]);
            plot.on('plotly_afterplot', () => seen.add(last()));
            document.querySelector('.bv-play').click();
        }"""
    )
    page.wait_for_timeout(3000)
    assert page.evaluate("seen.size") <= 2


@pytest.mark.parametrize("host", ["lab", "notebook"])
def test_why_not_fork_compare_and_switch_back(lab, page, host):
    lab.open(page, TABLE, host=host)
    want(page, "the cat")
    page.keyboard.press("Enter")
    expect(page.locator(".bv-answer")).to_contain_text("pruned at step 2: “·cat” ranked 3, 0.134 below")
    expect(page.locator(".bv-plot")).to_contain_text("wanted: fell at step 2")
    wait_until_idle(page)
    original = labels(page)
    press(page, "Find the smallest width")
    expect(page.locator(".bv-answer")).to_contain_text("No width up to 16")

    point_at(page, "cat", nth=1)
    expect(page.locator(".bv-selected")).to_contain_text("pruned")
    press(page, "Continue from this node")
    press(page, "Run to end")
    assert labels(page)[2] == ["cat"]
    expect(winner(page)).to_contain_text("the cat </s>")
    page.get_by_label("compare with").select_option(label="1. original")
    expect(page.locator(".bv-sentence")).to_contain_text("They part at step 2")
    page.get_by_label("branch").select_option(label="1. original")
    expect(winner(page)).to_contain_text("a cat </s>")
    wait_until_idle(page)
    assert labels(page) == original

    point_at(page, "a")
    press(page, "Ban this token")
    expect(page.locator(".bv-sentence")).to_contain_text("“a” is banned by this fork's ban")
    tab(page, "Ask")
    page.get_by_placeholder("a continuation").fill("dog a")
    press(page, "Fork with this text")
    expect(page.locator(".bv-ranking tbody tr").first).to_contain_text("the dog a")


def test_editing_errors_and_downloads(lab, page, tmp_path):
    lab.open(page, TABLE)
    press(page, "Run to end")
    drawn = labels(page)
    page.get_by_placeholder("prompt").fill("bird")
    press(page, "Apply")
    expect(page.locator(".bv-error")).to_contain_text("“bird” is not in the word list")
    assert labels(page) == drawn
    page.get_by_placeholder("prompt").fill("<s> the")
    page.get_by_label("beams", exact=True).fill("3")
    press(page, "Apply")
    expect(page.locator(".bv-error")).to_have_count(0)
    expect(winner(page)).to_contain_text("</s>")  # the old search had ended, so the new one runs to its end
    press(page, "Reset")
    press(page, "Step")
    assert labels(page)[1] == ["dog", "cat", "■"]
    tab(page, "Settings")
    page.get_by_label("temperature").fill("5")
    press(page, "Apply from this step")
    tab(page, "Findings")
    expect(page.locator(".bv-notice")).to_contain_text("temperature=5.0 has no effect")

    press(page, "Share")
    for name, file in (("Save file", "file"), ("Export page", "page"), ("Save picture", "picture")):
        with page.expect_download() as download:
            page.get_by_role("button", name=name).click()
        download.value.save_as(tmp_path / file)
    assert beamviz.load(tmp_path / "file").settings["num_beams"].value == 3
    assert (tmp_path / "page").read_bytes().startswith(b"<!doctype html>")
    assert (tmp_path / "picture").read_bytes().startswith(b"\x89PNG")

    tab(page, "Ask")
    want(page, "a cat")
    press(page, "Why not?")
    press(page, "Clear")
    press(page, "Share")
    with page.expect_download() as download:
        page.get_by_role("button", name="Save SVG").click()
    assert "“a cat" in download.value.path().read_text("utf-8")  # Clear hides an answer, and does not drop it


def test_two_widgets_markup_theme_and_width(lab, page):
    lab.open(
        page, f"import beamviz, torch\nbeamviz.explore({MARKUP_SEARCH})", TABLE, "explorer.search.step();", widgets=2
    )
    first, second = page.locator(".beamviz").all()
    expect(second.locator(".bv-sentence")).to_contain_text("Step 1 kept 2 beams")
    press(page, "Step", first)
    assert labels(first)[1][:7] == MARKUP_LABELS
    assert labels(second)[1] == ["the", "a"]
    press(page, "Step", first)
    assert "$x$ </s>" in first.locator(".bv-ranking tbody tr .bv-text").all_text_contents()
    point_at(page, "␣%{x}", click=False)
    expect(page.locator(".bv-tip").first).to_contain_text("·%{x}")
    assert page.locator(".beamviz img, .beamviz mjx-container").count() == 0

    label = first.locator(".bv-tree [class*=ink-labels] text").first
    light = label.evaluate("text => getComputedStyle(text).fill")
    wide = first.locator(".bv-scroll").bounding_box()["width"]
    command(page, "apputils:change-theme", theme="JupyterLab Dark")
    expect(label).not_to_have_css("fill", light)
    page.set_viewport_size({"width": 1200, "height": 1400})
    page.wait_for_function(f"document.querySelector('.bv-scroll').clientWidth < {wide - 150}")
    command(page, "apputils:change-theme", theme="JupyterLab Light")
    expect(label).to_have_css("fill", light)


def test_bans_forces_and_prompts_survive_apply_and_are_all_saved(lab, page, tmp_path):
    lab.open(page, TABLE)
    press(page, "Run to end")
    point_at(page, "cat")
    press(page, "Ban this token")
    page.get_by_label("beams", exact=True).fill("3")
    press(page, "Apply")
    press(page, "Run to end")
    tab(page, "Ask")
    page.get_by_placeholder("a continuation").fill("a")
    press(page, "Fork with this text")
    page.get_by_placeholder("prompt").fill("<s> dog")
    page.keyboard.press("Enter")
    expect(page.get_by_label("branch").locator("option")).to_have_count(5)
    expect(page.get_by_placeholder("prompt")).to_have_value("<s> dog")
    expect(page.locator(".bv-steering")).to_have_text("forced “·a”; banned “·cat”")
    press(page, "Run to end")
    expect(winner(page)).to_contain_text("a dog </s>")

    press(page, "Share")
    for name, file in (("Save file", "search.beamviz"), ("Export page", "page")):
        with page.expect_download() as download:
            page.get_by_role("button", name=name).click()
        download.value.save_as(tmp_path / file)
    saved = beamviz.explore(str(tmp_path / "search.beamviz")).search
    assert len(saved.branches) == 5
    assert saved.name == "prompt “<s> dog”, still forcing “·a”, still banning “·cat”"
    assert saved.branches[2].name == "after step 0: num_beams=3, still banning “·cat” from step 2"
    assert "“·cat”" in (tmp_path / "page").read_text("utf-8").split('"Settings":')[-1].split("</table>")[0]


def test_a_double_click_acts_once(lab, page):
    lab.open(page, TABLE)
    page.get_by_role("button", name="Step", exact=True).dblclick()
    expect(page.locator(".bv-sentence")).to_contain_text("Step 2")
    for count, (label, name) in enumerate((("the", "Continue from this node"), ("the", "Ban this token")), 2):
        point_at(page, label)
        page.get_by_role("button", name=name).dblclick()
        wait_until_idle(page)
        assert len(branches(page)) == count
    tab(page, "Ask")
    page.get_by_placeholder("a continuation").fill("dog")
    page.get_by_role("button", name="Fork with this text").dblclick()
    wait_until_idle(page)
    assert len(branches(page)) == 4
    expect(page.locator(".bv-ranking tbody tr .bv-text").first).to_have_text("a dog")
    expect(page.locator(".bv-error")).to_have_count(0)


def test_why_not_is_about_the_edited_prompt(lab, page):
    lab.open(page, "import beamviz\nfrom tests.support.tiny import *\nbeamviz.explore(on_table(num_beams=1))")
    want(page, "a cat")
    press(page, "Find the smallest width")
    press(page, "Why not?")
    expect(page.locator(".bv-answer")).to_contain_text("The smallest width that returns it is 2")
    page.get_by_placeholder("prompt").fill("<s> a")
    want(page, "cat")
    press(page, "Why not?")
    expect(page.locator(".bv-answer")).to_contain_text("Found.")


def test_fields_take_what_is_typed(lab, page):
    lab.open(
        page,
        "import beamviz\nfrom tests.support import tiny\nmodel = tiny.build('gpt2')\n"
        "model.generation_config.no_repeat_ngram_size = 1\nbeamviz.explore(model, [4, 5])",
    )
    beams = page.get_by_label("beams", exact=True)
    beams.clear()
    beams.press_sequentially("2.7")
    press(page, "Apply")
    expect(page.locator(".bv-error")).to_contain_text("“beams” takes a whole number, not “2.7”")
    beams.fill("2")
    tab(page, "Settings")
    page.get_by_label("no_repeat_ngram_size").clear()
    press(page, "Apply")
    expect(page.get_by_label("no_repeat_ngram_size")).to_have_value("")
    assert branches(page)[1].replace("\xa0", " ") == "2. after step 0: num_beams=2, no_repeat_ngram_size=None"
    page.get_by_placeholder("prompt").fill("6 7")
    page.get_by_label("branch").select_option(index=0)
    expect(beams).to_have_value("4")
    expect(page.get_by_placeholder("prompt")).to_have_value("6 7")


@pytest.mark.parametrize("host", ["lab", "notebook"])
def test_keys_reach_the_widget_or_the_notebook(lab, page, host):
    path = lab.open(page, TABLE, "'next'", host=host)
    press(page, "Step")
    press(page, "Step")
    point_at(page, "dog")
    expect(page.locator(".bv-selected")).to_contain_text("the dog")
    press(page, "Back")
    expect(page.locator(".bv-selected")).to_have_count(0)  # its node has left the view
    page.locator(".beamviz [role=slider]").first.focus()
    page.keyboard.press("Space")
    expect(page.locator(".bv-sentence")).to_contain_text("the search ended")
    page.locator(".beamviz").focus()
    page.keyboard.type("ddx")
    expect(page.locator(".jp-CodeCell")).to_have_count(2)
    assert "num_beams=2" in save_until_found(page, path, "Result: “a cat &lt;/s&gt;”")
    page.keyboard.press("Shift+Enter")
    expect(page.locator(".jp-InputPrompt").first).to_have_text("[3]:")


@pytest.mark.hub
def test_loading_leaves_no_other_widget_and_an_answer_opens_at_its_fall(lab, page):
    path = lab.open(
        page,
        "import os\ndel os.environ['HF_HUB_DISABLE_PROGRESS_BARS']\nimport beamviz\n"
        "search = beamviz.explore('distilbert/distilgpt2', 'The cat sat on the').search\n"
        "search.run().why_not(' mat')\nbeamviz.explore(search)",
    )
    expect(page.locator(".bv-plot")).to_contain_text("wanted: fell at step 1")
    assert save_until_found(page, path, "beamviz-still").count("widget-view+json") == 1


def test_picking_a_captured_run(lab, page):
    lab.open(
        page,
        "import beamviz, torch\nfrom tests.support import tiny\n"
        "model, ids = tiny.model('gpt2'), torch.tensor([[4, 5], [6, 7]])\n"
        "with beamviz.capture() as runs:\n"
        "    model.generate(ids[:1], max_time=60)\n"
        "    model.generate(ids, max_new_tokens=3)\n"
        "beamviz.explore(runs)",
    )
    runs, prompt = page.locator(".bv-rows tr"), page.get_by_placeholder("prompt", exact=True)
    expect(prompt).to_have_value("4 5")
    runs.nth(2).click()
    expect(prompt).to_have_value("6 7")
    runs.first.click()
    expect(page.locator(".bv-error")).to_contain_text("Run 0 cannot be stepped. max_time")
    expect(page.locator(".bv-rows .bv-on")).to_contain_text("6 7")


def test_the_causes_of_many_runs_are_grouped_and_fixed_together(lab, page, tmp_path):
    code = "import beamviz\nfrom tests.support.scripts import *\nbeamviz.explore(captured(suppress_tokens=[4]))"
    lab.open(page, code)
    rows = page.locator(".bv-rows tr")
    expect(rows.filter(has_text="loop")).to_have_count(3)
    tab(page, "Findings")
    page.get_by_role("button", name="Find the causes").dblclick()
    expect(page.locator(".bv-findings")).to_contain_text("suppress_tokens=[4] (which you set) spoils 3 of 5 rows")
    assert page.locator(".beamviz").bounding_box()["height"] <= 600
    page.get_by_role("button", name="Fix these rows").dblclick()
    expect(rows.filter(has_text="suppress_tokens fixed")).to_have_count(3)
    rows.nth(2).click()
    expect(page.locator(".bv-prose")).to_contain_text("4 5 6 7 8")
    expect(rows.nth(2)).to_have_class("bv-on")

    press(page, "Share")
    with page.expect_download() as download:
        page.get_by_role("button", name="Save file").click()
    download.value.save_as(tmp_path / "runs")
    assert [len(run.branches) for run in beamviz.load(tmp_path / "runs")] == [2, 2, 2, 1, 1]


def test_a_finding_shows_unasked_and_a_fix_takes_one_click(lab, page):
    lab.open(page, "import beamviz\nfrom tests.support.tiny import *\nbeamviz.explore(on_table(max_new_tokens=2))")
    press(page, "Run to end")
    expect(page.get_by_role("tab", name="Findings")).to_have_text("Findings 1")
    tab(page, "Findings")
    expect(page.locator(".bv-advice")).to_contain_text("max_new_tokens=2, which you set, cut the text off")
    expect(page.get_by_role("button", name="Fix it")).to_have_count(0)  # until a rerun, it is only a note
    page.get_by_role("button", name="Find the cause").dblclick()
    expect(page.locator(".bv-advice")).to_contain_text("Pass max_new_tokens=")
    expect(page.get_by_role("button", name="Find the cause")).to_be_hidden()
    page.get_by_role("button", name="Fix it").dblclick()
    expect(winner(page)).to_contain_text("a cat </s>")
    expect(page.locator(".bv-advice")).to_have_count(0)
    assert len(branches(page)) == 2
    page.get_by_label("branch").select_option(index=0)
    tab(page, "Findings")
    expect(page.get_by_role("button", name="Fix it")).to_be_visible()  # the cause has stayed with its branch
    page.get_by_label("branch").select_option(index=1)
    want(page, "the dog")
    press(page, "Find a fix")
    expect(page.locator(".bv-answer")).to_contain_text("A rerun with num_beams=1 returns it")
    expect(page.locator(".bv-advice.bv-report .bv-words").first).to_have_text("num_beams=1")
    page.get_by_role("button", name="Apply this fix").first.click()
    expect(page.get_by_label("branch").locator("option")).to_have_count(3)
    expect(winner(page)).to_contain_text("the dog </s>")


def test_odds_colour_the_tree_and_a_node_tints_the_prompt(lab, page):
    sampling = "num_beams=1, do_sample=True, num_return_sequences=100, seed=0, max_new_tokens=3, eos_token_id=1"
    lab.open(
        page, f"import beamviz\nfrom tests.support.tiny import *\nbeamviz.explore(table, 'cat dog', WORDS, {sampling})"
    )
    tab(page, "Ask")
    page.get_by_placeholder("a text to look for").fill("cat")
    page.keyboard.press("Enter")
    expect(page.locator(".bv-report")).to_contain_text("Has “cat”: 19.")
    expect(page.locator(".bv-legend")).to_contain_text("all fail")
    wait_until_idle(page)
    point_at(page, "the")
    press(page, "Which words?")
    expect(page.locator(".bv-report").first).to_contain_text("Without “")
    page.keyboard.press("Escape")
    expect(page.locator(".bv-report:visible")).to_have_count(1)
    expect(page.locator(".bv-saved")).to_contain_text("Without “")
