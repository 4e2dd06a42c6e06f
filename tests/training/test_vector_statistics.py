"""`ds.statistics`, with NumPy as the oracle."""

import asyncio
import json
import pickle
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardserve
import shardserve_client as ss
from shardserve.pipeline import summary
from shardserve_client.core.statistics import Statistics
from shardserve_client.http.endpoint import Endpoint
from support import Server, example, field, varint, write_shard

RNG = np.random.default_rng(0)
EPISODES = [RNG.normal(0, [0.006, 0.4, 3], (n, 3)).astype("f4") for n in RNG.integers(0, 40, 90)]
CLOCKS = [RNG.normal(1e9, 0.01, (len(steps), 2)) for steps in EPISODES]
QS = [0, 0.01, 0.25, 0.5, 0.99, 1]

CONFIG = """
[[tokens]]
token = "all-of-the-datasets"
[[tokens]]
token = "only-the-lists-here"
datasets = ["lists"]
[datasets.robot]
path = "robot"
[datasets.lists]
path = "lists"
[datasets.lists.features]
steps = {spec = "Padded", shape = 3, length = 2, overflow = "cut", scale = 9}
tensor = {spec = "Tensor", shape = [-1, 2]}
shapeless = {spec = "Tensor", key = "tensor"}
raw = {spec = "Raw", stored_dtype = "float64", shape = ["n", 2], default = 5}
masked = {spec = "Raw", key = "raw", stored_dtype = "float64", shape = [3, 2], on_error = "mask"}
"""


def serialized(array):
    shape = b"".join(field(2, b"\x08" + varint(size)) for size in array.shape)
    return b"\x08\x02" + field(2, shape) + field(4, array.tobytes())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, robot, lists = tmp_path_factory.mktemp("statistics"), [], []
    for n, (steps, clock) in enumerate(zip(EPISODES, CLOCKS, strict=True)):
        values = [row.tobytes() for row in clock]
        robot.append({"id": n, "steps/action": steps.ravel(), "steps/clock": values})
        robot[-1]["steps/zipped"] = [zlib.compress(value) for value in values]
        context = {"tensor": serialized(clock), "n": len(clock), "text": b"a"}
        context |= {"raw": clock.tobytes()} if len(clock) else {}
        lists.append(example(context, {"steps": list(steps)}))
    write_shard(folder / "robot" / "robot.tfrecord", robot)
    write_shard(folder / "lists" / "lists.tfrecord", lists)

    def tensor(size, dtype, encoding):
        return {"tensor": {"shape": {"dimensions": [size]}, "dtype": dtype, "encoding": encoding}}

    step = {
        "action": tensor(3, "float32", "none"),
        "clock": tensor(2, "float64", "bytes"),
        "zipped": tensor(2, "float64", "zlib"),
    }
    steps = {"sequence": {"feature": {"featuresDict": {"features": step}}, "length": "-1"}}
    features = {"featuresDict": {"features": {"steps": steps, "id": {"tensor": {}}}}}
    (folder / "robot" / "features.json").write_text(json.dumps(features))
    (folder / "config.toml").write_text(CONFIG)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    # So little memory cuts a scan into other chunks than it has in this process.
    options = ["--threads", 3, "--batch-memory", "64KB"]
    with Server("--config", folder / "config.toml", *options) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with ss.Client(server.url, token="all-of-the-datasets") as client:
        yield client


@pytest.fixture(params=["remote", "local"])
def robot(request, folder):
    if request.param == "local":
        return shardserve.open(folder / "robot")
    return request.getfixturevalue("client").dataset("robot")


def assert_close(found, expected, tolerance, name):
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), name
    np.testing.assert_allclose(found, expected, tolerance, err_msg=name)


def check(found, parts, qs=(*QS, 0.123456789)):
    items = np.concatenate(parts).astype(float)
    items[~np.isfinite(items)] = np.nan
    origin = np.nanmedian(items, 0)  # NumPy's own sums lose digits to an offset.
    expected = {
        "count": np.isfinite(items).sum(0),
        "mean": origin + np.nanmean(items - origin, 0),
        "std": np.nanstd(items - origin, 0),
        "min": np.nanmin(items, 0),
        "max": np.nanmax(items, 0),
    }
    for name, value in expected.items():
        assert_close(getattr(found, name), value, 1e-11, name)
    assert_close(found.quantile(qs), np.nanquantile(items, qs, 0), 1e-9, "quantiles")
    assert found.quantile(0.5).shape == items.shape[1:]


def test_shapes_come_from_a_sidecar(robot):
    check(robot.statistics("steps/action"), EPISODES)
    check(robot.statistics("steps/clock"), CLOCKS)
    check(robot.statistics("steps/zipped"), CLOCKS)
    check(robot.statistics("id"), [np.arange(90)])
    check(robot.statistics("steps/action", ()), [steps.ravel() for steps in EPISODES])
    check(robot.statistics("steps/action", (3, 1)), [steps[..., None] for steps in EPISODES])


def test_feature_lists_and_configured_specs_give_the_stored_numbers(client, folder):
    lists = client.dataset("lists")
    check(lists.statistics("steps"), EPISODES)
    check(shardserve.open(folder / "lists").statistics("steps"), EPISODES)
    check(lists.statistics("tensor"), CLOCKS)
    check(lists.statistics("raw"), CLOCKS)
    check(lists.statistics("shapeless", 2), CLOCKS)
    check(lists.statistics("masked"), [clock[None] for clock in CLOCKS if len(clock) == 3])


def test_views(robot):
    mixed = ss.mix([(robot[:30], 1), (robot[30:], 5)])
    parts = robot.split({"a": 0.7, "b": 0.3})
    for view in (robot.where("id >= 70"), parts["b"], robot[[3, 3, 8]], mixed.take(40)):
        ids = np.concatenate([batch["id"] for batch in view.batches(64, ["id"], shuffle=False)])
        renamed = view.rename({"steps/action": "action"})
        check(renamed.statistics("action"), [EPISODES[n] for n in ids])
    nothing = robot.where("id < 0").statistics("steps/action")
    assert nothing.count.tolist() == [0, 0, 0]
    assert np.isnan([nothing.mean, nothing.std, nothing.min, nothing.quantile(1)]).all()


def test_a_mix_weighs_records_as_it_draws_them(robot):
    inner = ss.mix([(robot[10:30], 1), (robot[30:50], 2), (robot[50:], 0)])
    found = ss.mix([(robot[:10], 0.4), (inner, 0.6)], length=10**12).statistics("steps/action")
    assert found.count.tolist() == [sum(map(len, EPISODES[:50]))] * 3
    repeated = EPISODES[:10] * 4 + EPISODES[10:30] + EPISODES[30:50] * 2
    found.count[:] = sum(map(len, repeated))
    check(found, repeated, QS)


def test_a_stage_changes_nothing(robot):
    staged = ss.mix([(robot[:10], 1), (robot[10:], 0)], stages={5: [0, 1]})
    check(staged.statistics("steps/action"), EPISODES[:10])


def test_windows_count_each_step_once(robot):
    ranges = {"steps/action": (0, 4), "steps/clock": (-2, 1), "steps/zipped": (-1, 2)}
    windows = robot.windows(ranges, edges="zeros")
    check(windows.rename({"steps/action": "action"}).statistics("action"), EPISODES)
    check(windows.statistics("steps/clock"), CLOCKS)
    check(windows.statistics("steps/zipped"), CLOCKS)
    check(windows.statistics("id"), [np.repeat(np.arange(90), [*map(len, EPISODES)])])
    check(windows[5:99].statistics("steps/action"), [np.concatenate(EPISODES)[5:99]])
    inner = robot.windows(ranges, stride=2, edges="drop")
    check(inner.statistics("steps/action"), [steps[2:-3:2] for steps in EPISODES])
    with pytest.raises(ss.DataError, match=r"record 80\b.*whole items of shape"):
        robot[80:].windows(ranges).statistics("steps/action", 2)


def test_a_range_without_the_own_step_counts_its_nearest(robot, client):
    later, earlier = robot.windows({"steps/action": (2, 5)}), {"steps": (-3, 0)}
    check(later.statistics("steps/action"), [steps[2:] for steps in EPISODES])
    assert not later[-1:].statistics("steps/action").count.any()
    found = client.dataset("lists").windows(earlier).statistics("steps")
    check(found, [steps[:-1] for steps in EPISODES])


def test_windows_of_large_records_and_of_uneven_steps(dataset_of):
    long = np.random.default_rng(2).normal(size=(3000, 3)).astype("f4")
    windows = dataset_of([{"t": np.arange(3000), "x": long.ravel()}]).windows(
        {"t": (0, 1), "x": (-2, 3)}
    )
    check(windows.statistics("x", 3), [long])
    uneven = dataset_of([example({}, {"x": [[1], [2, 3, 4], [5, 6]]})]).windows({"x": (-1, 2)})
    check(ss.mix([(uneven, 1), (uneven[:], 1)])[:6].statistics("x", ()), [np.arange(1, 7)] * 2)


def test_a_mix_of_windows_is_weighed_by_steps(robot):
    few, many = (part.windows({"steps/action": (-1, 3)}) for part in (robot[:10], robot[10:]))
    mixed = ss.mix([(few, 3 * len(few)), (many, len(many))])
    found, repeated = mixed.statistics("steps/action"), EPISODES[:10] * 3 + EPISODES[10:]
    assert found.count.tolist() == [len(few) + len(many)] * 3
    found.count[:] = sum(map(len, repeated))
    check(found, repeated, QS)


def test_chunks_are_refused(robot):
    chunks = robot.chunks("steps/action", 6)
    for view in (chunks, ss.mix([(chunks, 1), (chunks.take(5), 1)])):
        with pytest.raises(ss.RequestError, match="ask the dataset that they were made from"):
            view.statistics("steps/action")


def test_what_is_not_a_finite_number_is_left_out(dataset_of):
    items = np.random.default_rng(1).normal(size=(50, 3)).astype("f4")
    items[::7, 0], items[3, 1], items[4, 1], items[:, 2] = np.nan, np.inf, -np.inf, 0.1
    found = dataset_of([{"y": 1}, {"x": []}, *({"x": item} for item in items)]).statistics("x", 3)
    check(pickle.loads(pickle.dumps(found)), [items])
    assert found.std[2] == 0 and found.mean[2] == items[0, 2]


@pytest.mark.parametrize("order", ["random", "sorted"])
def test_a_sketch_keeps_its_bound_however_the_items_come(monkeypatch, order):
    monkeypatch.setattr(summary, "_BLOCK_VALUES", 1 << 14)
    monkeypatch.setattr(summary, "_REPORTED_VALUES", 1 << 12)
    items = np.random.default_rng(2).normal([1e9, 0, 0, 0], [0.01, 1, 2, 3], (100_000, 4))
    items = np.sort(items, 0) if order == "sorted" else items
    reports = []
    for chunks in (1, 77):
        total = summary.Summary((4,))
        for chunk in np.array_split(items, chunks):
            total.add(chunk, 1e-5)
        reports.append(total.report().model_dump())
    assert reports[0] == reports[1]
    found, qs = Statistics._from_json(reports[0]), np.linspace(0, 1, 101)
    check(found, [items], [0, 1])
    ranks = (items[:, None] < found.quantile(qs)).mean(0)
    assert np.abs(ranks - qs[:, None]).max() <= 4 * np.log2(items.size / 2**13) / 2**12


def test_steps_of_quantiles_are_exact_when_the_values_are_too_many_to_send(monkeypatch, dataset_of):
    monkeypatch.setattr(summary, "_REPORTED_VALUES", 400)
    check(dataset_of([{"x": steps.ravel()} for steps in EPISODES]).statistics("x", 3), EPISODES, QS)


def test_every_way_of_asking_gives_the_same_bits(server, client, folder):
    async def ask():
        async with ss.AsyncClient(server.url, token="all-of-the-datasets") as other:
            return await (await other.dataset("robot")).skip(1).statistics("steps/clock")

    robot, replicas = client.dataset("robot"), [server.url, f"{server.url}/"]
    with ss.Client(replicas, token="all-of-the-datasets") as several:
        local = shardserve.open(folder / "robot")
        datasets = [robot, local, shardserve.decode_locally(robot), several.dataset("robot")]
        results = [asyncio.run(ask()), *(d.skip(1).statistics("steps/clock") for d in datasets)]
    assert len({np.array([s.mean, s.std, s.quantile(0.3)]).tobytes() for s in results}) == 1


def test_ranks_share_one_pass(folder, monkeypatch):
    passes, report = [], summary.Summary.report
    monkeypatch.setattr(summary.Summary, "report", lambda self: passes.append(1) or report(self))
    view = shardserve.open(folder / "robot").skip(2)
    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(view.statistics, ["steps/action"] * 4))) == 4
    assert passes == [1]


def test_the_route_keeps_to_a_tokens_scope(server, client):
    def post(name, feature, prefer="wait=60"):
        headers = {"Authorization": "Bearer only-the-lists-here", "Prefer": prefer}
        body = {"view": {"dataset": name}, "feature": feature}
        return server.http.post("/v1/statistics", json=body, headers=headers)

    client.dataset("robot").statistics("id")
    assert post("robot", "id").json()["code"] == "unknown_dataset"
    assert post("lists", "n", "wait=0").json().get("code") in ("computing", None)
    assert post("lists", "n").json()["max"] == [max(map(len, EPISODES))]


def test_bad_input(client):
    lists = client.dataset("lists")
    for arguments, message in [
        (["stps"], "steps"),
        (["text"], "need numbers"),
        (["shapeless"], "has no shape"),
        (["steps", -1], "Each size in shape"),
        (["steps", (200, 200)], "16,384 places"),
    ]:
        with pytest.raises(ss.RequestError, match=message):
            lists.statistics(*arguments)
    with pytest.raises(ss.DataError, match=r"lists.tfrecord, record \d+.*whole items of shape"):
        lists.statistics("steps", 7)
    for q in (99, -0.1, np.nan, "half", None):
        with pytest.raises(ss.RequestError, match="from 0 to 1"):
            lists.statistics("n").quantile(q)


def test_a_server_without_the_route_is_called_old(client, monkeypatch):
    robot, request = client.dataset("robot"), Endpoint.request
    monkeypatch.setattr(Endpoint, "request", lambda e, _, *a, **k: request(e, "v1/gone", *a, **k))
    with pytest.raises(ss.RequestError, match="too old"):
        robot.statistics("id")
