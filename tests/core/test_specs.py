import json
import pickle

import numpy as np
import pytest

import shardserve_client as ss
from shardserve_client.specs import spec_from_json, spec_to_json
from support import example, framed


@pytest.fixture
def read(dataset_of, parser):
    """The batch that one spec makes of the feature `x` of some records."""

    def read(rows, spec=None, steps=False):
        records = [example({"id": 0}, {"x": r}) if steps else {"id": 0, "x": r} for r in rows]
        (batch,) = dataset_of(records).batches(99, {"x": spec} if spec else ["x"], shuffle=False)
        return batch

    return read


def u16(*numbers):
    return np.array(numbers, "<u2").tobytes()


@pytest.mark.parametrize(
    ("rows", "spec", "expected", "dtype"),
    [
        ([1, -(2**63), 2**63 - 1], None, [1, -(2**63), 2**63 - 1], "int64"),
        ([[1.5, 2.0], [3.0, 4.0]], None, [[1.5, 2], [3, 4]], "float32"),
        ([b"a\0", b"b\0"], None, [b"a\0", b"b\0"], object),
        ([b"\0", b"", b"a\0b", b"c" * 99], None, [b"\0", b"", b"a\0b", b"c" * 99], object),
        ([b"a\0b", b"", b" c "], None, [b"a\0b", b"", b" c "], object),
        ([b"", b""], None, [b"", b""], object),
        ([[b"a", b"b"], [b"c", b""]], None, [[b"a", b"b"], [b"c", b""]], object),
        ([[1, 2], None, [3]], None, [[1, 2], [], [3]], "int64"),
        ([[1, 2, 3, 4]], ss.Fixed((2, 2)), [[[1, 2], [3, 4]]], "int64"),
        ([[1, 2], None], ss.Fixed(2, default=[8, 9]), [[1, 2], [8, 9]], "int64"),
        ([[1, 2], None], ss.Fixed(2, default=7), [[1, 2], [7, 7]], "int64"),
        ([b"a", None], ss.Fixed(default="z"), [b"a", b"z"], object),
        ([b"a", None], ss.Fixed(default=b"z\0"), [b"a", b"z\0"], object),
        ([None], ss.Fixed(default=3), [3], "int64"),
        ([1, 255], ss.Fixed(dtype="uint8"), [1, 255], "uint8"),
        ([[2, 4]], ss.Fixed(2, scale=0.5, mean=[1, 0], std=[1, 4]), [[0, 0.5]], "float32"),
        ([2**40 + 1], ss.Fixed(mean=2**40), [1], "float32"),
        ([[1, 2, 3, 4], None], ss.VarLen(2), [[[1, 2], [3, 4]], []], "int64"),
        ([None, [1], None], ss.VarLen(default=[5, 6]), [[5, 6], [1], [5, 6]], "int64"),
        ([[1, 2], [3]], ss.Padded(), [[1, 2], [3, 0]], "int64"),
        ([[1, 2], None], ss.Padded(3, fill=-1), [[1, 2, -1], [-1, -1, -1]], "int64"),
        ([[1, 2, 3], [4]], ss.Padded(2, overflow="cut"), [[1, 2], [4, 0]], "int64"),
        ([[2, 4], [6]], ss.Padded(mean=2, fill=9), [[0, 2], [4, 9]], "float32"),
        ([[b"a"], None], ss.Padded(), [[b"a"], [b""]], object),
        ([None, None], ss.Padded(), [[], []], "float32"),
        (["é".encode(), b""], ss.Text(), ["é", ""], object),
        ([b"\xe9", None], ss.Text("latin-1", default="?"), ["é", "?"], object),
        ([[b"a", b"b"], [b"c"]], ss.Text(), [["a", "b"], ["c"]], object),
        ([u16(1, 2), u16(3, 258)], ss.Raw("uint16"), [[1, 2], [3, 258]], "uint16"),
        ([b"\1\2"], ss.Raw(">u2", ()), [258], "uint16"),
        ([b"\0\2"], ss.Raw(bool), [[False, True]], bool),
        ([b"\1\2\3\4"], ss.Raw("u1", (2, 2), (1, 0)), [[[1, 3], [2, 4]]], "uint8"),
        ([b"\1\2", None], ss.Raw("u1", 2, default=9, scale=2), [[2, 4], [18, 18]], "float32"),
        ([None, u16(1)], ss.Raw("u2", 1, default=u16(7)), [[7], [1]], "uint16"),
        ([[b"\1", b"\2"]], ss.Raw("u1"), [[[1], [2]]], "uint8"),
    ],
)
def test_features(read, rows, spec, expected, dtype):
    batch = read(rows, spec)
    assert (batch["x"].tolist(), batch["x"].dtype) == (expected, dtype)
    if spec and spec.default is not None:
        assert batch.present["x"].tolist() == [row is not None for row in rows]


@pytest.mark.parametrize(
    ("rows", "spec", "expected"),
    [
        ([[1, 2], [], [3]], None, [[1, 2], [], [3]]),
        ([[[1, 2], [3, 4]], []], None, [[[1, 2], [3, 4]], []]),
        ([[[1, 2], None, [3]], [[4]]], None, [[[1, 2], [], [3]], [[4]]]),
        ([[1, 2]], ss.VarLen(nested=True), [[[1], [2]]]),
        ([[[1, 2], [3]], []], ss.VarLen(flatten=True), [[1, 2, 3], []]),
        ([[[1, 2], [3]], []], ss.VarLen(default=9), [[[1, 2], [3]], [[9]]]),
        ([[[1, 2], [3]], [[4]]], ss.Padded(flatten=True), [[1, 2, 3], [4, 0, 0]]),
        ([[[1, 2]], []], ss.Padded(shape=2), [[[1, 2]], [[0, 0]]]),
        ([[[1, 2], [3, 4]]], ss.Fixed((2, 2)), [[[1, 2], [3, 4]]]),
        ([[b"a", b"b"], []], ss.Text(), [["a", "b"], []]),
        ([[b"\1\2", b"\3\4"]], ss.Raw("u1"), [[[1, 2], [3, 4]]]),
    ],
)
def test_feature_lists(read, rows, spec, expected):
    assert read(rows, spec, steps=True)["x"].tolist() == expected


def test_padding_gives_lengths(read):
    batch = read([[1, 2, 3], None, [4]], ss.Padded(2, overflow="cut"))
    assert batch.lengths["x"].tolist() == [2, 0, 1]


def test_raw_shapes_that_vary_give_an_array_for_each_record(dataset_of, parser):
    records = [{"h": h, "w": w, "x": bytes(range(h * w))} for h, w in [(1, 2), (2, 2)]]
    specs = {"x": ss.Raw("uint8", ("h", "w"), dtype="int32"), "flat": ss.Raw("uint8", key="x")}
    dataset = dataset_of(records)
    (batch,) = dataset.batches(2, specs, shuffle=False)
    assert [(x.tolist(), x.dtype) for x in batch["x"]] == [
        ([[0, 1]], "i4"),
        ([[0, 1], [2, 3]], "i4"),
    ]
    assert [x.tolist() for x in batch["flat"]] == [[0, 1], [0, 1, 2, 3]]
    assert next(dataset.batches(1, specs))["flat"].dtype == object


@pytest.mark.parametrize(
    ("good", "bad", "spec", "message"),
    [
        ([1, 2], [1, 2, 3], ss.Fixed(2), "should have 2 values, but has 3"),
        (1, None, ss.Fixed(), "should have 1 value, but is missing, and has no default"),
        (1, 2.5, ss.Fixed(), "should be int64, but is float32"),
        (1, b"a", None, "should be int64, but is bytes"),
        (1, 300, ss.Fixed(dtype="uint8"), "holds 300, which does not fit in uint8"),
        ([1, 2], [1, -1], ss.VarLen(dtype="uint64"), "holds -1, which does not fit in uint64"),
        (1.0, float("nan"), ss.Fixed(dtype=int), "holds nan, which does not fit in int64"),
        (1.0, 2.0**63, ss.Fixed(dtype=int), "does not fit in int64"),
        (1.0, 3e38, ss.Fixed(scale=10), "does not fit in float32 once normalised"),
        (1.0, 1e6, ss.Padded(dtype="float16"), "does not fit in float16"),
        ([1, 2], [1, 2, 3], ss.VarLen(2), r"whole items of shape \(2,\), but has 3 values"),
        ([1, 2], [1, 2, 3], ss.Padded(2), "should have at most 2 items, but has 3"),
        (b"a", b"\xff", ss.Text(), "is not utf-8 text"),
        (b"abcd", b"abc", ss.Raw("uint16", 2), r"should be 4 bytes.* but is 3 bytes"),
        (b"abcd", b"abc", ss.Raw("uint16"), r"but is 3 bytes"),
    ],
)
def test_a_record_that_does_not_fit_is_named(read, good, bad, spec, message):
    with pytest.raises(ss.DataError, match=message) as raised:
        read([good, good, bad, good], spec)
    offset = 2 * len(framed([{"id": 0, "x": good}]))
    assert f"data.tfrecord, record 2, byte offset {offset}: 'x' " in str(raised.value)


def test_a_spec_of_the_wrong_type_names_a_record_too(read):
    with pytest.raises(ss.DataError, match=r"record 0.*'x' should be bytes, but is int64"):
        read([1], ss.Text())
    with pytest.raises(ss.DataError, match=r"record 1.*1 value a step, but step 1 has 2"):
        read([[1], [2, [3, 4]]], ss.Padded(), steps=True)


def test_an_unknown_feature_lists_the_real_ones(dataset_of):
    with pytest.raises(ss.RequestError, match=r"'lable'. Did you mean 'label'.*'id', 'label'"):
        dataset_of([{"id": 1, "label": 2}]).batches(1, ["lable"])


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ("x", "list of names"),
        ([], "empty"),
        ({"x": ss.Fixed}, "specs such as"),
        ({"x": ss.Fixed(default=1.5)}, "default of 'x' must be int64"),
        ({"x": ss.Fixed(default=b"")}, "default of 'x' must be int64"),
        ({"x": ss.Fixed(default=2**70)}, "default of 'x' must be int64"),
        ({"x": ss.Fixed(3, default=[1, 2])}, "do not fill"),
        ({"x": ss.Padded(fill=-1, dtype="uint8")}, "fill -1 cannot be held by uint8"),
        ({"x": ss.Padded(fill=(1, 2), dtype="f4")}, "cannot be held"),
        ({"x": ss.Fixed(mean=[1, 2])}, "mean has shape"),
        ({"x": ss.Fixed(10**12, default=0)}, "the limit is"),
    ],
)
def test_bad_features(dataset_of, features, message):
    with pytest.raises(ss.RequestError, match=message):
        next(dataset_of([{"x": 1}]).batches(1, features))


@pytest.mark.parametrize(
    "make",
    [
        lambda: ss.Fixed((-1,)),
        lambda: ss.Fixed(dtype="S3"),
        lambda: ss.Fixed(std=0),
        lambda: ss.Padded(overflow="wrap"),
        lambda: ss.Text("no-such"),
        lambda: ss.Raw("uint8", (-1, -1)),
        lambda: ss.Raw("uint8", (2, 2), transpose=(0, 0)),
    ],
)
def test_bad_specs_are_refused_when_made(make):
    with pytest.raises(ss.RequestError):
        make()


def test_specs_survive_json_and_pickle():
    for spec in [
        ss.Fixed(2, default=np.array([2**60, 1]), dtype=np.float64, key="k"),
        ss.Padded(4, fill=float("inf"), default=b"\xff"),
        ss.Raw(">f4", ("h", -1), (1, 0), mean=[0.5]),
    ]:
        assert spec_from_json(json.loads(json.dumps(spec_to_json(spec), allow_nan=False))) == spec
        assert pickle.loads(pickle.dumps(spec)) == spec
    assert repr(ss.Raw(np.uint8, [2], key="k")) == "Raw(stored_dtype='uint8', shape=(2,), key='k')"


def test_ragged():
    ragged = ss.Ragged(np.arange(5), [0, 2, 2, 5])
    assert (len(ragged), ragged[-1].tolist(), ragged.lengths.tolist()) == (3, [2, 3, 4], [2, 0, 3])
    assert [row.tolist() for row in ragged] == ragged.tolist() == [[0, 1], [], [2, 3, 4]]
    assert ragged[np.array([True, False, True])].tolist() == ragged[::2].tolist()
    assert ragged.to_dense(-1).tolist() == [[0, 1, -1], [-1, -1, -1], [2, 3, 4]]
    nested = ss.Ragged(ragged, [0, 1, 3])
    assert nested[1].tolist() == [[], [2, 3, 4]]
    assert nested.to_dense(9).tolist() == [[[0, 1, 9], [9, 9, 9]], [[9, 9, 9], [2, 3, 4]]]
    with pytest.raises(IndexError):
        ragged[3]
