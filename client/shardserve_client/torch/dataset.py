"""A dataset that a DataLoader reads."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ..adapting import convert_batch, find_caller
from ..core.arguments import whole_number
from ..core.batch import Batch
from ..core.plan import ResumePoint
from ..core.schedule import MAX_EVERY, Cursor
from ..core.state import from_state, identity_of, to_state
from ..dataset import Dataset
from ..errors import RequestError
from ..ranks import torch_world
from ..stream import Stream, plan_of, replan, resume_point
from .batch import TorchBatch, as_tensors
from .shared import new_shared_state


class TorchDataset(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """An iterable dataset of batches. Each pass gives the epoch that `set_epoch` chose.

    It takes the options of `Dataset.batches`; `rank` and `world_size` default to those of
    `torch.distributed`. Of N workers each reads every Nth step, so the batches do not depend on N.
    `transform` is given each NumPy batch.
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
        self._world = torch_world() or _launched_world()
        self._shared = new_shared_state()
        self._shared.set_epoch(whole_number("epoch", self._options.pop("epoch", 0)))
        self._reached: ResumePoint | None = None
        self._own_start: ResumePoint | None = None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This job has")  # It may yet join a process group.
            self._open()  # Bad options are reported here, not from inside a worker.

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker is not in the process group.
        return {**vars(self), "_world": torch_world() or self._world}

    def __len__(self) -> int:
        return len(self._open())

    def __iter__(self) -> Iterator[TorchBatch]:
        stream, worker = self._open(), torch.utils.data.get_worker_info()
        self._refuse_second_sharding()
        plan = plan_of(stream)
        turn, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        whole_number("num_workers", workers, 1, MAX_EVERY)
        finish = self._shared.begin(turn, workers, plan.schedule.end_epoch)
        self._shared.has_workers = worker is not None
        start = self._own_start or (self._shared.resume or plan.start)._replace(skip=turn)
        self._reached, self._own_start = start, None
        replan(stream, start, every=workers)
        return self._read(stream.map(self._transform) if self._transform else stream, finish)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. One that a loaded state is past gives nothing."""
        self._refuse_second_sharding()
        self._shared.set_epoch(whole_number("epoch", epoch))
        self._reached = None

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch given. With workers, save `batch.state` instead."""
        plan, worker = plan_of(self._open()), torch.utils.data.get_worker_info()
        if self._shared.has_workers and not worker:
            raise RequestError(
                "DataLoader workers read ahead, so the dataset cannot know which batches have "
                "been used. Save batch.state, of the last batch that was."
            )
        reached = self._reached or self._shared.resume or plan.start
        state = to_state(identity_of(plan), reached)
        if worker:  # torchdata's StatefulDataLoader keeps a state for each.
            skip = reached.skip if self._reached else worker.id
            state.update(skip=skip, first_epoch=self._shared.epoch)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass begin there, with any number of workers or ranks."""
        plan = plan_of(self._open())
        point, end = from_state(state, plan), plan.schedule.end_epoch
        if torch.utils.data.get_worker_info():
            self._shared.set_epoch(whole_number("first_epoch", state.get("first_epoch")))
            self._own_start = point._replace(skip=whole_number("skip", state.get("skip")))
            return
        if point.epoch < self._shared.epoch or (end and point[:2] > (end, 0)):
            self._shared.set_epoch(point.epoch)
        self._shared.load(point)
        self._reached = None

    def _open(self) -> Stream:
        options, world = dict(self._options), torch_world() or self._world
        if options.get("rank") is None or (world and options["rank"] == "auto"):
            options["rank"], size = world or (None, 1)
            if options.setdefault("world_size", size) != size:
                raise RequestError(f"This job's world size is {size}; for another, pass rank= too.")
        elif world and world[1] > 1 and "world_size" not in options:
            raise RequestError(f"This job has {world[1]} processes; pass world_size= with rank=.")
        return self._dataset.batches(epoch=self._shared.epoch, **options)

    def _read(self, stream: Stream, finish: Callable[[], None]) -> Iterator[TorchBatch]:
        plan = plan_of(stream)
        first, end = self._shared.epoch, plan.schedule.end_epoch
        is_whole = resume_point(stream)[:2] == (first, 0)
        with stream:
            for batch in stream:
                if not isinstance(batch, Batch):
                    raise RequestError("transform must return a dict, so that the mask is kept.")
                converted = convert_batch(batch, as_tensors, TorchBatch)
                self._reached = resume_point(stream)
                if is_whole and not any(plan.schedule.steps(Cursor(*self._reached[:2]))):
                    self._note_whole_pass(first)  # Lightning does not ask for another batch.
                if end is not None and self._reached.epoch >= end:
                    # However far a wrapped step ran on, the next pass begins its epoch afresh.
                    self._reached = ResumePoint(end)
                    converted.state = to_state(identity_of(plan), self._reached)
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
        if processes > 1 and (size := plan_of(self._open()).schedule.world_size) > 1:
            raise RequestError(
                f"Accelerate is sharding a TorchDataset that is already one of {size} shards, "
                "which would drop records from every epoch. Use Loader, which Accelerate leaves as "
                "it is, or shardserve_client.huggingface.Trainer."
            )


def _launched_world() -> tuple[int, int] | None:
    """torchrun names the world in the environment, before the process group exists."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else None
