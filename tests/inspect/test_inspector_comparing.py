"""Comparing splits, filter hints and the API's page, in a real browser."""

import json
import subprocess

import numpy as np
import pytest
from playwright.sync_api import expect

from support import Server, write_shard

TOKEN = "a-token-for-this-test"

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)


def trips(start, count, scale, cash):
    rng = np.random.default_rng(start)
    return [
        {
            "id": start + n,
            "fare": rng.uniform(5, 9) * scale,
            "miles": rng.normal(10, 2),
            "start": 17_030_000_000 + int(rng.integers(90_000)),
            "payment_type": b"Cash" if rng.random() < cash else b"Card",
        }
        for n in range(count)
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("splits")
    write_shard(folder / "taxi/train.tfrecord", records := trips(0, 400, 1, 0.3))
    write_shard(folder / "taxi/eval.tfrecord", trips(400, 200, 1000, 0.9))
    write_shard(folder / "twins/train.tfrecord", records[:100])
    write_shard(folder / "twins/eval.tfrecord", [dict(reversed(r.items())) for r in records[:100]])
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Server(f"{folder}/taxi", f"{folder}/twins") as server:
        yield server
        assert "Traceback" not in server.log


def row_of(page, name):
    return page.locator(".schema tr", has=page.get_by_role("button", name=name, exact=True))


def test_the_same_records_with_their_keys_in_another_order(page):
    page.goto("/#dataset=twins.train&tab=schema")
    expect(page.locator(".notice.warning li")).to_have_text(
        ["The split 'twins.eval' also holds 100 of the 100 records."]
    )
    expect(page.locator("main")).not_to_contain_text("Shares no records")


def test_drift_and_overlaid_histograms(page):
    page.goto("/#dataset=taxi.train&tab=schema")
    expect(page.locator(".comparison")).to_contain_text("Shares no records with 'taxi.eval'.")
    expect(page.locator(".notice.warning li")).to_contain_text(
        ["times larger in 'taxi.eval'", "'payment_type' drifts"]
    )
    expect(page.get_by_text("drifts", exact=True)).to_have_count(2)
    bins = row_of(page, "fare").locator(".overlay > span")
    expect(bins.first).to_have_attribute("title", "0 to 512: 100% here, 0% in taxi.eval")
    expect(row_of(page, "payment_type").locator(".paired .sibling")).to_have_count(2)
    ends = row_of(page, "start").locator(".axis span").all_inner_texts()
    assert ends[0] != ends[1]

    page.get_by_role("button", name="miles", exact=True).click()
    expect(page.locator(".more .overlay")).to_be_visible()
    page.get_by_label("Overlay").select_option("(none)")
    expect(page.locator(".overlay")).to_have_count(0)
    expect(page.locator(".more .chart")).to_be_visible()


def test_nothing_is_claimed_of_a_comparison_that_was_not_made(page):
    def with_a_large_sibling(route):
        route.fulfill(json={**route.fetch().json(), "siblings": {"taxi.eval": 3 * 10**12}})

    def is_comparison(url):
        return "/stats?" in url and "compare=false" not in url

    page.route(lambda url: "compare=false" in url, with_a_large_sibling)
    page.route(is_comparison, lambda route: route.abort())
    page.goto("/#dataset=taxi.train&tab=schema")
    expect(page.locator("main")).to_contain_text("No warnings from this split alone")
    expect(page.locator(".comparison")).to_contain_text("Not compared with taxi.eval: that reads 3")
    page.get_by_role("button", name="Compare").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    page.unroute(is_comparison)
    page.get_by_role("button", name="Try again").click()
    expect(page.locator(".comparison")).to_contain_text("Shares no records")


def test_a_filters_hint_is_shown(page):
    page.goto("/#dataset=taxi.train")
    for typed, hint in ("payment_type == Cash", "write 'Cash'"), ("fare => 6", "write >="):
        page.locator("input.where").fill(typed)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(hint)


def operation(page, text):
    found = page.locator("details", has=page.locator("summary", has_text=text)).first
    found.locator("summary").click()
    return found


def test_the_reference_posts_a_plan_with_a_token(page, folder):
    with Server(folder / "taxi", env={"SHARDSERVE_TOKEN": TOKEN}) as server:
        page.goto(f"{server.url}/docs")
        batches = operation(page, "POST /v1/batches")
        expect(batches).to_contain_text("Accept chooses the format")
        batches.get_by_role("button", name="Send").click()
        page.get_by_label("Token").fill(TOKEN)
        page.keyboard.press("Enter")
        expect(batches.locator(".status")).to_contain_text("200 application/x-ndjson")
        lines = batches.locator(".response").inner_text().splitlines()
        assert len(lines) == 8 and json.loads(lines[0])["id"] >= 400

        command = batches.locator(".command").inner_text()
        environment = {"PATH": "/usr/bin:/bin", "SHARDSERVE_TOKEN": TOKEN}
        printed = subprocess.check_output(["sh", "-c", command], env=environment, text=True)
        assert printed.splitlines() == lines

        batches.get_by_label("Accept").select_option("application/vnd.shardserve.batches")
        batches.get_by_role("button", name="Send").click()
        expect(batches).to_contain_text("which are not text")
        batches.get_by_label("Body").fill('{"view": {"dataset": "taxi.evil"}}')
        batches.get_by_role("button", name="Send").click()
        expect(batches.locator(".response")).to_contain_text("Did you mean 'taxi.eval'")


def test_every_example_body_is_accepted(page):
    page.goto("/docs")
    expect(page.get_by_label("Body").first).not_to_have_value("{}")
    posts = page.locator("details", has=page.get_by_label("Body")).all()
    assert len(posts) >= 5
    for post in posts:
        post.locator("summary").click()
        for name in post.get_by_label("name", exact=True).all():
            name.fill("taxi.train")
        post.get_by_role("button", name="Send").click()
        expect(post.locator(".status")).to_contain_text("200 ")
