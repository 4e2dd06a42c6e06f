"""Detection data, label maps and images stored by the byte, in a real browser."""

import base64
import io
import json
from urllib.parse import urlencode

import numpy as np
import pytest
from inspect_data import encoded, pixels_of, scene
from PIL import Image
from playwright.sync_api import expect

from support import Server, run_here, write_file, write_shard

PIXELS = np.random.default_rng(0).integers(256, size=(4, 4, 3), dtype=np.uint8)
CLASSES = np.arange(256, dtype=np.uint8).reshape(16, 16) // 64
READ_PIXELS = """(picture) => {
  const context = new OffscreenCanvas(4, 4).getContext("2d");
  context.drawImage(picture, 0, 0);
  return [...context.getImageData(0, 0, 4, 4).data].filter((_, at) => at % 4 < 3);
}"""
TABLE = """filename,width,height,class,xmin,ymin,xmax,ymax
a.jpg,400,300,cat,40,60,200,150
a.jpg,400,300,crème brûlée,240,120,360,270
b.jpg,400,300,,,,,
"""

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)


def write_datasets(folder):
    rng = np.random.default_rng(0)
    for name in "ab":
        write_file(folder / f"source/{name}.jpg", scene(rng, 0)["image/encoded"])
    table = write_file(folder / "source/labels.csv", TABLE.encode())
    run_here("convert", "boxes", table, "--out", folder / "data/converted", check=True)

    record = scene(rng, 0)
    record["image/object/class/label"] = [90] * len(record.pop("image/object/class/text"))
    label_map = "item { name: '/m/012xff' id: 90 display_name: 'toothbrush' }"
    for name, text in ("mapped", label_map), ("unmapped", label_map[:-1]):
        write_shard(folder / f"data/{name}/0.record", [record])
        write_file(folder / f"data/{name}/label_map.pbtxt", text.encode())

    mask = Image.fromarray(CLASSES)
    mask.putpalette(range(12))
    mask.save(file := io.BytesIO(), "PNG")
    image = {"image": encoded(np.zeros((16, 16, 3), np.uint8)), "mask": file.getvalue()}
    boxes = [[], [2.0, 4.0, 8.0, 12.0], [2.0, 4.0, 8.0, 12.0, 3.0, 3.0, 3.0, 9.0]]
    records = [image | ({"boxes": sides} if sides else {}) for sides in boxes]
    write_shard(folder / "data/segments/0.tfrecord", records)

    raw, png = PIXELS.tobytes(), encoded(PIXELS)
    stored = {
        "raw_bytes": [bytes([byte]) for byte in raw],
        "png_bytes": [bytes([byte]) for byte in png],
        "png_integers": list(png),
        "png_floats": list(map(float, png)),
    }
    for name, values in stored.items():
        write_shard(folder / f"data/{name}/0.tfrecord", [{"image": values}])
    return sorted((folder / "data").iterdir())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(*write_datasets(tmp_path_factory.mktemp("detection"))) as server:
        yield server
        assert "Traceback" not in server.log


def test_converted_boxes_are_drawn_with_their_names(page):
    page.goto("/#dataset=converted")
    expect(page.locator(".tile")).to_have_count(2)
    expect(page.locator(".tile .box")).to_have_text(["cat", "crème brûlée"])
    picture = page.locator(".tile .picture", has=page.locator(".box"))
    frame, box = picture.bounding_box(), picture.locator(".box").first.bounding_box()
    drawn = [box["x"] - frame["x"], box["y"] - frame["y"], box["width"], box["height"]]
    assert np.multiply(drawn, 400 / frame["width"]) == pytest.approx([40, 60, 160, 90], abs=2)
    picture.click()
    expect(page.locator("dialog")).to_contain_text("1 (cat), 2 (crème brûlée)")


def test_a_checksum_is_not_offered_as_an_image(page):
    page.goto("/#dataset=converted")
    expect(page.locator(".tile")).to_have_count(2)
    expect(page.get_by_label("Image feature")).to_have_count(0)


def test_boxes_in_pixels_after_an_image_with_no_objects(page):
    page.goto("/#dataset=segments&tab=preview")
    expect(page.locator(".batch")).to_contain_text("[2, 4, 8, 12]")
    expect(page.locator(".box")).to_have_count(2)
    expect(page.locator(".tile .badge")).to_have_text(["1 box with no area"])


@pytest.mark.parametrize("kind, first", [("Image", "16"), ("Mask", "'image'")])
def test_a_masks_classes_can_be_told_apart(page, kind, first):
    specs = {"image": ["Image", "16"], "mask": [kind, f"{first}, palette='indices'"]}
    page.goto(f"/#dataset=segments&tab=preview&{urlencode({'specs': json.dumps(specs)})}")
    expect(page.get_by_text("a colour for each class")).to_have_count(1)
    url = page.locator(".tile img").last.get_attribute("src")
    np.testing.assert_array_equal(pixels_of(url), CLASSES)
    shown = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGB")
    colours = [shown.getpixel((0, row)) for row in (0, 4, 8, 12)]
    assert colours == [(0, 0, 0), (128, 0, 0), (0, 128, 0), (128, 128, 0)]


def test_a_label_map_names_the_classes(page):
    page.goto("/#dataset=mapped&record=0")
    expect(page.locator(".tile .box").first).to_have_text("toothbrush")
    expect(page.locator("dialog")).to_contain_text("90 (toothbrush)")
    page.goto("/#dataset=mapped&tab=schema")
    expect(page.locator(".shares", has_text="toothbrush")).to_have_count(1)
    page.goto("/#dataset=unmapped")
    expect(page.locator(".notice.warning")).to_contain_text("label_map.pbtxt cannot be read")
    expect(page.locator(".tile .box").first).to_have_text("90")


@pytest.mark.parametrize("name", ["raw_bytes", "png_bytes", "png_integers", "png_floats"])
def test_an_image_with_a_value_for_each_byte(page, server, name):
    page.goto(f"/#dataset={name}&view=grid&record=0")
    expect(page.locator("dialog")).to_contain_text("a value for each byte")
    picture = page.locator(".tile :is(img, canvas)")
    picture.evaluate("(picture) => picture.decode?.()")
    assert picture.evaluate(READ_PIXELS) == PIXELS.ravel().tolist()
    if name.startswith("png"):
        page.goto(f"/#dataset={name}&tab=preview")
        expect(page.locator("main")).to_contain_text("uint8 [1, 4, 4, 3]")
    record = server.http.get(f"/v1/datasets/{name}/records/0").json()
    assert len(record["features"]["image"]) >= 48 and record["joined"] == []
