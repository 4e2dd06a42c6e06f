"""Sample weights in the shape that a Keras model's losses need.

Keras multiplies a loss by its weights as they are, so a weight for each row fits only a loss for
each row. Labels do not tell which it is: `[B, K]` may be K tokens, or one of K classes.
"""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from ..core.columns import Array
from ..errors import RequestError


class _Output(NamedTuple):
    """One of a model's outputs."""

    place: int
    name: str | None
    axes: tuple[bool, ...] = ()
    """For each axis of its loss after the rows, whether it has the size of the label's."""

    def part_of(self, structure: Any) -> Any:
        """Its own among labels or losses, which Keras matches by name or by order."""
        if isinstance(structure, Mapping):
            return structure.get(self.name)
        return structure[self.place] if isinstance(structure, list | tuple) else structure


class Weigher:
    """The maker of one model's sample weights. `x` and `y` are an example of its batches."""

    def __init__(self, model: Any, x: Any, y: Any, class_weight: Mapping[Any, float] | None):
        if class_weight is not None and len(keras.tree.flatten(y)) > 1:
            raise RequestError("class_weight needs a model with one output, but y names several.")
        self._class_weight = {int(key): weight for key, weight in (class_weight or {}).items()}
        self._outputs: list[_Output] = []
        self._is_dict = False
        if getattr(model, "loss", None) and any(np.ndim(v) > 1 for v in keras.tree.flatten(y)):
            try:
                self._outputs, self._is_dict = _trace(model, x, y)
            except Exception:  # The model may run only eagerly. If not, Keras reports its fault.
                self._outputs, self._is_dict = _assume(y), isinstance(y, Mapping)

    def weigh(self, y: Any, rows: Array) -> Any:
        """The weights for those labels, given one for each row or a subclass's own shape."""
        if rows.ndim > 1 or not any(output.axes for output in self._outputs):
            return self._by_class(keras.tree.flatten(y)[0], rows)
        weights = {}
        for output in self._outputs:
            label = output.part_of(y)
            sizes = [label.shape[n] if same else 1 for n, same in enumerate(output.axes, 1)]
            spread = rows.reshape(-1, *[1] * len(sizes)) * np.ones(sizes, rows.dtype)
            weights[output] = self._by_class(label, spread) if label is not None else spread
        if len(weights) == 1:
            return weights.popitem()[1]
        # Keras looks weights up in the structure of the model's outputs, not of the labels.
        return {o.name: w for o, w in weights.items()} if self._is_dict else (*weights.values(),)

    def _by_class(self, label: Any, weights: Array) -> Array:
        if not self._class_weight:
            return weights
        label = np.asarray(label)
        if label.ndim > weights.ndim:
            label = label[..., 0] if label.shape[-1] == 1 else label.argmax(-1)
        if label.shape != weights.shape:
            raise RequestError(
                f"class_weight needs a class for each loss, but the classes have the shape "
                f"{label.shape} and the losses {weights.shape}."
            )
        classes, places = np.unique(np.round(label), return_inverse=True)
        factors = np.array([self._class_weight.get(int(c), 1) for c in classes], weights.dtype)
        weighted: Array = weights * factors[places.reshape(label.shape)]
        return weighted


def _trace(model: Any, x: Any, y: Any) -> tuple[list[_Output], bool]:
    """The model's outputs, and whether they are a dict, from a symbolic call of it and its loss."""
    found: list[tuple[list[_Output], bool]] = []

    class Losses(keras.Operation):  # type: ignore[misc]
        """An operation whose symbolic call records the shapes of the losses."""

        def call(self, x: Any, y: Any) -> Any:
            predicted = model(x)
            flat, is_dict = keras.tree.flatten(predicted), isinstance(predicted, Mapping)
            names = sorted(predicted) if is_dict else getattr(model, "output_names", None)
            outputs = [_Output(*pair) for pair in enumerate(names or [None] * len(flat))]
            found.append(([measure(o, y, o.part_of(predicted)) for o in outputs], is_dict))
            return flat

    def measure(output: _Output, y: Any, predicted: Any) -> _Output:
        label, loss = output.part_of(y), keras.losses.get(output.part_of(model.loss))
        if label is None or loss is None:
            return output
        pair = [keras.ops.cast(value, keras.config.floatx()) for value in (label, predicted)]
        if isinstance(loss, keras.losses.Loss):
            shape = loss.call(*pair).shape
        else:  # Keras drops a last axis of 1 that only one of a function's arguments has.
            rank = min(len(value.shape) for value in pair)
            is_longer = [rank > 1 and tuple(value.shape[rank:]) == (1,) for value in pair]
            shape = loss(
                *(v[..., 0] if cut else v for v, cut in zip(pair, is_longer, strict=True))
            ).shape
        sizes = [*label.shape, *[None] * len(shape)]
        return output._replace(axes=tuple(shape[n] == sizes[n] for n in range(1, len(shape))))

    specs = keras.tree.map_structure(lambda v: keras.KerasTensor(v.shape, v.dtype), (x, y))
    strategy = getattr(model, "distribute_strategy", None)  # The call may build the model.
    with strategy.scope() if strategy else contextlib.nullcontext():
        Losses().compute_output_spec(*specs)
    return found[-1]


def _assume(y: Any) -> list[_Output]:
    """Keras's own losses reduce the last axis, unless labels are class numbers."""
    names = list(y) if isinstance(y, Mapping) else [None] * len(keras.tree.flatten(y))
    outputs = []
    for output in (_Output(*pair) for pair in enumerate(names)):
        label = np.asarray(output.part_of(y))
        axes = (True,) * (label.ndim - 2)
        is_sparse = label.dtype.kind != "f" and label.ndim > 1 and label.shape[-1] > 1
        outputs.append(output._replace(axes=(*axes, False) if is_sparse else axes))
    return outputs
