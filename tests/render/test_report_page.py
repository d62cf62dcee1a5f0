"""The page of a report works offline, sorts and filters its rows, and keeps the user's text as text."""

import pytest
import torch
from playwright.sync_api import expect
from plotly.offline import get_plotlyjs

import beamviz
from tests.support import tiny
from tests.support.scripts import WORDS, captured
from tests.support.tables import ON_TABLE

pytestmark = pytest.mark.filterwarnings("ignore::beamviz.NoticeWarning")


@pytest.mark.browser
def test_sorting_filtering_and_picking_a_row(page, tmp_path):
    path, requests = tmp_path / "report.html", []
    captured([5, 1, [11, 10, 2], 10], suppress_tokens=[4]).report(progress=False).to_html(path)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    numbers = page.locator("#rows tbody td:first-child")
    expect(page.locator(".bv-causes b").first).to_contain_text("suppress_tokens=[4]")
    expect(page.locator("#row-title")).to_have_text("Row 1: failed")
    expect(page.locator(".bv-tree .main-svg").first).to_be_visible()

    for _ in range(2):
        page.get_by_role("button", name="Row", exact=True).click()
    expect(numbers).to_have_text(["0", "1", "2", "3"])
    page.get_by_role("button", name="Row", exact=True).click()
    expect(numbers).to_have_text(["3", "2", "1", "0"])
    page.get_by_label("which rows").select_option("passed")
    expect(numbers).to_have_text(["0"])
    page.get_by_label("which rows").select_option("")
    page.get_by_label("filter").fill("<B> 2")
    expect(numbers).to_have_text(["2"])
    numbers.click()
    expect(page.locator("#seen")).to_contain_text(f"{WORDS[11]} <b> 2")
    page.get_by_label("filter").fill("")
    numbers.first.click()
    expect(page.locator("#tinted")).to_contain_text(WORDS[11])
    assert page.locator("img").count() == 0
    assert [url for url in requests if not url.startswith(("file:", "data:", "blob:"))] == []
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("document.documentElement.scrollWidth <= 390")


@pytest.mark.browser
def test_an_audit_has_the_same_page(page, tmp_path):
    rows = [("<s>", "the dog"), ("<s>", "a cat"), ("<s>", "<b>")]
    beamviz.audit(tiny.table, rows, num_beams=1, **ON_TABLE).to_html(tmp_path / "audit.html")
    page.goto((tmp_path / "audit.html").as_uri())
    expect(page.locator(".bv-causes b")).to_have_text(["1 of 3 rows: the search loses a reference that scores better."])
    expect(page.locator("#rows tbody td:nth-child(2)")).to_have_text(["found", "search_error", "unreachable"])
    expect(page.locator("#row-title")).to_have_text("Row 1: search_error")
    expect(page.locator(".bv-tree .main-svg").first).to_be_visible()
    page.locator("#rows tbody tr").last.click()
    expect(page.locator("#findings")).to_contain_text("The reference is: <b>")


@pytest.mark.slow
def test_two_hundred_rows_stay_under_fifteen_megabytes(tmp_path):
    prompts = torch.randint(3, tiny.VOCAB, (40, 12), generator=torch.Generator().manual_seed(0))
    with beamviz.capture() as runs:
        tiny.model("llama").generate(prompts, max_new_tokens=64, eos_token_id=None, do_sample=True)
    runs.report(progress=False).to_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    once = len(get_plotlyjs().encode())
    assert once + 5 * (len(page.encode()) - once) < 15e6  # each row is packed on its own
    assert page.count('"view":"') == 40
    assert page.count("* plotly.js v") == 1
