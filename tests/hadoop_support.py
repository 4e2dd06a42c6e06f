"""Shards compressed as Spark compresses them."""

import bz2
import struct

import cramjam

SUFFIXES = {"snappy": "snappy", "lz4": "lz4", "bzip2": "bz2", "zstd": "zst"}


def blocks(data, codec, block=1 << 17, chunk=1 << 17):
    """Hadoop's block format. It ends an empty file, or a block of several chunks, with a zero."""
    out = b""
    for whole in cut(data, block):
        out += struct.pack(">I", len(whole))
        for part in cut(whole, chunk):
            if codec == "snappy":
                packed = bytes(cramjam.snappy.compress_raw(part))
            else:
                packed = bytes(cramjam.lz4.compress_block(part, store_size=False))
            out += struct.pack(">I", len(packed)) + packed
    return out + bytes(4) if not data or block > chunk else out


def cut(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def compress(data, codec):
    if codec == "bzip2":
        return bz2.compress(data, 1)
    return bytes(cramjam.zstd.compress(data)) if codec == "zstd" else blocks(data, codec)
