"""Compression and further connections: when a stream takes them, and that no batch changes."""

import io
import random
import time
from itertools import cycle, islice

import numpy as np
import pytest
from training_support import Relay, plain

import shardserve
import shardserve_client as ss
from shardserve_client.core import compressed, wire
from shardserve_client.http import tuning
from shardserve_client.http.tuning import Setting, Tuner
from shardserve_client.stats import Meter, ReceivedFrame
from shardserve_client.stream import replan

TABLE = {"x": np.zeros(1000, "f4")}
NOISE = {"x": np.frombuffer(random.Random(0).randbytes(4000), "u1")}
MB = 10**6


class Model:
    """A tuner's surroundings, in simulated time. Rates are in frames of 1 MB a second."""

    link = flow = worker = trainer = 2000
    ratio, tensors = 2.5, TABLE

    def __init__(self, compress=None, workers=1, most=16, **conditions):
        vars(self).update(conditions)
        self.tuner = Tuner(compress, workers=workers, max_connections=most)
        self.now = self.stalled = 0

    def run(self, seconds, **conditions):
        """The seconds spent in each setting."""
        vars(self).update(conditions)
        spent, end = {}, self.now + seconds
        while self.now < end:
            compress, count = setting = self.tuner.setting
            ratio = self.ratio if compress else 1
            link = 1 / min(self.link, self.flow * count) / ratio
            server = (
                1 / min(self.worker, 400 if compress else 2000) / min(count, self.tuner.workers)
            )
            step = max(link, server, 1 / self.trainer)
            frame = ReceivedFrame({}, self.tensors, int(MB / ratio), MB)
            frame.link_seconds, frame.server_seconds = link, max(server - link, 0)
            self.now, self.stalled = self.now + step, self.stalled + step - 1 / self.trainer
            self.tuner.add(frame, self.now)
            self.tuner.report_stalled(self.stalled)
            spent[setting] = spent.get(setting, 0) + step
        return spent


def test_a_slow_link_is_compressed_within_a_second_and_stays_so():
    model = Model(link=110, most=1)
    model.run(1)
    assert set(model.run(20)) == {Setting(True)}


@pytest.mark.parametrize(
    "conditions",
    [
        {"link": 1500, "most": 1},
        {"link": 110, "trainer": 105},
        {"link": 110, "tensors": NOISE, "most": 1},
        {"link": 110, "compress": False, "most": 1},
        {"worker": 100},
        {"worker": 100, "workers": 2, "most": 1},
        {"worker": 100, "workers": 8, "trainer": 50},
    ],
)
def test_nothing_is_tried_that_cannot_help(conditions):
    assert set(Model(**conditions).run(4)) == {Setting()}


@pytest.mark.parametrize("change", [{"trainer": 30}, {"worker": 30}, {"ratio": 1}, {"link": 1000}])
def test_compression_ends_with_its_cause(change):
    model = Model(link=110, most=1)
    model.run(2)
    assert model.tuner.setting.compress
    model.run(17 if "link" in change else 3, **change)
    assert not model.tuner.setting.compress


@pytest.mark.parametrize(
    ("conditions", "count"),
    [({"worker": 20, "workers": 8}, 8), ({"flow": 20, "link": 80, "tensors": NOISE}, 4)],
)
def test_connections_are_added_while_they_help_and_then_given_up(conditions, count):
    model = Model(**conditions)
    model.run(6)
    assert model.run(100)[Setting(False, count)] > 95
    model.run(12, trainer=10)
    assert set(model.run(20)) == {Setting()}


def test_what_does_not_help_is_rarely_tried():
    spent = Model(link=20, ratio=1).run(300)  # As with a server that cannot compress.
    assert len(spent) == 3 and spent[Setting()] > 290


def asked(relay):
    return [b"+zstd" in request for request in relay.requests]


def throttle(relay, data):
    time.sleep(len(data) / 150_000)
    return data


@pytest.mark.slow
@pytest.mark.parametrize("compress", [None, False])
def test_a_throttled_link(training_server, local, compress):
    with Relay(training_server, throttle) as relay:
        dataset = ss.Client(relay.url, compress=compress).dataset("rows")
        with dataset.batches(200, epochs=None) as stream:
            seen = list(map(plain, islice(stream, 16)))
        assert any(asked(relay)) == (compress is None) and not asked(relay)[0]
    assert seen == list(map(plain, islice(local[0].batches(200, epochs=None), 16)))
    assert (stream.stats.limit, stream.stats.retries) == ("link", 0)


@pytest.mark.slow
def test_a_slow_trainer_changes_nothing_even_while_the_queue_fills(training_server):
    with Relay(training_server, throttle) as relay:
        with ss.Client(relay.url).dataset("rows").batches(100, epochs=None) as stream:
            for _ in islice(stream, 3):
                time.sleep(0.6)
        assert (asked(relay), stream.stats.limit) == ([False], "trainer")


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(
    "order", [{"last": "wrap", "rank": 1, "world_size": 2}, {"bucket_by": "tokens"}, {"pack": 64}]
)
def test_any_changes_of_setting_keep_the_batches(
    training_server, local, monkeypatch, order, replicas
):
    dice = random.Random(0)

    def add(tuner, frame, now):
        if dice.random() < 0.15:
            tuner.setting = Setting(dice.random() < 0.5, dice.choice([1, 2, 4]))

    def read(dataset):
        stream = dataset.batches(24, epochs=2, **order)
        replan(stream, every=replicas)
        return list(map(plain, stream)), stream.stats.retries

    monkeypatch.setattr(Tuner, "add", add)
    monkeypatch.setattr(Tuner, "fall_back", None)
    urls = [training_server.url, f"http://localhost:{training_server.port}"][:replicas]
    assert read(ss.Client(urls).dataset("rows")) == read(local[0])


def test_a_refusal_of_further_connections_is_no_failure(training_server, local, monkeypatch):
    monkeypatch.setattr(Tuner, "__post_init__", lambda self: self._change(Setting(False, 4)))
    full = b"HTTP/1.1 503 No\r\nContent-Length: 0\r\n\r\n"
    with Relay(training_server, respond=lambda relay: len(relay.requests) == 3 and full) as relay:
        stream = ss.Client(relay.url, retry_seconds=0).dataset("rows").batches(64)
        assert list(map(plain, stream)) == list(map(plain, local[0].batches(64)))
        assert len(relay.requests) == 4


@pytest.mark.slow
def test_a_server_with_several_workers_gets_more_connections(training_server, local, monkeypatch):
    def with_four_workers(relay, data):
        return data.replace(b"shardserve-workers: 1", b"shardserve-workers: 4")

    monkeypatch.setattr("shardserve_client.http.channel._cores", lambda: 64)
    monkeypatch.setattr(tuning, "_limit_of", lambda *_: "server")
    monkeypatch.setattr(tuning, "_WINDOW_SECONDS", 0)
    monkeypatch.setattr(tuning, "_MIN_GAIN", 0)
    with Relay(training_server, with_four_workers) as relay:
        stream = ss.Client(relay.url).dataset("rows").batches(8, prefetch_bytes=0)
        assert list(map(plain, stream)) == list(map(plain, local[0].batches(8)))
        assert len(relay.requests) >= 1 + 2 + 4


def test_forced_compression_survives_cuts_and_corruption(training_server, local):
    faults = cycle([lambda data: None, lambda data: data[:-9] + bytes([data[-9] ^ 4]) + data[-8:]])

    def meddle(relay, data):
        return next(faults)(data) if relay.bytes % 30_000 < len(data) > 9 else data

    with Relay(training_server, meddle) as relay:
        stream = ss.Client(relay.url, compress=True).dataset("rows").batches(50, epochs=2)
        expected = local[0].batches(50, epochs=2)
        assert list(map(plain, stream)) == list(map(plain, expected))
        assert all(asked(relay)) and stream.stats.retries


def test_an_error_arrives_compressed(training_server):
    dataset = ss.Client(training_server.url, compress=True).dataset("rows")
    stream = dataset.batches(1, {"tokens": ss.Fixed(len(dataset[0]["tokens"]))}, False)
    assert next(stream)["tokens"].flags.writeable
    with pytest.raises(ss.DataError, match="record 1,"):
        next(stream)
    with pytest.raises(ss.RequestError, match="True, False or None"):
        ss.Client(training_server.url, compress="zstd")


def test_the_body_is_plain_zstandard_and_sent_only_on_request(training_server):
    def get(**headers):
        return training_server.http.get("/v1/datasets/rows/batches", headers=headers).content

    small, whole = get(accept=compressed.MEDIA_TYPE), get(**{"accept-encoding": "zstd"})
    assert compressed.zstd.decompress(small) == whole and len(small) < len(whole)


def decompressed(body, size):
    read = compressed.Decompressor(io.BytesIO(body).readinto)
    wire._fill(read, memoryview(data := bytearray(size)))
    return data


def test_blocks_are_bounded_and_the_same_however_frames_are_grouped():
    frames = [TABLE, {"x": np.ones(2 * compressed.BLOCK_BYTES, "u1")}, NOISE]
    pieces = [piece for tensors in frames for piece in wire.encode_frame(wire.Frame({}, tensors))]
    blocks, whole = list(compressed.compress(pieces)), b"".join(pieces)
    assert list(compressed.compress([whole])) == blocks
    assert len(blocks) == 5 and decompressed(b"".join(blocks), len(whole)) == whole
    large = compressed.zstd.compress(whole)
    with pytest.raises(wire.FrameError, match="too large"):
        decompressed(blocks[0][:8] + wire.record_header(len(large)) + large, 1)
    with pytest.raises(wire.FrameError, match="header is corrupt"):
        decompressed(blocks[0][:8] + wire.record_header(1 << 40), 1)


@pytest.mark.parametrize(
    ("costs", "limit", "advice"),
    [
        ({"server_seconds": 0.9}, "server", "add replicas."),
        ({"link_seconds": 0.9}, "link", "nearer to the server."),
        ({"link_seconds": 0.9, "is_decoded": True}, "link", "decode_locally"),
        ({}, "building", "DataLoader"),
    ],
)
def test_stats_name_the_limit(costs, limit, advice):
    meter = Meter()
    meter.add(ReceivedFrame({}, **costs), 1, 0)
    assert meter.read().limit is None
    meter.add_turn(1, 0.9, 0)
    assert meter.read().limit == limit and advice in meter.read().advice


def test_stats_name_a_slow_map(training_paths):
    stream = shardserve.open(training_paths[1]).batches(10).map(lambda b: time.sleep(0.1) or b)
    assert len(list(stream)) == 7
    assert stream.stats.limit == "building" and "map" in stream.stats.advice
