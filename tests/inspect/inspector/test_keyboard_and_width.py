"""The keyboard alone, and narrow windows."""

import pytest
from playwright.sync_api import expect

from .actions import click, control, settle, visit

pytestmark = pytest.mark.slow

CUT_FIGURES = r"""(root) => {
  const found = [];
  const texts = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  for (let text; (text = texts.nextNode()); ) {
    for (const { 0: figure, index } of text.data.matchAll(/\d(?:[\d.]|,\d)*/g)) {
      const range = new Range();
      range.setStart(text, index);
      range.setEnd(text, index + figure.length);
      const parts = [...range.getClientRects()];
      let isCut = parts.some((part) => part.top !== parts[0].top);
      for (let at = text.parentElement; parts.length && at !== root; at = at.parentElement) {
        const [{ overflowX }, { right }] = [getComputedStyle(at), at.getBoundingClientRect()];
        if (overflowX === "auto") break;
        isCut ||= overflowX === "hidden" && parts[0].right > right + 1;
      }
      if (isCut) found.push(figure);
    }
  }
  return found;
}"""


def test_the_skip_link(page):
    visit(page, "reviews", tab="shards")
    settle(page)
    address = page.url
    page.keyboard.press("Tab")
    expect(control(page, "Skip to the content", "link")).to_be_in_viewport()
    page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    expect(control(page, "Records", "link")).to_be_focused()
    assert page.url == address


def test_focus_survives_a_redraw(page):
    visit(page, "events")
    control(page, "Next page").press("Enter")
    expect(page.locator(".total")).to_contain_text("31")
    expect(control(page, "Next page")).to_be_focused()
    page.keyboard.press("Enter")
    expect(control(page, "Next page")).to_be_disabled()
    expect(page.locator(".controls button:focus")).to_be_enabled()

    control(page, "61", "link").press("Enter")
    expect(page.locator("dialog h2")).to_have_text("Record 61")
    page.keyboard.press("ArrowRight")
    expect(page.locator("dialog h2")).to_have_text("Record 62")
    page.keyboard.press("Escape")
    expect(control(page, "62", "link")).to_be_focused()

    click(page, "Batch preview", "link")
    options = page.get_by_label("Options of point")
    options.fill("(3, 3)")
    options.press("Enter")
    expect(page.locator(".batch thead")).to_contain_text("[16, 3, 3]")
    expect(options).to_be_focused()


def test_no_figure_is_cut_at_400_pixels(page):
    page.set_viewport_size({"width": 400, "height": 800})
    for view, shown in [
        ({}, ".records .chart"),
        ({"tab": "schema"}, ".schema .chart"),
        ({"tab": "preview"}, ".batch"),
        (
            {"tab": "preview", "specs": '{"point": ["Fixed", "9"]}'},
            ".batch th:nth-child(2):last-child",
        ),
        ({"tab": "preview", "row": 1}, "dialog .padding, dialog .values"),
        ({"record": 1}, "dialog .values a"),
    ]:
        visit(page, "events", **view)
        expect(page.locator(shown).first).to_be_attached()
        settle(page)
        assert page.locator("body").evaluate(CUT_FIGURES) == [], view
        assert page.evaluate("() => document.documentElement.scrollWidth") == 400


def test_splits_can_be_compared_at_400_pixels(page):
    page.set_viewport_size({"width": 400, "height": 2000})
    visit(page, "days.train", tab="schema")
    expect(page.locator(".paired")).to_have_count(2)
    click(page, "url")
    for chart in page.locator(".paired").all():
        expect(chart).to_be_in_viewport(ratio=1)


def test_common_values_that_start_alike_read_differently(page):
    visit(page, "days.train", tab="schema")
    labels = page.locator(".paired .values")
    expect(labels).to_have_count(5)
    assert len(set(labels.all_inner_texts())) == 5
    assert labels.evaluate_all("(all) => all.every((one) => one.scrollWidth <= one.clientWidth)")


def test_a_table_keeps_its_sideways_scroll(page):
    page.set_viewport_size({"width": 400, "height": 800})
    table = page.locator(".records")
    for tab, button in (("records", "Next page"), ("preview", "Next step")):
        visit(page, "events", tab=tab)
        expect(page.locator(".batch" if tab == "preview" else ".total")).to_be_visible()
        expect(table).to_have_css("--after", "40px")  # Its edge fades, where it hides more.
        table.evaluate("(table) => (table.scrollLeft = 200)")
        first = table.locator("tbody th").first
        before = first.inner_text()
        click(page, button)
        expect(first).not_to_have_text(before)
        expect(table).to_have_js_property("scrollLeft", 200)
    click(page, "Records", "link")
    expect(page.locator(".total")).to_be_visible()
    settle(page)
    expect(table).to_have_js_property("scrollLeft", 200)


def test_large_numbers_that_differ_read_differently(page):
    visit(page, "events", tab="schema")
    for least in (17_030_000_000, 2**62):
        for end in (least, least + 69):
            expect(page.locator(".schema")).to_contain_text(f"{end:,}")
