"""Learn MNIST with JAX.

shardserve serve mnist=PATH &
python examples/train_jax.py http://127.0.0.1:8000
"""

import sys

import jax
import jax.numpy as jnp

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


def main(url: str) -> None:
    parts = ss.Client(url).dataset("mnist").split({"train": 0.8, "test": 0.2})
    weights = {"w": jnp.zeros((784, 10)), "b": jnp.zeros(10)}
    # Padding gives every batch one shape, so `update` is compiled once.
    for batch in to_device(parts["train"].batches(48, FEATURES, epochs=20, last="pad")):
        weights = update(weights, batch, batch.mask)

    right = total = 0
    for batch in to_device(parts["test"].batches(48, FEATURES, shuffle=False, last="pad")):
        right += ((scores(weights, batch).argmax(1) == batch["y"]) & batch.mask).sum()
        total += batch.mask.sum()
    print(f"accuracy {right / total:.3f} on {total} records")


if __name__ == "__main__":
    main(sys.argv[1])
