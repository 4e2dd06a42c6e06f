"""The kernel that renders whole batches gives its twin's pixels, and those that were released."""

import hashlib
from random import Random

import numpy as np
import pytest
from pictures import HAS_AVX2, any_batch, any_cursors, decode, decode_by_twin, encode, picture, read

import shardserve_client as ss
from shardserve.decode import renderer
from shardserve.native import kernels


@pytest.mark.parametrize("portable", [False, True])
def test_any_batch_equals_its_twin_from_the_cache_too(portable):
    pick = Random(portable)
    kernels.select_instructions(portable)
    try:
        for _ in range(40 if portable else 150):
            options, values = any_batch(pick)
            values += [b"", values[0][:-1]]
            seed = pick.choice([0, -(2**63), 2**64 - 1])
            batch = ss.Image(**options), values, any_cursors(pick, len(values)), seed
            assert decode(*batch) == decode(*batch) == decode_by_twin(*batch), options
    finally:
        kernels.select_instructions(False)


def released_digest(dataset_of, count):
    pick, digest = Random(7), hashlib.sha256()
    for _ in range(count):
        options, values = any_batch(pick, 3)
        if "stored_shape" in options:  # Encoders change their output from version to version.
            specs = {
                "x": ss.Image(**options),
                "clip": ss.Video(frames=2, sampling="random", **options),
            }
            dataset = dataset_of([{"x": value, "clip": values} for value in values])
            batch = read(dataset, specs, seed=pick.getrandbits(64), epoch=pick.getrandbits(20))
            for name in specs:
                digest.update(batch[name].tobytes() + batch.transforms[name].tobytes())
    return digest.hexdigest()[:16]


def test_pixels_and_random_choices_are_those_of_the_first_release(dataset_of):
    assert released_digest(dataset_of, 60) == "b83535e3314908bc"


@pytest.mark.skipif(not HAS_AVX2, reason="the JPEG kernel needs AVX2")
def test_no_python_runs_for_each_image(dataset_of, monkeypatch):
    jpeg = encode(pixels := picture(32, 32), "JPEG")
    dataset = dataset_of([{"raw": pixels.tobytes(), "jpeg": jpeg, "clip": [jpeg] * 3}] * 5)
    specs = {
        "raw": ss.Image(fit="random_crop", padding=4, flip=True, stored_shape=(32, 32, 3)),
        "jpeg": ss.Image(24, fit="random_resized_crop", flip=True, antialias=True, layout="CHW"),
        "clip": ss.Video(16),
    }
    monkeypatch.delattr(renderer.Renderer, "_make")
    assert read(dataset, specs)["clip"].shape == (5, 3, 16, 16, 3)


def test_a_long_batch_takes_several_calls(dataset_of, monkeypatch):
    """Between them, its task takes turns and can be cancelled."""
    calls, render_images = [], kernels.render_images
    monkeypatch.setattr(kernels, "render_images", lambda *a: calls.append(render_images(*a)))
    source = picture(8, 8)
    spec = ss.Image(8, 3, "bicubic", True, "crop", short_side=1, stored_shape=(700, 700, 3))
    values = [np.resize(source, spec.stored_shape).tobytes()] * 60
    pixels, _, faults = decode(spec, values, np.zeros((60, 2), np.int64))
    assert len(calls) > 1 and not faults and pixels == pixels[:192] * 60 and any(pixels)


@pytest.mark.parametrize(
    "wrong", [{"starts": [13]}, {"stops": [13]}, {"stops": [-1]}, {"slots": [1]}, {"cursors": [0]}]
)
def test_the_kernel_checks_its_arguments(wrong):
    def run(**changes):
        given = {"starts": [0], "stops": [12], "cursors": [0, 0], "slots": [0], **changes}
        data, batch = np.arange(12, dtype=np.uint8), np.zeros(12, np.uint8)
        results = np.zeros(8), bytearray(1), np.zeros(1, np.int64)
        recipe = renderer._recipe(ss.Image(stored_shape=(2, 2, 3)), 0)
        kernels.render_images(recipe, None, data, *map(np.array, given.values()), batch, *results)
        return batch.tolist()

    assert run() == list(range(12))
    with pytest.raises(ValueError, match="do not fit"):
        run(**wrong)
