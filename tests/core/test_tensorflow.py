"""Files that TensorFlow writes, and encodings on which it and protobuf disagree."""

import struct

import numpy as np
import pytest

import shardserve
import shardserve_client as ss
from support import entry, example, feature, field, varint


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_specs_give_what_tensorflows_give(tf, tmp_path, parser, compression):
    random = np.random.default_rng(0)
    records = [
        example(
            {
                "matrix": random.normal(size=6),
                "big": random.integers(-(2**63), 2**63 - 1, 2),
                "maybe": [i] if i % 3 else None,
                "pairs": random.integers(0, 300, 2 * (i % 4)),
                "raw": random.bytes(12),
                "words": [b"a\0", b"", b"\0\0"][: i % 4],
            },
            {"steps": [random.normal(size=2) for _ in range(i % 5)]},
        )
        for i in range(40)
    ]
    path = tmp_path / "data.tfrecord"
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)

    specs = {
        "matrix": ss.Fixed((2, 3)),
        "big": ss.Fixed(2),
        "maybe": ss.Fixed(default=-1),
        "pairs": ss.Padded(shape=2, fill=7),
        "raw": ss.Raw("int16", (2, 3)),
        "words": ss.Padded(),
        "steps": ss.Padded(shape=2),
    }
    (batch,) = shardserve.open(path).batches(40, specs, shuffle=False)
    fixed, padded = tf.io.FixedLenFeature, tf.io.FixedLenSequenceFeature
    expected = tf.io.parse_example(
        records,
        {
            "matrix": fixed([2, 3], tf.float32),
            "big": fixed([2], tf.int64),
            "maybe": fixed([], tf.int64, -1),
            "pairs": padded([2], tf.int64, True, 7),
            "raw": fixed([], tf.string),
            "words": padded([], tf.string, True),
        },
    )
    expected["raw"] = tf.reshape(tf.io.decode_raw(expected["raw"], tf.int16), [-1, 2, 3])
    _, lists, lengths = tf.io.parse_sequence_example(
        records, {}, {"steps": padded([2], tf.float32)}
    )
    for name, tensor in {**expected, **lists}.items():
        np.testing.assert_array_equal(batch[name], tensor.numpy(), name, strict=True)
    np.testing.assert_array_equal(batch.lengths["steps"], lengths["steps"])


def holding(value):
    return field(1, entry("x", value))


def unpacked(*numbers):
    return b"".join(b"\x08" + varint(number) for number in numbers)


UNKNOWN = b"\x78\x05"
PACKED = field(1, b"\x01\x02")

# name: (record, our values, whether TensorFlow gives the same)
ENCODINGS = {
    "packed": (holding(field(3, PACKED)), [1, 2], True),
    "unpacked": (holding(field(3, unpacked(1, -2))), [1, -2], True),
    "packed then unpacked": (holding(field(3, PACKED + unpacked(3))), [1, 2, 3], False),
    "unpacked then packed": (holding(field(3, unpacked(3) + PACKED)), [3, 1, 2], False),
    "two packed runs": (holding(field(3, PACKED + PACKED)), [1, 2, 1, 2], False),
    "repeated key": (field(1, entry("x", feature(1)) + entry("x", feature(2))), [2], True),
    "concatenated": (example({"x": 1, "y": 5}) + example({"x": 2}), [2], True),
    "value first": (field(1, field(1, field(2, feature(4)) + field(1, b"x"))), [4], True),
    "no value": (field(1, field(1, field(1, b"x")) + entry("y", feature(1))), [], False),
    "no kind": (holding(b""), [], True),
    "empty list": (holding(field(3, b"")), [], True),
    "empty list of another kind": (holding(field(1, b"")), [], False),
    "two kinds": (holding(feature(6) + feature(b"a")), [6], True),
    "unknown in the record": (UNKNOWN + example({"x": 1}) + UNKNOWN, [1], True),
    "unknown in the map": (field(1, UNKNOWN + entry("x", feature(1))), [1], False),
    "unknown before the kind": (holding(UNKNOWN + feature(1)), [1], False),
    "a group": (b"\x7b\x08\x01\x7c" + example({"x": 1}), [1], None),
    "key not UTF-8": (example({b"\xff": 3, "x": 1}), [1], True),
    "garbage elsewhere": (field(1, entry("y", b"\x1a\x7f") + entry("x", feature(1))), [1], True),
}


@pytest.mark.parametrize("case", ENCODINGS)
def test_whatever_either_accepts_is_read_in_full(tf, dataset_of, parser, case):
    record, values, agrees = ENCODINGS[case]
    dataset = dataset_of([{"x": 9}, record])
    (batch,) = dataset.batches(2, {"x": ss.VarLen()}, shuffle=False)
    assert batch["x"].tolist() == [[9], values]
    try:
        theirs = tf.io.parse_example([record], {"x": tf.io.RaggedFeature(tf.int64)})["x"].to_list()
    except tf.errors.InvalidArgumentError:
        theirs = None
    assert agrees is None or (theirs == [values]) == agrees


def test_a_blank_repeat_hides_a_value_only_from_ragged_features(tf, dataset_of, parser):
    record = field(1, entry("x", feature(5)) + entry("x", b""))
    specs = {"x": ss.Fixed(), "ragged": ss.VarLen(key="x")}
    (batch,) = dataset_of([{"x": 9}, record]).batches(2, specs, shuffle=False)
    assert (batch["x"].tolist(), batch["ragged"].tolist()) == ([9, 5], [[9], []])
    assert tf.io.parse_example([record], {"x": tf.io.FixedLenFeature([], tf.int64)})["x"] == [5]


def test_floats_keep_their_bits(dataset_of, parser):
    bits = [0x7F800001, 0xFFC12345, 0x80000000, 0x00000001]
    mixed = field(1, struct.pack("<2I", *bits[:2])) + b"".join(
        b"\x0d" + struct.pack("<I", word) for word in bits[2:]
    )
    (batch,) = dataset_of([holding(field(2, mixed))]).batches(1)
    assert batch["x"].view(np.uint32).tolist() == [bits]
