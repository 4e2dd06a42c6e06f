"""Class names from a label_map.pbtxt beside the shards."""

import pytest

import shardserve
import shardserve_client as ss
from shardserve.catalog.catalog import Catalog
from shardserve.settings import load_settings
from support import CORPUS, needs_corpus, write_file, write_shard

LABEL = "image/object/class/label"
RECORDS = [{LABEL: [1, 90], "image/height": 1}]
PETS = b"item { id: 1 name: 'cat' }\nitem {\n  name: \"dog\"\n  id: 90\n}\n"


def snapshot_of(path, name="d"):
    with Catalog(load_settings(paths=[str(path)])) as catalog:
        catalog.wait()
        return catalog.snapshot(name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("label_map.pbtxt", PETS),
        ("labelmap.pbtxt", b"\xef\xbb\xbf# From Notepad\r\n" + PETS.replace(b"\n", b"\r\n")),
        ("Pets_label_map.pbtxt", b'item { name: "cat", id: 1, }, item: { name: "dog", id: 90 }'),
        (
            "mscoco_label_map.pbtxt",
            b"item { name: '/m/01' id: 1 display_name: 'cat' keypoints { id: 0 label: 'nose' } }"
            b"item { name: '/m/02' id: 90 display_name: 'dog' frequency: FREQUENT }"
            b"item { name: 'hound' id: 90 }",
        ),
    ],
)
def test_as_tools_write_them(tmp_path, name, text):
    shard = write_shard(tmp_path / "d/d.tfrecord", RECORDS)
    write_file(tmp_path / "d" / name, text)
    for path in tmp_path / "d", shard:
        snapshot = snapshot_of(path)
        assert (snapshot.label_names, snapshot.warnings) == ({LABEL: {1: "cat", 90: "dog"}}, [])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"item { id: 1\n name: cat }", "2:8"),
        (b"item { name: 'cat' }", "item 1 needs an id"),
        (b"item { id: 1 name: '\xff' }", "utf-8"),
        (b"", "no item"),
        (b"a {" * 5000, "cannot be read"),
    ],
    ids=["unquoted", "no id", "not text", "empty", "deep"],
)
def test_a_bad_one_is_a_warning(tmp_path, text, cause):
    write_shard(tmp_path / "d/0.tfrecord", RECORDS)
    write_file(tmp_path / "d/label_map.pbtxt", text)
    snapshot = snapshot_of(tmp_path / "d")
    (warning,) = snapshot.warnings
    assert warning.startswith("label_map.pbtxt cannot be read") and cause in warning
    assert (snapshot.records, snapshot.label_names) == (1, {})


def test_maps_that_disagree_name_nothing(tmp_path):
    write_shard(tmp_path / "d/0.tfrecord", RECORDS)
    write_file(tmp_path / "d/a_label_map.pbtxt", PETS)
    write_file(tmp_path / "d/b_label_map.pbtxt", PETS.replace(b"cat", b"cow"))
    snapshot = snapshot_of(tmp_path / "d")
    assert not snapshot.label_names and "disagree" in snapshot.warnings[0]
    write_file(tmp_path / "d/label_map.pbtxt", PETS)
    assert snapshot_of(tmp_path / "d").label_names[LABEL][1] == "cat"


def test_batches_and_mixes_are_as_without_one(tmp_path):
    write_shard(tmp_path / "d/0.tfrecord", RECORDS)
    before = snapshot_of(tmp_path / "d")
    write_file(tmp_path / "d/label_map.pbtxt", PETS)
    assert snapshot_of(tmp_path / "d").description == before.description
    write_shard(tmp_path / "e/0.tfrecord", [{LABEL: [2, 3], "image/height": 1}])
    write_file(tmp_path / "e/label_map.pbtxt", b"item { id: 2 name: 'cow' }")
    mix = ss.mix([(shardserve.open(tmp_path / name), 1) for name in "de"], length=2)
    assert sorted(next(iter(mix.batches(2)))[LABEL].tolist()) == [[1, 90], [2, 3]]


@needs_corpus
def test_a_real_one():
    snapshot = snapshot_of(CORPUS / "wind-turbine-detection", "wind-turbine-detection.test")
    assert snapshot.label_names == {LABEL: {1: "wind turbine"}}
