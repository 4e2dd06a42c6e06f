"""The loader: a sized iterable of batches that keeps its own epoch and position."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..adapting import choose_extras, require_unused
from ..core.arguments import whole_number
from ..core.batch import Batch
from ..core.plan import ResumePoint
from ..dataset import Dataset
from ..errors import RequestError
from ..ranks import World, detect, torch_world
from ..stream import Stream, plan_of, replan, steps_left
from . import accelerate, lightning
from .batch import TorchBatch
from .reading import Reading, read
from .transfer import Transfer

State = dict[str, Any]

_LOOKS_BEFORE_WARNING = 5
_NOT_A_DATALOADER = (
    "A Loader makes, shards and resumes its own batches. Iterate over it directly, without a "
    "DataLoader, skip_first_batches or setup_dataloaders; where one is needed, use TorchDataset."
)


@dataclass(eq=False)
class _Pass:
    """An iteration over a Loader that has not reached the end of its epoch."""

    start: State
    is_look: bool
    """Whether it has been asked for only one batch, and so is undone if it is left."""
    is_open: bool = True


class Loader:
    """Batches of tensors, an epoch in each pass. It takes the options of `Dataset.batches`.

    It is not a DataLoader, so no framework shards it again, and `rank` defaults to "auto".
    A pass that is left early keeps its place, but a look at one batch changes nothing.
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
        # Bad options are reported here. The rank may not be known until a pass starts.
        stream = self._open(self._first_epoch, **{"rank": 0} if options["rank"] == "auto" else {})
        require_unused(self._extras, plan_of(stream).features if transform is None else ())
        self._beginning = stream.state_dict()
        if transform is not None:
            stream.map(transform)
        self._state = self._previous = self._start_of(self._first_epoch)
        """The places after and before the last batch handed over."""
        self._ahead: tuple[object, Reading | None] | None = None
        """After a whole pass: its end, rank and device, and its stream if that goes on."""
        self._move(self._state)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch. It goes up as an epoch's last batch is handed over."""
        return int(self._state["epoch"])

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Read by `isinstance`, which is all that `accelerator.prepare` does with a Loader."""
        accelerate.notice_prepare(self)
        return type(self)

    def __getattr__(self, name: str) -> Any:
        if name == "batch_sampler":  # Lightning tells it when a pass begins.
            return lightning.BatchSampler(self)
        advice = f". {_NOT_A_DATALOADER}" if name in ("dataset", "sampler") else ""
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}{advice}")

    def _refuse_index(self, index: object) -> None:
        raise TypeError(_NOT_A_DATALOADER)

    __getitem__ = _refuse_index

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ahead": None, "_pass": None}

    def __len__(self) -> int:
        """The steps of a whole epoch, which are the same on every rank."""
        epoch = self.epoch if self._options.get("pack") else self._first_epoch
        key = _world(), epoch
        if self._length is None or self._length[0] != key:
            self._length = key, len(self._open(epoch))
        return self._length[1]

    def __iter__(self) -> Iterator[TorchBatch]:
        lightning.align_epochs()
        if lightning.is_borrowed(self):
            return (batch for batch, _ in self._read(self._start_of(self._first_epoch)))
        return self._iterate()

    def set_epoch(self, epoch: int) -> None:
        """Begin that epoch with the next pass. A loaded state in it, or past it, is kept."""
        epoch = whole_number("epoch", epoch)
        if (loaded := self._loaded) and epoch <= loaded["epoch"]:
            self._move(loaded, is_loaded=True)
            self._is_next_empty = epoch < loaded["epoch"]
        else:
            self._move(self._start_of(epoch))

    def state_dict(self) -> dict[str, Any]:
        """Small JSON that resumes after the last batch handed over; the same on every rank."""
        return dict(self._previous if lightning.is_saving_in_step() else self._state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass begin there, with any batch size and any number of processes."""
        stream = self._open(0, epochs=None, rank=0)
        stream.load_state_dict(state)
        self._move(stream.state_dict(), is_loaded=True)
        replan(stream, ResumePoint(0))
        self._beginning = stream.state_dict()  # A state can settle how later epochs are ordered.
        lightning.align_batches(self)

    def _open(self, epoch: int, **changes: Any) -> Stream:
        options = {**self._options, "epoch": epoch, **changes}
        if options["rank"] == "auto" and "world_size" not in options and (world := _world()):
            options["rank"], options["world_size"] = world
        return self._dataset.batches(**options)

    def _steps_left(self) -> int:
        stream = self._open(self.epoch)
        stream.load_state_dict(self._state)
        return steps_left(stream)

    def _start_of(self, epoch: int) -> State:
        return {**self._beginning, "epoch": epoch}

    def _move(self, state: State, is_loaded: bool = False) -> None:
        if state != self._state:
            self._ahead = None
        self._state, self._loaded = state, state if is_loaded else None
        self._pass: _Pass | None = None
        """The unfinished pass that reached this place."""
        self._is_next_empty, self._looks = False, 0

    def _read(self, start: State, epochs: int | None = 1) -> Reading:
        stream = self._open(start["epoch"], epochs=epochs)
        stream.load_state_dict(start)
        if self._transform:
            stream.map(self._transform, self._workers)
        is_moved = self._pin_memory or self._device is not None
        transfer = Transfer(self._device, self._pin_memory) if is_moved else None
        return read(stream, self._extras, transfer)

    def _reading_from(self, start: State) -> tuple[Reading, tuple[object, Reading | None]]:
        """The batches of a pass, and what it leaves for the next one if it is read whole.

        Once one whole pass has followed another, one stream serves the rest, so that an epoch's
        edge costs nothing. A transform may be changed between epochs, so it never runs ahead.
        """
        ahead, self._ahead = self._ahead, None
        target = _world(), self._device
        key, next_key = (start, target), (self._start_of(start["epoch"] + 1), target)
        is_apart = self._options.get("last") == "wrap" or self._options.get("pack")
        if not ahead or ahead[0] != key or is_apart or self._transform:
            return self._read(start), (next_key, None)
        reading = ahead[1] or self._read(start, epochs=None)
        return reading, (next_key, reading)

    def _iterate(self) -> Iterator[TorchBatch]:
        if self._is_next_empty:
            self._is_next_empty = False
            return
        if self._looks == _LOOKS_BEFORE_WARNING and self._options.get("shuffle", True):
            _warn(
                "next(iter(loader)) gives the same batch every time. For one batch after another, "
                "call iter(loader) once and keep the iterator."
            )
        other, is_fetched = self._pass, lightning.is_fetching()
        this = _Pass(other.start if other and other.is_look else self._state, not is_fetched)
        is_nested, is_continued = other and other.is_open, other and not other.is_look
        if is_fetched:
            self._loaded = None
        end = self._start_of(this.start["epoch"] + 1)
        reading, ahead = self._reading_from(this.start)
        try:
            for batch, is_last in reading:
                self._previous = self._state
                if is_last:
                    batch.state = dict(end)
                    if "state" in self._extras:
                        batch["state"] = batch.state
                if is_last and not this.is_look:  # Lightning never asks for another batch.
                    self._move(end)
                    self._ahead = ahead
                    yield batch
                    return
                if not (this.is_look and is_nested):
                    self._state, self._pass = batch.state, this
                yield batch
                if this.is_look:
                    this.is_look, self._looks = False, 0
                    if is_continued:
                        _warn(
                            "An earlier pass over this Loader was left unfinished, so this one has "
                            "only the rest of its epoch. Call set_epoch before each pass."
                        )
                if is_last:
                    break
            self._move(end)  # The pass had one batch, or too little was left for a step.
            self._ahead = ahead
        except GeneratorExit:
            this.is_open = False
            if self._pass is this and this.is_look:
                self._state, self._pass, self._looks = this.start, other, self._looks + 1
            raise
        except BaseException:  # Another pass tries again from here.
            if self._pass is this:
                self._pass = None
            raise


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)


def _world() -> World | None:
    return torch_world() or lightning.world() or detect()


def _processes() -> int:
    return world.size if (world := _world()) else 1
