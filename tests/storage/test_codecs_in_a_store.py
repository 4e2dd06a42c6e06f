"""Spark's codecs in a real S3 server."""

import random

import pytest
from s3_support import Seaweed

import shardserve
import shardserve_client as ss
from hadoop_support import SUFFIXES, compress
from support import framed, ids, run_here

pytestmark = pytest.mark.slow


def test_whole_published_and_cut_objects(tmp_path, monkeypatch):
    noise = random.Random(0)
    data = framed([{"id": i, "noise": noise.randbytes(3000)} for i in range(500)])
    with Seaweed(tmp_path) as store:
        for name, value in store.environment().items():
            monkeypatch.setenv(name, value)
        bucket = store.bucket()
        for codec, suffix in SUFFIXES.items():
            packed, url = compress(data, codec), f"s3://data/{codec}"
            bucket.put(f"{codec}/whole/part-0.tfrecord.{suffix}", packed)
            bucket.put(f"{codec}/cut/part-0.tfrecord.{suffix}", packed[:-500])
            run_here("index", f"{url}/whole", "--publish", check=True)
            replica = shardserve.open(f"{url}/whole", cache_dir=tmp_path / f"cache-{codec}")
            assert sorted(ids(replica, shuffle=True)) == list(range(500))
            with pytest.raises(ss.DataError, match="cut short"):
                ids(shardserve.open(f"{url}/cut"))
            kept = ids(shardserve.open(f"{url}/cut", on_damage="skip"))
            assert kept == list(range(len(kept))) and len(kept) > 450
