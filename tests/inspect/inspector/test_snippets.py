"""Each snippet of the Code tab is run, and gives the batch that the preview showed."""

import contextlib
import io
import json
import os
import subprocess

import numpy as np
import pytest
from playwright.sync_api import expect

from shardserve_client.core.lossless import to_json

from .actions import click, visit
from .data import TOKEN

pytestmark = pytest.mark.slow


def specs(**options):
    return json.dumps({name: text.split(":", 1) for name, text in options.items()})


VIEWS = {
    "the server's specs": ("reviews", {"seed": 2**63 + 1, "epoch": 3, "step": 6}),
    "specs and a filter": (
        "reviews",
        {
            "where": 'label != 1 and not contains(text, "it\'s $HOME `x`")',
            "specs": specs(
                tokens=f"Padded:5, overflow='cut', fill={2**53 + 1}",
                score="Fixed:scale=1/255, mean=-0.5",
                other='Fixed:key="label", dtype=np.uint8',
                text="Text:",
            ),
            "step": 2,
            "batch_size": 7,
        },
    ),
    "augmented images": (
        "shapes",
        {
            "specs": specs(
                image='Image:6, fit="random_resized_crop", flip=True, key="image/encoded"',
                boxes='Boxes:"image"',
            ),
            "batch_size": 3,
            "epoch": 1,
            "step": 2,
        },
    ),
    "windows": (
        "episodes",
        {
            "rows": "windows",
            "cut": '{"action": (-1, 2)}, edges="zeros"',
            "batch_size": 5,
            "step": 1,
        },
    ),
    "chunks": (
        "reviews",
        {"rows": "chunks", "cut": '"tokens", 32, 2', "specs": specs(tokens="VarLen:"), "step": 1},
    ),
    "transforms": (
        "reviews",
        {
            "apply": '[["jitter", "amount=2"], ["jitter", "on_error=\'mask\'"]]',
            "seed": 4,
            "step": 1,
        },
    ),
}


def run(code):
    with contextlib.redirect_stdout(io.StringIO()):
        exec(code, names := {})
    return names


def flat(row):
    if isinstance(row, list | np.ndarray):
        return [value for item in row for value in flat(item)]
    return [to_json(row)]


@pytest.mark.parametrize("case", VIEWS)
def test_a_snippet_gives_the_previewed_batch(page, monkeypatch, case):
    dataset, view = VIEWS[case]
    with page.expect_response("**/preview?*") as response:
        visit(page, dataset, tab="preview", **view)
    preview = response.value.json()
    expect(page.locator(".batch tbody th")).to_have_text(list(map(str, preview["indices"])))
    shown = {n: [row["values"] for row in o["rows"]] for n, o in preview["outputs"].items()}
    click(page, "Code", "link")
    expect(page.locator("main")).to_contain_text("export SHARDSERVE_TOKEN=")
    python, pandas, curl = page.locator("pre").all_text_contents()
    assert TOKEN not in python + pandas + curl

    monkeypatch.setenv("SHARDSERVE_TOKEN", TOKEN)
    batch, frame = run(python)["batch"], run(pandas)["frame"]
    output = subprocess.check_output(["sh", "-c", curl], env=os.environ, stderr=subprocess.DEVNULL)
    lines = list(map(json.loads, output.splitlines()))
    assert batch.keys() == shown.keys()
    for name, rows in shown.items():
        assert list(map(flat, batch[name])) == rows
        assert list(map(flat, frame[name])) == rows
        assert [flat(line[name]) for line in lines] == rows
    for indices in (batch.indices, frame[":index"], [line[":index"] for line in lines]):
        assert [flat(row)[0] for row in indices] == preview["indices"]
