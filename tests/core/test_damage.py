"""Damage is named, never served, and never makes a dataset shorter in silence."""

import gzip
import os
import random
import zlib

import pytest

import shardserve
import shardserve_client as ss
from support import example, framed, header, ids, numbered, write_file, write_shard

RECORDS = numbered(10)
SOUND = framed(RECORDS)
SIZE = len(SOUND) // 10
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
ALL = list(range(10))


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x40]) + data[at + 1 :]


def but(number):
    return [i for i in ALL if i != number]


# name: (file, the first bad record, the message, what can be recovered)
CASES = {
    "cut in length": (SOUND[: 9 * SIZE + 5], 9, "cut short in a record's length", but(9)),
    "cut in payload": (SOUND[: 9 * SIZE + 14], 9, "cut short in a record's payload", but(9)),
    "cut in checksum": (SOUND[:-1], 9, "cut short in a record's checksum", but(9)),
    "flipped length": (flipped(SOUND, 4 * SIZE), 4, "length fails its checksum", but(4)),
    "flipped length checksum": (flipped(SOUND, 4 * SIZE + 9), 4, "length fails", but(4)),
    "flipped payload": (flipped(SOUND, 4 * SIZE + 15), 4, "payload fails its checksum", but(4)),
    "flipped first byte": (flipped(SOUND, 0), 0, "length fails its checksum", but(0)),
    "bytes lost": (SOUND[: 4 * SIZE + 14] + SOUND[4 * SIZE + 17 :], 4, "payload fails", but(4)),
    "length 2^63": (SOUND[: 3 * SIZE] + header(2**63) + SOUND[3 * SIZE :], 3, str(2**63), ALL),
    "length 2^63 first": (header(2**63) + SOUND, 0, str(2**63), ALL),
    "length 2^64-1": (SOUND + header(2**64 - 1), 10, str(2**64 - 1), ALL),
    "length past the end": (SOUND[:SIZE] + header(10**9) + SOUND[SIZE:], 1, "cut short", ALL),
    "zero padding": (SOUND + bytes(5000), 10, "zeros", ALL),
    "not an Example": (SOUND + framed([b"plain text"]), 10, "not an Example", ALL),
    "gzip without trailer": (gzip.compress(SOUND)[:-8], 10, "before its trailer", ALL),
    "zlib without trailer": (zlib.compress(SOUND)[:-4], 10, "before its trailer", ALL),
    "gzip checksum": (flipped(gzip.compress(SOUND), -6), 10, "gzip stream is corrupt", ALL),
    "junk after gzip": (gzip.compress(SOUND) + b"junk", 10, "gzip stream is corrupt", ALL),
    "one byte after gzip": (gzip.compress(SOUND) + b"\x1f", 10, "gzip stream is cut", ALL),
    "inside gzip": (gzip.compress(flipped(SOUND, SIZE + 15)), 1, "payload fails", but(1)),
    "git lfs": (LFS, 0, "looks like a Git LFS pointer", []),
    "html": (b"\n<!DOCTYPE html><html>404</html>", 0, "looks like an HTML page", []),
    "gzipped text": (gzip.compress(b"a,b\n" * 9), 0, "looks like text, in gzip", []),
    "three bytes": (b"\x10\0\0", 0, "cut short in a record's length", []),
    "gzip header alone": (gzip.compress(SOUND)[:10], 0, "before its trailer", []),
}


@pytest.mark.parametrize("case", CASES)
def test_damage(tmp_path, parser, case):
    data, record, message, recovered = CASES[case]
    write_shard(tmp_path / "d" / "a.tfrecord", [{"id": 99}])
    write_file(tmp_path / "d" / "b.tfrecord", data)

    dataset = shardserve.open(tmp_path / "d")
    assert dataset[0] == {"id": 99}
    with pytest.raises(ss.DataError, match=message) as raised:
        ids(dataset)
    assert f"b.tfrecord, record {record}, byte offset {record * SIZE}" in str(raised.value)
    assert raised.value.code == "damaged"
    assert ids(shardserve.open(tmp_path / "d", on_damage="skip")) == [99, *recovered]


def test_no_flipped_bit_and_no_cut_goes_unnoticed(tmp_path):
    sound = framed(RECORDS[:2])
    for at in range(len(sound)):
        cut = [] if at % SIZE == 0 else [sound[:at]]
        for number, data in enumerate([flipped(sound, at), *cut]):
            with pytest.raises(ss.DataError, match=f"record {at // SIZE}, byte offset"):
                ids(shardserve.open(write_file(tmp_path / f"{at}-{number}.tfrecord", data)))


@pytest.mark.slow
def test_a_large_compressed_shard_is_recovered_up_to_its_fault(tmp_path):
    noise = random.Random(0)
    data = gzip.compress(framed([{"id": i, "noise": noise.randbytes(9000)} for i in range(300)]), 1)
    path = write_file(tmp_path / "bad-checksum.gz", flipped(data, len(data) - 6))
    assert ids(shardserve.open(path, on_damage="skip")) == list(range(300))
    path = write_file(tmp_path / "cut.gz", data[:-14_000])
    assert ids(shardserve.open(path, on_damage="skip")) == list(range(298))


def test_records_nested_in_a_damaged_one_are_not_served(tmp_path):
    data = framed([{"id": 0, "file": framed([{"id": 77}])}, {"id": 1}])
    for at in (9, 14):
        path = write_file(tmp_path / f"{at}.tfrecord", flipped(data, at))
        assert ids(shardserve.open(path, on_damage="skip")) == [1]


@pytest.mark.parametrize("name", ["2", "odd name"])
def test_a_damaged_start_is_noticed_whatever_the_name(tmp_path, name):
    write_file(tmp_path / "1", SOUND)
    write_file(tmp_path / name, flipped(SOUND, 2))
    with pytest.raises(ss.DataError, match=f"{name}, record 0, byte offset 0"):
        ids(shardserve.open(tmp_path))


def test_errors_count_records_as_the_file_does_after_a_skip(tmp_path):
    path = write_file(tmp_path / "a.tfrecord", flipped(SOUND, 15) + framed([{"id": [1, 2]}]))
    with pytest.raises(ss.DataError, match=f"record 10, byte offset {10 * SIZE}"):
        ids(shardserve.open(path, on_damage="skip"), features={"id": ss.Fixed()})


@pytest.mark.parametrize("change", ["overwritten", "cut", "emptied"])
def test_a_shard_that_changes_after_indexing_is_never_served(tmp_path, parser, change):
    records = [{"id": i, "filler": bytes(3000)} for i in range(10)]
    path = write_shard(tmp_path / "a.tfrecord", records)
    dataset = shardserve.open(path)
    if change == "overwritten":
        with path.open("r+b") as file:  # Sound records, of the same sizes, in another order.
            file.write(framed(records[::-1]))
    else:
        os.truncate(path, 5000 if change == "cut" else 0)
    with pytest.raises(ss.DataError, match=r"a.tfrecord, record \d.*has changed since"):
        ids(dataset)


def test_shards_of_different_kinds_are_refused(tmp_path):
    write_shard(tmp_path / "a.tfrecord", RECORDS)
    for other in ([b"text"], [example({"id": 1}, {"steps": [1]})] * 10):
        write_shard(tmp_path / "b.tfrecord", other)
        with pytest.raises(ss.DataError, match=r"holds Examples") as raised:
            shardserve.open(tmp_path)
        assert "a.tfrecord" in str(raised.value) and "b.tfrecord" in str(raised.value)


def test_a_shard_whose_sequences_happen_to_be_absent_is_not_refused(tmp_path):
    write_shard(tmp_path / "a.tfrecord", [{"id": 0}])
    write_shard(tmp_path / "b.tfrecord", [example({"id": 1}, {"steps": [1]})] * 3)
    assert next(shardserve.open(tmp_path).batches(2, shuffle=False))["steps"].tolist() == [[], [1]]


def test_a_broken_link_fails_its_dataset(tmp_path):
    write_shard(tmp_path / "a.tfrecord", RECORDS)
    (tmp_path / "b.tfrecord").symlink_to(tmp_path / "gone")
    with pytest.raises(ss.DataError, match=r"Cannot read b\.tfrecord: No such file"):
        shardserve.open(tmp_path)
