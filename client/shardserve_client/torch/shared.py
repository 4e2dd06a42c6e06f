"""The state that a TorchDataset shares with DataLoader workers that are already running."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from ..core.plan import ResumePoint
from ..core.schedule import MAX_EVERY


class SharedState(ctypes.Structure):
    """An epoch and a loaded state, in the memory of a tensor that torch passes to its workers."""

    _fields_ = (
        ("epoch", ctypes.c_int64),
        ("whole_epoch", ctypes.c_int64),  # Where the last pass that was read whole began, or -1.
        ("has_workers", ctypes.c_bool),
        ("_is_loaded", ctypes.c_bool),
        ("_loads", ctypes.c_int64),
        ("_point", ctypes.c_int64 * 5),
        ("_begun", ctypes.c_int64 * MAX_EVERY),
        ("_finished", ctypes.c_int64 * MAX_EVERY),
    )

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (self._tensor,)

    @property
    def resume(self) -> ResumePoint | None:
        epoch, position, *window = self._point
        spelled = ":".join(map(str, window)) if any(window) else None
        return ResumePoint(epoch, position, spelled) if self._is_loaded else None

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self.has_workers = epoch, False
        if (resume := self.resume) and epoch > resume.epoch:
            self._is_loaded = False

    def load(self, point: ResumePoint) -> None:
        self._loads += 1
        self._point[:] = *point[:2], *map(int, (point.window or "0:0:0").split(":"))
        self._is_loaded, self.has_workers = True, False
        self._begun[:] = self._finished[:] = [0] * MAX_EVERY

    def begin(self, turn: int, workers: int, end_epoch: int | None) -> Callable[[], None]:
        """Call the result at the end of the pass. A loaded state is spent once all workers have."""
        self._begun[turn] += 1
        count, loads, resume = self._begun[turn], self._loads, self.resume

        def finish() -> None:
            if resume and end_epoch and resume[:2] <= (end_epoch, 0) and loads == self._loads:
                self._finished[turn] = count
                if self._finished[:workers] == [count] * workers:
                    self._is_loaded = False

        return finish


def new_shared_state() -> SharedState:
    state = _attach(torch.zeros(ctypes.sizeof(SharedState), dtype=torch.uint8))
    state.whole_epoch = -1
    return state


def _attach(tensor: Any) -> SharedState:
    state = SharedState.from_buffer(tensor.share_memory_().numpy())
    state._tensor = tensor
    return state
