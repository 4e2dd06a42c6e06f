"""PyTorch: `DataLoader(TorchDataset(ds, batch_size), batch_size=None)`."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from .adapting import convert_batch, is_numeric, needing
from .arguments import whole_number
from .batch import Batch
from .dataset import Dataset
from .errors import RequestError
from .ragged import Ragged
from .state import Bookmark, to_state
from .stream import Stream

with needing("torch"):
    import torch

__all__ = ["RaggedTensor", "TorchBatch", "TorchDataset"]

# What the training process and its DataLoader workers share, as places in one tensor.
_EPOCH, _HAS_RESUME, _USES_WORKERS = range(3)
_RESUME = slice(3, 8)


class RaggedTensor(NamedTuple):
    """Row `i` is `values[offsets[i]:offsets[i + 1]]`, as `torch.nn.EmbeddingBag` takes them."""

    values: Any
    offsets: Any


class TorchBatch(Batch):
    """A Batch whose numbers are tensors, the mask and the indices among them."""

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        return self._apply(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        return self._apply(torch.Tensor.pin_memory)

    def _apply(self, change: Callable[[Any], Any]) -> Self:
        def convert(name: str, value: Any) -> Any:
            if isinstance(value, RaggedTensor):
                return RaggedTensor(convert(name, value.values), change(value.offsets))
            return change(value) if isinstance(value, torch.Tensor) else value

        changed: Self = convert_batch(self, convert, type(self))
        return changed


class TorchDataset(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """Takes the options of `Dataset.batches`. Each pass gives the epoch that `set_epoch` chose.

    Of N workers each reads every Nth step, so the batches do not depend on N. `rank` and
    `world_size` default to those of `torch.distributed`. `transform` is given each NumPy batch.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        features: Any = None,
        *,
        transform: Callable[[Batch], Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        self._dataset = dataset
        self._options = {"batch_size": batch_size, "features": features, **options}
        self._transform = transform
        self._world = _joined_world() or _launched_world()
        self._shared = torch.zeros(_RESUME.stop, dtype=torch.int64).share_memory_()
        self._shared[_EPOCH] = whole_number("epoch", self._options.pop("epoch", 0))
        self._reached: Bookmark | None = None
        self._open()  # Bad options are reported here, not from inside a worker.

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker is not in the process group.
        return {**vars(self), "_world": _joined_world() or self._world}

    def __len__(self) -> int:
        return len(self._open())

    def __iter__(self) -> Iterator[TorchBatch]:
        stream, worker = self._open(), torch.utils.data.get_worker_info()
        start = self._reached = self._start(stream)
        self._shared[_USES_WORKERS] = worker is not None
        turn, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        stream._move(start._replace(skip=turn), workers)
        return self._read(stream.map(self._transform) if self._transform else stream)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A loaded state holds until this moves past it."""
        self._shared[_EPOCH], self._reached = whole_number("epoch", epoch), None
        self._shared[_USES_WORKERS] = False
        if epoch > self._shared[_RESUME][0]:
            self._shared[_HAS_RESUME] = False

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch given. With workers, save `batch.state` instead."""
        if self._shared[_USES_WORKERS]:
            raise RequestError(
                "DataLoader workers read ahead, so the dataset cannot know which batches have "
                "been used. Save batch.state, of the last batch that was."
            )
        stream = self._open()
        return to_state(stream._identity, self._reached or self._start(stream))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass begin there, with any number of workers or ranks."""
        stream = self._open()
        epoch, position, window, _ = stream._read_state(state)
        end = stream._schedule.end_epoch
        if epoch < self._shared[_EPOCH] or (end is not None and (epoch, position) > (end, 0)):
            self._shared[_EPOCH] = epoch
        numbers = map(int, (window or "0:0:0").split(":"))
        self._shared[_RESUME] = torch.tensor([epoch, position, *numbers])
        self._shared[_HAS_RESUME], self._shared[_USES_WORKERS], self._reached = True, False, None

    def _open(self) -> Stream:
        options, world = dict(self._options), _joined_world() or self._world
        if options.get("rank") is None:
            options["rank"], size = world or (None, 1)
            if options.setdefault("world_size", size) != size:
                raise RequestError(f"This job's world size is {size}; for another, pass rank= too.")
        elif world and world[1] > 1 and "world_size" not in options:
            raise RequestError(f"This job has {world[1]} processes; pass world_size= with rank=.")
        return self._dataset.batches(epoch=int(self._shared[_EPOCH]), **options)

    def _start(self, stream: Stream) -> Bookmark:
        if not self._shared[_HAS_RESUME]:
            return stream._bookmark
        epoch, position, *window = self._shared[_RESUME].tolist()
        return Bookmark(epoch, position, ":".join(map(str, window)) if any(window) else None)

    def _read(self, stream: Stream) -> Iterator[TorchBatch]:
        end = stream._schedule.end_epoch
        with stream:
            for batch in stream:
                if not isinstance(batch, Batch):
                    raise RequestError("transform must return a dict, so that the mask is kept.")
                converted = convert_batch(batch, _as_tensors, TorchBatch)
                self._reached = stream._bookmark
                if end is not None and self._reached.epoch >= end:
                    # However far a wrapped step ran on, the next pass begins its epoch afresh.
                    self._reached = Bookmark(end)
                    converted.state = to_state(stream._identity, self._reached)
                yield converted


def _as_tensors(name: str, value: Any) -> Any:
    if is_numeric(value):
        try:
            return torch.from_numpy(value)
        except ValueError:  # A transform flipped it, and torch has no negative strides.
            return torch.from_numpy(np.ascontiguousarray(value))
    if isinstance(value, Ragged) and value.dtype.kind != "O":
        return RaggedTensor(_as_tensors(name, value.values), torch.from_numpy(value.offsets))
    return value


def _joined_world() -> tuple[int, int] | None:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    return torch.distributed.get_rank(), torch.distributed.get_world_size()


def _launched_world() -> tuple[int, int] | None:
    """torchrun names the world in the environment, before the process group exists."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else None
