"""Keras in one process. The last test repeats the others on the other backends."""

import os
import subprocess
import sys

import numpy as np
import pytest

import shardserve_client as ss

pytestmark = pytest.mark.slow

# With as many tokens and classes as rows, weights on the wrong axis raise no error.
N = 4
FEATURES = {
    "x": None,
    "label": None,
    "hot": None,
    "words": None,
    "pixels": ss.Fixed((N, N), key="grid"),
}


@pytest.fixture(scope="module")
def keras():
    import keras

    return keras


@pytest.fixture(scope="module")
def data_of(keras):
    from shardserve_client.keras import KerasDataset

    return KerasDataset


@pytest.fixture(scope="module")
def trained_on(keras):
    from keras_support import trained_on

    return trained_on


@pytest.fixture
def records(remote):
    return remote[0].take(101)


@pytest.fixture
def labelled(dataset_of):
    dice = np.random.default_rng(0)
    records = [
        {
            "x": dice.random(N).tolist(),
            "label": i % N,
            "hot": np.eye(N, dtype=int)[i % N].tolist(),
            "words": dice.integers(N, size=N).tolist(),
            "grid": dice.integers(N, size=N * N).tolist(),
        }
        for i in range(6)
    ]
    return dataset_of(records)


def steps_of(records, epoch, size=16):
    return [sorted(batch["id"].tolist()) for batch in records.batches(size, ["id"], epoch=epoch)]


def test_a_resumed_fit_gives_the_unbroken_batches(records, data_of, trained_on, tmp_path):
    expected = [steps_of(records, epoch) for epoch in range(3)]
    data = data_of(records, 16, "x", "id", last="pad")
    assert trained_on(data, tmp_path, crash=1) == expected[:1]
    assert trained_on(data, tmp_path, crash=2) == expected[1:2]
    assert trained_on(data_of(records, 16, "x", "id"), tmp_path) == expected[2:]
    for first in (0, 2):
        data = data_of(records, 16, "x", "id", epoch=first)
        assert trained_on(data, initial_epoch=2) == expected[2:]
    assert trained_on(data, epochs=1) == [steps_of(records, 3)]


@pytest.mark.filterwarnings("ignore:Your input ran out")
def test_steps_per_epoch_resumes_within_a_pass(records, data_of, trained_on, tmp_path):
    first, second = steps_of(records, 0), steps_of(records, 1)
    expected = [first[:3], first[3:6], first[6:], second[:3], second[3:6]]
    options = {"backup": tmp_path, "epochs": 5, "steps_per_epoch": 3}
    assert trained_on(data_of(records, 16, "x", "id"), crash=1, **options) == expected[:1]
    assert trained_on(data_of(records, 16, "x", "id"), **options) == expected[1:]


def test_only_training_counts_epochs(keras, records, data_of, trained_on):
    """A first look reads all of a short dataset, and so does an evaluation."""
    data = data_of(records, 64, "x", "id")

    class Meddler(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            with pytest.warns(UserWarning, match="not in the order of the records"):
                assert len(self.model.predict(data, verbose=0)) == 101
            if epoch == 1:
                data.epoch = 10

    assert trained_on(data, callbacks=[Meddler()]) == [steps_of(records, e, 64) for e in (0, 1, 10)]


def test_workers_repeat_no_batches(records, data_of, trained_on):
    data = data_of(records, 16, "x", "id")
    data.workers = 2
    with pytest.warns(UserWarning, match="workers and use_multiprocessing have no effect"):
        assert trained_on(data) == [steps_of(records, epoch) for epoch in range(3)]


def head(keras, x, *shape, name=None):
    dense = keras.layers.Dense(int(np.prod(shape)), "sigmoid")(x)
    return keras.layers.Reshape(shape, name=name)(dense)


def compare(keras, model, data, labelled, y, class_weight=None, weights=None):
    """Six records and two padding rows must give what arrays of the six records do."""
    whole = next(labelled.batches(6, FEATURES))
    labels = keras.tree.map_structure(whole.get, y)
    expected = model.evaluate(whole["x"], labels, 6, 0, weights, return_dict=True)
    padded = data(labelled, N, "x", y, features=FEATURES, last="pad")
    found = model.fit(padded, verbose=0, class_weight=class_weight).history
    found = {name: values[0] * (2 if "loss" in name else 1) for name, values in found.items()}
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert found[name] == pytest.approx(value, rel=1e-4), name


def test_labels_of_any_rank(keras, labelled, data_of):
    losses, metrics, ops = keras.losses, keras.metrics, keras.ops

    class PerImage(losses.Loss):
        def call(self, y_true, y_pred):
            return ops.mean(ops.square(y_true - y_pred), axis=(1, 2))

    sparse = losses.SparseCategoricalCrossentropy(from_logits=True, reduction="sum")
    iou = metrics.MeanIoU(N, sparse_y_pred=False)
    for y, shape, loss, metric in [
        ("words", (N, N), sparse, "accuracy"),
        ("pixels", (N, N, N), sparse, iou),
        ("pixels", (N, N), PerImage(reduction="sum"), "mae"),
        ("hot", (N,), losses.BinaryCrossentropy(reduction="sum"), metrics.F1Score("micro")),
    ]:
        x = keras.Input((N,))
        model = keras.Model(x, head(keras, x, *shape))
        model.compile(keras.optimizers.SGD(0.0), loss, weighted_metrics=[metric])
        compare(keras, model, data_of, labelled, y)


@pytest.mark.parametrize("as_dict", [False, True])
def test_several_outputs(keras, labelled, data_of, as_dict):
    x = keras.Input((N,))
    outputs = {
        "tokens": head(keras, x, N, N, name="tokens"),
        "kind": head(keras, x, N, name="kind"),
    }
    model = keras.Model(x, outputs if as_dict else list(outputs.values()))
    loss = {name: keras.losses.SparseCategoricalCrossentropy(reduction="sum") for name in outputs}
    model.compile(keras.optimizers.SGD(0.0), loss, weighted_metrics=dict.fromkeys(outputs, "acc"))
    y = {"kind": "label", "tokens": "words"}
    compare(keras, model, data_of, labelled, y)
    with pytest.raises(ss.RequestError, match="class_weight needs a model with one output"):
        model.fit(data_of(labelled, N, "x", y), class_weight={0: 2}, verbose=0)


def test_class_weight(keras, labelled, data_of):
    whole, factors = next(labelled.batches(6, FEATURES)), np.array([3, 1, 0.5, 1], "float32")
    sparse = keras.losses.SparseCategoricalCrossentropy(reduction="sum")
    for y, shape, loss, classes in [
        ("label", (N,), sparse, "label"),
        ("hot", (N,), keras.losses.CategoricalCrossentropy(reduction="sum"), "label"),
        ("words", (N, N), sparse, "words"),
    ]:
        x = keras.Input((N,))
        model = keras.Model(x, head(keras, x, *shape))
        model.compile(keras.optimizers.SGD(0.0), loss)
        compare(keras, model, data_of, labelled, y, {0: 3, 2: 0.5}, factors[whole[classes]])


def test_unbuilt_models_and_losses_that_cannot_be_traced(keras, labelled, data_of):
    def by_function(y_true, y_pred):
        return keras.losses.sparse_categorical_crossentropy(y_true, y_pred)

    whole = next(labelled.batches(6, FEATURES))
    for loss in (by_function, "crossentropy"):
        layers = [keras.layers.Dense(N * N, "sigmoid"), keras.layers.Reshape((N, N))]
        model = keras.Sequential(layers)
        model.compile(loss=loss)
        found = model.evaluate(data_of(labelled, N, "x", "words", last="pad"), verbose=0)
        expected = model.evaluate(whole["x"], whole["words"], verbose=0)
        assert found == pytest.approx(expected * 6 / 8, rel=1e-4)


def test_a_subclass_may_change_the_batches(records, data_of, trained_on):
    class Halved(data_of):
        def __getitem__(self, index):
            x, ids, weights = super().__getitem__(index)
            assert weights.shape == ids.shape
            return x, ids, weights * (ids % 2).astype("float32")

    expected = [[i for i in step if i % 2] for step in steps_of(records, 0)]
    assert trained_on(Halved(records, 16, "x", "id"), epochs=1, together=2) == [expected]


def test_the_other_backends(keras):
    command = [sys.executable, "-m", "pytest", __file__, "-qxm", "", "-k", "not other_backends"]
    runs = [
        subprocess.Popen(
            [*command, "-p", "no:cacheprovider"],
            env={**os.environ, "KERAS_BACKEND": backend, "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for backend in sorted({"jax", "tensorflow", "torch"} - {keras.backend.backend()})
    ]
    reports = [run.communicate()[0] for run in runs]
    assert not any(run.returncode for run in runs), "\n".join(reports)
