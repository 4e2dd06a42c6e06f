"""The hooks that keep Lightning's counts of epochs and batches in step with a Loader.

Lightning ends an epoch by its own count of batches, which it restores from a checkpoint as it was
saved. That count is wrong once the number of processes or the batch size has changed, and would
cut the epoch short. Lightning also takes an epoch that `max_steps` stopped for a finished one. It
has no public way to correct either, so this module sets the counters of its fit loop. Every
function does nothing unless that loop is the caller.
"""

from typing import Any, Self

from ..adapting import find_caller

_LOOPS = tuple(
    f"{package}.loops.{loop}_loop"
    for package in ("lightning.pytorch", "pytorch_lightning")
    for loop in ("fit", "training_epoch", "evaluation", "prediction")
)


class BatchSampler:
    """A stand-in for the sampler whose `set_epoch` Lightning calls before each pass."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    @property
    def sampler(self) -> Self:
        return self

    def set_epoch(self, epoch: int) -> None:
        loader = self._loader
        if (loop := _fit_loop()) is None:
            # Every evaluation reads the same batches, so that its results can be compared.
            if not loader._is_loaded:
                loader.set_epoch(loader._first_epoch)
            return
        loader.set_epoch(loader._first_epoch + epoch)
        if _is_only_loader(loop) and (steps := _set_limit(loop, loader)) != loop.max_batches:
            loop.max_batches = loop._data_fetcher.length = steps  # Packed epochs differ in length.
            if isinstance(share := loop.trainer.val_check_interval, float):
                loop.trainer.val_check_batch = max(1, int(steps * share))


def align_epochs() -> None:
    """Before a checkpoint's states are loaded: resume in its epoch only if batches are left."""
    loop = _fit_loop()
    if loop is None or loop._data_fetcher or not loop._combined_loader_states_to_load:
        return
    epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
    if epochs.current.started < epochs.current.ready:
        batches.reset_on_run()  # The count is still that of the epoch before.
    elif epochs.current.processed < epochs.current.ready:
        return
    elif batches.is_last_batch or not batches.current.ready:
        # With max_steps, Lightning would spend an epoch on one more batch.
        loop._restarting = loop.epoch_loop.restarting = False
    else:
        for counts in (epochs.current, epochs.total):
            counts.processed = counts.completed = counts.ready - 1
        loop.restarting = True


def align_batches(loader: Any) -> None:
    """After a state is loaded: count as done the batches that precede it at today's size."""
    if (loop := _fit_loop()) is None:
        return
    batches = loop.epoch_loop.batch_progress
    if not _is_only_loader(loop):
        # A shorter loader may have cycled into later epochs, and begins each of Lightning's anew.
        loader._is_loaded = not batches.is_last_batch
        return
    limit = _set_limit(loop, loader)
    if batches.is_last_batch or (batches.current.ready and not loader.state_dict()["position"]):
        done = limit
    else:
        done = max(0, min(len(loader) - loader._steps_left(), limit - 1))
    loop.epoch_loop.update_restart_stage()
    counts = batches.current
    counts.ready = counts.started = counts.processed = done
    counts.completed = done - loop.epoch_loop.restarted_on_train_batch_end


def _fit_loop() -> Any:
    loop = find_caller(*_LOOPS)
    return loop if hasattr(loop, "epoch_progress") else None


def _is_only_loader(loop: Any) -> bool:
    return loop._combined_loader is not None and len(loop._combined_loader.flattened) == 1


def _set_limit(loop: Any, loader: Any) -> int:
    """Tell the loop how many batches to take in the loader's next pass, and return that."""
    steps, limit = len(loader), loop.trainer.limit_train_batches
    steps = min(steps, limit) if isinstance(limit, int) else int(steps * limit)
    loop._combined_loader.limits[0] = steps
    return steps
