"""Runs that the kernel frames in one call are, to the byte, those that Python frames one by one."""

import random
import sys
from dataclasses import replace

import numpy as np
import pytest

import shardserve
import shardserve_client as ss
from shardserve.api.encoders.frames import FrameEncoder
from shardserve.catalog.catalog import Catalog
from shardserve.pipeline.job import Job
from shardserve.pipeline.plan import Plan
from shardserve.settings import load_settings
from support import Server, example, write_shard


def record(dice, number):
    features = {
        "id": number,
        "wide": dice.choice([1, 300, 70_000, -1, -300, -70_000, 2**40]),
        "floats": [dice.random() for _ in range(dice.randrange(3) * 900)],
        "short": dice.randbytes(dice.randrange(5)),
        "blob": dice.randbytes(3000),
        "ünï code": dice.choice([None, 7]),
    }
    return example(features, {"steps": [[1, 2]] * dice.randrange(3)})


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    dice = random.Random(0)
    path = tmp_path_factory.mktemp("frames") / "data.tfrecord"
    write_shard(path, [record(dice, number) for number in range(101)])
    with Catalog(load_settings(paths=[str(path)])) as catalog:
        catalog.wait()
        return catalog.snapshot("data")


def any_plan(dice, names):
    ops = [{"op": "where", "expression": "id != 3"}, {"op": "slice", "step": -1}]
    features = {name: {"spec": "VarLen"} for name in dice.sample(names, dice.randrange(1, 6))}
    features |= {"other": {"spec": "Fixed", "key": "ünï code", "default": 0}}
    return Plan(
        view={"dataset": "data", "ops": dice.sample(ops, dice.randrange(3))},
        features=dice.choice([None, features, {"whole": {"spec": "Record"}}]),
        batch_size=dice.choice([1, 7, 16]),
        world_size=(world_size := dice.randrange(1, 4)),
        rank=dice.randrange(world_size),
        last=dice.choice(["short", "pad", "drop", "wrap"]),
        shuffle=dice.choice([True, False, "blocks"]),
        compact=dice.random() < 0.7,
        every=dice.randrange(1, 3),
        epochs=2,
    )


@pytest.mark.parametrize("seed", range(40))
def test_the_same_bytes(snapshot, monkeypatch, seed):
    job = Job(snapshot, any_plan(random.Random(seed), list(snapshot.schema)))

    def stream():
        encoder, steps, previous = FrameEncoder(job, "0" * 16), list(job.steps()), job.start
        while steps:
            pieces, count = encoder.batches(steps, previous)
            yield b"".join(pieces)
            previous, steps = steps[count - 1].after, steps[count:]

    runs = list(stream())
    monkeypatch.setattr(job, "read_frames", lambda *_: ([], 0))
    frames = list(stream())
    assert b"".join(runs) == b"".join(frames)
    assert len(runs) < len(frames) or len(frames) <= 6


def test_python_runs_only_a_few_lines_for_each_batch(snapshot):
    job = Job(snapshot, Plan(view={"dataset": "data"}, batch_size=1))
    encoder, steps, lines = FrameEncoder(job, "0" * 16), list(job.steps()), []

    def trace(*event):
        lines.append(event)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        assert encoder.batches(steps, job.start)[1] == 101
    finally:
        sys.settrace(before)
    assert len(lines) < 20 * 101


@pytest.mark.parametrize("bad", [None, 70])
def test_small_batches_of_images_are_those_of_one_step_at_a_time(tmp_path, bad):
    records = [
        {"id": n * 3, "point": [n / 2, 1.0], "x": random.Random(n).randbytes(48 - (n == bad))}
        for n in range(101)
    ]
    path = write_shard(tmp_path / "data.tfrecord", records)
    image = ss.Image(fit="random_crop", padding=1, flip=True, stored_shape=(4, 4, 3))
    features = {"id": None, "point": None, "x": replace(image, on_error="mask")}
    options = {"epochs": 3, "rank": 1, "world_size": 2, "last": "pad"}
    with Server(path) as server:
        served = ss.Client(server.url).dataset("data").batches(3, features, **options)
        local = shardserve.open(path).batches(3, features, **options)
        for ours, theirs in zip(served, local, strict=True):
            assert all(np.array_equal(ours[name], theirs[name]) for name in features)
            assert np.array_equal(ours.transforms["x"], theirs.transforms["x"])
            assert (ours.state, ours.errors) == (theirs.state, theirs.errors)
            assert np.array_equal(ours.indices, theirs.indices)
