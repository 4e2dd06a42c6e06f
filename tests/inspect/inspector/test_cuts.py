"""Whatever is not shown whole says so."""

import pytest
from playwright.sync_api import expect

from .actions import click, field, visit

pytestmark = pytest.mark.slow


def test_boxes_are_all_drawn_or_counted(page):
    def check(tiles):
        for tile, drawn in zip(tiles, (100, 600, 2048), strict=True):
            expect(tile.locator(".box")).to_have_count(drawn)
            expect(tile.locator(".warning")).to_have_text(["2,048 of 2,100 boxes"] * (drawn > 600))

    visit(page, "crowds")
    check([page.locator(".tile").nth(index) for index in range(3)])
    expect(page.locator(".tile").nth(1).locator(".box").last).to_have_text(str(599 % 7))
    click(page, "Table")
    check([page.locator(".records tbody tr").nth(index) for index in range(3)])
    visit(page, "crowds", tab="preview")
    check([page.locator(".tile").filter(has_text=f"#{index}") for index in range(3)])
    expect(page.locator(".tile", has_text="#1").locator(".box").last).to_have_text(str(599 % 7))
    visit(page, "crowds", tab="shards", record=1)
    expect(page.locator("dialog .box")).to_have_count(600)


def test_features_past_the_listed_ones_stay_in_the_batch(page):
    visit(page, "wide", tab="preview", batch_size=2)
    expect(page.locator("main")).to_contain_text("300 of 320 features are listed")
    page.get_by_label("Read f000").uncheck()
    click(page, "Next step")
    expect(page.locator(".batch thead b")).to_have_count(319)
    click(page, "List more")
    options = page.get_by_label("Options of f319")
    options.fill("scale=2")
    options.press("Enter")
    expect(page.locator(".batch td").last).to_have_text("638")
    expect(options).to_be_focused()
    expect(options).to_be_in_viewport()


def test_values_and_frames(page):
    visit(page, "awkward", record=0)
    numbers, text = field(page, "long_list"), field(page, "long_text")
    expect(numbers).to_contain_text("the first 2,048 of 5,000 values")
    expect(text).to_contain_text("the start of 40 kB")
    for row, end in ((numbers, "4998, 4999"), (text, 'éé"')):
        click(row, "Show more")
        expect(row.locator(".values")).to_contain_text(end)
        expect(row.locator(".warning")).to_have_count(0)
    visit(page, "film")
    expect(page.locator(".tile")).to_contain_text("256 of 300 frames")
    visit(page, "awkward", tab="preview", specs='{"long_list": ["VarLen", ""]}', where="has(svg)")
    expect(page.locator(".batch td")).to_have_text("[0, 1, 2, 3, 4, 5, 6, 7, …]5,000")
    visit(page, "reviews", tab="preview", batch_size=40)
    expect(page.locator("main")).to_contain_text("The first 32 of 40 rows.")
    click(page, "Step through the rest", "link")
    expect(page.locator("dialog h2")).to_have_text("Row 32")
