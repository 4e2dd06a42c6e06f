"""Images and arrays that are stored as a value for each byte."""

import io
import zlib

import numpy as np
import pytest
from PIL import Image

import shardserve
import shardserve_client as ss
from support import Server, write_shard

PIXELS = np.random.default_rng(0).integers(256, size=(3, 4, 6, 3), dtype=np.uint8)
PIXELS[:, -1, -1] = 0  # A value that ends in a zero is sent another way.
FORMS = {
    "bytes": lambda data: [bytes([byte]) for byte in data],
    "int64": list,
    "float32": lambda data: [float(byte) for byte in data],
}
split = FORMS["bytes"]


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def read(dataset, spec, **options):
    return next(iter(dataset.batches(8, {"x": spec}, shuffle=False, **options)))


@pytest.mark.parametrize("form", FORMS)
def test_pixels_and_encoded_images(dataset_of, parser, form):
    raw = dataset_of([{"x": FORMS[form](p.tobytes()), "shape": [4, 6, 3]} for p in PIXELS])
    for shape in (4, 6, 3), (-1, 6, 3), ("shape",):
        assert np.array_equal(np.stack(read(raw, ss.Image(stored_shape=shape))["x"]), PIXELS)
    encoded = dataset_of([{"x": FORMS[form](png(pixels))} for pixels in PIXELS])
    assert np.array_equal(np.stack(read(encoded, ss.Image())["x"]), PIXELS)
    options = {"size": 3, "fit": "random_crop", "flip": True}
    usual = read(dataset_of([{"x": png(pixels)} for pixels in PIXELS]), ss.Image(**options))
    batch = read(encoded, ss.Image(**options))
    assert batch["x"].dtype == np.uint8 and np.array_equal(batch["x"], usual["x"])
    assert np.array_equal(batch.transforms["x"], usual.transforms["x"])


def test_raw_arrays(dataset_of):
    data = dataset_of([{"x": split(p.tobytes()), "n": 4} for p in PIXELS])
    for shape in (4, 6, 3), (-1, 6, 3), ("n", 6, 3):
        assert np.array_equal(np.stack(read(data, ss.Raw("uint8", shape))["x"]), PIXELS)
    assert np.array_equal(read(data, ss.Raw("<u2"))["x"], PIXELS.reshape(3, -1).view("<u2"))
    packed = dataset_of([{"x": split(zlib.compress(p.tobytes()))} for p in PIXELS])
    assert np.array_equal(read(packed, ss.Raw("uint8", (4, 6, 3), compression="zlib"))["x"], PIXELS)


def test_specs_that_fit_one_byte_still_read_each_value(dataset_of):
    data = dataset_of([{"x": split(pixels.tobytes())} for pixels in PIXELS])
    assert read(data, ss.Raw("uint8"))["x"].shape == (3, 72, 1)
    assert read(data, ss.Image(stored_shape=(1, 1)))["x"].shape == (3, 72, 1, 1, 1)


@pytest.mark.parametrize(
    "kind", [lambda **o: ss.Raw("uint8", (4, 6, 3), **o), lambda **o: ss.Image(**o, **SHAPED)]
)
def test_missing_and_short_records(dataset_of, kind):
    whole = split(PIXELS[0].tobytes())
    data = dataset_of([{"y": 1}, {"x": whole}, {"x": whole[1:]}, {"x": whole}])
    with pytest.raises(ss.DataError, match=r"record 2.*should be 72 bytes.*but is 71"):
        read(data, kind(default=7))
    batch = read(data, kind(on_error="mask"))
    assert batch.mask.tolist() == [False, True, False, True]
    assert np.array_equal(batch["x"], [0 * PIXELS[0], PIXELS[0]] * 2)
    assert (read(data, kind(default=7, on_error="mask"))["x"][0] == 7).all()


SHAPED = {"stored_shape": (4, 6, 3)}


def test_a_batch_with_no_image(dataset_of):
    data = dataset_of([{"y": 1}, {"x": split(png(PIXELS[0]))}])
    for spec in ss.Image(on_error="mask"), ss.Image(2, on_error="mask"):
        batches = data.batches(1, {"x": spec}, shuffle=False)
        assert [batch.mask.tolist() for batch in batches] == [[False], [True]]


def test_numbers_that_are_no_encoded_image(dataset_of):
    numbers = list(png(PIXELS[0]))
    data = dataset_of([{"x": [n + 256 for n in numbers]}, {"x": numbers}, {"x": [1, 2, 3]}])
    with pytest.raises(ss.DataError, match=r"record 0.*not bytes, from 0 to 255.*stored_shape"):
        read(data, ss.Image())
    batch = read(data, ss.Image((4, 6), on_error="mask"))
    assert batch.mask.tolist() == [False, True, False] and not batch["x"][0].any()


def test_windows_of_single_bytes_are_not_joined(dataset_of):
    windows = dataset_of([{"x": split(bytes(range(12)))}]).windows({"x": (0, 4)})
    assert read(windows, ss.Raw("uint8", ()))["x"][1].tolist() == [1, 2, 3, 4]
    for spec in ss.Raw("uint8", (2, 2)), ss.Image(stored_shape=(2, 2)):
        with pytest.raises(ss.ShardserveError):
            read(windows, spec)


@pytest.mark.slow
def test_at_a_real_size_through_a_server(tmp_path):
    rng = np.random.default_rng(0)
    image, masks = (rng.integers(1, 256, s, np.uint8) for s in ((240, 320, 3), (2, 240, 320, 1)))
    record = {"image": split(image.tobytes()), "mask": split(masks.tobytes())}
    write_shard(tmp_path / "clevr.tfrecord", [record] * 2)
    specs = {"image": ss.Image(stored_shape=image.shape), "mask": ss.Raw("uint8", masks.shape)}
    with Server(tmp_path / "clevr.tfrecord") as server:
        remote = ss.Client(server.url).dataset("clevr")
        for dataset in remote, shardserve.decode_locally(remote):
            (batch,) = dataset.batches(2, specs)
            assert np.array_equal(batch["image"], [image] * 2)
            assert np.array_equal(batch["mask"], [masks] * 2)
