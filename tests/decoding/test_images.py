"""Decoding and resizing, against TensorFlow's own operations."""

import io
import struct
from unittest import mock

import numpy as np
import pytest
from pictures import distance, encode, picture, png, png16, read
from PIL import Image, ImageOps

import shardserve
import shardserve_client as ss
from shardserve import native
from support import CORPUS, needs_corpus

RGB, GREY, RGBA = picture(), picture(channels=1), picture(channels=4)
JPEG = encode(RGB, "JPEG", quality=85)

PNG = encode(RGB)

IMAGES = {
    "jpeg 4:2:0": JPEG,
    "jpeg 4:2:2": encode(RGB, "JPEG", subsampling=1),
    "jpeg 4:4:4": encode(RGB, "JPEG", subsampling=0, quality=95),
    "jpeg progressive": encode(RGB, "JPEG", progressive=True),
    "jpeg grey": encode(GREY, "JPEG"),
    "jpeg one pixel": encode(RGB[:1, :1], "JPEG"),
    "jpeg with stray bytes": JPEG[:20] + b"\1\2\3" + JPEG[20:],
    "jpeg of JFIF 2": JPEG[:11] + b"\2" + JPEG[12:],
    "jpeg of JFIF 2, with stray bytes": JPEG[:11] + b"\2" + JPEG[12:20] + b"\1" + JPEG[20:],
    "jpeg with a tail": JPEG + b"trailing",
    "png": PNG,
    "png grey": encode(GREY),
    "png alpha": encode(RGBA),
    "png grey alpha": encode(RGBA, mode="LA"),
    "png palette": encode(RGB, mode="P"),
    "png palette alpha": encode(RGB, mode="P", transparency=bytes(range(0, 256, 2))),
    "png colour key": encode(RGB, transparency=(255, 255, 255)),
    "png 1 bit": encode(GREY, mode="1"),
    "png interlaced": png(2, 3, 8, 0, b"\0\1\0\2\0\3\0\4\5\6", interlaced=True),
    "png with a bad comment": PNG[:33] + b"\0\0\0\1tEXta0000" + PNG[33:],
    "png 4 bit": png(1, 4, 4, 0, b"\0\x17\xaf"),
    **{f"png 16 bit, {n} channels": png16(n) for n in (1, 2, 3, 4)},
    "bmp": encode(RGB, "BMP"),
    "gif": encode(RGB, "GIF", save_all=True, append_images=[Image.fromarray(255 - RGB)]),
    "gif transparent": encode(RGB, "GIF", mode="P", transparency=225),
    "webp": encode(RGB, "WEBP"),
    "webp lossless": encode(RGB, "WEBP", lossless=True),
}


def comparable(name, channels):
    """TensorFlow refuses the others, or gives low-depth PNGs an alpha that is not opaque."""
    if name.startswith("png"):
        return channels != 4 or name not in ("png 1 bit", "png 4 bit")
    return channels == 3 or (channels == 1 and name.startswith("jpeg"))


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_one_batch_of_every_format_has_tensorflows_pixels(tf, dataset_of, channels):
    batch = read(dataset_of([{"x": data} for data in IMAGES.values()]), ss.Image(channels=channels))
    differing = {}
    for (name, data), ours in zip(IMAGES.items(), batch["x"], strict=True):
        assert (ours.dtype, ours.shape[2], ours.flags.writeable) == (np.uint8, channels, True)
        if comparable(name, channels):
            theirs = tf.io.decode_image(data, channels, expand_animations=False)
            differing[name] = distance(ours, theirs)
        elif channels == 4 and "transparent" not in name:
            assert (ours[..., 3] == 255).all()
    assert {name: levels for name, levels in differing.items() if levels} == {}


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_sixteen_bits(tf, dataset_of, channels):
    images = [png16(n) for n in (1, 2, 3, 4)] + [IMAGES["png alpha"]] * (channels > 1)
    spec = ss.Image(channels=channels, stored_dtype="uint16")
    for data, ours in zip(
        images, read(dataset_of([{"x": i} for i in images]), spec)["x"], strict=True
    ):
        np.testing.assert_array_equal(
            ours, tf.io.decode_png(data, channels, tf.uint16), strict=True
        )


def segment(marker, body):
    return bytes([0xFF, marker]) + struct.pack(">H", len(body) + 2) + body


ADOBE = segment(0xEE, b"Adobe\0\x64" + bytes(5))


@pytest.mark.parametrize("by_pillow", [False, True])
@pytest.mark.parametrize(
    "header",
    [
        ADOBE,
        b"",
        segment(0xFE, b"Adobe Photoshop"),
        segment(0xE1, ADOBE),
        segment(0xEE, b"Adobe\0d"),
    ],
    ids=["marked", "unmarked", "comment", "in a thumbnail", "too short"],
)
def test_cmyk(tf, dataset_of, monkeypatch, header, by_pillow):
    out = io.BytesIO()
    Image.frombytes("CMYK", (53, 37), RGBA.tobytes()).save(out, "JPEG")
    assert ADOBE in out.getvalue()
    data = out.getvalue().replace(ADOBE, header)
    if by_pillow:  # As for a chroma sampling that TurboJPEG does not know.
        monkeypatch.setattr("simplejpeg.decode_jpeg_header", mock.Mock(side_effect=ValueError))
    (ours,) = read(dataset_of([{"x": data}]), ss.Image(exif=by_pillow))["x"]
    method = "INTEGER_ACCURATE" if by_pillow else ""
    assert distance(ours, tf.io.decode_jpeg(data, 3, dct_method=method)) <= 2


@pytest.mark.parametrize("layout", ["HWC", "CHW"])
def test_a_feature_that_holds_the_whole_shape(dataset_of, layout):
    images = [picture(size, size + 1) for size in (4, 8)]
    stored = [image.transpose(2, 0, 1) if layout == "CHW" else image for image in images]
    dataset = dataset_of([{"x": s.tobytes(), "shape": list(s.shape)} for s in stored])
    options = {"stored_shape": ("shape",), "stored_layout": layout}
    assert [a.tolist() for a in read(dataset, ss.Image(**options))["x"]] == [
        image.tolist() for image in images
    ]
    resized = read(dataset, ss.Image((4, 5), **options))["x"]
    assert resized.shape == (2, 4, 5, 3) and (resized[0] == images[0]).all()
    options["stored_layout"] = "HWC" if layout == "CHW" else "CHW"
    with pytest.raises(ss.DataError, match=f"record 0.*give stored_layout='{layout}'"):
        read(dataset, ss.Image(**options))


def test_a_stored_shape_is_held_to_the_channels(dataset_of):
    for shape in ([37, 53], [37, 53, 1]):
        dataset = dataset_of([{"x": GREY.tobytes(), "shape": shape}])
        assert (
            distance(read(dataset, ss.Image(channels=1, stored_shape="shape"))["x"][0], GREY) == 0
        )
        with pytest.raises(ss.DataError, match="give channels=1"):
            read(dataset, ss.Image(stored_shape="shape"))
    dataset = dataset_of([{"x": RGB.tobytes(), "h": 37, "w": 53, "c": 3, "size": RGB.size}])
    assert distance(read(dataset, ss.Image(stored_shape=("h", "w", "c")))["x"][0], RGB) == 0
    with pytest.raises(ss.DataError, match="not an image's"):
        read(dataset, ss.Image(stored_shape=("size",)))


@needs_corpus
@pytest.mark.parametrize(
    ("path", "key"),
    [
        ("wind-turbine-detection", "image/encoded"),
        ("go-tfdata-jpeg", "image_raw"),
        ("zoo-mnist-png/mnist_test.tfrecord", "image/encoded"),
        ("datumaro-detection/val.tfrecord", "image/encoded"),
    ],
)
def test_real_images(tf, path, key):
    specs = {key: ss.Fixed(), "x": ss.Image(key=key), "small": ss.Image((64, 48), key=key)}
    batch = read(shardserve.open(CORPUS / path), specs)
    for data, ours, small in zip(batch[key], batch["x"], batch["small"], strict=True):
        theirs = tf.io.decode_image(data, 3)
        assert distance(ours, theirs) == 0
        assert distance(small, tf.image.resize(theirs, (64, 48))) <= 0.55


SOURCES = [picture(h, w, seed=h) for h, w in [(37, 53), (200, 150), (1, 1), (2, 90), (64, 64)]]


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("method", ["bilinear", "nearest", "bicubic", "area"])
def test_resizing(tf, dataset_of, monkeypatch, method, antialias):
    monkeypatch.setenv("SHARDSERVE_DECODE_CACHE", "0")
    dataset = dataset_of([{"x": encode(source)} for source in SOURCES])
    for size in [(64, 64), (17, 131), (224, 7), (1, 1)]:
        spec = ss.Image(size, interpolation=method, antialias=antialias)
        ours = read(dataset, spec)["x"]
        theirs = np.stack([tf.image.resize(s, size, method, antialias=antialias) for s in SOURCES])
        assert ours.dtype == np.uint8 and distance(ours, theirs.clip(0, 255)) <= 0.55, size
        with monkeypatch.context() as patch:
            patch.setattr(native, "enabled", False)
            assert distance(read(dataset, spec)["x"], ours) == 0
        native.kernels.select_instructions(True)
        portable = read(dataset, spec)["x"]
        native.kernels.select_instructions(False)
        assert distance(portable, ours) == 0


@pytest.mark.parametrize("channels", [1, 4])
def test_resizing_other_channels_and_types(tf, dataset_of, channels):
    source = picture(channels=channels)
    for dtype, scale, within in [("uint8", 1, 0.55), (">u2", 257, 0.6), ("float32", 0.01, 1e-5)]:
        stored = (source * np.array(scale, dtype)).astype(dtype)
        spec = ss.Image((20, 70), stored_shape=stored.shape, stored_dtype=dtype)
        (ours,) = read(dataset_of([{"x": stored.tobytes()}]), spec)["x"]
        assert ours.dtype.name == stored.dtype.name
        assert distance(ours, tf.image.resize(stored.astype("f4"), (20, 70))) <= within


def test_fits_and_layout(tf, dataset_of):
    sources = [picture(h, w) for h, w in [(375, 500), (333, 250), (101, 40)]]
    dataset = dataset_of([{"x": encode(source)} for source in sources])
    specs = {
        "pad": ss.Image((60, 45), fit="pad", key="x"),
        "crop": ss.Image((50, 80), fit="crop", key="x"),
        "eval": ss.Image(224, fit="crop", short_side=256, key="x"),
        "planar": ss.Image(224, fit="crop", short_side=256, layout="CHW", key="x"),
    }
    batch = read(dataset, specs)
    for row, source in enumerate(sources):
        shape = np.array(source.shape[:2])
        assert distance(batch["pad"][row], tf.image.resize_with_pad(source, 60, 45)) <= 0.55
        for name, size, scale in [
            ("crop", (50, 80), max((50, 80) / shape)),
            ("eval", (224, 224), 256 / shape.min()),
        ]:
            resized = tf.image.resize(source, np.rint(shape * scale).astype(int))
            assert (
                distance(batch[name][row], tf.image.resize_with_crop_or_pad(resized, *size)) <= 0.55
            )
    assert distance(batch["planar"], batch["eval"].transpose(0, 3, 1, 2)) == 0


@pytest.mark.parametrize("layout", ["HWC", "CHW"])
def test_normalising_by_channel(dataset_of, layout):
    source, mean, std = picture(3, 3), [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
    expected = (source / 255 - mean) / std
    for size in (None, 3):
        spec = ss.Image(size, layout=layout, scale=1 / 255, mean=mean, std=std)
        (ours,) = read(dataset_of([{"x": encode(source)}]), spec)["x"]
        assert ours.dtype == np.float32
        assert distance(ours if layout == "HWC" else ours.transpose(1, 2, 0), expected) < 1e-5


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_is_applied_only_when_asked(dataset_of, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode(RGB, exif=exif)
    batch = read(dataset_of([{"x": data}]), {"x": ss.Image(), "up": ss.Image(exif=True, key="x")})
    assert distance(batch["x"][0], RGB) == 0
    assert (
        distance(batch["up"][0], np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data)))))
        == 0
    )


def test_raw_pixels(dataset_of):
    planar = RGB.transpose(2, 0, 1).tobytes()
    record = {"x": planar, "h": 37, "w": 53, "floats": GREY.ravel() / 2, "ints": GREY.ravel()}
    specs = {
        "x": ss.Image(stored_shape=(3, 37, 53), stored_layout="CHW"),
        "named": ss.Image((37, 53), key="x", stored_shape=(3, "h", "w"), stored_layout="CHW"),
        "floats": ss.Image(stored_shape=(37, 53)),
        "ints": ss.Image(stored_shape=(37, 53, 1)),
    }
    batch = read(dataset_of([record] * 2), specs)
    for name, expected in {
        "x": RGB,
        "named": RGB,
        "floats": GREY / np.float32(2),
        "ints": GREY,
    }.items():
        np.testing.assert_array_equal(batch[name], np.stack([expected] * 2), strict=True)


def test_defaults_and_lists_of_images(dataset_of):
    one, two = encode(picture(4, 4)), encode(picture(4, 4, seed=1))
    dataset = dataset_of([{"x": one, "many": [one, two]}, {"many": two}])
    batch = read(dataset, {"x": ss.Image(4, default=7), "many": ss.Image(4)})
    assert batch.present["x"].tolist() == [True, False] and (batch["x"][1] == 7).all()
    assert batch["many"].lengths.tolist() == [2, 1]
    assert distance(batch["many"][1][0], picture(4, 4, seed=1)) == 0
    with pytest.raises(ss.DataError, match=r"record 1.*missing"):
        read(dataset, ss.Image(4))
    assert read(dataset, ss.Image(default=7, mean=[1, 2, 3]))["x"][1].tolist() == [[[6, 5, 4]]]


def vast_jpeg():
    at = JPEG.index(b"\xff\xc0") + 5
    return JPEG[:at] + struct.pack(">HH", 60_000, 60_000) + JPEG[at + 4 :]


BAD = {
    "cut jpeg": (JPEG[:-200], "JPEG image that cannot be decoded"),
    "jpeg header": (JPEG[:30], "JPEG image that cannot be decoded"),
    "cut png": (IMAGES["png"][:-300], "PNG image that cannot be decoded"),
    "png with few rows": (png(9, 4, 8, 0, bytes(5 * 8)), "it is cut short"),
    "png without its palette": (png(1, 1, 8, 3, bytes(2)), "it has no palette"),
    "png with two headers": (PNG[:33] + PNG[8:], "its one header"),
    "png flipped": (IMAGES["png"][:-40] + b"?" + IMAGES["png"][-39:], "fails its checksum"),
    "png header": (IMAGES["png"][:12], "PNG image that cannot be decoded"),
    "cut webp": (IMAGES["webp"][:60], "WEBP image that cannot be decoded"),
    "cut gif": (IMAGES["gif"][:8], "GIF image that cannot be decoded"),
    "tiff": (encode(RGB, "TIFF"), "is not a JPEG, PNG, BMP, GIF or WebP image"),
    "empty": (b"", "it is empty"),
    "vast jpeg": (vast_jpeg(), "declares 60,000 by 60,000 pixels; the limit is 67,108,864"),
    "vast png": (png(9000, 9000, 8, 2, b""), "the limit is 67,108,864"),
    "vaster png": (png(2**30, 2**30, 8, 2, b""), "67,108,864"),
    "vast gif": (b"GIF89a\xff\xff\xff\xff" + IMAGES["gif"][10:], "the limit is"),
    "vast webp": (b"RIFF\0\0\0\0WEBPVP8X" + bytes(8) + b"\xff" * 6, "the limit is"),
}


@pytest.mark.parametrize("case", BAD)
@pytest.mark.parametrize("size", [None, 8])
def test_a_bad_image_is_named_or_masked(dataset_of, case, size):
    data, message = BAD[case]
    dataset = dataset_of([{"x": JPEG}, {"x": data}, {"x": JPEG}])
    with pytest.raises(ss.DataError, match=rf"data.tfrecord, record 1, .*'x' .*{message}"):
        read(dataset, ss.Image(size))
    stream = dataset.batches(4, {"x": ss.Image(size, on_error="mask")}, shuffle=False, last="pad")
    (batch,) = stream
    assert batch.mask.tolist() == [True, False, True, False] and batch.indices[1] == 1
    assert stream.error_count == 1 and message in batch.errors[1]
    assert not batch["x"][1].any() and distance(batch["x"][2], batch["x"][0]) == 0


def test_garbled_images_are_only_ever_masked(dataset_of):
    random, garbled = np.random.default_rng(0), []
    for data in list(IMAGES.values()) * 12:
        data = np.frombuffer(data, np.uint8).copy()
        data[random.integers(0, min(len(data), random.choice([60, 9999])), 2)] = random.integers(
            0, 256, 2
        )
        garbled.append({"x": data.tobytes()})
    batch = read(dataset_of(garbled), ss.Image(8, on_error="mask", exif=True))
    assert 20 < batch.mask.sum() < len(garbled) - 20


@pytest.mark.parametrize(
    "options",
    [
        {"size": (1, 2, 3)},
        {"size": 10_000},
        {"channels": 2},
        {"fit": "crop"},
        {"size": 8, "short_side": 9},
        {"size": 8, "padding": 4},
        {"size": 8, "fit": "random_resized_crop", "area": (0.5, 0.1)},
        {"stored_shape": (3, 32, 32)},
        {"interpolation": "lanczos"},
    ],
)
def test_bad_options(options):
    with pytest.raises(ss.RequestError):
        ss.Image(**options)


def test_palette_indices(dataset_of):
    labels = np.array([[0, 1], [15, 255]], np.uint8)
    mask = Image.fromarray(labels)
    mask.putpalette(np.random.default_rng(0).bytes(768))
    mask.save(file := io.BytesIO(), "PNG")
    record = {"mask": file.getvalue(), "grey": encode(labels[..., None]), "jpeg": JPEG}
    ds = dataset_of([record])
    features = {
        "colours": ss.Image(4, 1, "nearest", key="mask"),
        "mask": ss.Image(4, palette="indices"),
        "grey": ss.Image(4, palette="indices"),
        "followed": ss.Mask("colours", key="mask", palette="indices"),
    }
    expected = labels.repeat(2, 0).repeat(2, 1)[None, ..., None].tolist()
    for batch in ds.batches(1, features, epochs=3):  # The later ones come from the cache.
        assert [name for name in features if batch[name].tolist() != expected] == ["colours"]
    with pytest.raises(ss.DataError, match="no palette indices"):
        next(ds.batches(1, {"jpeg": features["mask"]}))
    with pytest.raises(ss.RequestError, match="nearest pixel"):
        ss.Image(4, interpolation="area", palette="indices")
