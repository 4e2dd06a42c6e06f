"""JAX, Keras and tf.data."""

import json
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest
from training_support import ROWS, all_ids, plain

import shardserve_client as ss


def test_no_framework_is_imported_unasked():
    heavy = {"torch", "jax", "keras", "tensorflow"}
    code = f"import sys, shardserve_client; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.slow
def test_jax_batches_are_on_the_device_and_resume(remote):
    import jax

    from shardserve_client.jax import to_device

    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    stream = to_device(remote[0].batches(100, last="pad"), sharding)
    expected = [plain(batch) for batch in remote[0].batches(100, last="pad")]
    batches = list(islice(stream, 3))
    assert stream.state_dict() == expected[2][-1]
    assert [plain(batch) for batch in [*batches, *stream]] == expected
    assert batches[0]["x"].sharding == batches[0].mask.sharding == sharding
    batch = next(to_device(remote[0].batches(4, ["id", "x"], shuffle=False)))
    assert jax.jit(lambda batch: batch["id"].sum())(batch) == 6


@pytest.mark.slow
@pytest.mark.parametrize("number", [2**31, -(2**31) - 1, 2**62 + 1])
def test_jax_never_narrows_silently(dataset_of, number):
    import jax

    from shardserve_client.jax import to_device

    dataset = dataset_of([{"id": 1}, {"id": number}])
    for stream in (dataset.batches(2), dataset.batches(2).map(lambda batch: (batch["id"],))):
        with pytest.raises(ss.DataError, match=f"holds {number}.*jax_enable_x64"):
            next(to_device(stream))
    with jax.enable_x64(True):
        assert next(to_device(dataset.batches(2, shuffle=False)))["id"].tolist() == [1, number]


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [False, True])
def test_keras_sees_each_epoch_once_and_no_padding(remote, shuffle):
    import keras

    from shardserve_client.keras import KerasDataset

    seen = []

    class Recorder(keras.Model):
        def call(self, inputs):
            return inputs["features"][:, :1]

        def train_step(self, data):
            _, ids, weights = data
            seen.extend(np.asarray(ids)[np.asarray(weights) > 0].tolist())
            return {}

    model = Recorder()
    model.compile(loss="mse", run_eagerly=True)
    data = KerasDataset(remote[0], 100, {"features": "x"}, "id", last="pad")
    model.fit(data, epochs=2, shuffle=shuffle, verbose=0)
    assert sorted(seen[:ROWS]) == sorted(seen[ROWS:]) == list(range(ROWS))
    assert shuffle or seen == all_ids(remote[0], shuffle=True, epochs=2)
    with pytest.raises(ss.RequestError, match="'tokens' is not one"):
        KerasDataset(remote[0], 100, "tokens")[0]


@pytest.mark.slow
def test_tf_data_has_a_proper_element_spec(remote, tf):
    from shardserve_client.tensorflow import to_tf_dataset

    features = dict.fromkeys(["id", "x", "tokens", "note"]) | {
        "user": ss.Text(),
        "padded": ss.Padded(key="tokens"),
        "cut": ss.Padded(3, key="tokens", overflow="cut", dtype="int32"),
    }
    data = to_tf_dataset(remote[0], 300, features, last="pad")
    assert data.element_spec == {
        "id": tf.TensorSpec([300], tf.int64),
        "x": tf.TensorSpec([300, 4], tf.float32),
        "tokens": tf.RaggedTensorSpec([300, None], tf.int64, 1),
        "note": tf.RaggedTensorSpec([300, None], tf.string, 1),
        "user": tf.TensorSpec([300], tf.string),
        "padded": tf.TensorSpec([300, None], tf.int64),
        "cut": tf.TensorSpec([300, 3], tf.int32),
        "mask": tf.TensorSpec([300], tf.bool),
    }
    assert len(data) == 4
    for element, batch in zip(data, remote[0].batches(300, features, last="pad"), strict=True):
        assert element["tokens"].to_list() == batch["tokens"].tolist()
        assert element["note"].to_list() == batch["note"].tolist()
        assert element["padded"].numpy().tolist() == batch["padded"].tolist()
        assert element["mask"].numpy().tolist() == batch.mask.tolist()


@pytest.mark.slow
def test_tf_data_finds_its_rank_once(remote, tf, monkeypatch):
    from shardserve_client.tensorflow import to_tf_dataset

    monkeypatch.setenv("WORLD_SIZE", "2")
    ranks = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        ranks.append(to_tf_dataset(remote[0].take(101), 10, ["id"], rank="auto", epochs=3))
    assert [len(data) for data in ranks] == [18, 18]
    steps = zip(*(data.as_numpy_iterator() for data in ranks), strict=True)
    seen = [i for step in steps for part in step for i in part["id"][part["mask"]]]
    assert seen == all_ids(remote[0].take(101), shuffle=True, epochs=3, rank=0)
    policy = ranks[0].options().experimental_distribute.auto_shard_policy
    assert policy == tf.data.experimental.AutoShardPolicy.OFF


@pytest.mark.slow
def test_tf_data_packs_and_resumes(local, tf):
    from shardserve_client.tensorflow import to_tf_dataset

    def read(state=None):
        extras = ["state", "segment_ids", "indices", "epoch"]
        data = to_tf_dataset(local[0], 50, ["id", "tokens"], pack=80, extras=extras, state=state)
        assert data.element_spec["segment_ids"]["tokens"] == tf.TensorSpec([None, 80], tf.int64)
        return [(e["indices"].to_list(), json.loads(e["state"].numpy())) for e in data.prefetch(4)]

    batches = read()
    assert sorted(i for rows, _ in batches for row in rows for i in row) == list(range(ROWS))
    assert read(batches[1][1]) == batches[2:]
