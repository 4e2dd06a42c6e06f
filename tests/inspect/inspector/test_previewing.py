"""The Batch preview tab: its options, and its rows in full."""

import ast
import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pytest
from inspect_data import pixels_of
from playwright.sync_api import expect

import shardserve_client as ss
from shardserve_client.specs import Spec, spec_from_json

from .actions import click, download, field, visit

pytestmark = pytest.mark.slow

DOCS = Path(__file__).parents[3] / "docs"
PARSE = """async (calls) => {
  const { json, keywords, parseArguments } = await import("./static/literals.js");
  const { SPECS } = await import("./static/specs.js");
  const parsed = calls.map(([kind, text]) => parseArguments(text, SPECS[kind][0]));
  return [SPECS, parsed.map((given) => [json(given), keywords(given).join(", ")])];
}"""
AWKWARD = [
    ("Fixed", "default=-2**63 + 1_000, scale=(1 + 2) * 1e-3, mean=-7 // 2, std=2**-1"),
    ("Fixed", "[2, 3], default=-float('inf'), dtype=np.float32,"),
    ("Fixed", r"""default=b'\xff"\\\n', key='a=(b, True) \'é\' \u00e9'"""),
    ("Image", "(8,  9), 1, 'area', True, 'random_resized_crop', aspect=(3/4, 4/3), area=(.5, 1.)"),
]


def calls_in_the_manual():
    """Those whose arguments name no variable."""
    text = "\n".join(path.read_text() for path in sorted(DOCS.glob("*.md")))
    pattern = rf"\bss\.({'|'.join(Spec._by_name)})\(((?:[^()]|\([^()]*\))*)\)"
    for kind, options in re.findall(pattern, text):
        options = re.sub(r"#.*|\n", "", options)
        if sum(isinstance(node, ast.Name) for node in ast.walk(ast.parse(f"f({options})"))) == 1:
            yield kind, options


def test_options_mean_what_they_do_in_python(page):
    calls = [*calls_in_the_manual(), *AWKWARD]
    assert len(calls) > 20
    page.goto("/")
    kinds, parsed = page.evaluate(PARSE, calls)
    for (kind, text), (document, rewritten) in zip(calls, parsed, strict=True):
        expected = eval(f"ss.{kind}({text})", {"ss": ss, "np": np})
        assert spec_from_json({"spec": kind, **json.loads(document)}) == expected
        assert eval(f"ss.{kind}({rewritten})") == expected
    assert {kind: names for kind, (names, _) in kinds.items()} == {
        name: [f.name for f in dataclasses.fields(kind) if f.init and not f.kw_only]
        for name, kind in Spec._by_name.items()
        if kind.__module__.startswith("shardserve_client.")
    }


def test_an_error_names_the_feature(page):
    visit(page, "shapes", tab="preview", batch_size=1)
    options = page.get_by_label("Options of image/encoded")
    for text, cause in [
        ("224, fit=crop", 'text needs quotes, as in "crop"'),
        ("size=(8, 8", "expected a comma or ), but found the end"),
        ("__import__('os')", "not a value"),
        ("8, size=8", "size is given twice"),
        ("8, flop=True", "Did you mean 'flip'?"),
        ("8, fit='squash'", "squash"),
        ("8, channels=2", "channels"),
    ]:
        options.fill(text)
        options.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(cause)
        expect(page.get_by_role("alert")).to_contain_text("image/encoded")
    options.fill("ss.Image(24, scale=1/255)")
    options.press("Enter")
    expect(page.locator("main")).to_contain_text("float32 [1, 24, 24, 3]")


def test_a_filter_that_leaves_no_rows_is_named(page):
    visit(page, "reviews", tab="preview", where="label > 9")
    expect(page.get_by_role("alert")).to_have_text("No rows match, so there is no batch.")
    expect(page.locator("main")).to_contain_text("Filtered by label > 9")
    click(page, "Clear")
    expect(page.locator(".batch tbody tr")).to_have_count(16)


def test_a_partition_key_can_be_ticked(page):
    visit(page, "days.train", record=0)
    expect(field(page, "day")).to_contain_text("partition key")
    visit(page, "days.train", tab="preview")
    expect(page.locator(".batch thead b")).to_have_text(["url"])
    page.get_by_label("Read day").check()
    click(page, "Show batch")
    expect(page.locator(".batch")).to_contain_text('"2026-01-02"')
    click(page, "Code", "link")
    expect(page.locator("pre").first).to_contain_text('"day": ss.Text()')


def test_an_unticked_feature_keeps_its_spec(page):
    visit(page, "reviews", tab="preview")
    page.get_by_label("Spec of tokens").select_option("Padded")
    page.get_by_label("Options of tokens").fill("30")
    page.get_by_label("Read tokens").uncheck()
    click(page, "Show batch")
    expect(page).to_have_url(re.compile("unused="))
    page.reload()
    expect(page.locator(".batch thead b")).to_have_count(5)
    page.get_by_label("Read tokens").check()
    click(page, "Show batch")
    expect(page.locator(".batch thead")).to_contain_text("int64 [16, 30]")


def test_a_row_whole_with_its_padding(page, client):
    batch = next(client.dataset("reviews").batches(2, {"tokens": ss.Padded(400, fill=-1)}))
    specs = json.dumps({"tokens": ["Padded", "400, fill=-1"]})
    visit(page, "reviews", tab="preview", specs=specs, batch_size=2)
    page.locator(".batch td").first.click()
    values = field(page, "tokens").locator(".values")
    for row, length in zip(batch["tokens"].tolist(), batch.lengths["tokens"], strict=True):
        expect(values).to_have_text(", ".join(map(str, row)))
        expect(values.locator(".padding")).to_have_text(", ".join(["-1"] * (400 - length)))
        page.keyboard.press("ArrowRight")
    expect(page.locator("dialog")).to_contain_text("There is no later row.")
    click(page.locator("dialog"), str(batch.indices[1]), "link")
    expect(page.locator("dialog")).to_contain_text(f"Review {batch.indices[1]} of")


def test_the_frames_of_a_clip(page, client):
    batch = next(client.dataset("clips").batches(16, {"frames": ss.Video((48, 64), 8)}))
    visit(page, "clips", tab="preview")
    page.locator(".tile").nth(1).click()
    for frame in (3, 7):
        page.get_by_label("Frame", exact=True).fill(str(frame))
        shown = pixels_of(page.locator("dialog img").get_attribute("src"))
        np.testing.assert_array_equal(shown, batch["frames"][1, frame])
        expect(page.locator("dialog").get_by_text("padding", exact=True)).to_have_count(frame // 6)
    assert download(page, page.get_by_text("Download frame"))[0] == "row-1-frames-7.png"


def test_windows_chunks_and_transforms(page, client):
    def choose(rows, options):
        page.get_by_label("Rows", exact=True).select_option(rows)
        page.get_by_label("Options of the rows").fill(options)
        click(page, "Show batch")

    headings = page.locator(".batch thead")
    visit(page, "clips", tab="preview")
    choose("windows", '{"frames": (-2, 1)}, stride=6')
    expect(page.locator("main")).to_contain_text("uint8 [4, 3, 48, 64, 3]")
    expect(headings).to_contain_text("batch.valid['frames']")
    expect(page.locator(".batch td").last).to_have_text("[false, false, true]")

    visit(page, "reviews", tab="preview", batch_size=2)
    choose("chunks", '"tokens"')
    expect(page.get_by_role("alert")).to_contain_text("should look like")
    choose("chunks", '"tokens", 64, separator=9999')
    expect(headings).to_contain_text("tokensint64 [2, 64]")
    page.locator(".batch td").first.click()
    batch = next(client.dataset("reviews").chunks("tokens", 64, 9999).batches(2))
    for name, rows in [("tokens", batch), ("batch.segment_ids['tokens']", batch.segment_ids)]:
        expected = ", ".join(map(str, rows["tokens"][0]))
        expect(field(page, name).locator(".values")).to_have_text(expected)
    expect(page.locator("dialog .facts a")).to_have_text(list(map(str, batch.indices[0])))
    page.keyboard.press("Escape")

    page.get_by_label("Rows", exact=True).select_option("records")
    page.get_by_label("Add a transform").select_option("jitter")
    page.get_by_label("Options of the transform jitter").fill("amount=10**6")
    click(page, "Show batch")
    batch = next(client.dataset("reviews").batches(2, apply=ss.Apply("jitter", amount=10**6)))
    expect(page.locator(".batch")).to_contain_text(str(int(batch["score"][0])))
    click(page, "Remove jitter")
    click(page, "Show batch")
    expect(page).not_to_have_url(re.compile("apply="))
