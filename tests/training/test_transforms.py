"""The user's own functions, run by a server's worker processes."""

import asyncio
import io
import json
import pickle
import subprocess
import sys
from pathlib import Path

import example_transforms
import numpy as np
import PIL.Image
import psutil
import pyarrow as pa
import pytest
from training_support import ROWS, plain, resumed

import shardserve
import shardserve_client as ss
from support import Server, run_here, wait_until, write_file

FILE = example_transforms.__file__
NOISE = ss.Apply("noise")


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    """Images of several sizes, of which the fourth is corrupt."""
    folder = tmp_path_factory.mktemp("transforms") / "media"
    with shardserve.Writer(folder, class_names={"label": ["a", "b"]}) as writer:
        for n in range(9):
            PIL.Image.new("RGB", (8 + n, 9), n).save(png := io.BytesIO(), "PNG")
            record = {"id": n, "label": n % 2, "image": b"?" if n == 3 else png.getvalue()}
            writer.write({**record, "text": "é" * n}, {"steps": [[n] * k for k in range(1, 2 + n)]})
    return folder


@pytest.fixture(scope="module")
def server(training_paths, media):
    with Server(*training_paths, media, "--transforms", FILE, "--threads", 2) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with ss.Client(server.url) as client:
        yield client


@pytest.fixture(scope="module")
def ds(client):
    return client.dataset("rows")


@pytest.fixture(scope="module")
def opened(training_paths):
    return shardserve.open(training_paths[0], transforms=FILE)


def noise_by_id(*streams):
    pairs = (zip(b["id"][b.mask], b["noise"][b.mask], strict=True) for s in streams for b in s)
    return {number: noise for some in pairs for number, noise in some}


def whole(value):
    """All of a batch, with its types."""
    if isinstance(value, ss.Batch):
        return whole(dict(value)), whole({**vars(value), "state": None})
    if isinstance(value, dict):
        return {name: whole(part) for name, part in value.items()}
    if isinstance(value, ss.Ragged):
        return whole(value.values), value.offsets.tolist()
    if not isinstance(value, np.ndarray):
        return value
    items = list(map(whole, value.flat)) if value.dtype == object else value.tolist()
    return value.dtype, value.shape, items


def test_results_depend_on_neither_the_batch_nor_the_world_nor_the_source(ds, opened):
    def read(dataset, size, **options):
        return dataset.batches(size, ["id"], apply=NOISE, **options)

    expected = noise_by_id(read(ds, 300))
    assert len(set(expected.values())) == ROWS
    ranks = [read(ds, 70, rank=rank, world_size=3, last="pad") for rank in range(3)]
    assert noise_by_id(*ranks) == expected
    assert noise_by_id(read(ds, 100, bucket_by="tokens")) == expected
    assert noise_by_id(read(shardserve.decode_locally(ds), 500)) == expected
    assert noise_by_id(read(opened, 500)) == expected
    first = next(read(ds, 123))
    rest = [resumed(read(ds, 99, rank=rank, world_size=2), first.state) for rank in range(2)]
    assert noise_by_id([first], *rest) == expected
    for other in ({"seed": 1}, {"epoch": 1}):
        assert not {*next(read(ds, 50, **other))["noise"]} & {*expected.values()}


def test_each_place_in_the_list_has_its_own_generator(ds):
    apply = [ss.Apply("noise", scale=np.int64(-1)), ss.Apply("noise", into="second")]
    batch, alone = (next(ds.batches(9, ["id"], apply=one)) for one in (apply, NOISE))
    assert batch["noise"].tolist() == (-alone["noise"]).tolist()
    assert not {*batch["second"]} & {*alone["noise"]}


@pytest.mark.parametrize("name", ["same", "same_batch"])
def test_an_identity_gives_the_batches_of_the_specs(client, ds, name):
    some, media = ds[:40], client.dataset("media")
    images = {"any": ss.Image(key="image", on_error="mask"), "text": None, "steps": None}
    tokens = {"tokens": ss.Padded(fill=-1), "id": None}
    for dataset, options in [
        (some, {"last": "pad"}),
        (some, {"features": {**tokens, "note": ss.Padded(fill="-"), "user": ss.Text()}}),
        (some, {"features": ["id", "tokens"], "pack": 64}),
        (some.chunks("tokens", 50, separator=0), {"features": ["tokens"]}),
        (some[:3].windows({"tokens": (-1, 2)}), {"features": ["id", "tokens"]}),
        (ss.mix([(some, 1), (client.dataset("other"), 1)], length=30), {}),
        (media[4:], {"features": images}),
        (media, {"features": {"image": ss.Image(4, on_error="mask")}}),
    ]:
        applied = dataset.batches(7, apply=ss.Apply(name), **options)
        assert list(map(whole, applied)) == list(map(whole, dataset.batches(7, **options)))


def test_rows_of_windows_and_chunks_have_generators_of_their_own(ds):
    for view in (ds[:5].chunks("tokens", 7), ds[:5].windows({"tokens": (0, 2)})):
        small, large = (
            [n for batch in view.batches(size, ["tokens"], apply=NOISE) for n in batch["noise"]]
            for size in (3, 50)
        )
        assert small == large and len(set(small)) == len(view)


def test_a_row_comes_without_the_padding_of_its_batch(ds):
    stored = next(ds.batches(20, ["tokens"]))["tokens"]
    for spec in (ss.Padded(), ss.VarLen()):
        batch = next(ds.batches(20, {"tokens": spec}, apply=ss.Apply("measure", key="tokens")))
        assert batch["length"].tolist() == stored.lengths.tolist()
        assert batch["tokens"].shape == (20, 3) and not batch.lengths


def test_a_declared_output_is_ragged_in_every_batch(ds):
    for n, batch in enumerate(ds[:6].batches(1, shuffle=False, apply=ss.Apply("spell"))):
        assert batch["letters"].dtype == np.int64
        assert batch["letters"].tolist() == [list(b"user"[: n % 4])]
        assert batch["text"].tolist() == [f"user {n}"]


def test_a_batched_function_gets_the_whole_batch(ds):
    stream = ds[:10].batches(8, ["x"], last="pad", apply=ss.Apply("mixup"))
    for batch, given in zip(stream, ds[:10].batches(8, ["x"], last="pad"), strict=True):
        share = batch["share"][0]
        assert np.array_equal(batch["x"], share * given["x"] + (1 - share) * given["x"][::-1])
        assert batch["real"].tolist() == given.mask.tolist()


def test_a_state_holds_names_options_and_versions(ds):
    state = next(ds.batches(5, ["id"], apply=NOISE)).state
    for apply in (None, ss.Apply("same"), ss.Apply("noise", scale=2), [NOISE, NOISE]):
        with pytest.raises(ss.MismatchError, match="its apply is"):
            resumed(ds.batches(5, ["id"], apply=apply), state)
    with pytest.raises(ss.MismatchError, match=r"other data.*apply_versions"):
        resumed(ds.batches(5, ["id"], apply=NOISE), {**state, "apply_versions": "2"})
    resumed(ds.batches(5, ["id"], apply=ss.Apply("noise", on_error="mask")), state)


def test_the_async_client_resumes_and_checks_versions(server, ds):
    first, second, *_ = ds[:30].batches(9, ["id"], apply=NOISE)

    async def after(state):
        async with ss.AsyncClient(server.url) as client:
            stream = (await client.dataset("rows"))[:30].batches(9, ["id"], apply=NOISE)
            async with resumed(stream, state or stream.state_dict()):
                return plain(await anext(stream))

    assert asyncio.run(after(None)) == plain(first)
    assert asyncio.run(after(first.state)) == plain(second)
    with pytest.raises(ss.MismatchError, match="apply_versions"):
        asyncio.run(after({**first.state, "apply_versions": "2"}))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("nois", {}, r"Did you mean 'noise'\? There are: 'noise', 'same'"),
        ("os.system", {}, "There is no transform"),
        ("noise", {"scal": 1}, "Did you mean 'scale'"),
        ("noise", {"rng": 1}, "no noise option 'rng'"),
        ("measure", {}, "needs the option 'key'"),
    ],
)
def test_a_wrong_name_or_option_is_refused(server, ds, name, options, message):
    with pytest.raises(ss.RequestError, match=message):
        ds.batches(4, apply=ss.Apply(name, **options))
    plan = {"view": {"dataset": "rows"}, "apply": [{"name": name, "options": options}]}
    response = server.http.post("/v1/batches", json=plan)
    assert response.status_code == 400
    with pytest.raises(ss.RequestError, match=message):
        raise ss.RequestError(response.json()["detail"])


def test_what_is_no_name_or_no_json_is_refused(ds, remote):
    for make, message in [
        (lambda: ss.Apply(len), "name of a transform"),
        (lambda: ss.Apply("noise", scale=len), "scale must be JSON"),
        (lambda: ds.batches(4, apply="noise"), "apply takes Apply"),
        (lambda: remote[0].batches(4, apply=NOISE), "Load some with --transforms"),
        (lambda: shardserve.open("data", transforms=len), "a file or a module"),
        (lambda: shardserve.transform(version=1)(lambda row: row), "a row and an rng"),
    ]:
        with pytest.raises(ss.RequestError, match=message):
            make()


def misbehaving(ds, how, **options):
    apply = ss.Apply("misbehave", how=how, **options)
    return ds[:32].batches(8, ["id"], shuffle=False, apply=apply)


@pytest.mark.parametrize(
    ("how", "problem"),
    [
        ("raise", "raised KeyError: 'raise'"),
        ("keys", r"returned the keys \['id'\]"),
        ("type", "returned 'y' as float64, but as float32"),
        ("shape", r"returned 'y' with shape \(3,\), but with \(2,\).*varying="),
        ("object", "returned 'y' as dict"),
        ("none", "returned None"),
        ("crash", "crashed: its process was ended by signal 9"),
    ],
)
def test_a_failure_names_its_function_and_record(server, ds, how, problem):
    stream = misbehaving(ds, how, on_error="error" if how == "raise" else "mask")
    assert [next(stream)["id"][0] for _ in range(2)] == [0, 8]
    place = r"rows.tfrecord, record 20, byte offset \d+"
    with pytest.raises(ss.DataError, match=f"{place}: the transform 'misbehave' {problem}"):
        next(stream)
    assert how != "raise" or 'example_transforms.py", line' in server.log
    assert len(next(ds.batches(4, apply=NOISE))["noise"]) == 4


def test_a_type_cannot_change_between_requests(ds):
    apply = ss.Apply("misbehave", how="type")
    stream = ds.batches(1, ["id"], shuffle=False, apply=apply)
    with pytest.raises(ss.DataError, match="as float64"):
        next(resumed(stream, {**stream.state_dict(), "position": 20}))


def test_a_row_that_raises_can_be_masked(ds):
    stream = misbehaving(ds, "raise", at=0, on_error="mask")
    batch = next(stream)
    assert batch.mask.tolist() == [False] + [True] * 7 and stream.error_count == 1
    assert batch["y"][:2].tolist() == [[0, 0], [1, 1]] and "record 0" in batch.errors[0]
    never = ds[:9].batches(4, ["id"], apply=ss.Apply("measure", key="?", on_error="mask"))
    with pytest.raises(ss.DataError, match="raised KeyError"):
        next(never)


def test_a_masked_row_has_no_valid_steps_and_no_segments(tmp_path):
    (file := tmp_path / "fails.py").write_text(
        "import shardserve\n"
        "@shardserve.transform\n"
        "def fails(row, rng):\n"
        "    assert row['t'][0] != 2\n"
        "    return row\n"
    )
    with shardserve.Writer(tmp_path / "d") as writer:
        writer.write({"t": list(range(6))})
    ds = shardserve.open(tmp_path / "d", transforms=file)
    options = {"shuffle": False, "apply": ss.Apply("fails", on_error="mask")}
    batch = next(ds.windows({"t": (0, 2)}, 2).batches(3, **options))
    assert batch.valid["t"].tolist() == [[True, True], [False, False], [True, True]]
    batch = next(ds.chunks("t", 2).batches(3, **options))
    assert batch.segment_ids["t"].tolist() == [[1, 1], [0, 0], [1, 1]]
    assert batch.state["version"] == 2


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def hung(ds, mark):
    """A stream whose function hangs, and the process in which it does."""
    next(stream := misbehaving(ds, "hang", mark=str(mark)))
    return stream, int(wait_until(lambda: mark.exists() and mark.read_text()))


@pytest.mark.slow
def test_a_hang_costs_only_its_request(ds, tmp_path):
    streams, pids = zip(*(hung(ds, tmp_path / str(n)) for n in range(3)), strict=True)
    assert len(noise_by_id(ds.batches(500, ["id"], apply=NOISE))) == ROWS
    for stream in streams:
        stream.close()
    wait_until(lambda: all(map(has_ended, pids)), 20)
    apply = ss.Apply("impatient", mark=str(tmp_path / "mark"))
    with pytest.raises(ss.DataError, match=r"record 20.*timeout of 0.1 seconds"):
        list(ds.batches(8, ["id"], shuffle=False, apply=apply))


@pytest.mark.slow
def test_workers_die_with_a_killed_server(training_paths, tmp_path):
    with Server(*training_paths, "--transforms", FILE) as server:
        stream, _ = hung(ss.Client(server.url).dataset("rows"), tmp_path / "mark")
        pids = [child.pid for child in psutil.Process(server.process.pid).children()]
        server.process.kill()
        stream.close()
        assert pids and wait_until(lambda: all(map(has_ended, pids)), 20)


@pytest.mark.slow
def test_a_replica_with_another_version_is_not_read(server, ds, training_paths):
    flags = "--transforms", FILE, "--workers", 2
    with Server(*training_paths, *flags, env={"NOISE_VERSION": "new"}) as other:
        newer = ss.Client(other.url).dataset("rows")
        state = next(newer.batches(5, ["id"], apply=NOISE)).state
        with pytest.raises(ss.MismatchError, match="other data"):
            resumed(ds.batches(5, ["id"], apply=NOISE), state)
        plan = {"view": {"dataset": "rows"}, "apply": [{"name": "noise", "version": 1}]}
        assert other.http.post("/v1/batches", json=plan).status_code == 409
        both = ss.Client([server.url, other.url]).dataset("rows")
        assert len(noise_by_id(both.batches(20, ["id"], apply=NOISE))) == ROWS


def test_the_listing_and_the_preview(server, ds):
    listed = server.http.get("/v1/transforms").json()["transforms"]
    assert listed[0] == {
        "name": "noise",
        "version": 1,
        "doc": "Adds a random number.",
        "batched": False,
        "options": {"scale": 1.0, "into": "noise"},
        "required": [],
        "takes_any_option": False,
    }
    asked = {"features": ["id"], "batch_size": 3, "step": 1, "apply": [{"name": "noise"}]}
    rows = server.http.post("/v1/datasets/rows/preview", json=asked).json()["outputs"]["noise"]
    expected = next(ds.batches(6, ["id"], apply=NOISE))["noise"][3:]
    assert [row["values"][0] for row in rows["rows"]] == expected.tolist()


def test_arrow_and_json_lines(server):
    plan = {"view": {"dataset": "rows"}, "shuffle": False, "batch_size": 1, "steps": 3}
    plan["apply"] = [{"name": "spell"}]
    arrow, lines = (
        server.http.post("/v1/batches", json=plan, headers={"Accept": f"application/{kind}"})
        for kind in ("vnd.apache.arrow.stream", "x-ndjson")
    )
    expected = [
        {"id": n, "label": n, "text": f"user {n}", "letters": list(b"user"[:n]), ":index": n}
        for n in range(3)
    ]
    assert pa.ipc.open_stream(arrow.content).read_all().to_pylist() == expected
    assert list(map(json.loads, lines.text.splitlines())) == expected


def test_export_writes_the_results(training_paths, opened, tmp_path):
    apply = "--apply", "spell", "--apply", 'noise={"scale": 2}', "--transforms", FILE
    flags = "--where", "label > 0", "--split", "a=0.5,b=0.5", "--out", tmp_path / "out"
    run_here("export", training_paths[0], *apply, *flags, check=True)
    applies = [ss.Apply("spell"), ss.Apply("noise", scale=2)]
    expected = next(opened.batches(ROWS, shuffle=False, apply=applies))
    parts = [next(shardserve.open(tmp_path / "out", name).batches(ROWS)) for name in "ab"]
    assert sorted(n for part in parts for n in part["id"]) == [n for n in range(ROWS) if n % 5]
    for part in parts:
        assert whole(dict(part)) == whole({n: v[part["id"]] for n, v in expected.items()})


@pytest.mark.slow
def test_export_stops_at_a_failure_or_skips_it(media, tmp_path):
    def export(**options):
        apply = f"misbehave={json.dumps({'how': 'raise', 'at': 5, **options})}"
        flags = "--transforms", FILE, "--shards", 2, "--out", tmp_path / "out"
        return run_here("export", media, "--apply", "same", "--apply", apply, *flags)

    assert "record 5" in export().stderr and not (tmp_path / "out").exists()
    assert "Wrote 8 records" in (said := export(on_error="mask").stderr) and "skipped 1" in said
    flags = "--apply", "noise", "--transforms", FILE, "--features", "label,text"
    run_here("export", media, *flags, "--out", tmp_path / "labelled", check=True)
    assert shardserve.open(tmp_path / "labelled").class_names == {"label": ["a", "b"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "no such Python file"),
        ("1 / 0", "ZeroDivisionError"),
        ("def f(row, rng): ...", "no function that is marked"),
        ("import shardserve; shardserve.open('.', transforms=__file__)", "__main__"),
    ],
)
def test_a_file_that_does_not_load(training_paths, tmp_path, source, message):
    if source:
        write_file(tmp_path / "mine.py", source.encode())
    with pytest.raises(ss.RequestError, match=f"mine.py: .*{message}"):
        shardserve.open(training_paths[0], transforms=tmp_path / "mine.py")


@pytest.mark.slow
def test_editing_a_file_changes_nothing_that_has_loaded_it(training_paths, tmp_path):
    file = write_file(tmp_path / "tokenize.py", Path(FILE).read_bytes())
    dataset = shardserve.open(training_paths[0], transforms=file)
    expected = plain(next(dataset.batches(5, apply=NOISE)))
    file.write_text("1 / 0")
    assert plain(next(pickle.loads(pickle.dumps(dataset)).batches(5, apply=NOISE))) == expected


SCRIPT = """
import sys, torch, shardserve, shardserve_client as ss
from shardserve_client.torch import TorchDataset
ds = shardserve.open(sys.argv[1], transforms="example_transforms")
options = dict(batch_size=200, features=["id"], apply=ss.Apply("noise"))
expected = [batch["noise"].tolist() for batch in ds.batches(**options)]
loader = torch.utils.data.DataLoader(TorchDataset(ds, **options), None, num_workers=2)
assert [batch["noise"].tolist() for batch in loader] == expected
assert [batch["noise"].tolist() for batch in ds.batches(**options)] == expected
print("done")
"""


@pytest.mark.slow
def test_a_script_with_no_main_guard_and_with_dataloader_workers(training_paths, tmp_path):
    command = [
        sys.executable,
        write_file(tmp_path / "train.py", SCRIPT.encode()),
        training_paths[0],
    ]
    result = subprocess.run(command, cwd=Path(FILE).parent, capture_output=True, text=True)
    assert result.stdout == "done\n", result.stderr


@pytest.mark.slow
def test_tensorflow_and_keras_take_the_outputs(ds):
    from shardserve_client.keras import KerasDataset
    from shardserve_client.tensorflow import to_tf_dataset

    features = {"id": None, "tokens": ss.Padded()}
    expected = list(ds[:20].batches(4, features, apply=NOISE))
    tensors = to_tf_dataset(ds[:20], 4, features, apply=NOISE)
    for batch, element in zip(expected, tensors, strict=True):
        assert all(np.array_equal(element[name], batch[name]) for name in batch)
    keras = KerasDataset(ds[:20], 4, x="noise", y="label", apply=NOISE)
    for number, batch in enumerate(expected):
        assert np.allclose(keras[number][0], batch["noise"])
