"""Keras 3, on any backend: `model.fit(KerasDataset(ds, batch_size, x="image", y="label"))`."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from .adapting import narrowed, needing, require_dense
from .arguments import whole_number
from .batch import Batch
from .dataset import Dataset
from .errors import RecordIndexError, RequestError, unknown_name
from .state import Bookmark
from .stream import Stream

with needing("keras"):
    import keras

__all__ = ["KerasDataset"]

Names = str | Sequence[str] | Mapping[str, str]


class KerasDataset(keras.utils.PyDataset):  # type: ignore[misc]
    """Gives `(x, y, sample_weight)`, in which padding rows weigh nothing.

    `x` and `y` are each a feature's name; a list of names, for a tuple; or a dict from the
    model's names to features' names. The other options are those of `Dataset.batches`. Each
    whole pass is the dataset's next epoch.
    """

    def __init__(
        self, dataset: Dataset, batch_size: int, x: Names, y: Names | None = None, **options: Any
    ) -> None:
        super().__init__()
        if "epochs" in options:
            raise RequestError("Keras counts the epochs; pass epochs= to fit.")
        used = [name for names in (x, y) if names is not None for name in _listed(names)]
        self.epoch = whole_number("epoch", options.pop("epoch", 0))
        self._dataset, self._x, self._y = dataset, x, y
        self._options = {"batch_size": batch_size, "features": used, **options}
        self._lock = threading.Lock()
        self._stream: Stream | None = None
        self._coming: tuple[int, int] | None = None
        self._given: set[int] = set()
        stream = self._open()
        for name in set(used) - set(stream._builder.specs):
            raise RequestError(unknown_name("feature", name, stream._builder.specs))
        # Keras asks for the length once, but packing gives each epoch its own.
        if self._options.get("pack") is not None:
            raise RequestError("For packed batches, give fit a generator over the stream.")
        self._length = len(stream)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        """Asked for in order, batches are read ahead; otherwise each takes a request."""
        if not 0 <= index < self._length:
            raise RecordIndexError(f"There is no batch {index}: an epoch has {self._length:,}.")
        with self._lock:
            if self._stream and self._coming == (self.epoch, index):
                batch = next(self._stream)
            else:
                batch = self._seek(index)
            self._coming = (self.epoch, index + 1)
            self._given.add(index)
        if self._y is None:
            return (_arrange(batch, self._x),)
        return _arrange(batch, self._x), _arrange(batch, self._y), batch.mask.astype("float32")

    def on_epoch_end(self) -> None:
        """Keras also calls this after a first look, and after every `steps_per_epoch` steps."""
        with self._lock:
            if len(self._given) == self._length:
                self.epoch, self._stream, self._given = self.epoch + 1, None, set()

    def _open(self) -> Stream:
        return self._dataset.batches(epoch=self.epoch, **self._options)

    def _seek(self, index: int) -> Batch:
        stream = self._open()
        stream._move(Bookmark(self.epoch, skip=int(index)))
        if self._coming == (self.epoch, index):
            self._stream = stream
            return next(stream)
        self._stream, stream._plan["steps"] = None, 1
        with stream:
            return next(stream)


def _listed(names: Names) -> list[str]:
    if isinstance(names, str):
        return [names]
    return list(names.values() if isinstance(names, Mapping) else names)


def _arrange(batch: Batch, names: Names) -> Any:
    if isinstance(names, Mapping):
        return {key: _arrange(batch, name) for key, name in names.items()}
    if not isinstance(names, str):
        return tuple(_arrange(batch, name) for name in names)
    array = require_dense(names, batch[names], "Keras")
    if keras.backend.backend() == "jax":
        import jax

        return array if jax.config.jax_enable_x64 else narrowed(names, array)
    return array
