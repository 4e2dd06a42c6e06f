"""A KerasDataset as one call of `fit`, `evaluate` or `predict` reads it.

Keras tells a PyDataset neither its model nor its epoch. It also shuffles and shards the batches
again, and refuses `class_weight` beside a mask. It has no hook for any of these, so this module
reads the call's stack frame, and takes those jobs over from Keras's adapter. No other module
depends on Keras's internals.
"""

import inspect
import warnings
from typing import Any

import keras
import numpy as np

from ..errors import RequestError
from .weights import Weigher


def take_over(data: Any) -> bool:
    """Whether Keras is making an adapter for that dataset, which then reads through a Feed."""
    adapter: Any = _caller("__init__")[1].get("self")
    if not hasattr(adapter, "py_dataset") or adapter.py_dataset is not data:
        return False
    data._distribute()
    adapter.py_dataset = feed = Feed(data, adapter.class_weight)
    if feed.weigher:
        adapter.class_weight = None
    adapter._num_data_shards, adapter._data_shard_id = 1, 0
    # Keras's order of shuffled batches adds nothing, and a resume would not repeat it.
    adapter.shuffle = adapter.shuffle and not data._options.get("shuffle", True)
    if adapter.num_batches != len(data):
        raise RequestError(
            f"Keras {keras.__version__} would divide the batches among the processes a second "
            'time. Give the distribution auto_shard_dataset=False, and the dataset rank="auto".'
        )
    return True


def require_not_sharded() -> None:
    """Refuse a PyDataset that wraps ours, whose batches Keras would shard again."""
    if getattr(_caller("on_epoch_end")[1].get("self"), "_num_data_shards", 1) > 1:
        raise RequestError(
            "Keras is dividing the batches of a wrapped KerasDataset among the processes a second "
            "time. Subclass KerasDataset, or give the distribution auto_shard_dataset=False."
        )


class Feed(keras.utils.PyDataset):  # type: ignore[misc]
    """The dataset's batches, with weights that fit the model, in the epoch that `fit` is in."""

    def __init__(self, data: Any, class_weight: Any) -> None:
        super().__init__()
        method, call = _caller("fit", "evaluate", "predict")
        if data._workers > 1 or data.use_multiprocessing:
            warnings.warn(
                "KerasDataset reads ahead by itself, so workers and use_multiprocessing have no "
                "effect: Keras's queue would carry batches from one epoch into the next.",
                stacklevel=2,
            )
        if method == "predict" and data._options.get("shuffle", True):
            warnings.warn(
                "This KerasDataset is shuffled, so the predictions are not in the order of the "
                "records, and each call has another order. Give it shuffle=False.",
                stacklevel=2,
            )
        self._data, self.weigher = data, None
        self._initial_epoch = call.get("initial_epoch", 0)
        self._start, self._was_set = data.epoch, data.epoch != data._counted
        self._has_begun, self._skip = False, 0
        if method != "predict" and isinstance(sample := data[0], tuple) and len(sample) == 3:
            x, y, rows = sample
            # A subclass may give no weights, or its own for each output.
            if rows is not None and not keras.tree.is_nested(rows):
                self.weigher = Weigher(call.get("self"), x, y, class_weight)

    def __len__(self) -> int:
        return len(self._data) - self._skip

    def __getitem__(self, index: int) -> Any:
        batch = self._data[index + self._skip]
        if not self.weigher:
            return batch
        x, y, rows = batch
        return x, y, self.weigher.weigh(y, np.asarray(rows))

    def on_epoch_begin(self) -> None:
        method, call = _caller("fit", "evaluate", "predict")
        if method == "fit" and "epoch" in call:  # Before its loop, `fit` takes a first look.
            self._follow(call["epoch"], call["epoch_iterator"])
        self._data.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._data.on_epoch_end()

    def _follow(self, epoch: int, iterator: Any) -> None:
        """Go to where an unbroken run is at the start of that epoch of `fit`."""
        data, together = self._data, iterator.steps_per_execution
        steps = -(-(iterator.steps_per_epoch or len(data)) // together) * together
        epochs_in_pass = -(-len(data) // steps)
        passes, part = divmod(epoch, epochs_in_pass)
        if self._has_begun and part:
            return
        if self._has_begun:
            if data.epoch != data._counted:  # A callback has set it.
                data._offset = data.epoch - passes
        elif not epoch or self._was_set or data._offset is None:
            data._offset = max(self._start - self._initial_epoch // epochs_in_pass, 0)
        assert data._offset is not None
        self._has_begun, self._skip = True, part * steps
        data._go_to(data._offset + passes, self._skip)
        iterator._num_batches = len(self)


def _caller(*methods: str) -> tuple[str | None, dict[str, Any]]:
    """The nearest of those methods that Keras is running, and its variables."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name in methods and frame.f_globals.get("__name__", "").startswith(
            "keras.src"
        ):
            return frame.f_code.co_name, dict(frame.f_locals)
        frame = frame.f_back
    return None, {}
