"""A tree of many partitions in the inspector, in a real browser."""

import pytest
from playwright.sync_api import expect

from support import Server, numbered, write_shard

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)


def test_leaves_are_found_but_not_listed_or_counted_twice(browser, tmp_path):
    for day in range(30):
        write_shard(tmp_path / f"days/day={day}/part-0", numbered(2, 2 * day))
    with Server(tmp_path / "days") as server:
        page = browser.new_page()
        page.goto(server.url)
        links = page.locator("#datasets a")
        expect(page.locator("main .facts")).to_contain_text("31 datasets60 records")
        expect(page.locator("main tbody th")).to_have_text(["days 30 partitions"])
        expect(links).to_have_count(1)
        page.get_by_label("Find a dataset").fill("day=2")
        expect(links).to_have_count(11)
        links.last.click()
        expect(page.locator("main h1")).to_have_text("days.day=29")
        page.get_by_label("Find a dataset").fill("")
        expect(links).to_have_count(2)
        expect(links.last).to_have_attribute("aria-current", "page")
        assert "days has 30 partitions" in server.log and "2 records in" not in server.log
