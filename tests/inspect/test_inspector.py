"""The inspector, in a real browser."""

import contextlib
import io
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlencode

import numpy as np
import pytest
from inspect_data import MARKUP, encoded, pixels_of, write_everything
from playwright.sync_api import expect

import shardserve
import shardserve_client as ss
from support import CORPUS, Server, needs_corpus

ALL_IMAGES_LOADED = "() => [...document.images].every((img) => img.complete && img.naturalWidth)"
FIRST_PIXEL = "(canvas) => [...canvas.getContext('2d').getImageData(0, 0, 1, 1).data]"

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(*write_everything(tmp_path_factory.mktemp("everything"))) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def complaints():
    """Whatever the page logs, throws, pops up or asks of another host. A test must clear it."""
    found = []
    yield found
    assert found == []


@pytest.fixture
def page(browser, server, complaints):
    with browser.new_context(base_url=server.url) as context:
        page = context.new_page()
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("dialog", complaints.append)
        local = ("http://127.0.0.1:", "data:")
        page.on("request", lambda r: r.url.startswith(local) or complaints.append(r.url))
        yield page


def click(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).first.click()


def test_a_table_by_keyboard_and_by_url(page):
    page.goto("/")
    expect(page.locator("main")).to_contain_text("notes.json")
    click(page, "reviews", "link")
    rows, total = page.locator(".records tbody tr"), page.locator(".total")
    expect(rows.locator("td:nth-of-type(4)")).to_contain_text(["absent", "empty", "[7, 8]"])
    click(page, "Last page")
    expect(total).to_have_text("91–100 of 100 records")  # noqa: RUF001

    page.keyboard.press("/")
    page.keyboard.type("label == 1 and id < 10\n")
    expect(total).to_contain_text("of 3 matching records")
    rows.first.get_by_role("link").press("Enter")
    expect(page.locator("dialog")).to_contain_text("Review 1 of")
    page.keyboard.press("ArrowRight")
    expect(page.locator("dialog")).to_contain_text("Review 4 of")
    page.reload()
    expect(page.locator("dialog")).to_contain_text("Review 4 of")
    page.keyboard.press("Escape")
    expect(page).not_to_have_url(re.compile("record="))
    expect(rows).to_have_count(3)

    page.get_by_label("Search text").fill("nowhere")
    click(page, "Apply")
    expect(page.locator(".state")).to_have_text("No records match.")
    page.go_back()
    expect(rows).to_have_count(3)
    click(page, "Schema", "link")
    click(page, "score")
    expect(page.locator(".more:visible")).to_contain_text("Quantiles")
    expect(page.get_by_role("row").filter(has_text="tags")).to_contain_text("34%33%")


def test_boxes_lie_where_they_are_stored(page, server):
    page.goto("/#dataset=shapes")
    expect(page.locator(".tile .picture")).to_have_count(8)
    page.locator(".tile").nth(1).click()
    stored = server.http.get("/v1/datasets/shapes/records/1").json()["features"]
    boxes = page.locator("dialog .box")
    expect(boxes).to_have_text(stored["image/object/class/text"])
    page.wait_for_function(ALL_IMAGES_LOADED)
    image, box = page.locator("dialog img").bounding_box(), boxes.first.bounding_box()
    for axis, size in (("x", "width"), ("y", "height")):
        drawn = [(box[axis] + extent - image[axis]) / image[size] for extent in (0, box[size])]
        sides = [stored[f"image/object/bbox/{axis}{end}"][0] for end in ("min", "max")]
        assert drawn == pytest.approx(sides, abs=0.01)


def test_class_names_come_from_the_sidecar(page, tmp_path):
    names = {"label": ["day", "night"], "objects/label": ["cat", "dog"]}
    record = {"image": encoded(np.zeros((90, 90), np.uint8)), "label": 1, "objects/label": [1, 0]}
    with shardserve.Writer(tmp_path / "pets", class_names=names) as writer:
        writer.write({**record, "objects/bbox": [0.2, 0.1, 0.5, 0.4, 0.6, 0.6, 0.9, 0.9]})
    with Server(tmp_path / "pets") as server:
        page.goto(server.url)
        expect(page.locator(".box")).to_have_text(["dog", "cat"])
        expect(page.locator(".caption")).to_contain_text("night")
        click(page, "Batch preview", "link")
        expect(page.locator(".records")).to_contain_text("night")
        expect(page.locator(".box")).to_have_text(["dog", "cat"])
        page.close()  # Or it might ask the stopped server for its datasets.


def test_a_sequence_example_plays(page):
    page.goto("/#dataset=clips&record=2")
    expect(page.locator("dialog")).to_contain_text("1: [1, 0.5]")
    click(page, "Play")
    expect(page.locator("dialog img")).to_have_attribute("src", re.compile("step=[1-5]"))
    page.locator("dialog audio").evaluate("(audio) => audio.play()")
    page.wait_for_function("() => document.querySelector('dialog audio').currentTime > 0")


def test_damage_and_nothingness(page):
    page.goto("/#dataset=damaged")
    expect(page.get_by_role("alert")).to_contain_text("0.tfrecord, record 4, byte offset")
    expect(page.locator(".records tbody tr")).to_have_count(4)
    click(page, "Shards", "link")
    expect(page.get_by_role("table").first).to_contain_text("cut short")
    page.goto("/#dataset=empty")
    expect(page.locator(".state")).to_have_text("This dataset has no records.")
    page.goto("/#dataset=lost")
    expect(page.get_by_role("alert")).to_contain_text("no dataset “lost”")
    page.goto("/#dataset=proto&record=0")
    expect(page.locator(".tree")).to_contain_text('"inner text"')


def test_indexing_shows_progress_then_records(page):
    def still_indexing(route):
        entry = {"name": "raw", "status": "indexing", "progress": 0.42, "shards": 1, "bytes": 9}
        route.fulfill(json={"datasets": [{**entry, "warnings": [], "leaves": []}], "skipped": []})

    page.route("**/v1/datasets", still_indexing)
    page.goto("/")
    expect(page.locator("main .badge")).to_have_text("indexing 42%")
    page.unroute("**/v1/datasets")
    expect(page.locator(".records tbody tr")).to_have_count(6)


def test_a_bad_filter_is_explained(page, complaints):
    page.goto("/#dataset=reviews&where=lable+%3D%3D+1")
    expect(page.get_by_role("alert")).to_contain_text("Did you mean 'label'?")
    assert "400" in complaints.pop()


def test_raw_bytes_as_an_image(page):
    page.goto("/#dataset=raw&record=3")
    page.get_by_text("View as an image").click()
    expect(page.locator("dialog canvas")).to_be_visible()
    page.get_by_label("Height x width x channels").fill("8x9x3")
    click(page, "Draw")
    expect(page.get_by_role("alert")).to_contain_text("takes 216 values, but there are 192")
    page.get_by_label("Height x width x channels").fill("8x8x3")
    page.get_by_label("Layout").select_option("CHW")
    click(page, "Draw")
    click(page, "Show all records this way")
    expect(page.locator(".tile canvas")).to_have_count(6)
    assert page.locator(".tile canvas").nth(3).evaluate(FIRST_PIXEL) == [60, 100, 200, 255]


def test_stored_markup_stays_text(page):
    code = urlencode({"tab": "code", "specs": json.dumps({MARKUP: ["VarLen", ""]})})
    for view in ("record=0", "tab=schema", "tab=preview", "tab=preview&row=1", code):
        page.goto(f"/#dataset=awkward&{view}")
        expect(page.locator("dialog" if view[-1].isdigit() else "main")).to_contain_text(MARKUP)
        expect(page.locator("[aria-busy], progress")).to_have_count(0)
        expect(page.locator("body script, [onerror], .error.notice")).to_have_count(0)
    page.goto("/#dataset=awkward&record=0")
    expect(page.locator("dialog")).to_contain_text("9007199254740993, -9223372036854775808")
    expect(page.locator("dialog")).to_contain_text("NaN, Infinity, -0, 0.1")


def printed_by(code):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(code, names := {})
    return output.getvalue(), names


def test_the_preview_and_the_snippets_agree(page):
    page.goto("/#dataset=reviews&tab=preview&where=label+%3D%3D+2")
    page.get_by_label("Spec of tokens").select_option("Padded")
    page.get_by_label("Options of tokens").fill(f"length=5, overflow='cut', fill={2**53 + 1},")
    page.get_by_label("Seed").fill("7")
    click(page, "Show batch")
    expect(page.locator(".records thead")).to_contain_text("int64 [16, 5]")
    shown = [int(text) for text in page.locator(".records tbody th").all_inner_texts()]
    click(page, "Code", "link")
    expect(page.locator("pre")).to_have_count(3)
    train, table, _ = page.locator("pre").all_inner_texts()
    names = printed_by(train)[1]
    batch = names["batch"]
    assert names["features"]["tokens"].fill == 2**53 + 1
    assert (batch.indices.tolist(), batch["tokens"].shape) == (shown, (16, 5))
    assert printed_by(table)[1]["frame"]["id"].tolist() == shown


def test_the_preview_shows_the_pixels_that_training_gets(page, server):
    page.goto("/#dataset=shapes&tab=preview&batch_size=3&seed=5&epoch=2")
    options = 'size=(64, 96), fit="random_resized_crop", flip=True'
    page.get_by_label("Options of image/encoded").fill(options)
    click(page, "Next step")
    expect(page.locator("main")).to_contain_text("uint8 [3, 64, 96, 3]")
    specs = {
        "image/encoded": ss.Image((64, 96), fit="random_resized_crop", flip=True),
        "boxes": ss.Boxes("image/encoded"),
    }
    with ss.Client(server.url) as client:
        _, batch, _ = client.dataset("shapes").batches(3, specs, seed=5, epoch=2)
    shown = [pixels_of(img.get_attribute("src")) for img in page.locator(".tile img").all()]
    np.testing.assert_array_equal(shown, batch["image/encoded"])
    corners = batch["boxes"].values
    expect(page.locator(".box")).to_have_count(int((corners[:, 2:] > corners[:, :2]).all(1).sum()))


def test_a_token_is_asked_for(page, complaints):
    def session(route):
        if route.request.method == "GET":
            route.fallback()
            return
        if is_right := route.request.headers["authorization"] == "Bearer right":
            page.unroute("**/v1/**")
        route.fulfill(status=204 if is_right else 401)

    page.route("**/v1/**", lambda route: route.fulfill(status=401))
    page.route("**/session", session)
    page.goto("/#dataset=raw")
    page.get_by_label("Token").fill("wrong")
    click(page, "Sign in")
    expect(page.get_by_role("alert")).to_have_text("That token is not accepted.")
    page.get_by_label("Token").fill("right")
    click(page, "Sign in")
    expect(page.locator(".records tbody tr")).to_have_count(6)
    assert ["401" in complaints.pop() for _ in range(2)] == [True, True]


def test_narrow_and_dark(page):
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    for tab in ("records", "schema", "shards", "preview", "code"):
        page.goto(f"/#dataset=reviews&tab={tab}")
        expect(page.locator(".tabs [aria-current]")).to_have_attribute("href", re.compile(tab))
        expect(page.locator("[aria-busy], .state")).to_have_count(0)
        assert page.evaluate("() => document.documentElement.scrollWidth") == 360
    expect(page.locator("body")).to_have_css("background-color", "rgb(16, 18, 25)")
    click(page, "Light")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 250)")


def test_the_reference_tries_a_route(page):
    page.goto("/docs")
    route = page.locator("details").filter(has_text="List Records")
    route.locator("summary").click()
    route.get_by_label("name", exact=True).fill("reviews")
    route.get_by_label("where").fill("id == 3")
    route.get_by_role("button").click()
    expect(route.locator("pre").last).to_contain_text("Review 3 of")


def test_behind_a_path_prefix(page, server):
    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            answer = server.http.get(self.path.partition("/tools/data")[2] or "/nowhere")
            self.send_response_only(answer.status_code)
            self.send_header("Content-Type", answer.headers["Content-Type"])
            self.end_headers()
            self.wfile.write(answer.content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,)).start()
        try:
            page.goto(f"http://127.0.0.1:{proxy.server_port}/tools/data/#dataset=shapes")
            expect(page.locator(".tile img")).to_have_count(8)
            page.wait_for_function(ALL_IMAGES_LOADED)
        finally:
            page.close()
            proxy.shutdown()


@needs_corpus
def test_every_corpus_set(page):
    with Server(CORPUS) as server:
        for dataset in server.http.get("/v1/datasets").json()["datasets"]:
            view = f"{server.url}/#dataset={dataset['name']}"
            page.goto(f"{view}&record=0")
            expect(page.locator("h1")).to_have_text(dataset["name"])
            expect(page.locator("dialog .fields")).to_be_visible()
            page.goto(f"{view}&tab=schema")
            expect(page.locator("button.name").first).to_be_enabled()
            expect(page.locator(".error")).to_have_count(0)
        page.close()
