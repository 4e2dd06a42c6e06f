"""Chunks, against a model of plain lists."""

import asyncio
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rows_support import forget_indexes, read_elastically, small_pieces  # noqa: F401

import shardserve
import shardserve_client as ss
from shardserve.catalog.reader import ColumnReader, Reader
from shardserve_client.core.lossless import to_json
from support import Server, example, write_shard

SIZES = st.tuples(st.integers(1, 40), st.integers(1, 3))


def documents(seed, count=24):
    rng = np.random.default_rng(seed)
    lengths = rng.choice([0, 1, 2, 7, 20, 90], count)
    return [(rng.integers(-9, 99, n) << rng.choice([0, 7, 20, 55], n)).tolist() for n in lengths]


def record(number, ids):
    return example({"id": number, "ids": ids, "weights": [0.5] * len(ids)}, {"listed": ids})


def model(docs, order, length, separator=None, overlap=0):
    """Each row's tokens, segment ids, positions, records, and place in its first record."""
    end = [] if separator is None else [separator]
    text = [(t, turn, n, at) for turn, n in enumerate(order) for at, t in enumerate(docs[n] + end)]
    rows = []
    for start in range(0, max(len(text) - overlap, bool(text)), length - overlap):
        tokens, turns, _, places = zip(*text[start : start + length], strict=True)
        seen, padding = list(dict.fromkeys(turns)), [0] * (length - len(tokens))
        segments = [seen.index(turn) + 1 for turn in turns]
        positions = [at - turns.index(turn) for at, turn in enumerate(turns)]
        records = [order[turn] for turn in seen]
        rows.append(
            ([*tokens, *padding], segments + padding, positions + padding, records, places[0])
        )
    return rows


def rows_of(batch, name="ids"):
    parts = (
        batch[name],
        batch.segment_ids[name],
        batch.positions[name],
        batch.indices,
        batch.steps,
    )
    if "id" in batch:
        assert batch["id"][batch.mask].tolist() == batch.indices[batch.mask].tolist()
    assert not batch.segment_ids[name][~batch.mask].any()
    return list(zip(*(part[batch.mask].tolist() for part in parts), strict=True))


def read(view, name="ids", **options):
    stream = view.batches(16, [name], **{"shuffle": False, **options})
    return [row for batch in stream for row in rows_of(batch, name)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chunks")
    for name, seed in (("web", 0), ("books", 1)):
        records = [record(n, ids) for n, ids in enumerate(documents(seed))]
        for shard in range(2):
            path = folder / name / f"{name}-0000{shard}-of-00002.tfrecord"
            write_shard(path, records[shard * 12 :][:12])
    return folder


@pytest.fixture
def web(folder, small_pieces):  # noqa: F811
    return shardserve.open(folder / "web")


@settings(max_examples=40)
@given(
    length=st.sampled_from([3, 8, 21, 64, 5000]),
    separator=st.sampled_from([None, 0, 70_000, -(2**40)]),
    overlap=st.integers(0, 2),
    name=st.sampled_from(["ids", "listed"]),
    order=st.just(list(range(24))) | st.lists(st.integers(0, 23), min_size=1, max_size=9),
    sizes=st.tuples(SIZES, SIZES),
    shuffle=st.sampled_from([True, "blocks"]),
)
def test_every_token_comes_once_an_epoch(
    web, length, separator, overlap, name, order, sizes, shuffle
):
    chunks = web[order].chunks(name, length, separator, overlap)
    expected = model(documents(0), order, length, separator, overlap)
    assert len(chunks) == len(expected)
    if expected:
        assert read(chunks, name) == expected
        options = {"features": [name, "id"], "shuffle": shuffle, "block_size": 4}
        rows = read_elastically(chunks, lambda b: rows_of(b, name), *sizes, steps=1, **options)
        assert sorted(rows) == sorted(expected)


def test_features_are_cut_alike_and_take_their_specs(web):
    chunks = web.chunks(["ids", "weights", "listed"], 32, {"ids": 7, "weights": 0.25, "listed": 7})
    features = {
        "ids": ss.Padded(32, fill=-1),
        "weights": ss.VarLen(dtype="float16"),
        "listed": ss.Padded(fill=-1),
    }
    (batch,) = chunks.batches(999, features, shuffle=False)
    is_real = batch.segment_ids["ids"] > 0
    assert batch["ids"].shape == (len(chunks), 32)
    assert (batch["ids"] == batch["listed"]).all()
    assert set(batch["ids"][~is_real]) == {-1}
    assert batch["weights"].dtype == np.float16
    assert batch["weights"][is_real].tolist() == [
        w for d in documents(0) for w in [0.5] * len(d) + [0.25]
    ]
    assert chunks[1]["ids"].tolist() == batch["ids"][1].tolist()
    assert len({rng.integers(2**62) for rng in batch.rngs()}) == len(chunks)


def test_views_before_and_after(web):
    part = web.where("len(ids) > 1").split({"a": 0.5, "b": 0.5})["a"].rename({"ids": "text"})
    order = next(part.batches(99, ["id"], shuffle=False))["id"].tolist()
    expected, chunks = model(documents(0), order, 8, 1), part.chunks("text", 8, 1)
    assert read(chunks.rename({"text": "ids"})[3::2]) == expected[3::2]
    halves = chunks.split({"a": 0.5, "b": 0.5}).values()
    assert sorted(row for half in halves for row in read(half, "text")) == sorted(expected)
    assert len(read(chunks.sample(0.5), "text")) == round(len(expected) / 2)


def test_a_mix_of_chunks_weighs_tokens_and_a_mix_can_be_chunked(web, folder):
    books = shardserve.open(folder / "books").rename({"ids": "text"}).rename({"text": "ids"})
    mixed = ss.mix([(web.chunks("ids", 8, 1), 3), (books.chunks("ids", 8, 2), 1)], length=40)
    (batch,) = mixed.batches(40, ["ids", "id"], shuffle=False)
    for source, count in enumerate([30, 10]):
        own = [row for row, s in zip(rows_of(batch), batch.sources, strict=True) if s[0] == source]
        assert own == model(documents(source), range(24), 8, source + 1)[:count]

    records = ss.mix([(web, 1), (books, 1)])
    (order,) = records.batches(48, ["ids"], shuffle=False)
    (batch,) = records.chunks("ids", 9999, 0).batches(1, ["ids"])
    assert batch.sources.tolist() == [order.sources.tolist()]
    assert rows_of(batch)[0][0] == model(order["ids"].tolist(), range(48), 9999, 0)[0][0]


def test_a_restart_reads_nothing_through_and_a_chunk_only_its_part(tmp_path, monkeypatch):
    docs = [[5, 6], list(range(60_000)), [7]]
    path = write_shard(tmp_path / "data.tfrecord", [{"ids": ids} for ids in docs])
    expected = model(docs, range(3), 512, 0)
    assert read(shardserve.open(path).chunks("ids", 512, 0)) == expected
    forget_indexes(monkeypatch)
    for kind, method in ((ColumnReader, "read_natively"), (Reader, "record")):
        monkeypatch.setattr(kind, method, None)
    assert read(shardserve.open(path).chunks("ids", 512, 0)[1:-1]) == expected[1:-1]


def test_through_a_server(folder):
    expected = model(documents(0), range(24), 16, 3, 1)

    async def read_async(url):
        async with ss.AsyncClient(url) as client:
            chunks = (await client.dataset("web")).chunks("ids", 16, 3, 1)
            return [row async for b in chunks.batches(9, shuffle=False) for row in rows_of(b)]

    op = {"op": "chunks", "features": ["ids"], "length": 16, "separators": [3], "overlap": 1}
    plan = {"view": {"dataset": "web", "ops": [op]}, "features": ["ids"], "shuffle": False}
    with Server(folder / "web") as server:
        assert asyncio.run(read_async(server.url)) == expected
        response = server.http.post(
            "/v1/batches", json=plan, headers={"Accept": "application/jsonl"}
        )
        names = ("ids", "ids:segment_ids", "ids:positions", ":index", ":step")
        assert [tuple(map(json.loads(line).get, names)) for line in response.iter_lines()] == [
            (to_json(ids), *rest) for ids, *rest in expected
        ]
        for change in ({"overlap": 16}, {"separators": []}):
            view = {"dataset": "web", "ops": [{**op, **change}]}
            assert server.http.post("/v1/count/records", json=view).is_client_error


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda ds: ds.chunks("idz", 8), "no feature 'idz'"),
        (lambda ds: ds.chunks([], 8), "needs the name"),
        (lambda ds: ds.chunks("ids", 0), "length"),
        (lambda ds: ds.chunks("ids", 8, overlap=8), "overlap"),
        (lambda ds: ds.chunks("ids", 8, "<eos>"), "must be a number"),
        (lambda ds: ds.chunks("ids", 8, 0.5), "holds integers"),
        (lambda ds: ds.chunks(["ids", "weights"], 8, {"ids": 1}), "a value for each"),
        (lambda ds: ds.chunks("text", 8), "holds bytes"),
        (lambda ds: ds.chunks(["ids", "id"], 8), "record 0.*'id' has 1 value, but 'ids' has 2"),
        (lambda ds: ds.chunks("ids", 8).chunks("ids", 4), "already chunks of 8"),
        (lambda ds: ds.chunks("ids", 8).where("id > 0"), "before chunks"),
        (lambda ds: ds.chunks("ids", 8).split({"a": 1}, by="id"), "before chunks"),
        (lambda ds: ds.chunks("ids", 8).batches(1, pack=8), "rows are chunks"),
        (lambda ds: ds.chunks("ids", 8).batches(1, bucket_by="ids"), "no padding"),
        (lambda ds: ds.chunks("ids", 8).batches(1, ["id"]), "read one of those"),
        (lambda ds: ds.chunks("ids", 8).batches(1, {"ids": ss.VarLen(2)}), "single values"),
        (lambda ds: ss.mix([(ds.chunks("ids", 8), 1), (ds, 1)]), "source 1 has records"),
        (lambda ds: ss.mix([(ds.chunks("ids", n), 1) for n in (8, 9)]), "has chunks of 9"),
        (lambda ds: ss.mix([(ds.chunks("ids", 1), 1)] * 2).split({"a": 1, "b": 1}), "Split first"),
    ],
)
def test_bad_input(dataset_of, misuse, message):
    ds = dataset_of([{"id": 0, "ids": [1, 2], "weights": [0.5, 0.5], "text": b"a"}])
    with pytest.raises(ss.ShardserveError, match=message):
        misuse(ds)


@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_tokens_that_writer_stores_as_raw_bytes(tmp_path, small_pieces, dtype):  # noqa: F811
    docs = [[n * at % 251 for at in range(n)] for n in (3, 400, 0, 1, 20)]
    with shardserve.Writer(tmp_path / "d") as writer:
        for ids in docs:
            writer.write({"ids": np.array(ids, dtype), "wide": np.zeros(len(ids))})
    with Server(tmp_path / "d") as server, ss.Client(server.url) as client:
        for ds in (shardserve.open(tmp_path / "d"), client.dataset("d")):
            chunks = ds.chunks("ids", 16, 255, 1)
            assert read(chunks) == model(docs, range(5), 16, 255, 1)
            assert next(chunks.batches(2, ["ids"]))["ids"].dtype == dtype
            with pytest.raises(ss.RequestError, match="'wide' is float64"):
                ds.chunks("wide", 16)
