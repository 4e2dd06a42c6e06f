"""What reaches DataLoader workers that are already running."""

from collections.abc import Callable
from typing import Any

import torch

from ..core.schedule import MAX_EVERY
from ..core.state import Bookmark


class Shared:
    """What a training process and its DataLoader workers agree on, in shared memory."""

    _EPOCH, _LOADS, _IS_LOADED, _HAS_WORKERS = range(4)
    _PLACE = slice(4, 9)
    _WHOLE_EPOCH = 9

    def __init__(self) -> None:
        self.__setstate__(torch.zeros((3, MAX_EVERY), dtype=torch.int64))

    def __getstate__(self) -> Any:
        return self._tensor

    def __setstate__(self, tensor: Any) -> None:
        self._tensor = tensor.share_memory_()
        self._values, self._begun, self._finished = self._tensor.numpy()

    @property
    def epoch(self) -> int:
        return int(self._values[self._EPOCH])

    @property
    def has_workers(self) -> bool:
        return bool(self._values[self._HAS_WORKERS])

    @has_workers.setter
    def has_workers(self, value: bool) -> None:
        self._values[self._HAS_WORKERS] = value

    @property
    def whole_epoch(self) -> int:
        """The epoch at which the last pass that was read whole began, or -1."""
        return int(self._values[self._WHOLE_EPOCH]) - 1

    @whole_epoch.setter
    def whole_epoch(self, epoch: int) -> None:
        self._values[self._WHOLE_EPOCH] = epoch + 1

    @property
    def resume(self) -> Bookmark | None:
        epoch, position, *window = self._values[self._PLACE].tolist()
        spelled = ":".join(map(str, window)) if any(window) else None
        return Bookmark(epoch, position, spelled) if self._values[self._IS_LOADED] else None

    def set_epoch(self, epoch: int) -> None:
        self._values[self._EPOCH], self.has_workers = epoch, False
        if (resume := self.resume) and epoch > resume.epoch:
            self._values[self._IS_LOADED] = False

    def load(self, bookmark: Bookmark) -> None:
        self._values[self._LOADS] += 1
        self._values[self._PLACE] = (
            *bookmark[:2],
            *map(int, (bookmark.window or "0:0:0").split(":")),
        )
        self._values[self._IS_LOADED], self.has_workers = True, False
        self._begun[:] = self._finished[:] = 0

    def begin(self, turn: int, workers: int, end_epoch: int | None) -> Callable[[], None]:
        """Call the result at the end of the pass. A loaded state is spent once all workers have."""
        self._begun[turn] += 1
        count, loads, resume = self._begun[turn], self._values[self._LOADS], self.resume

        def finish() -> None:
            is_reached = resume and end_epoch and resume[:2] <= (end_epoch, 0)
            if is_reached and loads == self._values[self._LOADS]:
                self._finished[turn] = count
                if (self._finished[:workers] == count).all():
                    self._values[self._IS_LOADED] = False

        return finish
