"""The short run of every target, and one input for each kind of fault that fuzzing has found."""

import io
import json
import os
import struct
import subprocess
import sys

import numpy as np
import pytest

import shardserve
import shardserve_client as ss
from shardserve.formats import scanner, tally
from shardserve.formats.tensor import decode_tensor
from shardserve_client.core import wire
from shardserve_client.specs.decoded import BadValueError
from support import ROOT, entry, feature, field, framed, ids, write_file, write_shard

from .__main__ import TARGETS
from .records import scan


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_the_short_run(target):
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "fuzz", target, "--short"]
    assert subprocess.run(command, env={**os.environ, "PYTHONPATH": path}).returncode == 0


def test_a_blank_repeat_is_blank_whatever_follows_it(parser, dataset_of):
    blank = field(1, field(1, b"a") + field(2, b"") + b"\x78\x01")
    dataset = dataset_of([field(1, entry("a", feature(7)) + blank), {"a": 8}])
    (batch,) = dataset.batches(2, shuffle=False, features={"a": ss.Fixed(default=0)})
    assert batch["a"].tolist() == [7, 8]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("n == 9.223372036854775808e18", []),
        ("n < 9.223372036854775808e18", [0, 1, 2]),
        ("n == x", [2]),
        ("x < n", [1]),
        ("x == 3.4028235e38", [0]),
    ],
)
def test_comparisons_round_nothing_but_float32_literals(dataset_of, expression, expected):
    pairs = [(2**63 - 1, 3.4028234e38), (2**53 + 1, 2.0**53), (2**53, 2.0**53)]
    dataset = dataset_of([{"id": i, "n": n, "x": x} for i, (n, x) in enumerate(pairs)])
    view = dataset.where(expression)
    assert (ids(view) if len(view) else []) == expected


def test_both_paths_leave_the_same_key_out_of_a_full_table(monkeypatch):
    monkeypatch.setattr(scanner, "MAX_KEYS", 2)
    monkeypatch.setattr(tally, "MAX_KEYS", 2)
    for path in (scanner.NativeScanner(False), scanner.ReferenceScanner(False)):
        scan(path, framed([{"a": 1, "b": 2, "c": 3}]))
        assert [key for key, _ in path.tally().features] == [b"c", b"b"]


def beside(folder, name, document):
    write_file(folder / name, json.dumps(document).encode())
    return shardserve.open(write_shard(folder / "data.tfrecord", [{"id": 1, "raw": b"ab"}]))


def test_a_name_that_two_classes_share_is_refused(tmp_path):
    names = {"id": ["crane", "crane", "heron"]}
    dataset = beside(tmp_path, "shardserve.json", {"version": 1, "specs": {}, "class_names": names})
    with pytest.raises(ss.RequestError, match=r"classes \[0, 1\] all have this name"):
        len(dataset.where("id == 'crane'"))


def test_an_infinite_size_sets_a_sidecar_aside(tmp_path):
    features = {"id": {"tensor": {"shape": {"dimensions": [np.inf]}}}}
    assert ids(beside(tmp_path, "features.json", {"featuresDict": {"features": features}})) == [1]


@pytest.mark.parametrize(
    "options",
    [{"dtype": "(2,3"}, {"dtype": "9" * 5000}, {"shape": [2**63 - 1]}, {"shape": [1] * 70}],
)
def test_an_impossible_spec_sets_a_sidecar_aside(tmp_path, options):
    document = {"version": 1, "specs": {"id": {"spec": "VarLen", **options}}, "class_names": {}}
    assert ids(beside(tmp_path, "shardserve.json", document)) == [1]


def test_a_fill_that_is_not_text_sets_its_spec_aside(tmp_path):
    specs = {"id": {"spec": "Padded", "fill": "\ud800"}}
    document = {"version": 1, "specs": specs, "class_names": {}}
    assert ids(beside(tmp_path, "shardserve.json", document)) == [1]


def test_a_vast_wrong_shape_is_a_clear_error(dataset_of):
    with pytest.raises(ss.ShardserveError, match="'raw'"):
        list(dataset_of([{"raw": b"ab"}]).batches(1, features={"raw": ss.Raw("uint8", 2**40)}))


def test_a_tensor_takes_no_type_or_size_from_a_list():
    shape = field(2, field(2, field(1, b"\x03")))
    assert decode_tensor(memoryview(b"\x08\x01" + shape)).shape == (0,)
    with pytest.raises(BadValueError, match="dtype is number 0"):
        decode_tensor(memoryview(field(1, b"\x01")))


def read_frame(metadata, shape, offsets):
    tensors = {"a": {"dtype": "U8", "shape": shape, "data_offsets": offsets}}
    text = json.dumps({"__metadata__": metadata, **tensors}, separators=(",", ":")).encode()
    return wire.read_frame(
        io.BytesIO(framed([struct.pack("<Q", len(text)) + text + b"abcd"])).readinto
    )


@pytest.mark.parametrize(
    "parts",
    [
        ({}, [3], [0, 4]),
        ({}, [3], [0, 3]),
        ({}, [3], [1, 4]),
        ({}, [-1], [0, 4]),
        ({"rows": 4}, [4], [0, 4]),
    ],
)
def test_a_frame_must_agree_with_itself(parts):
    assert read_frame({}, [4], [0, 4]).tensors["a"].tobytes() == b"abcd"
    with pytest.raises(wire.FrameError, match="safetensors layout"):
        read_frame(*parts)
