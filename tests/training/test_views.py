import asyncio
import io
import pickle
import sys
from collections import Counter

import numpy as np
import PIL.Image
import pytest
from training_support import ROWS, all_ids, plain, row

import shardserve_client as ss
from shardserve_client.core.reshaping import rename_features
from support import Server, example, ids, numbered, write_shard

EVERY = list(range(ROWS))
PARTS = {"train": 0.6, "val": 0.2, "test": 0.2}


def test_views_compose_as_lists_do(rows):
    view = rows.skip(10).where("label != 2").take(500)[::-3][[5, -1, 5, 0]]
    expected = [i for i in EVERY[10:] if i % 5 != 2][:500][::-3]
    assert all_ids(view) == [expected[n] for n in (5, -1, 5, 0)]
    assert view[-1]["id"] == expected[0]
    assert next(view.batches(4, shuffle=False)).indices.tolist() == all_ids(view)
    assert all_ids(pickle.loads(pickle.dumps(view))) == all_ids(view)
    assert all_ids(rows[np.array([7])]) == [7] == [rows[np.int64(7)]["id"]]
    assert [len(rows.take(10**9)), len(rows.skip(10**9)), len(rows[[]])] == [ROWS, 0, 0]


def test_ranks_of_a_filter_get_equal_steps(rows):
    view = rows.where("id < 50")
    ranks = [list(view.batches(4, ["id"], rank=r, world_size=3)) for r in range(3)]
    assert [len(batches) for batches in ranks] == [5, 5, 5]
    assert sorted(i for bs in ranks for b in bs for i in b["id"][b.mask]) == EVERY[:50]


def test_sample_is_exact_and_spares_the_others(rows):
    kept = all_ids(rows.sample(0.1, among="label == 0"))
    assert Counter(i % 5 for i in kept) == {0: 20, 1: 201, 2: 201, 3: 200, 4: 200}
    assert kept == sorted(kept) != all_ids(rows.sample(0.1, among="label == 0", seed=1))
    assert set(all_ids(rows.sample(0.1))) < set(all_ids(rows.sample(0.3)))
    assert [len(rows.sample(0)), len(rows.sample(0.25)), len(rows.sample(1))] == [0, 251, ROWS]


def test_splits_cover_the_data_once(rows):
    parts = [all_ids(part) for part in rows.split(PARTS).values()]
    assert [len(part) for part in parts] == [602, 200, 201]
    assert sorted(i for part in parts for i in part) == EVERY
    assert parts[0] != all_ids(rows, shuffle=True)[:602]


@pytest.mark.parametrize("by", ["user", "id", "x", "tokens", "note"])
def test_groups_stay_whole_and_stay_put_when_data_is_added(local, dataset_of, by):
    grown = dataset_of([row(i) for i in range(1500)]).split(PARTS, by=by)
    homes = {}
    for name, part in local[0].split(PARTS, by=by).items():
        found = all_ids(part) if len(part) else []
        assert found == [i for i in (all_ids(grown[name]) if len(grown[name]) else []) if i < ROWS]
        for i in found:
            assert homes.setdefault(repr(row(i).get(by) or None), name) == name
    assert sum(map(len, grown.values())) == 1500
    assert by == "note" or 0.5 < len(grown["train"]) / 1500 < 0.7


def test_choices_never_drift(local):
    """A held-out set must be the same after an upgrade, so these numbers may never change."""
    rows, other = local
    found = [
        all_ids(rows.sample(0.005)),
        all_ids(rows.split(PARTS)["val"])[:5],
        all_ids(rows.split(PARTS, by="user")["val"])[:5],
        all_ids(rows.split(PARTS, by="id")["val"])[:5],
        all_ids(ss.mix([(rows, 1), (other, 1)]), shuffle=True)[:5],
        all_ids(rows, shuffle="blocks", block_size=4)[:5],
        all_ids(rows, 8, shuffle=True, bucket_by="tokens")[:5],
        all_ids(rows, shuffle=True, features=["id", "tokens"], pack=64)[:5],
    ]
    assert found == [
        [16, 43, 280, 491, 898],
        [67, 61, 498, 431, 163],
        [6, 11, 13, 14, 16],
        [0, 16, 18, 20, 23],
        [393, 10018, 10051, 10025, 10047],
        [650, 322, 305, 139, 137],
        [715, 404, 920, 530, 164],
        [377, 682, 755, 193, 885],
    ]


def test_rename_reaches_specs_filters_and_records(rows):
    view = rows.rename({"id": "label", "label": "id", "tokens": "ids", "note": None})
    assert set(view.schema) == set(view[3]) == {"id", "label", "ids", "user", "x"}
    batch = next(view.where("label == 7").batches(1, {"t": ss.Padded(key="ids"), "id": None}))
    assert (batch["t"].tolist(), batch["id"].tolist()) == ([row(7)["tokens"]], [2])
    with pytest.raises(ss.RequestError, match="no feature 'tokens'"):
        view.where("len(tokens) > 1")


def test_rename_reaches_the_sizes_of_a_configured_spec(tmp_path):
    shard = write_shard(tmp_path / "a.tfrecord", [{"pixels": b"abcdef", "height": 2}])
    spec = 'spec = "Raw"\nkey = "pixels"\nstored_dtype = "uint8"\nshape = ["height", -1]'
    config = tmp_path / "config.toml"
    config.write_text(f'[datasets.a]\npath = "{shard}"\n[datasets.a.features.image]\n{spec}')
    with Server("--config", config) as server, ss.Client(server.url) as client:
        view = client.dataset("a").rename({"pixels": "data", "height": "h"})
        assert view[0]["image"].tolist() == [[97, 98, 99], [100, 101, 102]]
        assert view.rename({"image": "x"})[0]["x"].shape == (2, 3)


def test_rename_keeps_boxes_with_their_corners_and_their_image(dataset_of):
    corners = ["xmin", "ymin", "xmax", "ymax"]
    schema = dataset_of([{"png": b"", **{f"box/{corner}": 0.5 for corner in corners}}]).schema
    preset = {"box": ss.Boxes("png"), "png": ss.Image()}
    names = {"png": "photo", **{f"box/{corner}": f"b/{corner}" for corner in corners}}
    expected = {"photo": ss.Image(), "box": ss.Boxes("photo", key="b")}
    assert rename_features(schema, preset, names)[1] == expected
    assert rename_features(schema, preset, {"png": None})[1] == {}
    with pytest.raises(ss.RequestError, match="'box' could not find"):
        rename_features(schema, preset, {"box/xmin": "left"})


def test_a_mix_keeps_its_weights_on_every_rank(both):
    mixed = ss.mix([(both[0], 1), (both[1], 1)], length=1200)
    for rank in range(2):  # Taking turns would give each of these ranks a single source.
        stream = mixed.batches(1, ["id"], shuffle=False, rank=rank, world_size=2)
        assert 0.44 < np.mean([batch.sources[0] for batch in stream]) < 0.56
    skewed = ss.mix([(both[0], 0.9), (both[1], 0.1), (both[0].take(0), 0)], length=5000)
    assert np.bincount(next(skewed.batches(5000, ["id"])).sources).tolist() == [4500, 500]


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_a_mix_goes_on_through_each_source(both, shuffle):
    mixed = ss.mix([(both[0], 3), (both[1], 1)], length=50).where("id >= 0")
    drawn = all_ids(mixed, shuffle=shuffle, epochs=27)
    large, small = [i for i in drawn if i < ROWS], [i - 10_000 for i in drawn if i >= ROWS]
    assert sorted(large[:ROWS]) == EVERY
    assert sorted(small[:61]) == sorted(small[61:122]) == EVERY[:61]
    assert (small[:61] != small[61:122]) == bool(shuffle)
    assert all_ids(mixed, shuffle=shuffle, epoch=26) == drawn[-50:]


def test_mixed_rows_are_whole_records(both):
    inner = ss.mix([(both[1], 1), (both[0].where("label == 1"), 1)])
    mixed = ss.mix([(both[0], 1), (inner, 1)], length=301).rename({"user": "who"})
    for batch in mixed.batches(64, last="pad"):
        assert (batch.sources[~batch.mask] == -1).all()
        for at in np.flatnonzero(batch.mask):
            stored = row(int(batch["id"][at]))
            assert batch.indices[at] == stored["id"] % 10_000
            assert batch.sources[at] in ((1,) if stored["id"] > ROWS else (0, stored["label"] == 1))
            assert batch["who"][at] == stored["user"]
            assert batch["tokens"][at].tolist() == stored["tokens"]
            assert batch["note"][at].tolist() == stored.get("note", [])
            assert np.allclose(batch["x"][at], stored["x"])


def test_a_mix_of_feature_lists_and_defaults(dataset_of, parser):
    def make(i):
        steps = [[bytes([i]) * n] * n for n in range(i % 4)]
        return example(
            {"id": i, "big": b"x" * 200 * i, **({"n": -i} if i % 2 else {})}, {"s": steps}
        )

    halves = [dataset_of(map(make, range(at, at + 9))) for at in (0, 9)]
    whole = dataset_of(map(make, range(18)))
    features = {"id": None, "s": None, "big": None, "n": ss.Fixed(default=7), "raw": ss.Record()}
    batch = next(ss.mix([(half, 1) for half in halves]).batches(18, features))
    expected = next(whole[batch["id"]].batches(18, features, shuffle=False))
    assert plain(batch)[0] == plain(expected)[0]
    assert batch.present["n"].tolist() == expected.present["n"].tolist()


def test_images_are_decoded_after_renaming_and_mixing(dataset_of):
    def png(shade):
        PIL.Image.new("RGB", (3 + shade, 4), (shade,) * 3).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    one = dataset_of([{"id": i, "png": png(i)} for i in range(5)]).rename({"png": "image"})
    other = dataset_of([{"id": i, "image": png(i)} for i in range(5, 10)])
    (batch,) = ss.mix([(one, 1), (other, 1)]).batches(10, {"id": None, "image": ss.Image((2, 2))})
    assert batch["image"][:, 0, 0, 0].tolist() == batch["id"].tolist()
    assert sorted(batch["id"]) == list(range(10))


def test_views_of_a_mix(both):
    mixed = ss.mix([(both[0], 4), (both[1], 1)], length=2000)
    first = all_ids(mixed)
    assert all_ids(mixed.skip(1000).take(50), epochs=2) == first[1000:1050] * 2
    assert all_ids(mixed.take(50).where("label == 1")) == [i for i in first[:50] if i % 5 == 1]
    assert mixed[1500]["id"] == first[1500]
    parts = mixed.split({"train": 0.75, "val": 0.25})
    assert (len(parts["train"]), len(parts["val"])) == (1500, 500)
    assert not set(all_ids(parts["train"], epochs=2)) & set(all_ids(parts["val"], epochs=2))
    assert len(all_ids(ss.mix([(both[0], 1)], length=10**15).skip(10**14).take(3))) == 3


def test_an_error_in_a_mix_names_the_right_file(both):
    mixed = ss.mix([(both[0].where("len(tokens) == 1"), 1), (both[1], 1)])
    with pytest.raises(ss.DataError, match=r"other\.tfrecord, record \d+"):
        list(mixed.batches(50, {"tokens": ss.Padded(1)}))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda a, b: a.where("lable == 1"), "column 1: .*Did you mean 'label'"),
        (lambda a, b: a.where(lambda record: True), "must be a string"),
        (lambda a, b: a.where("id < 0").batches(1), "no records: where"),
        (lambda a, b: a.sample(1.5), "from 0 to 1"),
        (lambda a, b: a.split({"a": 0.5}), "add up to 0.5"),
        (lambda a, b: a.split(PARTS, by="usr"), "Did you mean 'user'"),
        (lambda a, b: a.split({"a": 0.8, "b": 0.4}), "add up to 1.2"),
        (lambda a, b: ss.mix([(a, 1)], length=10**15).skip(1).sample(0.5), "before slicing"),
        (lambda a, b: a.take(-1), "at least 0"),
        (lambda a, b: a[::0], "cannot be zero"),
        (lambda a, b: a[[True, False]], "list of whole numbers"),
        (lambda a, b: a["id"], "list of whole numbers"),
        (lambda a, b: a.rename({"id": "label"}), "2 features would be called 'label'"),
        (lambda a, b: ss.mix([(a, -1), (b, 2)]), "at least 0, not -1"),
        (lambda a, b: ss.mix([(a, float("nan"))]), "not nan"),
        (lambda a, b: ss.mix([(a, 0), (b, 0)]), "above zero"),
        (lambda a, b: ss.mix([a, b]), "pairs"),
        (lambda a, b: ss.mix([(a, 1), (b.take(0), 1)]), "Source 1 .* no records"),
        (
            lambda a, b: ss.mix([(a, 1), (b.rename({"x": "y"}), 1)]).batches(1, ["y"]),
            "only source 1 has 'y'",
        ),
        (
            lambda a, b: ss.mix([(a, 1), (b.rename({"id": "user", "user": "id"}), 1)])[0],
            "type of 'id' is int64 in source 0, but bytes in source 1",
        ),
        (lambda a, b: a.take(9).batches(1, rank=2, world_size=2), "rank must be .* 0 to 1"),
    ],
)
def test_bad_input_is_refused_before_the_first_batch(both, attempt, message):
    with pytest.raises(ss.RequestError, match=message):
        attempt(*both)


def test_an_index_beyond_the_end(rows):
    with pytest.raises(IndexError, match=f"no record {ROWS}"):
        rows[[0, ROWS]]


def test_sources_must_be_served_together(remote, local):
    for one, other in [(remote[0], local[1]), (local[0], remote[1])]:
        with pytest.raises(ss.RequestError, match="same servers"):
            ss.mix([(one, 1), (other, 1)])


def test_the_async_client_gives_the_same(training_server, local):
    def view(rows, other):
        part = rows.where("label > 0").sample(0.5).split(PARTS)["train"].skip(1).take(90)[::2]
        return ss.mix([(part, 2), (other[[1, 2, 3]], 1)]).rename({"x": "y"})

    async def read():
        async with ss.AsyncClient(training_server.url) as client:
            rows, other = await client.dataset("rows"), await client.dataset("other")
            with pytest.raises(ss.RequestError, match="column 4"):
                await rows.where("id = 1")
            assert len(await rows[:7]) == 7
            assert (await rows[5:][0])["id"] == 5
            stream = view(rows, other).batches(4, pack=100)
            mapped = view(rows, other).batches(4, pack=100).map(dict, workers=2)
            return [plain(batch) async for batch in stream], [plain(b) async for b in mapped]

    expected = [plain(batch) for batch in view(*local).batches(4, pack=100)]
    assert asyncio.run(read()) == (expected, expected)


def test_views_over_plain_http(training_server):
    view = {"dataset": "rows", "ops": [{"op": "where", "expression": "label == 1"}]}
    post = training_server.http.post
    assert post("/v1/count/records", json=view).json() == {"count": 201}
    plan = {"view": view, "batch_size": 10, "skip": 2, "every": 4}
    assert post("/v1/count/steps", json=plan).json() == {"count": 5}
    assert post("/v1/count/records", json={"ops": []}).status_code == 400
    refused = training_server.http.get("/v1/datasets/rows/batches", params={"where": "id ="})
    assert refused.json()["code"] == "bad_expression"


SLOW_SERVER = """
import sys, time
from shardserve.cli import main
from shardserve.pipeline.views.predicate import Predicate
test = Predicate.__call__
Predicate.__call__ = lambda *arguments: time.sleep(2.5) or test(*arguments)
sys.argv.insert(1, "serve")
main()
"""


@pytest.mark.slow
def test_a_filter_may_take_longer_than_the_timeout(tmp_path):
    shard = write_shard(tmp_path / "a.tfrecord", numbered(10))
    with Server(f"a={shard}", program=[sys.executable, "-c", SLOW_SERVER]) as server:
        dataset = ss.Client(server.url, timeout=1, retry_seconds=0).dataset("a")
        assert all_ids(dataset.where("id > 6")) == [7, 8, 9]


def test_skipping_part_of_a_mix_warns_that_it_holds_nothing_out(dataset_of):
    ds = dataset_of([{"id": n} for n in range(20)])
    mixed = ss.mix([(ds, 1), (ds.take(3), 1)])
    with pytest.warns(UserWarning, match="split the sources"):
        assert set(ids(mixed.skip(10))) & set(ids(mixed.take(10)))
