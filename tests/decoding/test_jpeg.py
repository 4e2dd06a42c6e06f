"""Our own JPEG kernel gives libjpeg-turbo's pixels, or declines."""

import numpy as np
import pytest
import simplejpeg
from pictures import any_jpeg, encode, picture, read

import shardserve_client as ss
from shardserve.native import kernels
from shardserve.pipeline.decode import shared

pytestmark = pytest.mark.skipif(
    not kernels.decode_jpeg(encode(picture(), "JPEG"), 0, 0, np.empty((1, 1, 3), np.uint8))
    and kernels.select_instructions(False)[1] != "AVX2",
    reason="the kernel needs AVX2",
)


def by_kernel(data, channels=3):
    size = kernels.jpeg_size(data)
    pixels = size and np.empty((*size, channels), np.uint8)
    return pixels if size and kernels.decode_jpeg(data, 0, 0, pixels) else None


def by_libjpeg(data, channels=3):
    return simplejpeg.decode_jpeg(data, {1: "GRAY", 3: "RGB"}[channels], fastdct=True)


def test_any_window_of_any_usual_file():
    random = np.random.default_rng(0)
    for _ in range(400):
        data, channels = any_jpeg(random), random.choice([1, 3, 3])
        theirs = by_libjpeg(data, channels)
        assert np.array_equal(by_kernel(data, channels), theirs)
        top, left = random.integers(theirs.shape[:2])
        bottom, right = random.integers((top, left), theirs.shape[:2]) + 1
        ours, expected = np.zeros_like(theirs), np.zeros_like(theirs)
        assert kernels.decode_jpeg(data, top, left, ours[top:bottom, left:right])
        expected[top:bottom, left:right] = theirs[top:bottom, left:right]
        assert np.array_equal(ours, expected)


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


def test_a_window_must_fit():
    data = encode(picture(16, 16), "JPEG")
    for top, left, shape in [(1, 0, (16, 1, 3)), (0, -1, (1, 1, 3)), (0, 0, (1, 17, 3))]:
        with pytest.raises(ValueError, match="does not fit"):
            kernels.decode_jpeg(data, top, left, np.empty(shape, np.uint8))


def test_random_crops_do_not_depend_on_the_cache(dataset_of, monkeypatch):
    """With no room to keep a whole image, only its crop is decoded."""
    random = np.random.default_rng(2)
    dataset = dataset_of([{"x": any_jpeg(random)} for _ in range(80)])
    spec, results = ss.Image(24, fit="random_resized_crop", flip=True), []
    for budget in (1 << 30, 100_000, 0):
        monkeypatch.setattr(shared._current(), "cache", shared.PixelCache(budget))
        results += [read(dataset, spec)["x"], read(dataset, spec)["x"]]
        assert shared.cache().is_full == (budget == 100_000)
    assert all(np.array_equal(result, results[0]) for result in results)
