"""Learn MNIST with Keras 3, on any of its backends.

shardserve serve mnist=PATH &
python examples/train_keras.py http://127.0.0.1:8000

For several processes on JAX, set JAX_COORDINATOR_ADDRESS and start it with srun or mpirun.
"""

import os
import sys

import keras

import shardserve_client as ss
from shardserve_client.keras import KerasDataset


def main(url: str) -> None:
    keras.utils.set_random_seed(0)
    parts = ss.Client(url).dataset("mnist").split({"train": 0.8, "test": 0.2})
    train, test = (KerasDataset(part, 32, "image_floats", "image_class") for part in parts.values())

    model = keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")])
    # Only weighted metrics leave out padding rows.
    model.compile("adam", "sparse_categorical_crossentropy", weighted_metrics=["accuracy"])
    model.fit(train, epochs=10, verbose=0)

    _, accuracy = model.evaluate(test, verbose=0)
    print(f"accuracy {accuracy:.3f} on {len(parts['test'])} records")


if __name__ == "__main__":
    if "JAX_COORDINATOR_ADDRESS" in os.environ:
        keras.distribution.initialize()
        keras.distribution.set_distribution(keras.distribution.DataParallel())
    main(sys.argv[1])
