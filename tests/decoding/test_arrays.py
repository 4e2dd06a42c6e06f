"""Raw, Tensor and Audio."""

import io

import numpy as np
import pytest
import soundfile
from pictures import picture, read

import shardserve
import shardserve_client as ss
from support import CORPUS, needs_corpus

NUMBERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16", "?"]


def values(code, shape=(2, 3)):
    return np.random.default_rng(0).uniform(0, 120, shape).astype(code)


@pytest.mark.parametrize("order", "<>")
def test_raw_of_every_type(dataset_of, order):
    record = {code: values(order + code).tobytes() for code in NUMBERS}
    batch = read(dataset_of([record] * 2), {code: ss.Raw(order + code, (2, 3)) for code in NUMBERS})
    for code in NUMBERS:
        np.testing.assert_array_equal(batch[code], np.stack([values(code)] * 2), strict=True)


def test_planar_pixels_and_a_shape_in_one_feature(dataset_of):
    image = picture(4, 5)
    dataset = dataset_of([{"x": image.transpose(2, 0, 1).tobytes(), "shape": [3, 4, 5]}])
    for shape in [(3, 4, 5), "shape"]:
        assert np.array_equal(read(dataset, ss.Raw("uint8", shape, (1, 2, 0)))["x"][0], image)


@needs_corpus
def test_a_flat_list_of_floats_as_images():
    dataset = shardserve.open(CORPUS / "tfx-mnist")
    specs = {
        "image_floats": ss.Fixed((28, 28, 1)),
        "x": ss.Image(key="image_floats", stored_shape=(28, 28)),
    }
    batch = read(dataset, specs)
    np.testing.assert_array_equal(batch["x"], batch["image_floats"], strict=True)


def test_raw_bytes_of_the_wrong_size_can_be_masked(dataset_of):
    dataset = dataset_of(
        [{"x": b"ab", "n": 2}, {"x": b"abc", "n": 2}, {"n": 2}, {"x": b"cd", "n": -2}]
    )
    batch = read(dataset, ss.Raw("uint8", 2, on_error="mask"))
    assert batch["x"].tolist() == [[97, 98], [0, 0], [0, 0], [99, 100]]
    assert list(batch.errors) == [1, 2] and "missing" in batch.errors[2]
    assert (
        read(dataset, ss.Raw("uint8", "n", on_error="mask")).mask.tolist() == [True] + [False] * 3
    )


def test_tensors_of_every_type(tf, dataset_of):
    tensors = [
        tf.constant(values(code, shape)) for code in NUMBERS for shape in [(), (2, 3), (0, 2)]
    ]
    tensors += [tf.constant([[b"a\0", b""], [b"\xff", b"d"]]), tf.constant(b"one")]
    protos = [tf.io.serialize_tensor(tensor).numpy() for tensor in tensors]
    # Typed lists, short ones among them, as `make_tensor_proto` writes.
    protos += [
        tf.make_tensor_proto(values(code, ()), shape=[3]).SerializeToString() for code in NUMBERS
    ]
    protos.append(tf.make_tensor_proto(-5, tf.int8, [2]).SerializeToString())
    protos.append(b"\x08\x01\x12\x04\x12\x02\x08\x02")
    batch = read(dataset_of([{"x": proto} for proto in protos]), ss.Tensor())
    for proto, ours in zip(protos, batch["x"], strict=True):
        expected = tf.io.parse_tensor(proto, tf.as_dtype(proto[1]))
        expected = np.array(expected.numpy(), expected.dtype.as_numpy_dtype)
        np.testing.assert_array_equal(ours, expected, strict=True)


def test_tensors_of_one_shape(tf, dataset_of):
    stored = {code: values(code) for code in ("f8", "c8", "?")}
    stored["strings"] = np.array([[b"a"] * 3] * 2, object)
    record = {name: tf.io.serialize_tensor(array).numpy() for name, array in stored.items()}
    record["bfloat16"] = tf.io.serialize_tensor(
        tf.fill((2, 3), tf.constant(1.5, tf.bfloat16))
    ).numpy()
    batch = read(dataset_of([record] * 2), dict.fromkeys(record, ss.Tensor((2, 3))))
    for name, array in {**stored, "bfloat16": np.full((2, 3), 1.5, "f4")}.items():
        np.testing.assert_array_equal(batch[name], np.stack([array] * 2), strict=True)


def test_bad_tensors(tf, dataset_of):
    good, wide, other = (
        tf.io.serialize_tensor(array).numpy()
        for array in (np.r_[1, 2], np.r_[1, 2, 3], np.r_[1.0, 2])
    )
    vast = b"\x08\x01\x12\x09\x12\x07\x08\x80\x80\x80\x80\x80\x01"
    dataset = dataset_of([{"x": x} for x in (good, wide, other, b"\xff", vast, None)])
    with pytest.raises(
        ss.DataError, match=r"record 1.*'x' should have shape \(2,\), but has \(3,\)"
    ):
        read(dataset, ss.Tensor(2, default=0))
    batch = read(dataset, ss.Tensor(2, on_error="mask", default=9))
    assert batch["x"].tolist() == [[1, 2], [0, 0], [0, 0], [0, 0], [0, 0], [9, 9]]
    for row, words in {
        2: "should be int64",
        3: "not a serialized",
        4: "declares shape",
    }.items():
        assert words in batch.errors[row]


def test_a_batchs_type_does_not_depend_on_its_rows(tf, dataset_of):
    good, odd = (tf.io.serialize_tensor(array).numpy() for array in (np.r_[1, 2], np.r_[1.0, 2]))
    records = [{"x": odd, "sound": sound(STEREO)}, {"x": good}, {"x": good}, {"id": 0}]
    specs = {"x": ss.Tensor(2, default=2**40 + 1, on_error="mask"), "sound": ss.Audio(3, default=0)}
    batches = list(dataset_of(records).batches(1, specs, shuffle=False))
    assert [batch["x"].tolist() for batch in batches] == [
        [[0, 0]],
        [[1, 2]],
        [[1, 2]],
        [[2**40 + 1] * 2],
    ]
    assert {(batch["x"].dtype.name, batch["sound"].shape) for batch in batches} == {
        ("int64", (1, 3, 2))
    }


def test_rows_do_not_share_their_default(dataset_of):
    dataset = dataset_of([{"x": b"a"}, {"x": b"ab"}, {"id": 0}, {"id": 1}])
    for batch in dataset.batches(
        4, {"x": ss.Raw("uint8", default=[7, 7])}, shuffle=False, epochs=2
    ):
        batch["x"][2] += 1
        assert [row.tolist() for row in batch["x"][2:]] == [[8, 8], [7, 7]]


def test_a_rows_values_may_share_a_shape(dataset_of):
    batch = read(dataset_of([{"x": [b"abcd", b"efgh"], "shape": [2, 2]}]), ss.Raw("uint8", "shape"))
    assert [item.shape for item in batch["x"][0]] == [(2, 2), (2, 2)]


def sound(samples, format="WAV", subtype="PCM_16", rate=8000):
    out = io.BytesIO()
    soundfile.write(out, samples, rate, subtype, format=format)
    return out.getvalue()


STEREO = np.random.default_rng(0).integers(-(2**15), 2**15, (500, 2)).astype(np.int16)


def test_sound_has_tensorflows_samples(tf, dataset_of):
    files = [sound(STEREO), sound(STEREO[:300], "FLAC"), sound(STEREO, subtype="PCM_24")]
    dataset = dataset_of([{"x": file} for file in files])
    expected = tf.audio.decode_wav(files[0]).audio.numpy()
    batch = read(dataset, ss.Audio())
    assert batch.lengths["x"].tolist() == [500, 300, 500] and not batch["x"][1, 300:].any()
    for row, length in enumerate(batch.lengths["x"]):
        np.testing.assert_array_equal(batch["x"][row, :length], expected[:length], strict=True)
    for length in (100, 600):
        theirs = tf.audio.decode_wav(files[0], desired_samples=length).audio
        np.testing.assert_array_equal(read(dataset, ss.Audio(length))["x"][0], theirs)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"OggS", "is not WAV or FLAC"),
        (sound(STEREO)[:-100], "is cut short"),
        (sound(STEREO, "FLAC")[:-100], "cannot be decoded|is cut short"),
        (sound(STEREO, rate=16000), "should have 8,000 samples a second, but has 16,000"),
        (sound(STEREO[:, 0]), "should have 2 channels, but has 1"),
    ],
    ids=range(5),
)
def test_bad_sound(dataset_of, data, message):
    dataset = dataset_of([{"x": sound(STEREO)}, {"x": data}])
    with pytest.raises(ss.DataError, match=rf"record 1.*'x' .*({message})"):
        read(dataset, ss.Audio(sample_rate=8000))
    assert read(dataset, ss.Audio(sample_rate=8000, on_error="mask")).mask.tolist() == [True, False]
