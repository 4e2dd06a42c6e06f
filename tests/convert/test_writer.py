import json

import numpy as np
import pytest
from convert_support import shards_of, tf_examples, tf_records, values_of
from hypothesis import given, settings
from hypothesis import strategies as st

import shardserve
import shardserve_client as ss
from shardserve import Writer
from support import Server, framed

DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64 complex64"


def whole(path, features=None):
    dataset = shardserve.open(path)
    return next(dataset.batches(len(dataset), features, shuffle=False))


def test_tensorflow_reads_python_values(tf, tmp_path):
    with Writer(tmp_path / "out") as writer:
        writer.write({"n": -1, "x": 0.5, "s": "é", "b": b"\0", "l": [1, 2**63 - 1], "no": None})
        writer.write({"n": True, "x": 2, "s": "", "b": b"", "l": [], "words": ["a", "b"]})
    assert tf_examples(tf, tmp_path / "out") == [
        {"n": [-1], "x": [0.5], "s": ["é".encode()], "b": [b"\0"], "l": [1, 2**63 - 1]},
        {"n": [1], "x": [2.0], "s": [b""], "b": [b""], "l": [], "words": [b"a", b"b"]},
    ]
    batch = whole(tmp_path / "out")
    assert batch["s"].tolist() == ["é", ""]
    assert batch["words"].tolist() == [[], ["a", "b"]]


@pytest.mark.parametrize("shape", [(), (1,), (2, 3), (130,)])
@pytest.mark.parametrize("by_batch", [False, True])
def test_arrays_keep_their_dtype_shape_and_bits(tmp_path, shape, by_batch):
    random = np.random.default_rng(0)
    columns = {}
    for name in DTYPES.split():
        data = random.bytes(5 * int(np.prod(shape)) * np.dtype(name).itemsize)
        columns[name] = np.frombuffer(data, name).reshape(5, *shape)
    columns["bool"] = columns["uint8"] > 127
    with Writer(tmp_path / "out") as writer:
        if by_batch:
            writer.write_batch(columns)
        for row in range(0 if by_batch else 5):
            writer.write({name: column[row] for name, column in columns.items()})
    batch = whole(tmp_path / "out")
    for name, column in columns.items():
        assert (batch[name].dtype, batch[name].shape) == (column.dtype, column.shape)
        assert batch[name].tobytes() == column.tobytes()


def test_tensorflow_parses_columns_of_any_memory_layout(tf, tmp_path):
    numbers = np.random.default_rng(0).normal(size=(6000, 8))
    columns = {
        "dense": np.asfortranarray(numbers.astype(">f4")),
        "cat": (numbers * 1e6).astype(">i8")[:, ::2],
        "exact": numbers.astype(">f8"),
    }
    with Writer(tmp_path / "out") as writer:
        writer.write_batch(columns)
    fixed = tf.io.FixedLenFeature
    parsed = tf.io.parse_example(
        tf_records(tf, tmp_path / "out"),
        {
            "dense": fixed([8], tf.float32),
            "cat": fixed([4], tf.int64),
            "exact": fixed([], tf.string),
        },
    )
    assert np.array_equal(parsed["dense"], columns["dense"])
    assert np.array_equal(parsed["cat"], columns["cat"])
    assert np.array_equal(tf.io.decode_raw(parsed["exact"], tf.float64), numbers)


@settings(max_examples=60)
@given(st.lists(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1), min_size=1))
def test_a_ragged_column_gives_the_bytes_of_a_plain_serializer(tmp_path_factory, rows):
    offsets = np.cumsum([0, *map(len, rows)])
    column = ss.Ragged(np.array([n for row in rows for n in row], np.int64), offsets)
    with Writer(path := tmp_path_factory.mktemp("ragged") / "ids.tfrecord") as writer:
        writer.write_batch({"ids": column})
    assert path.read_bytes() == framed({"ids": row} for row in rows)


def test_sizes_that_vary_and_values_that_are_missing(tmp_path):
    with Writer(tmp_path / "out") as writer:
        writer.write({"boxes": np.ones((2, 4), "f4"), "wave": np.zeros(3), "t": np.float64(0.1)})
        writer.write({"boxes": np.ones((0, 4), "f4"), "wave": np.ones(1)})
        writer.write_batch({"wave": [None, np.ones(2)], "n": np.ma.array([1, 2], mask=[1, 0])})
    batch = whole(tmp_path / "out")
    assert [row.shape for row in batch["boxes"]] == [(2, 4), (0, 4), (0, 4), (0, 4)]
    assert [row.tolist() for row in batch["wave"]] == [[0, 0, 0], [1], [], [1, 1]]
    assert batch["t"][0] == 0.1
    assert batch.present["t"].tolist() == [True, False, False, False]
    assert batch["n"].tolist() == [[], [], [], [2]]


def test_sequence_examples(tf, tmp_path):
    steps = np.arange(6, dtype="f4").reshape(3, 2)
    with Writer(tmp_path / "out") as writer:
        writer.write({"id": 0}, {"xy": steps, "tokens": [[1], [2, 3]]})
        writer.write_batch({"id": [1, 2]}, {"xy": [steps[:1], []], "tokens": [[[4]], None]})
    records = tf_records(tf, tmp_path / "out")
    _, lists, lengths = tf.io.parse_sequence_example(
        records, sequence_features={"xy": tf.io.FixedLenSequenceFeature([2], tf.float32)}
    )
    assert lengths["xy"].numpy().tolist() == [3, 1, 0]
    assert np.array_equal(lists["xy"][0], steps)
    tokens = tf.train.SequenceExample.FromString(records[0]).feature_lists.feature_list["tokens"]
    assert list(map(values_of, tokens.feature)) == [[1], [2, 3]]
    assert whole(tmp_path / "out")["tokens"].tolist() == [[[1], [2, 3]], [[4]], []]


@pytest.mark.parametrize("compression", [None, "GZIP", "zlib"])
@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({}, [10]),
        ({"shard_records": 4}, [4, 4, 2]),
        ({"shards": 4}, [3, 3, 2, 2]),
        ({"shards": 11}, [1] * 10 + [0]),
        ({"shard_size": 5 * 31}, [5, 5]),
        ({"shard_size": "1B"}, [1] * 10),
    ],
)
def test_sharding_keeps_order(tf, tmp_path, compression, options, counts):
    out = tmp_path / "out"
    with Writer(out, compression=compression, **options) as writer:
        writer.write({"id": 0})
        writer.write_batch({"id": np.arange(1, 10)})
    names = [f"data-{n:05}-of-{len(counts):05}" for n in range(len(counts))]
    assert [path.name.split(".")[0] for path in shards_of(out)] == names
    found = [[e["id"][0] for e in tf_examples(tf, out, name)] for name in names]
    assert list(map(len, found)) == counts
    assert [n for shard in found for n in shard] == list(range(10))


def test_lone_files_in_one_folder_keep_their_own_meanings(tf, tmp_path):
    for name, dtype in (("train.tfrecord.gz", "float64"), ("other.tfrecord", "uint64")):
        with Writer(tmp_path / name) as writer:
            writer.write({"x": np.ones(2, dtype)})
        assert whole(tmp_path / name)["x"].dtype == dtype
    assert len(list(tf.data.TFRecordDataset(str(tmp_path / "train.tfrecord.gz"), "GZIP"))) == 1


def test_a_server_decodes_by_the_sidecar(tmp_path):
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 2, 2, 3)
    options = {"class_names": {"label": ["cat", "dog"]}, "specs": {"t": ss.Raw("float64", ())}}
    with Writer(tmp_path / "pets", **options) as writer:
        writer.write_batch({"image": pixels, "label": [1, 0], "t": [0.1, 0.2]})
    with Server(tmp_path / "pets") as server, ss.Client(server.url) as client:
        dataset = client.dataset("pets")
        assert dataset.class_names == {"label": ["cat", "dog"]}
        assert np.array_equal(dataset[1]["image"], pixels[1])
        assert dataset[1]["t"] == 0.2


@pytest.mark.parametrize("text", ['{"version": 2}', "{", "[]", '{"version": 1, "specs": 3}'])
def test_a_sidecar_that_is_not_understood_leaves_the_stored_values(tmp_path, text):
    with Writer(tmp_path / "out") as writer:
        writer.write({"s": "a"})
    sidecar = tmp_path / "out" / "shardserve.json"
    assert json.loads(sidecar.read_text()) == {
        "version": 1,
        "specs": {"s": {"spec": "Text"}},
        "class_names": {},
        "splits": [],
    }
    sidecar.write_text(text)
    assert whole(tmp_path / "out")["s"].tolist() == [b"a"]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"n": 0.5}, "'n' is float32 here, but was int64"),
        ({"n": 2**63}, "beyond int64"),
        ({"x": 1e300}, "does not fit in float32"),
        ({"x": 2**24 + 1}, "float32 would round"),
        ({"x": np.float64(1)}, "is float64 here, but was float32"),
        ({"m": np.ones((2, 3), "f4")}, r"Tensor\(\)"),
        ({"new": {"a": 1}}, "holds dict"),
        ({"new": [1, "a"]}, "holds int and str"),
        ({"new": [[1], [2, 3]]}, "feature_lists"),
        ({"new": np.datetime64("2020-01-01")}, "datetime64"),
        ({"new": "\ud800"}, "UTF-8"),
        ({3: 1}, "names are text"),
    ],
)
def test_a_refused_record_leaves_no_trace(tmp_path, bad, message):
    good = {"n": 1, "x": 0.5, "m": np.ones((2, 2), "f4")}
    with Writer(tmp_path / "out") as writer:
        writer.write(good)
        with pytest.raises(ss.RequestError, match=f"Record 1: .*{message}"):
            writer.write({"extra": 1, **bad})
        writer.write(good)
    batch = whole(tmp_path / "out")
    assert {name: value.shape for name, value in batch.items()} == {
        "n": (2,),
        "x": (2,),
        "m": (2, 2, 2),
    }


def test_columns_must_be_equally_long(tmp_path):
    with Writer(tmp_path / "out") as writer:
        with pytest.raises(ss.RequestError, match="'a' has 2, 'b' has 1"):
            writer.write_batch({"a": [1, 2], "b": [1]})
        with pytest.raises(ss.RequestError, match="must be a list or an array"):
            writer.write_batch({"a": "text"})
    with pytest.raises(ss.RequestError, match="is closed"):
        writer.write({"a": 1})


def test_output_is_replaced_only_when_asked_and_only_by_a_whole(tmp_path):
    out = tmp_path / "out"
    with Writer(out, shards=2) as writer:
        writer.write({"id": 1})
        assert not out.exists()
        with pytest.raises(ss.RequestError, match="Something else is writing"):
            Writer(out)
    with pytest.raises(ss.RequestError, match="already exists"):
        Writer(out)
    with pytest.raises(KeyError), Writer(out, overwrite=True) as writer:
        writer.write({"id": 2})
        raise KeyError
    assert whole(out)["id"].tolist() == [1]
    with Writer(out, overwrite=True) as writer:
        writer.write({"id": 3})
    assert whole(out)["id"].tolist() == [3]
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    (out / "thesis.tex").write_text("")
    with pytest.raises(ss.RequestError, match=r"thesis\.tex, which is not a shard"):
        Writer(out, overwrite=True)


def test_a_writer_that_is_never_closed_says_so(tmp_path):
    with pytest.warns(UserWarning, match="was not closed"):
        Writer(tmp_path / "out").write({"id": 1})
    assert not list(tmp_path.iterdir())


def test_specs_say_what_values_cannot(tf, tmp_path):
    pixels = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    tensors = [np.ones((2, 3)), np.zeros((1, 0, 4)), np.float64(7)]
    with Writer(tmp_path / "out", specs={"png": ss.Image(), "any": ss.Tensor()}) as writer:
        for tensor in tensors:
            writer.write({"png": tf.io.encode_png(pixels).numpy(), "any": tensor})
    batch = whole(tmp_path / "out")
    assert np.array_equal(batch["png"][0], pixels)
    for row, stored in enumerate(tf_examples(tf, tmp_path / "out")):
        assert np.array_equal(tf.io.parse_tensor(stored["any"][0], tf.float64), tensors[row])
        assert np.array_equal(batch["any"][row], tensors[row])


def test_a_column_of_python_numbers_has_one_type(tf, tmp_path):
    with Writer(tmp_path / "out") as writer:
        writer.write_batch({"x": [1, 2.5], "xy": [[0, 0], [0.5, 1]], "n": range(2)})
        writer.write_batch({"x": [3], "xy": [(1, 1)], "n": [2]})
    batch = whole(tmp_path / "out")
    assert (batch["x"].tolist(), batch["n"].tolist()) == ([1, 2.5, 3], [0, 1, 2])
    assert (batch["xy"].dtype, batch["xy"].tolist()) == ("float32", [[0, 0], [0.5, 1], [1, 1]])


def test_a_spec_for_a_misspelt_feature_warns(tmp_path):
    with (
        pytest.warns(UserWarning, match="'imge' is in specs"),
        Writer(tmp_path / "out", specs={"imge": ss.Image()}) as writer,
    ):
        writer.write({"image": b""})
