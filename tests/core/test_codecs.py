"""Spark's codecs are read, and files of other formats are named."""

import gzip
import io
import lzma
import random
import struct
import tarfile
import tracemalloc
from unittest import mock

import cramjam
import pytest

import shardserve
import shardserve_client as ss
from hadoop_support import SUFFIXES, blocks, compress
from shardserve.catalog import indexer
from shardserve.catalog.catalog import Catalog
from shardserve.formats.compression import InflateError, inflate
from shardserve.formats.sniff import Content, sniff
from shardserve.settings import load_settings
from shardserve.storage import local
from support import framed, ids, numbered, run_here, write_file, write_shard

each_codec = pytest.mark.parametrize("codec", SUFFIXES)
each_block_codec = pytest.mark.parametrize("codec", ["snappy", "lz4"])


def noisy(count, size=3000):
    noise = random.Random(0)
    return framed([{"id": i, "noise": noise.randbytes(size)} for i in range(count)])


@each_codec
def test_a_spark_folder_reads_as_its_plain_twin(tmp_path, codec):
    parts = [framed(numbered(50)), b"", framed(numbered(30, 50))]
    for number, part in enumerate(parts):
        name = f"part-0000{number}.tfrecord"
        write_file(tmp_path / "packed" / f"{name}.{SUFFIXES[codec]}", compress(part, codec))
        write_file(tmp_path / "plain" / name, part)
    dataset = shardserve.open(tmp_path / "packed")
    assert ids(dataset) == list(range(80))
    assert dataset.fingerprint == shardserve.open(tmp_path / "plain").fingerprint
    assert dataset._source.snapshot(None).shards[0].summary.compression == codec


@each_codec
def test_files_joined_end_to_end(tmp_path, codec):
    parts = [b"", b"", framed(numbered(5)), b"", framed(numbered(5, 5)), b""]
    path = write_file(tmp_path / "merged", b"".join(compress(part, codec) for part in parts))
    assert ids(shardserve.open(path)) == list(range(10))


def test_zstandard_that_opens_with_a_skippable_frame(tmp_path):
    data = struct.pack("<III", 0x184D2A50, 4, 0) + compress(framed(numbered(5)), "zstd")
    assert ids(shardserve.open(write_file(tmp_path / "a", data))) == list(range(5))


@each_block_codec
@pytest.mark.parametrize(("block", "chunk"), [(7, 7), (9000, 1000), (1 << 20, 218_422)])
def test_blocks_of_any_number_of_chunks(tmp_path, codec, block, chunk):
    count = 2 if block == 7 else 100
    path = write_file(tmp_path / "a", blocks(noisy(count), codec, block, chunk))
    assert ids(shardserve.open(path)) == list(range(count))


@each_codec
def test_a_cut_or_a_tail_is_damage_and_what_precedes_it_is_kept(tmp_path, codec):
    whole = compress(framed(numbered(8)), codec) + compress(framed(numbered(2, 8)), codec)
    for name, data, words, least in [
        ("cut", whole[:-5], "cut short", 8),
        ("junk", whole + b"not a stream", f"{codec} stream is corrupt", 10),
        ("zeros", whole + bytes(4096), f"{codec} stream is corrupt", 10),
    ]:
        path = write_file(tmp_path / name, data)
        with pytest.raises(ss.DataError, match=f"{words}.*--on-damage skip"):
            ids(shardserve.open(path))
        kept = ids(shardserve.open(path, on_damage="skip"))
        assert kept == list(range(len(kept))) and len(kept) >= least


@each_codec
def test_no_cut_passes_for_a_whole_file(codec):
    whole = compress(framed(numbered(8)), codec)
    for size in range(1, len(whole)):
        with pytest.raises(InflateError, match="cut short"):
            list(inflate(io.BytesIO(whole[:size]), codec))
        if size >= 12:
            assert sniff(io.BytesIO(whole[:size])).compression == codec


@each_codec
def test_a_flipped_bit_never_gives_other_records(tmp_path, codec):
    whole = compress(framed(numbered(8)), codec)
    for at in [*range(10), *range(10, len(whole), 23)]:
        data = whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :]
        try:
            found = ids(shardserve.open(write_file(tmp_path / f"{at}.tfrecord", data)))
        except ss.DataError as error:
            assert error.code == "damaged"
        else:
            assert found == list(range(8))


def test_a_corrupt_plain_shard_is_not_taken_for_blocks(tmp_path):
    data = bytearray(framed([b"\xff" * 256] * 3))
    data[7] ^= 0x40
    assert len(shardserve.open(write_file(tmp_path / "a", data), on_damage="skip")) == 2


@each_codec
def test_memory_does_not_grow_with_the_contents(codec):
    size = 12 << 20
    packed = io.BytesIO(compress(bytes(size), codec))
    tracemalloc.start()
    try:
        assert sum(map(len, inflate(packed, codec))) == size
        assert tracemalloc.get_traced_memory()[1] < size // 2
    finally:
        tracemalloc.stop()


@each_codec
def test_a_published_index_is_used(tmp_path, codec):
    write_file(tmp_path / "d" / "a.tfrecord", compress(framed(numbered(9)), codec))
    run_here("index", tmp_path / "d", "--publish", check=True)
    with mock.patch.object(indexer.Indexer, "_build", side_effect=AssertionError):
        assert ids(shardserve.open(tmp_path / "d", cache_dir=tmp_path / "c")) == list(range(9))


def test_an_index_from_before_the_codec_was_known_is_not_trusted(tmp_path):
    """Incompressible records lie whole in the file, so skipping found some, and published them."""
    write_file(tmp_path / "d" / "a.tfrecord", compress(noisy(3, 90_000), "lz4"))
    write_file(tmp_path / "d" / "b.tfrecord", blocks(noisy(1), "lz4"))
    with pytest.MonkeyPatch.context() as patch:
        for module in (local, indexer):
            patch.setattr(module, "sniff", lambda file: Content("none", False))
        run_here("index", tmp_path / "d", "--publish", "--on-damage", "skip", check=True)
    assert list((tmp_path / "d").glob("_shardserve/*/*"))
    for cache in (None, tmp_path / "empty"):
        assert ids(shardserve.open(tmp_path / "d", cache_dir=cache)) == [0, 1, 2, 0]


def tar_of(data):
    out, member = io.BytesIO(), tarfile.TarInfo("a.tfrecord")
    member.size = len(data)
    with tarfile.open(fileobj=out, mode="w") as archive:
        archive.addfile(member, io.BytesIO(data))
    return out.getvalue()


SHARD = framed(numbered(5))
OTHER_FORMATS = {
    "a tar archive": tar_of(SHARD),
    "a tar archive, in gzip": gzip.compress(tar_of(SHARD)),
    "a tar archive, in zstd": compress(tar_of(SHARD), "zstd"),
    "an ArrayRecord file": b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f" + bytes(56),
    "an Avro file": b"Obj\x01\x04\x14avro.codec" + bytes(20),
    "XZ data": lzma.compress(SHARD),
    "gzip data, in bzip2": compress(gzip.compress(SHARD), "bzip2"),
    "LZ4 data that is not in Hadoop's format": bytes(cramjam.lz4.compress(SHARD)),
    "Snappy data that is not in Hadoop's format": bytes(cramjam.snappy.compress(SHARD)),
    "Zstandard data with a window of over 128 MiB": b"\x28\xb5\x2f\xfd\x00\xa0\x40\0\0" + SHARD,
}
TEXTS = {"text": b"a,b\n" * 9, "text, in snappy": compress(b"a,b\n" * 9, "snappy")}


@pytest.mark.parametrize("name", OTHER_FORMATS | TEXTS)
def test_another_format_is_named_and_cannot_be_skipped_to_nothing(tmp_path, name):
    path = write_file(tmp_path / "a.tfrecord", (OTHER_FORMATS | TEXTS)[name])
    for on_damage in ("fail", "skip"):
        with pytest.raises(ss.DataError) as raised:
            shardserve.open(path, on_damage=on_damage)
        assert str(raised.value) == f"a.tfrecord is not a TFRecord file: it looks like {name}."
        assert raised.value.code == "unsupported_format"


def test_another_format_among_shards(tmp_path):
    write_shard(tmp_path / "a.tfrecord", numbered(3))
    write_file(tmp_path / "b.tfrecord", tar_of(SHARD))
    refused = run_here("count", tmp_path)
    assert refused.returncode and "looks like a tar archive" in refused.stderr
    assert "damage" not in refused.stderr
    skipped = run_here("count", tmp_path, "--on-damage", "skip", check=True)
    assert skipped.stdout.strip() == "3" and "looks like a tar archive" in skipped.stderr


@pytest.mark.parametrize("data", [random.Random(0).randbytes(999), bytes(999), SHARD[:20]])
def test_a_dataset_without_a_valid_record_is_an_error_even_when_skipping(tmp_path, data):
    path = write_file(tmp_path / "a.tfrecord", data)
    for on_damage in ("fail", "skip"):
        result = run_here("count", path, "--on-damage", on_damage)
        assert result.returncode and "no valid record" in result.stderr
        assert "--on-damage" not in result.stderr


@pytest.mark.parametrize("bound", ["limit", "cache"])
def test_a_shard_that_inflates_too_far_fails_and_is_not_tried_again(tmp_path, monkeypatch, bound):
    masks = compress(framed([{"id": 1, "mask": bytes(1 << 20)}] * 8), "zstd")
    path = write_file(tmp_path / "masks.tfrecord", masks)
    assert len(shardserve.open(path)) == 8 and 1000 * len(masks) < 8 << 20

    cache = {"cache_dir": tmp_path / "c", "cache_size": 4 << 20 if bound == "cache" else 1 << 30}
    if bound == "limit":
        monkeypatch.setattr(indexer, "MAX_INFLATED_BYTES", 4 << 20)
    with Catalog(load_settings(paths=[str(path)], **cache)) as catalog:
        catalog.wait()
        with pytest.raises(ss.DataError, match=r"masks\.tfrecord inflates to over 100") as error:
            catalog.snapshot("masks")
        assert error.value.code == "inflation_limit" and not list(tmp_path.glob("c/**/*.inflated*"))
        assert catalog.reload(only_failed=True) == catalog.reload() == []
        write_shard(path, numbered(3))
        assert catalog.reload() == ["masks"] and catalog.snapshot("masks").records == 3
