"""Getting about: signing out, going to a record, downloads and switches."""

import json
import re

import pytest
from playwright.sync_api import expect

from .actions import click, control, download, field, settle, visit
from .data import SIZES, TOKEN

pytestmark = pytest.mark.slow


def enter(page, label, text):
    page.get_by_label(label, exact=True).fill(str(text))
    page.keyboard.press("Enter")


def test_signing_out(page):
    visit(page, "reviews")
    click(page, "Sign out")
    expect(page.get_by_label("Token")).to_be_visible()
    assert "reviews" not in page.locator("body").inner_text()
    assert page.context.cookies() == []
    enter(page, "Token", TOKEN)
    expect(page.locator(".total")).to_contain_text("of 100 records")


def test_going_to_a_page_or_a_record(page):
    visit(page, "reviews")
    enter(page, "Page", 3)
    expect(page.locator(".total")).to_contain_text(re.compile("^61.90 of"))
    enter(page, "Go to record", 47)
    expect(page.locator("dialog")).to_contain_text("Review 47 of")
    expect(page.locator(".total")).to_contain_text(re.compile("^31.60 of"))


@pytest.mark.parametrize("sample", ["", "5"])
def test_arrows_cross_pages_and_keep_to_the_filter(page, server, sample):
    def press(key, position):
        page.keyboard.press(key)
        expect(page.locator("dialog")).to_contain_text(f"Review {order[position]} of")

    query = {"where": "label != 0", "limit": 99, "shuffle": bool(sample), "seed": sample or 0}
    found = server.http.get("/v1/datasets/reviews/records", params=query).json()
    order = [record["index"] for record in found["records"]]
    visit(page, "reviews", where="label != 0", sample=sample)
    page.locator("tbody th a").nth(29).click()
    expect(page.locator("dialog")).to_be_visible()
    press("ArrowRight", 30)
    expect(page.locator(".total")).to_contain_text(re.compile("^31.60 of 66"))
    press("ArrowRight", 31)
    press("ArrowLeft", 30)
    press("ArrowLeft", 29)
    visit(page, "reviews", where="label != 0", sample=sample, offset=60, record=order[-1])
    expect(page.locator("dialog h2")).to_have_text(f"Record {order[-1]}")
    click(page, "Next record")
    expect(page.locator("dialog")).to_contain_text("There is no later record.")


def test_arrows_pressed_while_a_page_loads_all_count(page):
    visit(page, "reviews", record=28)
    settle(page)
    page.route(slow := re.compile(r"/records\?.*offset=30"), lambda route: None)
    for key in ["ArrowRight"] * 6 + ["ArrowLeft"]:
        page.keyboard.press(key)
    page.unroute(slow)  # Which lets the held requests go on.
    expect(page.locator("dialog")).to_contain_text("Review 33 of")
    settle(page)
    expect(page.locator("dialog h2")).to_have_text("Record 33")


def test_arrows_from_a_record_that_does_not_match(page):
    for arrow, index in (("Next record", 82), ("Previous record", 80)):
        visit(page, "reviews", where="label != 0", record=81)
        expect(page.locator("dialog h2")).to_have_text("Record 81")
        click(page, arrow)
        expect(page.locator("dialog h2")).to_have_text(f"Record {index}")


def test_any_value_or_frame_downloads(page, server):
    visit(page, "events", record=3)
    second = field(page, "words").get_by_label("Download value 1")
    assert download(page, second) == ("record-3-words-1.bin", b"\xff\x003")
    _, content = download(page, page.get_by_label("Download id as JSON"))
    assert json.loads(content)["features"] == {"id": [str(2**62 + 3)]}
    visit(page, "reviews", record=1)
    text = download(page, field(page, "text").get_by_text("Download"))
    assert text == ("record-1-text.txt", b"Review 1 of the museum")
    visit(page, "clips", record=2)
    page.get_by_label("Frame", exact=True).fill("4")
    stored = server.http.get("/v1/datasets/clips/records/2/value?feature=frames&step=4").content
    assert download(page, page.get_by_text("Download frame")) == ("record-2-frames-4.png", stored)
    assert download(page, control(page, "Download", "link"))[0] == "record-2-sound.wav"


def test_raw_images_keep_their_own_sizes_and_can_be_undone(page):
    visit(page, "sizes", record=0)
    page.get_by_text("View as an image").click()
    click(page, "Show all records this way")
    canvases = page.locator(".tile canvas")
    expect(canvases).to_have_count(3)
    sizes = canvases.evaluate_all("(all) => all.map(({ height, width }) => [height, width])")
    assert list(map(tuple, sizes)) == SIZES
    click(page, "Batch preview", "link")
    expect(page.locator(".tile img")).to_have_count(3)
    click(page, "Records", "link")
    click(page, "Undo")
    expect(page.locator(".records tbody tr")).to_have_count(3)
    expect(page).not_to_have_url(re.compile("raw="))


def test_box_labels_can_be_hidden(page):
    visit(page, "shapes")
    labels = page.locator(".box span:visible")
    expect(labels).not_to_have_count(0)
    page.get_by_label("Box labels").uncheck()
    expect(labels).to_have_count(0)
    page.locator(".tile").first.click()
    expect(page.locator("dialog .box").first).to_be_visible()
    expect(labels).to_have_count(0)
    page.locator("dialog").get_by_label("Box labels").check()
    expect(page.locator("dialog .box span").first).to_be_visible()
    expect(page.locator("main").get_by_label("Box labels")).to_be_checked()


def test_filter_help_and_the_servers_hint(page, server):
    visit(page, "reviews")
    click(page, "Filter help")
    expect(page.locator("#filter-help")).to_contain_text("need quotes")
    for where in ("text == Cash", "label => 1"):
        problem = server.http.get("/v1/datasets/reviews/records", params={"where": where}).json()
        enter(page, "Filter", where)
        expect(page.get_by_role("alert")).to_have_text(problem["detail"])
