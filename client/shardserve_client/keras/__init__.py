"""Keras 3, on any backend: `model.fit(KerasDataset(ds, batch_size, x="image", y="label"))`."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from ..adapting import narrowed, needing, require_dense
from ..core.arguments import whole_number
from ..core.batch import Batch
from ..core.plan import ResumePoint
from ..dataset import Dataset
from ..errors import RecordIndexError, RequestError, unknown_name
from ..stream import Stream, builder_of, plan_of, replan

with needing("keras"):
    import keras

    from .feed import require_not_sharded, take_over

__all__ = ["KerasDataset"]

Names = str | Sequence[str] | Mapping[str, str]


class KerasDataset(keras.utils.PyDataset):  # type: ignore[misc]
    """A PyDataset of `(x, y, sample_weight)`, in which padding rows weigh nothing.

    `x` and `y` are each a feature's name; a list of names, for a tuple; or a dict from the
    model's names to features' names. The other options are those of `Dataset.batches`. Each
    whole pass is the dataset's next epoch, and a `fit` that resumes goes on from its own. Under
    `keras.distribution`, each process reads its own `batch_size` rows of every step.
    """

    def __init__(
        self, dataset: Dataset, batch_size: int, x: Names, y: Names | None = None, **options: Any
    ) -> None:
        super().__init__()
        if "epochs" in options:
            raise RequestError("Keras counts the epochs; pass epochs= to fit.")
        used = [name for names in (x, y) if names is not None for name in _listed(names)]
        self.epoch = whole_number("epoch", options.pop("epoch", 0))
        self._counted = self.epoch
        """What `epoch` is unless the caller has set it."""
        self._offset: int | None = None
        """The epoch that the first pass of the latest `fit` stands for."""
        self._dataset, self._x, self._y = dataset, x, y
        self._asked = {"batch_size": batch_size, "features": used, **options}
        if options.get("apply"):  # Only a batch tells which outputs the transforms give.
            self._asked["features"] = options.get("features")
        self._options: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._stream: Stream | None = None
        self._coming: tuple[int, int] | None = None
        self._given: set[int] = set()
        self._distribute()
        self._builder, self._used = builder_of(self._open()), used
        known = self._seek(0) if options.get("apply") else self._builder.specs
        for name in set(used) - set(known):
            raise RequestError(unknown_name("feature", name, known))

    @property
    def workers(self) -> int:
        """The first thing that Keras asks of a dataset in each `fit`, `evaluate` and `predict`."""
        return 1 if take_over(self) else self._workers

    @workers.setter
    def workers(self, value: int) -> None:
        self._workers = value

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
        for name in self._used if self._is_global else ():
            self._builder.require_fixed_length(name, batch)
        if self._y is None:
            return (_arrange(batch, self._x),)
        return _arrange(batch, self._x), _arrange(batch, self._y), batch.mask.astype("float32")

    def on_epoch_end(self) -> None:
        """Keras also calls this after a first look, and after every `steps_per_epoch` steps."""
        require_not_sharded()
        if len(self._given) == self._length:
            self._go_to(self.epoch + 1)

    def _go_to(self, epoch: int, index: int = 0) -> None:
        with self._lock:
            self.epoch = self._counted = epoch
            self._stream, self._coming, self._given = None, None, set(range(index))

    def _distribute(self) -> None:
        """Choose this process's rows, under the distribution that is now in force."""
        # Keras asks for the length once, but packing gives each epoch its own.
        if self._asked.get("pack") is not None:
            raise RequestError("For packed batches, give fit a generator over the stream.")
        distribution = keras.distribution.distribution()
        options = {**self._asked, **_rank_options(distribution, self._asked)}
        stream = self._dataset.batches(**options)
        schedule = plan_of(stream).schedule
        replicas = getattr(distribution, "num_model_replicas", 1)
        parts = replicas * schedule.world_size // getattr(distribution, "num_data_shards", 1)
        is_uneven = replicas > 1 and schedule.records % schedule.stride % parts
        if schedule.last == "short" and is_uneven:
            options["last"] = "pad"  # Keras gives every replica an equal part of each batch.
        options |= {"rank": plan_of(stream).rank, "world_size": schedule.world_size}
        is_jax = distribution is not None and keras.backend.backend() == "jax"
        self._is_global = is_jax and schedule.world_size > 1
        if options != self._options:
            self._options, self._length = options, len(stream)
            self._stream, self._coming, self._given = None, None, set()

    def _open(self) -> Stream:
        return self._dataset.batches(epoch=self.epoch, **self._options)

    def _seek(self, index: int) -> Batch:
        stream = self._open()
        replan(stream, ResumePoint(self.epoch, skip=int(index)))
        if self._coming == (self.epoch, index):
            self._stream = stream
            return next(stream)
        self._stream = None
        replan(stream, steps=1)
        with stream:
            return next(stream)


def _rank_options(distribution: Any, asked: Mapping[str, Any]) -> dict[str, int]:
    """The rank and world size that a distribution over several processes calls for."""
    if getattr(distribution, "num_processes", 1) == 1:
        return {}
    own = {"rank": distribution.data_shard_id, "world_size": distribution.num_data_shards}
    rank, size = asked.get("rank"), asked.get("world_size", 1)
    if size == 1 and rank != "auto":
        # Without auto_shard_dataset, the caller may have given each process its own dataset.
        return own if distribution.auto_shard_dataset or own["world_size"] == 1 else {}
    is_shared = own["world_size"] < distribution.num_processes
    is_wrong = is_shared and rank not in (None, "auto", own["rank"])
    if is_wrong or size not in (1, own["world_size"]):
        raise RequestError(
            f"Under this distribution the process is rank {own['rank']} of {own['world_size']}, "
            f'not {rank} of {size}. Pass rank="auto" and no world_size.'
        )
    return own if rank in (None, "auto") else {}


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
