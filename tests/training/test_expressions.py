import random

import numpy as np
import pytest

import shardserve
import shardserve_client as ss
from shardserve.pipeline.views import select
from shardserve.pipeline.views.selection import Everything, Filtered
from support import example, write_shard

TAGS = [b"red", b"green", b"blue\0", b""]


def make_record(i):
    dice = random.Random(i)
    record = {
        "id": i,
        "big": 2**62 + i,
        "image/label": i % 3,
        "score": dice.choice([0.1, 0.5, -2.0, float("nan")]),
        "name": dice.choice(TAGS),
        "tags": dice.sample(TAGS, dice.randrange(3)),
        "ids": [dice.randrange(9) for _ in range(dice.randrange(5))],
        "blank": None,
    }
    return {**record, "age": i % 7} if i % 4 else record


RECORDS = [make_record(i) for i in range(300)]


def snapshot_of(folder, records):
    return shardserve.open(write_shard(folder / "data.tfrecord", records))._source.snapshot(None)


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    return snapshot_of(tmp_path_factory.mktemp("expressions"), RECORDS)


def matches(snapshot, expression):
    selection = select(snapshot, expression)
    return selection.records(np.arange(selection.count)).tolist()


MEANINGS = {
    "id < 5 or id >= 298 and id != 299": lambda r: r["id"] < 5 or r["id"] == 298,
    "(id < 5 or id > 290) and not id in [1, 295]": lambda r: (
        not 5 <= r["id"] <= 290 and r["id"] not in (1, 295)
    ),
    "10 < id <= 12.5": lambda r: r["id"] in (11, 12),
    "`image/label` == 2 and image/label < age": lambda r: r["image/label"] == 2 < r.get("age", 0),
    f"big == {2**62 + 1} or big in [{2**62 + 3}, 1.5, {2**70}]": lambda r: r["id"] in (1, 3),
    f"big < {2**70}": lambda r: True,
    "score == 0.1": lambda r: r["score"] == 0.1,
    "score in (0.1, -2)": lambda r: r["score"] in (0.1, -2),
    "score > -1e40": lambda r: r["score"] == r["score"],
    "age != 3": lambda r: r.get("age", 3) != 3,
    "age == 0": lambda r: r.get("age") == 0,
    "not age == 3": lambda r: r.get("age") != 3,
    "age not in [1, 2]": lambda r: r.get("age", 1) not in (1, 2),
    "has(age) and not has(tags)": lambda r: "age" in r and not r["tags"],
    "name == 'blue\\x00'": lambda r: r["name"] == b"blue\0",
    "name == 'blue'": lambda r: False,
    'name in ["red", ""]': lambda r: r["name"] in (b"red", b""),
    "name >= 'h'": lambda r: r["name"] == b"red",
    "len(name) == 3": lambda r: r["name"] == b"red",
    "len(ids) <= 2": lambda r: len(r["ids"]) <= 2,
    "any(ids > 2 and ids < 5)": lambda r: any(2 < n < 5 for n in r["ids"]),
    "contains(ids, 7)": lambda r: 7 in r["ids"],
    "contains(tags, 're')": lambda r: any(b"re" in tag for tag in r["tags"]),
    "'red' in tags": lambda r: b"red" in r["tags"],
    "'red' not in tags": lambda r: r["tags"] and b"red" not in r["tags"],
    f"id in {list(range(-9000, 9000, 7))}": lambda r: (r["id"] + 9000) % 7 == 0,
    f"id not in ({'1e3, ' * 20}2.0, 3.5, {2**70}, 5,)": lambda r: r["id"] not in (2, 5),
    f"score in [{'7, ' * 20}0.1, -2, 9]": lambda r: r["score"] in (0.1, -2),
    "name in [" + "'a, 1', " * 20 + "b'blue\\0', \"red\", 'x']": lambda r: (
        r["name"] in (b"blue\0", b"red")
    ),
    "blank == 'x' or blank != 1 or blank in ['x'] or has(blank)": lambda r: False,
}


@pytest.mark.parametrize("expression", MEANINGS, ids=lambda text: text[:60])
def test_an_expression_means_what_python_would(snapshot, expression):
    assert matches(snapshot, expression) == [r["id"] for r in RECORDS if MEANINGS[expression](r)]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("id > 1 and scoer < 2", "column 12: .*'scoer'. Did you mean 'score'"),
        ("id = 1", "column 4: write =="),
        ("id >", "column 5: expected a feature.*the end"),
        ("", "column 1"),
        ("(id > 1", "column 8: expected '\\)'"),
        ("name == 'red", "column 9: this quote is never closed"),
        ("name == 1", "expected a quoted string"),
        ("id == name", "int64 cannot be compared with bytes"),
        ("ids == 1", "several values; use any"),
        (f"id in [{'1, ' * 20}'a', 2]", "expected a number"),
        (f"id in [{'1, ' * 20}age, 2]", "column 68: expected a number or a quoted string"),
        ("id", "not a condition"),
        ("'id' == 1", "one side must be a feature"),
        ("lenn(ids) > 1", "Did you mean 'len'"),
        ("any(ids > id)", "only one feature"),
        ("contains(ids)", r"contains\(feature, value\)"),
        ("__import__('os')", "no function '__import__'"),
        ("(" * 500, "nested more than"),
    ],
)
def test_a_bad_expression_says_where(snapshot, expression, message):
    with pytest.raises(ss.RequestError, match=message):
        select(snapshot, expression)


@pytest.mark.slow
def test_any_jumble_of_tokens_is_answered_or_refused(snapshot):
    words = "id name ids tags blank len( any( has( contains( ( ) ) [ ] , 1 1e999 'a' == < in not or"
    dice, answered = random.Random(0), 0
    for _ in range(4000):
        try:
            select(snapshot, " ".join(dice.choices(words.split(), k=dice.randrange(1, 6))))
            answered += 1
        except ss.RequestError as error:
            assert "column" in str(error)
    assert answered


def test_feature_lists_and_plain_records(tmp_path, parser):
    records = [example({"id": i}, {"steps": [[i, 9]] * i}) for i in range(5)]
    sequences = snapshot_of(tmp_path / "sequences", records)
    assert matches(
        sequences, f"len(steps) >= 2 and not any(steps == 3) or id == {-len(parser)}"
    ) == [2, 4]
    lines = snapshot_of(tmp_path / "lines", [b"one line", b"two lines", b"no"])
    assert matches(lines, f"contains(record, 'line') and record != '{parser}'") == [0, 1]


def test_a_filter_is_computed_once(snapshot):
    assert select(snapshot, "id > 7") is select(snapshot, "id > 7")


@pytest.mark.parametrize("density", [0.002, 0.5, 1])
def test_a_bitmap_finds_every_set_bit(density):
    mask = np.random.default_rng(0).random(10_001) < density
    bitmap = Filtered(Everything(len(mask)), np.array_split(mask, 7))
    assert np.array_equal(bitmap.records(np.arange(bitmap.count)), np.flatnonzero(mask))
