"""Our own JPEG kernel gives libjpeg-turbo's pixels, or declines."""

from random import Random

import numpy as np
import pytest
import simplejpeg
from pictures import HAS_AVX2, any_cursors, any_jpeg, decode, decode_by_twin, encode, picture, read

import shardserve_client as ss
from shardserve import native
from shardserve.execution.executor import executor
from shardserve.formats.jpeg import decode_usual
from shardserve.native import kernels

pytestmark = pytest.mark.skipif(not HAS_AVX2, reason="the kernel needs AVX2")


def by_kernel(data, channels=3):
    return decode_usual(memoryview(data), channels)


def by_libjpeg(data, channels=3):
    return simplejpeg.decode_jpeg(data, {1: "GRAY", 3: "RGB"}[channels], fastdct=True)


def test_any_usual_file():
    random, pick = np.random.default_rng(0), Random(0)
    for _ in range(400):
        data, channels = any_jpeg(random), pick.choice([1, 3, 3])
        assert np.array_equal(by_kernel(data, channels), by_libjpeg(data, channels))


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


def test_a_fault_below_a_crop_counts_as_it_does_in_the_whole_image(monkeypatch):
    """The kernel may stop reading there."""
    monkeypatch.setenv("SHARDSERVE_DECODE_CACHE", "0")
    monkeypatch.setattr(executor, "_settings", None)
    random, whole = np.random.default_rng(4), encode(picture(160, 24), "JPEG")
    files = [whole[:-2], whole[:-40] + whole[-2:], whole[:-40] + whole[-2:] + b"\xff\xda"]
    for _ in range(150):
        at, noise = random.integers(len(whole) // 2, len(whole) - 2), random.bytes(2)
        files.append(whole[:at] + random.choice([b"\xff", b"\1"]) + noise + whole[at + 3 :])
    batch = ss.Image(8, fit="random_crop"), files, any_cursors(Random(0), len(files))
    ours = decode(*batch)
    assert ours == decode_by_twin(*batch) and 0 < len(ours[2]) < 100


def test_the_kernel_checks_its_arguments():
    with pytest.raises(ValueError, match="do not fit"):
        kernels.decode_jpeg(encode(picture(16, 16), "JPEG"), np.empty((2, 2, 3), np.uint8))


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


def test_random_crops_do_not_depend_on_the_cache(dataset_of, monkeypatch):
    """With no room to keep a whole image, only its crop is decoded."""
    random = np.random.default_rng(2)
    records = [{"x": any_jpeg(random)} for _ in range(80)]
    spec, results = ss.Image(24, fit="random_resized_crop", flip=True), []
    for budget in (1 << 30, 100_000, 0):
        monkeypatch.setenv("SHARDSERVE_DECODE_CACHE", str(budget))
        dataset = dataset_of(records)
        results += [read(dataset, spec)["x"], read(dataset, spec)["x"]]
    assert all(np.array_equal(result, results[0]) for result in results)
