"""The loader: a sized iterable of batches that keeps its own epoch and position."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from ..adapting import choose_extras, convert_batch, extras_of, require_unused
from ..core.arguments import whole_number
from ..core.batch import Batch
from ..core.plan import ResumePoint
from ..dataset import Dataset
from ..errors import RequestError
from ..ranks import detect
from ..stream import Stream, plan_of, replan, steps_left
from . import lightning
from .batch import TorchBatch, as_jagged_tensors
from .transfer import Transfer

_LOOKS_BEFORE_WARNING = 5


class Loader:
    """Batches of tensors, an epoch in each pass. It takes the options of `Dataset.batches`.

    It is not a DataLoader, so no framework shards it again, and `rank` defaults to "auto".
    `extras` names attributes of each batch to put among its keys, where they survive frameworks
    that rebuild dicts. `transform` is given each NumPy batch, on `workers` threads. `pin_memory`
    and `device` take effect in the background.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        features: Any = None,
        *,
        extras: Sequence[str] = ("mask",),
        transform: Callable[[Batch], Mapping[str, Any]] | None = None,
        workers: int = 1,
        pin_memory: bool = False,
        device: Any = None,
        **options: Any,
    ) -> None:
        if options.pop("epochs", 1) != 1:
            raise RequestError("A Loader takes no epochs=: each pass over it is the next epoch.")
        if options.get("rank") is None:
            options["rank"] = "auto"
        elif options["rank"] != "auto" and "world_size" not in options and _processes() > 1:
            raise RequestError(
                f"This job has {_processes()} processes; pass world_size= with rank=."
            )
        self._first_epoch = whole_number("epoch", options.pop("epoch", 0))
        self._dataset = dataset
        self._options = {"batch_size": batch_size, "features": features, **options}
        self._extras = choose_extras(extras)
        self._transform, self._workers = transform, whole_number("workers", workers, 1, 1024)
        self._pin_memory = pin_memory
        self._device = None if device is None else torch.device(device)
        self._length: tuple[object, int] | None = None
        self._looks = 0
        # Bad options are reported here. The rank may not be known until a pass starts.
        stream = self._open(self._first_epoch, **{"rank": 0} if options["rank"] == "auto" else {})
        require_unused(self._extras, plan_of(stream).features if transform is None else ())
        self._beginning = stream.state_dict()
        if transform is not None:
            stream.map(transform)
        self._move(self._start_of(self._first_epoch))

    @property
    def epoch(self) -> int:
        """The epoch of the next batch. It goes up as an epoch's last batch is handed over."""
        return int(self._state["epoch"])

    @property
    def batch_sampler(self) -> Any:
        """For Lightning, which tells it when a pass begins."""
        return lightning.BatchSampler(self)

    def __len__(self) -> int:
        """The steps of a whole epoch, which are the same on every rank."""
        epoch = self._next_start()["epoch"] if self._options.get("pack") else self._first_epoch
        key = detect(), epoch
        if self._length is None or self._length[0] != key:
            self._length = key, len(self._open(epoch))
        return self._length[1]

    def __iter__(self) -> Iterator[TorchBatch]:
        lightning.align_epochs()
        return self._read()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A loaded state that is in it, or past it, is kept."""
        epoch = whole_number("epoch", epoch)
        if self._is_loaded and epoch <= self._start["epoch"]:
            self._is_next_empty = epoch < self._start["epoch"]
        else:
            self._move(self._start_of(epoch))

    def state_dict(self) -> dict[str, Any]:
        """Small JSON that resumes after the last batch handed over; the same on every rank."""
        return dict(self._state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass begin there, with any batch size and any number of processes."""
        stream = self._open(0, epochs=None, rank=0)
        stream.load_state_dict(state)
        self._move(stream.state_dict(), is_loaded=True)
        replan(stream, ResumePoint(0))
        self._beginning = stream.state_dict()  # A state can settle how later epochs are ordered.
        lightning.align_batches(self)

    def _open(self, epoch: int, **changes: Any) -> Stream:
        return self._dataset.batches(**{**self._options, "epoch": epoch, **changes})

    def _steps_left(self) -> int:
        stream = self._open(self.epoch)
        stream.load_state_dict(self._state)
        return steps_left(stream)

    def _start_of(self, epoch: int) -> dict[str, Any]:
        return {**self._beginning, "epoch": epoch}

    def _move(self, state: dict[str, Any], is_loaded: bool = False) -> None:
        self._start = state
        """Where the pass began, or will."""
        self._state = state
        self._taken = 0
        """Batches handed over since then."""
        self._is_loaded, self._is_next_empty = is_loaded, False

    def _next_start(self) -> dict[str, Any]:
        """A pass that was left early has ended its epoch, unless it was a look at one batch."""
        return self._start_of(self._start["epoch"] + 1) if self._taken > 1 else self._start

    def _read(self) -> Iterator[TorchBatch]:
        if self._is_next_empty:
            self._is_next_empty = False
            return
        self._count_looks()
        self._move(self._next_start(), self._is_loaded)
        epoch = self.epoch
        convert, transfer = partial(_convert, self._extras), None
        with self._open(epoch) as stream:
            stream.load_state_dict(self._start)
            if self._transform:
                stream.map(self._transform, self._workers)
            if self._pin_memory or self._device is not None:
                transfer = Transfer(self._device, self._pin_memory)
                stream.map(lambda batch: transfer.send(convert(batch)))
            for batch, is_last in self._mark_last(stream):
                if transfer:
                    transfer.receive(batch)
                else:
                    batch = convert(batch)
                if is_last:  # Lightning stops at `len`, and saves before it would ask for more.
                    self._move(self._start_of(epoch + 1))
                    batch.state = self.state_dict()
                    if "state" in self._extras:
                        batch["state"] = batch.state
                    yield batch
                    return
                self._state, self._taken = batch.state, self._taken + 1
                self._is_loaded = self._is_loaded and self._taken == 1
                yield batch
        self._move(self._start_of(epoch + 1))  # Too little was left of the epoch for one step.

    def _mark_last(self, stream: Stream) -> Iterator[tuple[Any, bool]]:
        """Each batch, and whether it is the last. An error comes after the batches before it."""
        held = None
        try:
            for batch in stream:
                if held is not None:
                    yield held, False
                held = batch
        except (Exception, KeyboardInterrupt) as error:
            if held is not None and isinstance(error, Exception):
                yield held, False
            self._move(self._state, self._is_loaded)  # Another pass tries again from here.
            raise
        if held is not None:
            yield held, True

    def _count_looks(self) -> None:
        self._looks = self._looks + 1 if self._taken == 1 else 0
        if self._looks == _LOOKS_BEFORE_WARNING and self._options.get("shuffle", True):
            warnings.warn(
                "next(iter(loader)) gives the same batch every time. For one batch after another, "
                "call iter(loader) once and keep the iterator.",
                stacklevel=3,
            )


def _convert(extras: Sequence[str], batch: Any) -> TorchBatch:
    if not isinstance(batch, Batch):
        raise RequestError("transform must return a dict, so that the mask is kept.")
    converted: TorchBatch = convert_batch(batch, as_jagged_tensors, TorchBatch)
    converted.update(extras_of(converted, extras))
    return converted


def _processes() -> int:
    return world.size if (world := detect()) else 1
