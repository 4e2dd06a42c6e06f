"""`head`, `stats`, and datasets as they print."""

import json

import pytest
from inspect_data import AWKWARD, MARKUP, write_everything
from typer.testing import CliRunner

from shardserve.cli import app
from support import run_here


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("terminal")
    write_everything(folder)
    return folder


def output(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "120"})
    assert result.exit_code == 0, result.output
    return result.stdout


def words(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_head(folder):
    assert words(output("head", folder / "reviews", "-n", 3, "--features", "label,tags,text")) == [
        "reviews: 100 records, example",
        "index label tags text",
        "0 0 (absent) 'Review 0 of the CAFÉ'",
        "1 1 [] 'Review 1 of the museum'",
        "2 2 [7, 8] 'Review 2 of the museum'",
    ]
    assert "<image/jpeg 400x300, " in output("head", folder / "shapes")
    assert "pose [[0.0, 0.5], [1.0, 0.5]]" in words(output("head", folder / "clips"))
    assert "1 'inner text'" in words(output("head", folder / "proto"))
    assert "long_list [0, 1, 2, 3, 4, 5, …] (5,000)" in words(output("head", folder / "awkward"))


def test_head_as_json(folder):
    text = output("head", folder / "reviews", "--where", "id > 50", "--search", "café", "--json")
    (dataset,) = json.loads(text)["datasets"]
    assert (dataset["total"], [r["index"] for r in dataset["records"]]) == (4, [60, 70, 80, 90])
    (dataset,) = json.loads(output("head", folder / "awkward", "--json"))["datasets"]
    assert dataset["records"][0]["features"]["long_list"] == AWKWARD["long_list"]


def test_stats(folder):
    lines = set(words(output("stats", folder / "reviews")))
    assert {"tags int64 34 33 0..2 2", "id 0 49.5 99 49.5 28.8661"} <= lines
    text = output("stats", folder / "shapes")
    assert "8 jpeg, 400 x 300 pixels" in text
    assert "Warning: 'image/width' is the same in every record." in text
    (dataset,) = json.loads(output("stats", folder / "reviews", "--json"))["datasets"]
    assert dataset["features"]["label"]["top"][0] == {"value": 0, "count": 34}


@pytest.mark.parametrize("command", ["head", "stats", "schema"])
def test_nothing_stored_reaches_the_terminal_raw(folder, command):
    for options in ([], ["--json"]):
        text = output(command, folder, *options)
        assert MARKUP in text
        assert text.replace("\n", "").isprintable()


def test_a_bad_filter_is_one_error(folder):
    done = run_here("head", folder / "reviews", "--where", "lable == 1")
    assert (done.returncode, done.stdout) == (1, "")
    assert "Did you mean 'label'?" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_dataset_prints_as_a_table(dataset_of):
    ds = dataset_of([{"id": 1, "words": [b"a", b"bc"]}, {"id": 2}])
    assert str(ds).splitlines() == [
        "Dataset 'data': 2 records, 2 features (Example)",
        "  feature  type   length  bytes  present",
        "  id       int64  1              2",
        "  words    bytes  2       1..2   1",
    ]


def test_printed_names_stay_text(dataset_of):
    ds = dataset_of([AWKWARD])
    for html in (ds._repr_html_(), ds.schema._repr_html_()):
        assert "&lt;script&gt;" in html
        assert "<script>" not in html
    assert repr(ds.schema).replace("\n", "").isprintable()
