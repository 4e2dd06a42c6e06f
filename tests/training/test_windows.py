"""Windows, against a model of plain lists; and the item index that they are read through."""

import io
import json

import numpy as np
import PIL.Image
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rows_support import forget_indexes, read_elastically, small_pieces  # noqa: F401

import shardserve
import shardserve_client as ss
from shardserve.catalog.reader import ColumnReader, Reader
from support import Server, entry, example, field, varint, write_shard

LENGTHS = [3, 0, 1, 12, 2, 30, 7, 1, 9]
RANGES = st.tuples(st.integers(-4, 4), st.integers(1, 5)).map(lambda r: (r[0], sum(r)))
SIZES = st.tuples(st.integers(1, 30), st.integers(1, 3))
STEPS = {
    "number": lambda e, t: 1000 * e + t + 1,
    "action": lambda e, t: [e + 0.5, t + 0.5, 1.0],
    "word": lambda e, t: b"%d" % e * (t % 3),
    "state": lambda e, t: [e + 1, -t],
    "objects": lambda e, t: [b"x" * (e + 1)] * (t % 3),
}
ZEROS = {"number": 0, "action": [0, 0, 0], "word": b"", "state": [0, 0], "objects": []}


def episode(e, length):
    steps = {name: [make(e, t) for t in range(length)] for name, make in STEPS.items()}
    lists = {name: steps.pop(name) for name in ("state", "objects")}
    steps["action"] = [value for step in steps["action"] for value in step]
    return example({"id": e, "task": b"t%d" % e, **steps, **({"rare": 7} if e % 2 else {})}, lists)


def model(episodes, ranges, stride=1, edges="repeat"):
    rows = []
    for e in episodes:
        for t in range(0, LENGTHS[e], stride):
            row, valid = [e, t], []
            for name, span in ranges.items():
                places = [t + offset for offset in range(*span)]
                valid = [0 <= at < LENGTHS[e] for at in places]
                steps = [STEPS[name](e, min(max(at, 0), LENGTHS[e] - 1)) for at in places]
                if edges == "zeros":
                    steps = [s if ok else ZEROS[name] for s, ok in zip(steps, valid, strict=True)]
                row += [steps, valid]
            if edges != "drop" or all(map(all, row[3::2])):
                rows.append(tuple(row))
    return rows


def rows_of(batch):
    parts = [batch.indices, batch.steps]
    parts += [part for name in batch.valid for part in (batch[name], batch.valid[name])]
    assert not any(valid[~batch.mask].any() for valid in batch.valid.values())
    return list(zip(*(part[batch.mask].tolist() for part in parts), strict=True))


def read(view, features):
    return [
        row for batch in view.batches(16, list(features), shuffle=False) for row in rows_of(batch)
    ]


def png(seed, side=16):
    file, pixels = io.BytesIO(), np.random.default_rng(seed).integers(0, 256, (side, side, 3), "u1")
    PIL.Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue(), pixels


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windows")
    records = [episode(*pair) for pair in enumerate(LENGTHS)]
    for shard, own in enumerate([records[:4], [], records[4:]]):
        write_shard(folder / "robot" / f"robot-0000{shard}-of-00003.tfrecord", own)
    films = [
        {"image": [png(e, 64)[0]] * 4, "action": [1.0 * t for t in range(8)]} for e in range(3)
    ]
    write_shard(folder / "films.tfrecord", films)
    return folder


@pytest.fixture
def robot(folder, small_pieces):  # noqa: F811
    return shardserve.open(folder / "robot")


@settings(max_examples=40)
@given(
    first=st.sampled_from(["number", "word", "state", "objects"]),
    span=RANGES,
    others=st.dictionaries(st.sampled_from(list(STEPS)), RANGES),
    stride=st.integers(1, 3),
    edges=st.sampled_from(["repeat", "zeros", "drop"]),
    sizes=st.tuples(SIZES, SIZES),
)
def test_every_step_comes_once_an_epoch(robot, first, span, others, stride, edges, sizes):
    ranges = {first: span, **others}
    windows, expected = robot.windows(ranges, stride, edges), model(range(9), ranges, stride, edges)
    assert len(windows) == len(expected)
    assert read(windows, ranges) == expected
    rows = read_elastically(windows, rows_of, *sizes, steps=1, features=list(ranges))
    assert sorted(rows) == expected


def test_other_features_come_as_for_the_record(robot, parser):
    windows = robot.windows({"number": (0, 2)})
    features = {
        "task": ss.Text(),
        "rare": ss.Fixed(default=-1),
        "action": ss.Padded(30, 3),
        "state": None,
        "objects": None,
        "joined": ss.VarLen(key="state", flatten=True),
    }
    for extra in ({}, {"record": ss.Record()}):
        (records,), (batch,) = (
            ds.batches(99, features | extra, shuffle=ds is windows) for ds in (robot, windows)
        )
        for name in batch:
            assert batch[name].tolist() == records[name][batch.indices].tolist()
    with pytest.raises(ss.DataError, match=r"record 4.*'rare' should have 1 value"):
        next(robot[[8]].windows({"number": (0, 1)}).batches(4, {"rare": ss.Fixed()}))


def test_views_before_and_after(robot):
    ranges = {"number": (-1, 1), "action": (0, 2)}
    chosen = robot.where("id != 5").rename({"number": "n"})[::-1]
    windows = chosen.windows({"n": (-1, 1), "action": (0, 2)}).rename({"n": "number"})
    expected = model([8, 7, 6, 4, 3, 2, 1, 0], ranges)
    assert read(windows[2::3], ranges) == expected[2::3]
    assert windows[-1]["action"].tolist() == expected[-1][4]
    kept = windows.where("id > 3 and any(number == 6002)")
    assert read(kept, ranges) == [row for row in expected if 6002 in row[2]]
    for by in (None, "id"):
        parts = [read(part, ranges) for part in windows.split({"a": 1, "b": 1}, by=by).values()]
        assert sorted(parts[0] + parts[1]) == sorted(expected)
    assert not {row[0] for row in parts[0]} & {row[0] for row in parts[1]}
    stream = windows.batches(4, ["number", "action", "word"], bucket_by="word")
    assert sorted(row for batch in stream for row in rows_of(batch)) == sorted(expected)


def test_a_mix_of_windows_weighs_steps_and_a_mix_can_be_windowed(robot):
    ranges, sources = {"state": (-1, 2)}, [robot.take(4), robot.skip(4)]
    mixed = ss.mix([(sources[0].windows(ranges), 1), (sources[1].windows(ranges, 2), 3)], 20)
    (batch,) = mixed.batches(20, ["state"], shuffle=False)
    expected = [model(range(4), ranges)[:5], model(range(4, 9), ranges, 2)[:15]]
    for source in range(2):
        own = [row for row, s in zip(rows_of(batch), batch.sources, strict=True) if s == source]
        assert own == expected[source]
    (batch,) = ss.mix([(sources[0], 4), (sources[1], 5)]).windows(ranges).batches(99, ["state"])
    assert sorted(rows_of(batch)) == model(range(9), ranges)
    assert (batch.sources == (batch.indices >= 4)).all()
    with_empty = ss.mix([(robot.windows(ranges), 1), (robot.take(0).windows(ranges), 0)])
    assert read(with_empty, ranges) == model(range(9), ranges)


def test_a_sidecar_says_what_a_step_is(tmp_path):
    def tensor(shape, dtype="float32", **more):
        return {"tensor": {"shape": {"dimensions": shape}, "dtype": dtype, **more}}

    steps = {
        "action": tensor([2, 3]),
        "done": tensor([], "bool"),
        "depth": tensor([2], "uint16", encoding="bytes"),
    }
    sequence = {"sequence": {"feature": {"featuresDict": {"features": steps}}, "length": -1}}
    (tmp_path / "features.json").write_text(
        json.dumps({"featuresDict": {"features": {"steps": sequence}}})
    )
    actions, depths = np.arange(24.0).reshape(4, 2, 3), np.arange(8, dtype="u2").reshape(4, 2)
    record = {
        "steps/action": actions.ravel(),
        "steps/done": [0, 0, 0, 1],
        "steps/depth": [d.tobytes() for d in depths],
    }
    ds = shardserve.open(write_shard(tmp_path / "d-train.tfrecord-00000-of-00001", [record]))
    (batch,) = ds.windows(dict.fromkeys(record, (0, 2)), edges="drop").batches(9, shuffle=False)
    at = np.arange(3)[:, None] + np.arange(2)
    assert batch["steps/action"].tolist() == actions[at].tolist()
    assert batch["steps/depth"].tolist() == depths[at].tolist()
    assert batch["steps/done"].dtype == bool


def test_images_share_a_crop_and_zeros_follow_normalising(folder):
    windows = shardserve.open(folder / "films.tfrecord").windows(
        {"image": (-1, 1), "action": (0, 3)}, edges="zeros"
    )
    features = {
        "image": ss.Image(8, fit="random_crop", flip=True, mean=-1),
        "clip": ss.Video(64, key="image"),
        "action": ss.Fixed(2, mean=[1, 2]),
        "plain": ss.Fixed(8, key="action"),
    }
    (batch,) = windows.batches(12, features, shuffle=False)
    images, valid = batch["image"], batch.valid["image"]
    assert images.shape == (12, 2, 8, 8, 3)
    assert (images[valid.all(1), 0] == images[valid.all(1), 1]).all()
    assert len({image.tobytes() for image in images[:, 1]}) > 9
    assert images[valid].all()
    assert not images[~valid].any()
    assert (batch["clip"][4, 1] == png(1, 64)[1]).all()
    assert batch["action"][2].tolist() == [[3, 3], [5, 5], [0, 0]]
    assert batch["plain"][2].tolist() == [[4, 5], [6, 7], [0, 0]]


def test_through_a_server(folder):
    ranges, features = (
        {"image": (-1, 1), "action": (0, 3)},
        {"image": ss.Image(8, flip=True), "action": None},
    )
    plan = {"view": {"dataset": "films", "ops": [{"op": "windows", "features": ranges}]}}
    with Server(folder / "films.tfrecord") as server, ss.Client(server.url) as client:
        windows = client.dataset("films").windows(ranges)
        views = (
            windows,
            shardserve.decode_locally(windows),
            shardserve.open(folder / "films.tfrecord").windows(ranges),
        )
        served, *others = (rows_of(next(view.batches(32, features))) for view in views)
        assert others == [served, served]
        accept = {"Accept": "application/vnd.apache.arrow.stream"}
        response = server.http.post(
            "/v1/batches", json={**plan, "features": ["action"]}, headers=accept
        )
        table = pa.ipc.open_stream(response.content).read_all().to_pydict()
        names = (":index", ":step", "action", "action:valid")
        assert list(zip(*map(table.get, names), strict=True)) == [(*r[:2], *r[4:]) for r in served]


def test_only_a_windows_own_steps_are_read_and_they_are_verified(tmp_path, monkeypatch):
    frames = [bytes([t + 1]) * 9000 for t in range(8)]
    path = write_shard(tmp_path / "data.tfrecord", [{"frame": frames, "task": b"lift"}])

    def open_windows():
        forget_indexes(monkeypatch)
        return shardserve.open(path, cache_dir=tmp_path / "cache").windows({"frame": (0, 1)})

    def frames_of(view):
        return next(view.batches(8, shuffle=False))["frame"][:, 0].tolist()

    assert frames_of(open_windows()) == frames
    stored = {file: file.read_bytes() for file in tmp_path.glob("cache/*/*/*-v3")}
    assert len(stored) == 2
    for damage in (lambda data: data[:-9], lambda data: data[:200] + b"\xff" + data[201:]):
        for file, data in stored.items():
            file.write_bytes(damage(data))
        assert frames_of(open_windows()) == frames
        assert all(file.read_bytes() != damage(data) for file, data in stored.items())

    with monkeypatch.context() as patch:
        patch.setattr(ColumnReader, "read_natively", None)
        patch.setattr(Reader, "record", None)
        windows = open_windows()
        assert frames_of(windows) == frames
    with path.open("r+b") as file:
        file.seek(-9000, 2)
        file.write(b"\0")
    assert frames_of(windows.take(7)) == frames[:7]
    with pytest.raises(ss.DataError, match=r"record 0.*changed"):
        frames_of(windows)


def written(folder, episodes):
    with shardserve.Writer(folder) as writer:
        for one in episodes:
            writer.write(one)
    return shardserve.open(folder)


@pytest.mark.parametrize("lengths", [(7, 40, 1, 0, 2), (6, 6)])
@pytest.mark.parametrize("first", ["f32", "f64", "pixels", "flag"])
def test_an_array_stored_as_one_value_is_cut_along_its_first_axis(
    tmp_path,
    small_pieces,  # noqa: F811
    lengths,
    first,
):
    rng = np.random.default_rng(0)
    episodes = [
        {
            "f32": rng.random((n, 3), "f4"),
            "f64": rng.random((n, 2)),
            "pixels": rng.integers(0, 3, (n, 2, 2, 3), "u1"),
            "flag": rng.integers(0, 2, n, "u1"),
        }
        for n in lengths
    ]
    ds = written(tmp_path / "d", episodes)
    windows = ds.windows(dict.fromkeys([first, *episodes[0]], (-1, 2)))
    assert len(windows) == sum(lengths)
    (batch,) = windows.batches(99)
    for name in episodes[0]:
        places = zip(batch.indices, batch.steps[:, None] + np.arange(-1, 2), strict=True)
        expected = np.stack([episodes[e][name].take(at, 0, mode="clip") for e, at in places])
        np.testing.assert_array_equal(batch[name], expected, strict=True)
    mixed = ss.mix([(windows.rename({"f64": "x"}), 1)])
    for shape in ((-1, 2), (-1,), (2,)):
        (own,) = mixed.batches(99, {"x": ss.Raw("float64", shape)}, shuffle=False)
        assert own["x"][:, 1].tolist() == [step for e in episodes for step in e["f64"].tolist()]
    steps = np.concatenate([one["f64"] for one in episodes])
    np.testing.assert_allclose(windows.statistics("f64").mean, steps.mean(0))


def test_only_a_windows_own_part_of_a_raw_array_is_read_and_it_is_verified(tmp_path):
    frames = np.arange(1, 9, dtype="u1").repeat(8192).reshape(8, -1)
    windows = written(tmp_path / "d", [{"frame": frames}]).windows({"frame": (0, 1)})
    (path,) = (tmp_path / "d").glob("*.tfrecord*")
    with path.open("r+b") as file:
        file.seek(-4000, 2)
        file.write(b"\0")
    assert (next(windows.take(7).batches(8, shuffle=False))["frame"][:, 0] == frames[:7]).all()
    with pytest.raises(ss.DataError, match=r"record 0.*changed"):
        next(windows.batches(8))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (None, "give it a Raw spec"),
        ({"spec": "Tensor"}, "serialized Tensor must be decoded whole.*Writer"),
        ({"compression": "zlib"}, "compressed value must be decoded whole.*Writer"),
        ({"shape": [2, -1]}, "a step's size open"),
        ({"shape": [-1, 2], "transpose": [1, 0]}, "not the first axis"),
        ({"shape": [-1, 3]}, "record 0.*8 bytes, which are not whole items of 3"),
    ],
)
def test_one_value_that_cannot_be_cut_is_refused(tmp_path, spec, message):
    path = write_shard(tmp_path / "d.tfrecord", [{"t": [0, 1], "x": bytes(8)}])
    if spec:
        specs = {"x": spec if "spec" in spec else {"spec": "Raw", "stored_dtype": "uint8", **spec}}
        sidecar = {"version": 1, "specs": specs, "class_names": {}}
        (tmp_path / "shardserve.json").write_text(json.dumps(sidecar))
    for names in ("x", "tx"):
        with pytest.raises(ss.ShardserveError, match=message):
            shardserve.open(path).windows(dict.fromkeys(names, (0, 1)))


def test_unusual_encodings_are_read_whole(dataset_of, small_pieces):  # noqa: F811
    unpacked = field(3, b"".join(b"\x08" + varint(t) for t in range(200)))
    twice = example({"x": [9] * 400}) + example({"x": list(range(200))})
    ds = dataset_of([field(1, entry("x", unpacked)), twice])
    (batch,) = ds.windows({"x": (0, 1)}).batches(999, shuffle=False)
    assert batch["x"].ravel().tolist() == list(range(200)) * 2


def test_a_state_names_its_windows(robot):
    state = robot.windows({"number": (0, 2)}).batches(4).state_dict()
    for other in (robot, robot.windows({"number": (0, 2)}, 2)):
        with pytest.raises(ss.MismatchError):
            other.batches(4).load_state_dict(state)


A = {"a": (0, 1)}


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda ds: ds.windows({}), "dict of features"),
        (lambda ds: ds.windows({"a": (1, 1)}), "is empty"),
        (lambda ds: ds.windows({"a": 3}), "must be .start, stop."),
        (lambda ds: ds.windows({"z": (0, 1)}), "no feature 'z'"),
        (lambda ds: ds.windows(A, stride=0), "stride"),
        (lambda ds: ds.windows(A, edges="wrap"), "edges"),
        (lambda ds: ds.windows({**A, "odd": (0, 1)}), "record 1.*'odd' has 3 values.* the 2 steps"),
        (lambda ds: ds.windows({**A, "wide": (0, 1)}), "record 1.*'wide' has 4 values.*1 a step"),
        (lambda ds: ds.windows({**A, "rare": (0, 1)}), "record 1.*'rare' has 0 values"),
        (lambda ds: ds.windows({"a": (0, 9)}, edges="drop").batches(1), "has no records"),
        (lambda ds: ds.windows(A).windows(A), "already windows"),
        (lambda ds: ds.windows(A).batches(1, pack=4), "rows are windows"),
        (lambda ds: ds.windows(A).batches(1, {"a": ss.Image(stored_shape=(1, 1))}), "each step"),
        (lambda ds: ss.mix([(ds.windows(A), 1), (ds, 1)]), "source 1 has records"),
        (
            lambda ds: ss.mix([(ds.windows({"a": (0, n)}), 1) for n in (1, 2)]).batches(1, ["a"]),
            r"\(0, 2\) in source 1",
        ),
        (
            lambda ds: next(
                ss.mix([(ds[[n]].windows({**A, "wide": (0, 1)}), 1) for n in (0, 1)]).batches(1)
            ),
            "2 a step in source 1",
        ),
    ],
)
def test_bad_input(dataset_of, misuse, message):
    first = {"a": [1, 2], "odd": [1, 2], "wide": [1, 2], "rare": [1, 2]}
    ds = dataset_of([first, {"a": [1, 2], "odd": [1, 2, 3], "wide": [1, 2, 3, 4]}])
    with pytest.raises(ss.ShardserveError, match=message):
        misuse(ds)


def test_windows_of_records_of_very_unequal_sizes_are_filtered(dataset_of):
    records = [{"t": list(range(30))}] * 40 + [{"t": [0], "blob": bytes(3 << 20)}]
    assert len(dataset_of(records).windows({"t": (0, 1)}).where("any(t < 3)")) == 121


@pytest.mark.slow
def test_the_adapters_carry_steps_and_valid(robot):
    from shardserve_client.tensorflow import to_tf_dataset
    from shardserve_client.torch import Loader

    ranges = {"number": (-1, 1), "action": (0, 2)}
    windows, extras = robot.windows(ranges), ["indices", "steps", "valid"]
    for adapter in (Loader, to_tf_dataset):
        (batch,) = adapter(windows, 99, list(ranges), extras=extras, shuffle=False)
        parts = [batch["indices"], batch["steps"]]
        parts += [part for name in ranges for part in (batch[name], batch["valid"][name])]
        assert list(zip(*(p.numpy().tolist() for p in parts), strict=True)) == model(
            range(9), ranges
        )
