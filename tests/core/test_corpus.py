"""Real files from public projects give what TensorFlow's reader gives."""

import json

import numpy as np
import pytest

import shardserve
import shardserve_client as ss
from support import CORPUS, Server, needs_corpus

pytestmark = needs_corpus
SOURCES = json.loads((CORPUS / "sources.json").read_text()) if CORPUS.is_dir() else []
each_set = pytest.mark.parametrize("source", SOURCES, ids=lambda source: source["set"])


@pytest.fixture(scope="module")
def client():
    named = [f"{source['set']}={CORPUS / source['set']}" for source in SOURCES]
    with Server(*named) as server, ss.Client(server.url) as client:
        yield client


def read_with_tensorflow(tf, source):
    records = []
    for name, shard in sorted(source["shards"].items()):
        compression = shard["compression"].upper().replace("NONE", "")
        reader = tf.data.TFRecordDataset(str(CORPUS / source["set"] / name), compression)
        for chunk in reader.batch(4096).as_numpy_iterator():
            records += chunk.tolist()
    assert len(records) == sum(shard["records"] for shard in source["shards"].values())
    return records


def parse_with_tensorflow(tf, records, source):
    """Keys and types are found by TensorFlow's own protos, so a missed feature shows."""
    types = {"bytes_list": tf.string, "float_list": tf.float32, "int64_list": tf.int64}
    context, lists = {}, {}

    def note(found, key, feature):
        found[key] = types.get(feature.WhichOneof("kind")) or found.get(key)

    for record in map(tf.train.SequenceExample.FromString, records):
        for key, feature in record.context.feature.items():
            note(context, key, feature)
        for key, steps in record.feature_lists.feature_list.items():
            for feature in steps.feature:
                note(lists, key, feature)

    def specs(found):
        return {key: tf.io.RaggedFeature(dtype or tf.float32) for key, dtype in found.items()}

    if source["kind"] == "example":
        return tf.io.parse_example(records, specs(context))
    parsed, sequences, _ = tf.io.parse_sequence_example(records, specs(context), specs(lists))
    return {**parsed, **sequences}


def flatten(value):
    """Flat values, and the offsets of each record's among them."""
    if not isinstance(value, ss.Ragged):
        return value.ravel(), np.arange(len(value) + 1) * int(np.prod(value.shape[1:]))
    values, offsets = flatten(value.values)
    return values, offsets[value.offsets]


def assert_same(tf, dataset, source):
    records = read_with_tensorflow(tf, source)
    (batch,) = dataset.batches(len(records), {**dataset.specs(), "<all>": ss.Record()}, seed=3)
    assert sorted(batch.indices) == list(range(len(records)))
    records = [records[index] for index in batch.indices]
    assert batch.pop("<all>").tolist() == records
    assert dataset.schema.kind == source["kind"].replace("other", "bytes")
    if source["kind"] == "other":
        assert {name: value.tolist() for name, value in batch.items()} == {"record": records}
        return
    expected = parse_with_tensorflow(tf, records, source)
    assert batch.keys() == expected.keys()
    for name, ragged in expected.items():
        values, offsets = flatten(batch[name])
        theirs = ragged.merge_dims(1, -1) if ragged.ragged_rank > 1 else ragged
        assert values.dtype == theirs.values.numpy().dtype, name
        np.testing.assert_array_equal(values, theirs.values.numpy(), name)
        np.testing.assert_array_equal(offsets, theirs.row_splits, name)
        if ragged.ragged_rank > 1:
            np.testing.assert_array_equal(batch[name].offsets, ragged.row_splits, name)
            if isinstance(steps := batch[name].values, ss.Ragged):
                np.testing.assert_array_equal(steps.offsets, ragged.values.row_splits, name)


@each_set
def test_over_http(tf, client, source):
    assert_same(tf, client.dataset(source["set"]), source)


@pytest.mark.slow
@each_set
def test_without_the_extension(tf, source, monkeypatch, tmp_path):
    monkeypatch.setattr(shardserve.native, "enabled", False)
    assert_same(tf, shardserve.open(f"all={CORPUS / source['set']}", cache_dir=tmp_path), source)
