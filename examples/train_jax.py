"""Learn MNIST with JAX.

shardserve serve mnist=PATH &
python examples/train_jax.py http://127.0.0.1:8000

For several processes, set JAX_COORDINATOR_ADDRESS and start it with srun or mpirun.
"""

import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import shardserve_client as ss
from shardserve_client.jax import to_device

FEATURES = {"x": ss.Fixed(784, key="image_floats"), "y": ss.Fixed(key="image_class")}


def scores(weights, batch):
    return batch["x"] @ weights["w"] + weights["b"]


def loss(weights, batch, mask):
    chosen = jax.nn.log_softmax(scores(weights, batch))[jnp.arange(len(mask)), batch["y"]]
    return -(chosen * mask).sum() / mask.sum()


@jax.jit
def update(weights, batch, mask):
    return jax.tree.map(lambda w, g: w - 0.1 * g, weights, jax.grad(loss)(weights, batch, mask))


@jax.jit
def count(weights, batch, mask):
    return ((scores(weights, batch).argmax(1) == batch["y"]) & mask).sum(), mask.sum()


def main(url: str) -> None:
    parts = ss.Client(url).dataset("mnist").split({"train": 0.8, "test": 0.2})
    sharding = NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec("data"))
    weights = {"w": np.zeros((784, 10), "float32"), "b": np.zeros(10, "float32")}
    # Padding gives every batch one shape, so `update` is compiled once.
    train = parts["train"].batches(48, FEATURES, epochs=20, rank="auto", last="pad")
    for batch in to_device(train, sharding):
        weights = update(weights, batch, batch.mask)

    test = parts["test"].batches(48, FEATURES, shuffle=False, rank="auto", last="pad")
    counts = [count(weights, batch, batch.mask) for batch in to_device(test, sharding)]
    right, total = np.sum(jax.device_get(counts), axis=0)
    print(f"accuracy {right / total:.3f} on {total} records")


if __name__ == "__main__":
    if "JAX_COORDINATOR_ADDRESS" in os.environ:
        jax.distributed.initialize()
    main(sys.argv[1])
