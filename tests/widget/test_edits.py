"""Browser tests that the widget never shows an answer beside inputs that did not produce it."""

import pytest
from playwright.sync_api import expect

from tests.support.lab import wait_until_idle
from tests.support.viewing import TABLE, branches, point_at, position, press, tab, want, winner

pytestmark = pytest.mark.browser


def test_an_edit_is_marked_until_it_is_applied_or_undone(lab, page):
    lab.open(page, TABLE)
    prompt, unapplied = page.get_by_placeholder("prompt"), page.locator(".bv-unapplied")
    prompt.fill("<s> a")
    expect(prompt).to_have_css("outline-style", "dashed")
    tab(page, "Settings")
    page.get_by_label("repetition_penalty").fill("2")
    page.keyboard.press("Tab")
    expect(unapplied).to_contain_text("Not applied yet: repetition_penalty, prompt.")
    press(page, "Undo")
    expect(prompt).to_have_value("<s>")
    expect(unapplied).to_be_hidden()
    expect(prompt).not_to_have_css("outline-style", "dashed")

    for number, (name, value) in enumerate((("min_new_tokens", "2"), ("seed", "5")), 2):
        page.get_by_label(name).fill(value)
        page.keyboard.press("Enter")
        expect(page.get_by_label("branch").locator("option")).to_have_count(number)
        assert f"{name}={value}" in branches(page)[-1]
    expect(unapplied).to_be_hidden()
    tab(page, "Ask")
    want(page, "a cat")
    page.get_by_label("up to", exact=True).press("Enter")
    expect(page.locator(".bv-answer")).to_contain_text("The smallest width")


def test_a_field_can_be_typed_back_to_what_it_held_before_enter(lab, page):
    lab.open(page, TABLE)
    prompt = page.get_by_placeholder("prompt")
    prompt.click()
    page.keyboard.press("End")
    page.keyboard.type(" a")
    page.keyboard.press("Enter")
    expect(page.get_by_label("branch").locator("option")).to_have_count(2)
    page.keyboard.press("Backspace")
    page.keyboard.press("Backspace")
    page.keyboard.press("Tab")
    expect(page.locator(".bv-unapplied")).to_contain_text("Not applied yet: prompt.")


def test_every_question_is_about_the_edited_prompt(lab, page):
    sampling = "num_beams=1, do_sample=True, num_return_sequences=20, seed=0, max_new_tokens=1"
    lab.open(page, TABLE.replace("on_table()", f"on_table({sampling})"))
    prompt = page.get_by_placeholder("prompt")
    prompt.fill("<s> a")
    tab(page, "Ask")
    page.get_by_placeholder("a text to look for").fill("cat")
    press(page, "Find the odds")
    expect(page.locator(".bv-report:visible")).to_contain_text(
        "It is certainly between 90"
    )  # after "<s>" it is impossible

    point_at(page, "cat")
    prompt.fill("dog the")
    press(page, "Which words?")
    expect(page.locator(".bv-attribution")).to_contain_text("dog the")
    prompt.fill("<s> cat")
    press(page, "Run to end")
    expect(winner(page)).to_contain_text("</s>")
    prompt.fill("<s> dog")
    page.get_by_label("compare with").focus()
    page.get_by_label("compare with").select_option(index=1)
    expect(page.locator(".bv-sentence")).to_contain_text("A (prompt with “dog”)")
    prompt.fill("a a")
    tab(page, "Ask")
    page.get_by_placeholder("a continuation").fill("dog")
    press(page, "Fork with this text")
    assert "“a a” after step 0" in branches(page)[-1].replace("\xa0", " ")
    expect(page.locator(".bv-unapplied")).to_be_hidden()


def test_a_selection_goes_when_its_text_is_no_longer_read(lab, page):
    lab.open(page, TABLE)
    press(page, "Step")
    tab(page, "Text")
    page.locator(".bv-prose [data-do]").first.click()
    expect(page.locator(".bv-selected")).to_contain_text("the")
    press(page, "Step")  # "a cat" overtakes "the dog"
    expect(page.locator(".bv-prose")).to_have_text("a cat")
    expect(page.locator(".bv-selected")).to_have_count(0)


def test_step_applies_an_edit_of_a_finished_search_and_enter_alone_does_nothing(lab, page):
    lab.open(page, TABLE.replace("on_table()", "on_table().run()"))
    expect(page.get_by_role("button", name="Apply")).to_have_count(0)
    page.get_by_placeholder("prompt").press("Enter")
    wait_until_idle(page)
    assert position(page) == 3
    page.get_by_placeholder("prompt").fill("<s> the")
    press(page, "Step")
    assert (position(page), len(branches(page))) == (1, 2)


def test_escape_goes_back_to_the_best_text_and_another_text_is_marked(lab, page):
    lab.open(page, TABLE.replace("on_table()", "on_table().run()"))
    point_at(page, "dog")
    tab(page, "Text")
    expect(page.locator(".bv-prose")).to_contain_text("This is not the best text")
    page.keyboard.press("Escape")
    expect(page.locator(".bv-prose")).to_have_text("a cat </s>")
