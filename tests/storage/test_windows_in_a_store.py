"""Windows and chunks of objects in a real S3 server."""

import gzip
import random

import pytest
from s3_support import Seaweed

import shardserve
import shardserve_client as ss
from shardserve.catalog.reader import ColumnReader, Reader
from support import framed

pytestmark = pytest.mark.slow


def test_windows_fetch_their_own_ranges_into_a_cache_smaller_than_the_data(tmp_path, monkeypatch):
    noise = random.Random(0)
    episodes = [[noise.randbytes(20_000) for _ in range(10)] for _ in range(40)]
    records = [{"frame": frames, "ids": list(range(999))} for frames in episodes]
    data, other = framed(records), framed([{**record, "zipped": 1} for record in records])
    with Seaweed(tmp_path) as store:
        for name, value in store.environment().items():
            monkeypatch.setenv(name, value)
        bucket = store.bucket()
        bucket.put("plain/part-0.tfrecord", data)
        bucket.put("zipped/part-0.tfrecord.gz", gzip.compress(other, 1))

        def opened(name, size):
            monkeypatch.setenv("SHARDSERVE_CACHE_SIZE", str(size))
            return shardserve.open(f"s3://data/{name}", cache_dir=tmp_path / f"{name}-{size}")

        for ds in (opened("plain", len(data) // 2), opened("zipped", 2 * len(data))):
            windows, chunks = ds.windows({"frame": (0, 1)}), ds.chunks("ids", 333)
            with monkeypatch.context() as patch:
                patch.setattr(ColumnReader, "read_natively", None)
                patch.setattr(Reader, "record", None)
                rows = {
                    (index, step): frame
                    for batch in windows.batches(8, ["frame"])
                    for index, step, (frame,) in zip(
                        batch.indices, batch.steps, batch["frame"], strict=True
                    )
                }
                starts = [
                    b["ids"][:, 0].tolist() for b in chunks.batches(3, ["ids"], shuffle=False)
                ]
            assert rows == {(e, t): episodes[e][t] for e in range(40) for t in range(10)}
            assert starts == [[0, 333, 666]] * 40
        with pytest.raises(ss.RequestError, match="uncompressed"):
            next(opened("zipped", len(data) // 2).windows({"frame": (0, 1)}).batches(8))
