"""Requests that fail, come late or go stale."""

import re

import pytest
from playwright.sync_api import expect

from .actions import click, settle, visit

pytestmark = pytest.mark.slow

ROWS = ".records tbody tr"


def refuse(route):
    route.fulfill(status=502, body="Bad Gateway")


def test_whatever_fails_can_be_tried_again(page):
    for request, view, shown in [
        (r"/v1/datasets$", {}, ROWS),
        (r"/schema\?", {}, ROWS),
        (r"/records\?", {}, ROWS),
        (r"/records/1\?", {"record": 1}, "dialog .fields"),
        (r"/shards\?", {"tab": "shards"}, "main th.mono"),
        (r"/preview\?", {"tab": "preview"}, ROWS),
        (r"/records\?", {"tab": "code"}, "pre"),
    ]:
        page.goto("about:blank")
        page.route(re.compile(request), refuse)
        visit(page, "reviews", **view)
        expect(page.get_by_role("alert")).to_contain_text("The server responded with 502.")
        page.unroute_all()
        click(page, "Try again")
        expect(page.locator(shown).first).to_be_visible()
        expect(page.get_by_role("alert")).to_have_count(0)


def test_apply_and_show_batch_ask_again(page):
    for tab, request, button in [
        ("records", "records", "Apply"),
        ("preview", "preview", "Show batch"),
    ]:
        page.route(f"**/{request}?*", lambda route: route.abort())
        visit(page, "reviews", tab=tab)
        for _ in range(2):  # The second time, the address does not change.
            expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
            with page.expect_request(f"**/{request}?*"):
                click(page, button)
        settle(page)
        page.unroute_all()
        click(page, button)
        expect(page.locator(ROWS).first).to_be_visible()


def test_a_failed_request_is_not_blamed_on_the_data(page):
    for dataset, view, request, shown in [
        ("shapes", {}, "thumbnail", ".tile img"),
        ("raw", {"view": "grid"}, "value", ".tile canvas"),
        ("clips", {"record": 0}, "value", None),
    ]:
        page.route(f"**/{request}?*", refuse)
        visit(page, dataset, **view)
        place = page.locator(".tile" if shown else "dialog").first
        expect(place.locator(".failure .badge")).to_have_text("not loaded")
        page.unroute_all()
        address = page.url
        click(place, "Try again")
        expect(place.locator(".failure")).to_have_count(0)
        settle(page)
        expect(page.locator(shown or "dialog audio").first).to_be_visible()
        assert (page.url, place.locator(".failure").count()) == (address, 0)
    visit(page, "broken")
    expect(page.locator(".failure")).to_have_text("cannot be decoded")
    visit(page, "raw", view="grid", raw="pixels", shape="9x9x3,HWC,uint8")
    expect(page.locator(".failure").first).to_have_text("does not fit")


def test_a_late_response_to_an_old_filter_is_dropped(page):
    held = []
    page.route(re.compile("where="), lambda route: held.append(route))
    visit(page, "reviews")
    for where in ("lable == 1", "id < 2"):
        page.get_by_label("Filter", exact=True).fill(where)
        with page.expect_request(re.compile("where=")):
            click(page, "Apply")
    while len(held) < 2:
        page.wait_for_timeout(20)
    for route in held:
        route.continue_()
    expect(page.locator(ROWS)).to_have_count(2)
    expect(page.get_by_role("alert")).to_have_count(0)


def test_the_list_of_datasets_stays_fresh(page, server):
    def fulfil_with_old_list(route):
        listed = server.http.get("/v1/datasets").json()
        listed["datasets"] = [{**d, "fingerprint": "0" * 32} for d in listed["datasets"][:2]]
        route.fulfill(json=listed)

    links = page.locator("#datasets a")
    count = len(server.http.get("/v1/datasets").json()["datasets"])
    page.clock.install()
    page.route("**/v1/datasets", fulfil_with_old_list)
    page.goto("/")
    expect(links).to_have_count(2)
    page.unroute_all()
    page.route("**/v1/datasets", refuse)
    page.clock.fast_forward(30_000)
    expect(page.get_by_role("alert")).to_contain_text("The list of datasets may be out of date.")
    page.unroute_all()
    page.clock.fast_forward(30_000)
    expect(links).to_have_count(count)
    expect(page.get_by_role("alert")).to_have_count(0)

    page.goto("about:blank")
    page.route("**/v1/datasets", fulfil_with_old_list, times=1)
    visit(page, "awkward")  # Its snapshot is gone, so the page finds the new one.
    expect(page.locator(ROWS)).to_have_count(2)
