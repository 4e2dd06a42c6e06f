"""Normalising and padding at sizes where blocks and reused memory come into play."""

import itertools

import numpy as np
import pytest

import shardserve_client as ss
from shardserve_client.specs import arithmetic
from shardserve_client.stream import plan_of

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def plainly(items, dtype, scale=1, mean=0, std=1):
    scale, mean, std = (np.asarray(operand, dtype) for operand in (scale, mean, std))
    return (items.astype(dtype) * scale - mean) / std


@pytest.mark.parametrize("waits_from", [None, 3, 9])
@pytest.mark.parametrize("size", [(224, 224), (211, 97), (5, 3)])
def test_normalised_pixels_are_those_of_plain_numpy(dataset_of, monkeypatch, size, waits_from):
    if waits_from:  # As if another thread began to want the GIL, at that check.
        checks = itertools.count()
        monkeypatch.setattr(arithmetic, "_waits", lambda: 9 * (next(checks) // waits_from), False)
    pixels = np.random.default_rng(0).integers(0, 256, (9, *size, 3), np.uint8)
    dataset = dataset_of([{"x": image.tobytes()} for image in pixels])
    numbers = {"scale": 1 / 255, "mean": MEAN, "std": STD}
    options = {"key": "x", "stored_shape": (*size, 3), **numbers}
    specs = {
        "hwc": ss.Image(**options),
        "chw": ss.Image(layout="CHW", **options),
        "half": ss.Image(dtype="float16", **options),
        "half_chw": ss.Image(dtype="float16", layout="CHW", **options),
        "double": ss.Image(dtype="float64", **options),
        "mean_image": ss.Raw("uint8", (*size, 3), key="x", mean=pixels[0, 0], std=STD),
        "cast": ss.Raw("uint8", (*size, 3), key="x", dtype="float32"),
    }
    (batch,) = dataset.batches(9, specs, shuffle=False)
    expected = plainly(pixels, np.float32, **numbers)
    for name, values in {
        "hwc": expected,
        "chw": expected.transpose(0, 3, 1, 2),
        "half": expected.astype(np.float16),
        "half_chw": expected.astype(np.float16).transpose(0, 3, 1, 2),
        "double": plainly(pixels, np.float64, **numbers),
        "mean_image": plainly(pixels, np.float32, mean=pixels[0, 0], std=STD),
        "cast": pixels.astype(np.float32),
    }.items():
        np.testing.assert_array_equal(batch[name], values, strict=True)
        assert batch[name].flags.carray


def test_an_overflow_in_a_late_block_names_its_record(dataset_of):
    values = np.ones((8, 1 << 16), np.float32)
    values[6, -1] = 1e38
    dataset = dataset_of([{"x": row.tobytes()} for row in values])
    with pytest.raises(ss.DataError, match=r"record 6.*once normalised"):
        list(dataset.batches(8, {"x": ss.Raw("float32", scale=10)}, shuffle=False))


@pytest.mark.parametrize(
    "keep", [lambda x: x[0, :4], lambda x: x[0, :4].data, lambda x: x.T[:4, 0]]
)
def test_memory_is_not_reused_while_anything_refers_to_it(dataset_of, keep):
    dataset = dataset_of([{"x": [n + 1] * 4} for n in range(12)])
    stream = dataset.batches(1, {"x": ss.Padded(1 << 19)}, shuffle=False, prefetch_bytes=0)
    kept = [keep(batch["x"]) for batch in stream]
    assert [view.tolist() for view in kept] == [[n + 1] * 4 for n in range(12)]


@pytest.mark.parametrize("fill", [0, -100])
def test_reused_memory_holds_nothing_of_an_earlier_batch(dataset_of, fill):
    dataset = dataset_of([{"x": [7] * (12 - n)} for n in range(12)])
    spec, addresses = ss.Padded(1 << 19, fill=fill), set()
    for n, batch in enumerate(dataset.batches(1, {"x": spec}, shuffle=False, prefetch_bytes=0)):
        row = batch["x"][0]
        assert (row[: 12 - n] == 7).all() and (row[12 - n :] == fill).all()
        row[:] = 9
        addresses.add(row.ctypes.data)
    assert len(addresses) < 6


@pytest.mark.parametrize("shape", [(), (3,), (2, 2)])
@pytest.mark.parametrize("dtype", [None, "float32"])
def test_padding_and_cutting_match_a_loop(dataset_of, shape, dtype):
    rng = np.random.default_rng(1)
    rows = [rng.integers(0, 60_000, (n, *shape)) for n in rng.integers(0, 12, 40)]
    dataset = dataset_of([{"x": row.ravel().tolist()} if len(row) else {"y": 1} for row in rows])
    spec = ss.Padded(6, shape, fill=-1, overflow="cut", dtype=dtype)
    (batch,) = dataset.batches(40, {"x": spec}, shuffle=False)
    expected = np.full((40, 6, *shape), -1, dtype or np.int64)
    for target, row in zip(expected, rows, strict=True):
        target[: len(row)] = row[:6]
    np.testing.assert_array_equal(batch["x"], expected, strict=True)
    lengths = np.array([min(len(row), 6) for row in rows], np.int64)
    np.testing.assert_array_equal(batch.lengths["x"], lengths, strict=True)


def test_only_pixels_that_are_there_must_fit_a_narrow_type(dataset_of):
    pixels = np.full((2, 1 << 16), 100, np.uint8)
    pixels[1, 5] = 200
    dataset = dataset_of([{"x": row.tobytes()} for row in pixels])
    stream = dataset.batches(1, {"x": ss.Raw("uint8", scale=500, dtype="float16")}, shuffle=False)
    assert (next(stream)["x"] == np.float16(50_000)).all()
    with pytest.raises(ss.DataError, match=r"record 1.*does not fit in float16"):
        next(stream)


def test_a_server_need_not_know_bfloat16(dataset_of):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    pixels = np.random.default_rng(0).integers(0, 256, (1, 1 << 14, 3), np.uint8)
    spec = ss.Raw("uint8", (1 << 14, 3), mean=MEAN, dtype=bfloat16)
    stream = dataset_of([{"x": pixels.tobytes()}]).batches(1, {"x": spec})
    assert b"bfloat16" not in plan_of(stream).encode()
    expected = plainly(pixels, np.float32, mean=MEAN).astype(bfloat16)
    np.testing.assert_array_equal(next(stream)["x"], expected, strict=True)
