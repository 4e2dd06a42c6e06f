"""A dataset that a DataLoader reads."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ..adapting import convert_batch
from ..core.arguments import whole_number
from ..core.batch import Batch
from ..core.schedule import MAX_EVERY
from ..core.state import Bookmark, to_state
from ..dataset import Dataset
from ..errors import RequestError
from ..stream import Stream
from .batch import TorchBatch, as_tensors
from .callers import find_caller
from .shared import Shared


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
        self._shared = Shared()
        self._shared.set_epoch(whole_number("epoch", self._options.pop("epoch", 0)))
        self._reached: Bookmark | None = None
        self._own_start: Bookmark | None = None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This job has")  # It may yet join a process group.
            self._open()  # Bad options are reported here, not from inside a worker.

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker is not in the process group.
        return {**vars(self), "_world": _joined_world() or self._world}

    def __len__(self) -> int:
        return len(self._open())

    def __iter__(self) -> Iterator[TorchBatch]:
        stream, worker = self._open(), torch.utils.data.get_worker_info()
        self._refuse_second_sharding()
        turn, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        whole_number("num_workers", workers, 1, MAX_EVERY)
        finish = self._shared.begin(turn, workers, stream._schedule.end_epoch)
        self._shared.has_workers = worker is not None
        start = self._own_start or (self._shared.resume or stream._bookmark)._replace(skip=turn)
        self._reached, self._own_start = start, None
        stream._move(start, workers)
        return self._read(stream.map(self._transform) if self._transform else stream, finish)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. One that a loaded state is past gives nothing."""
        self._refuse_second_sharding()
        self._shared.set_epoch(whole_number("epoch", epoch))
        self._reached = None

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch given. With workers, save `batch.state` instead."""
        stream, worker = self._open(), torch.utils.data.get_worker_info()
        if self._shared.has_workers and not worker:
            raise RequestError(
                "DataLoader workers read ahead, so the dataset cannot know which batches have "
                "been used. Save batch.state, of the last batch that was."
            )
        reached = self._reached or self._shared.resume or stream._bookmark
        state = to_state(stream._identity, reached)
        if worker:  # torchdata's StatefulDataLoader keeps a state for each.
            skip = reached.skip if self._reached else worker.id
            state.update(skip=skip, first_epoch=self._shared.epoch)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass begin there, with any number of workers or ranks."""
        stream = self._open()
        bookmark, end = stream._read_state(state), stream._schedule.end_epoch
        if torch.utils.data.get_worker_info():
            self._shared.set_epoch(whole_number("first_epoch", state.get("first_epoch")))
            self._own_start = bookmark._replace(skip=whole_number("skip", state.get("skip")))
            return
        if bookmark.epoch < self._shared.epoch or (end and bookmark[:2] > (end, 0)):
            self._shared.set_epoch(bookmark.epoch)
        self._shared.load(bookmark)
        self._reached = None

    def _open(self) -> Stream:
        options, world = dict(self._options), _joined_world() or self._world
        if options.get("rank") is None:
            options["rank"], size = world or (None, 1)
            if options.setdefault("world_size", size) != size:
                raise RequestError(f"This job's world size is {size}; for another, pass rank= too.")
        elif world and world[1] > 1 and "world_size" not in options:
            raise RequestError(f"This job has {world[1]} processes; pass world_size= with rank=.")
        return self._dataset.batches(epoch=self._shared.epoch, **options)

    def _read(self, stream: Stream, finish: Callable[[], None]) -> Iterator[TorchBatch]:
        first, end = self._shared.epoch, stream._schedule.end_epoch
        is_whole = stream._bookmark[:2] == (first, 0)
        with stream:
            for batch in stream:
                if not isinstance(batch, Batch):
                    raise RequestError("transform must return a dict, so that the mask is kept.")
                converted = convert_batch(batch, as_tensors, TorchBatch)
                self._reached = stream._bookmark
                if is_whole and _is_at_end(stream):
                    self._note_whole_pass(first)  # Lightning does not ask for another batch.
                if end is not None and self._reached.epoch >= end:
                    # However far a wrapped step ran on, the next pass begins its epoch afresh.
                    self._reached = Bookmark(end)
                    converted.state = to_state(stream._identity, self._reached)
                yield converted
        finish()

    def _note_whole_pass(self, epoch: int) -> None:
        if self._shared.whole_epoch == epoch and self._options.get("shuffle", True):
            warnings.warn(
                f"TorchDataset has given epoch {epoch} twice, in the same order and with the same "
                "augmentations. Call set_epoch before each pass, or use Loader, which moves on by "
                "itself. For evaluation, pass shuffle=False.",
                stacklevel=3,
            )
        self._shared.whole_epoch = epoch

    def _refuse_second_sharding(self) -> None:
        """Accelerate, and so Hugging Face's Trainer, shards an iterable dataset by itself."""
        caller = find_caller("accelerate.data_loader")
        if type(caller).__name__ not in ("IterableDatasetShard", "DataLoaderDispatcher"):
            return
        processes = getattr(caller, "state", caller).num_processes
        if processes > 1 and (size := self._open()._schedule.world_size) > 1:
            raise RequestError(
                f"Accelerate is sharding a TorchDataset that is already one of {size} shards, "
                "which would drop records from every epoch. Use Loader, which Accelerate leaves as "
                "it is, or shardserve_client.huggingface.Trainer."
            )


def _is_at_end(stream: Stream) -> bool:
    schedule, (epoch, position) = stream._schedule, stream._bookmark[:2]
    is_tail = schedule.last == "drop" and schedule.records - position < schedule.stride
    return schedule.end_epoch is not None and epoch + is_tail >= schedule.end_epoch


def _joined_world() -> tuple[int, int] | None:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    return torch.distributed.get_rank(), torch.distributed.get_world_size()


def _launched_world() -> tuple[int, int] | None:
    """torchrun names the world in the environment, before the process group exists."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else None
