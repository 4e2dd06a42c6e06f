"""Our own JPEG kernel gives libjpeg-turbo's pixels, or declines."""

from random import Random

import numpy as np
import pytest
import simplejpeg
from pictures import any_geometry, any_jpeg, encode, picture, read

import shardserve_client as ss
from shardserve import native
from shardserve.decode import cache
from shardserve.decode.resize import render, render_jpeg
from shardserve.formats.jpeg import decode_usual
from shardserve.native import kernels

pytestmark = pytest.mark.skipif(
    not np._core._multiarray_umath.__cpu_features__.get("AVX2"), reason="the kernel needs AVX2"
)


def by_kernel(data, channels=3):
    return decode_usual(memoryview(data), channels)


def by_libjpeg(data, channels=3):
    return simplejpeg.decode_jpeg(data, {1: "GRAY", 3: "RGB"}[channels], fastdct=True)


def test_any_usual_file_whole_and_resized():
    random, pick, resized = np.random.default_rng(0), Random(0), 0
    for _ in range(400):
        data, channels = any_jpeg(random), pick.choice([1, 3, 3])
        theirs = by_libjpeg(data, channels)
        assert np.array_equal(by_kernel(data, channels), theirs)
        geometry = any_geometry(pick, *theirs.shape[:2])
        ours, expected = np.ones((2, geometry.down.size, geometry.across.size, channels), np.uint8)
        render(theirs, geometry, "bilinear", False, expected)
        if render_jpeg(data, geometry, ours):
            resized += 1
            assert np.array_equal(ours, expected)
    assert resized > 350


def test_every_colour():
    """One flat block for each pair of chroma values."""
    cb, cr = np.mgrid[:256, :256].astype(np.uint8).repeat(8, 1).repeat(8, 2)
    data = simplejpeg.encode_jpeg_yuv_planes(np.full_like(cb, 128), cb, cr, quality=100)
    assert np.array_equal(by_kernel(data), by_libjpeg(data))


def test_a_damaged_file_is_declined_unless_libjpeg_finds_no_fault():
    random, taken = np.random.default_rng(1), 0
    for _ in range(60):
        whole = any_jpeg(random)
        assert by_kernel(whole[: random.integers(len(whole))]) is None
        for _ in range(40):
            data = bytearray(whole)
            data[random.integers(20, len(data))] ^= 1 << random.integers(8)
            if (ours := by_kernel(data)) is not None:
                taken += 1
                assert np.array_equal(ours, by_libjpeg(data))
    assert 200 < taken < 2000


def test_the_kernel_checks_its_arguments():
    data, out = encode(picture(16, 16), "JPEG"), np.empty((2, 2, 3), np.uint8)
    places, weights = np.array([[0, 1], [3, 4]], np.int32), np.full((2, 2), 0.5, np.float32)
    assert kernels.resize_jpeg(data, out, places, weights, places, weights, (11, 0, 5, 5))
    for rows, window in [
        (places, (12, 0, 5, 5)),
        (places, (0, -1, 5, 5)),
        (places, (0, 0, 4, 5)),
        (places[::-1].copy(), (0, 0, 5, 5)),
    ]:
        with pytest.raises(ValueError, match="do not fit"):
            kernels.resize_jpeg(data, out, rows, weights, places, weights, window)
    with pytest.raises(ValueError, match="do not fit"):
        kernels.decode_jpeg(data, out)


@pytest.mark.parametrize("fit", ["stretch", "crop", "pad"])
@pytest.mark.parametrize("layout", ["HWC", "CHW"])
def test_one_pass_gives_what_two_do(dataset_of, monkeypatch, fit, layout):
    monkeypatch.setenv("SHARDSERVE_DECODE_CACHE", "0")
    random = np.random.default_rng(3)
    dataset = dataset_of([{"x": any_jpeg(random)} for _ in range(12)])
    ours = read(dataset, spec := ss.Image((20, 30), fit=fit, layout=layout))
    monkeypatch.setattr(native, "enabled", False)
    theirs = read(dataset, spec)
    assert np.array_equal(ours["x"], theirs["x"])
    assert np.array_equal(ours.transforms["x"], theirs.transforms["x"])


def test_copying_checks_sizes():
    source, target = np.arange(6, dtype=np.uint8), np.zeros(6, np.uint8)
    with pytest.raises(ValueError, match="differ in size"):
        kernels.copy_each([source, source], [target, target[:5]])
    assert not target.any()


def test_random_crops_do_not_depend_on_the_cache(dataset_of, monkeypatch):
    """With no room to keep a whole image, only its crop is decoded."""
    random = np.random.default_rng(2)
    records = [{"x": any_jpeg(random)} for _ in range(80)]
    spec, results = ss.Image(24, fit="random_resized_crop", flip=True), []
    for budget in (1 << 30, 100_000, 0):
        monkeypatch.setenv("SHARDSERVE_DECODE_CACHE", str(budget))
        dataset = dataset_of(records)
        results += [read(dataset, spec)["x"], read(dataset, spec)["x"]]
        assert cache.cache().is_full == (budget == 100_000)
    assert all(np.array_equal(result, results[0]) for result in results)
