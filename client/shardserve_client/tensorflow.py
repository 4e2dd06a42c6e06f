"""TensorFlow: `to_tf_dataset(ds, batch_size)`, a `tf.data.Dataset`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .adapting import choose_extras, extras_of, needing
from .core.batch import Batch
from .core.ragged import Ragged
from .dataset import Dataset
from .errors import RequestError
from .stream import Stream, builder_of, plan_of, replan

with needing("tensorflow"):
    import tensorflow as tf

__all__ = ["to_tf_dataset"]


def to_tf_dataset(
    dataset: Dataset,
    batch_size: int,
    features: Any = None,
    *,
    extras: Sequence[str] = ("mask",),
    state: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Dicts of tensors. Takes the options of `Dataset.batches`; every pass gives the same batches.

    `extras` names attributes of each batch to put beside its features; "state" comes as JSON.
    `state` is a saved one to begin from.
    """
    extras = choose_extras(extras)

    def open_stream() -> Stream:
        return dataset.batches(batch_size, features, **options)

    def resume() -> Stream:
        stream = open_stream()
        if state is not None:
            stream.load_state_dict(state)
        return stream

    def generate() -> Iterator[dict[str, Any]]:
        with resume() as stream:
            for batch in stream:
                yield tf.nest.map_structure(_as_tensor, _element(batch, extras))

    resume()
    with open_stream() as stream:
        plan = plan_of(stream)
        replan(stream, steps=1)
        # Passes run later and on other threads, and must have the rank that gave the length.
        options |= {"rank": plan.rank, "world_size": plan.schedule.world_size}
        signature = _signature(stream, next(stream), extras)
    result = tf.data.Dataset.from_generator(generate, output_signature=signature)
    if plan.schedule.world_size > 1:  # tf.distribute must not shard it again.
        sharded = tf.data.Options()
        sharded.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        result = result.with_options(sharded)
    if state is not None or plan.pack:
        return result
    steps = tf.data.INFINITE_CARDINALITY if plan.epochs is None else len(stream)
    return result.apply(tf.data.experimental.assert_cardinality(steps))


def _element(batch: Batch, extras: Sequence[str]) -> dict[str, Any]:
    element = {**batch, **extras_of(batch, extras)}
    if "state" in extras:
        element["state"] = np.array(json.dumps(batch.state), object)
    if "epoch" in extras:
        element["epoch"] = np.array(batch.epoch, np.int64)
    return element


def _signature(stream: Stream, sample: Batch, extras: Sequence[str]) -> dict[str, Any]:
    """Types are those of a real batch; a size is given only where no batch can differ in it."""
    schedule = plan_of(stream).schedule
    rows = None if schedule.last == "short" else schedule.batch_size

    def describe(name: str, value: Any, padded: bool = False) -> Any:
        if isinstance(value, dict):
            return {key: describe(key, part) for key, part in value.items()}
        depth, items = 0, value
        while isinstance(items, Ragged):
            depth, items = depth + 1, items.values
        if items.dtype == object and items.size and isinstance(items.flat[0], np.ndarray):
            raise RequestError(f"The rows of {name!r} differ in shape; give its spec a size.")
        dtype = tf.string if items.dtype == object else tf.as_dtype(items.dtype)
        shape = [rows, *[None] * depth, *items.shape[1:]] if items.ndim else []
        if padded:
            shape[depth + 1] = None
        return tf.RaggedTensorSpec(shape, dtype, depth) if depth else tf.TensorSpec(shape, dtype)

    return {
        name: describe(name, value, builder_of(stream).is_padded_to_longest(name, sample))
        for name, value in _element(sample, extras).items()
    }


def _as_tensor(value: Any) -> Any:
    if isinstance(value, Ragged):
        values = _as_tensor(value.values)
        return tf.RaggedTensor.from_row_splits(values, value.offsets, validate=False)
    return tf.constant(value, tf.string) if value.dtype == object else value
