"""The hooks that keep Lightning's counts of epochs and batches in step with a Loader.

Lightning ends an epoch by its own count of batches, which it restores from a checkpoint as it was
saved. That count is wrong once the number of processes or the batch size has changed, and would
cut the epoch short. Lightning also takes an epoch that `max_steps` stopped for a finished one. It
has no public way to correct either, so this module sets the counters of its fit loop. Nothing is
changed unless that loop is the caller.
"""

import os
import sys
from functools import partial
from typing import Any, Self

from ..adapting import find_caller
from ..ranks import World, detect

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
            if not (loader._loaded or is_borrowed(loader)):
                loader.set_epoch(loader._first_epoch)
            return
        loader.set_epoch(loader._first_epoch + (0 if loop.trainer.overfit_batches else epoch))
        if _is_only_loader(loop) and (steps := _set_limit(loop, loader)) != loop.max_batches:
            loop.max_batches = loop._data_fetcher.length = steps  # Packed epochs differ in length.
            if isinstance(share := loop.trainer.val_check_interval, float):
                loop.trainer.val_check_batch = max(1, int(steps * share))


def world() -> World | None:
    """This process's place as Lightning sees it, for when there is no process group."""
    if loop := find_caller(*_LOOPS):
        return World(loop.trainer.global_rank, loop.trainer.world_size)
    # Its launcher runs the script again with no RANK. Until `fit`, each copy does as the first did.
    is_imported = "lightning" in sys.modules or "lightning_fabric" in sys.modules
    return World(0, 1) if is_imported and "NODE_RANK" in os.environ and not detect() else None


def is_fetching() -> bool:
    """Whether Lightning itself is asking for a batch."""
    return find_caller("utilities.combined_loader") is not None


def is_borrowed(loader: Any) -> bool:
    """Whether a hook or an evaluation is reading the training loader, whose place must not move."""
    if (loop := find_caller(*_LOOPS)) is None:
        return False
    fit = loop.trainer.fit_loop
    if fit._combined_loader is None or all(o is not loader for o in fit._combined_loader.flattened):
        return False
    return not (loop in (fit, fit.epoch_loop) and is_fetching())


def is_saving_in_step() -> bool:
    """Whether a checkpoint is being saved before the last batch has been trained on."""
    if (loop := _fit_loop()) is None:
        return False
    batches, fetcher = loop.epoch_loop.batch_progress, loop._data_fetcher
    if batches.current.processed < batches.current.ready:
        return True
    # The fetcher of a `dataloader_iter` step has no `batches`, and may take any number.
    if hasattr(fetcher, "batches") and fetcher.fetched > batches.current.ready + len(
        fetcher.batches
    ):
        batches.is_last_batch = False  # The batch failed on its way to the device.
        return True
    return False


def align_epochs() -> None:
    """Before a checkpoint's states are loaded: resume in its epoch only if batches are left."""
    loop = _fit_loop()
    if loop is None or loop._data_fetcher:
        return
    if not loop._combined_loader_states_to_load:
        loop.on_load_checkpoint = partial(_load_late, loop)
        return
    epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
    if batches.current.processed < batches.current.ready:  # That step is taken again.
        batches.current.reset_on_restart()
        batches.total.reset_on_restart()
        batches.is_last_batch = False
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
        if batches.is_last_batch:
            loader._loaded = None
        return
    limit = _set_limit(loop, loader)
    if batches.is_last_batch or (batches.current.ready and not loader.state_dict()["position"]):
        done = limit
    else:
        done = max(0, min(len(loader) - loader._steps_left(), limit - 1))
    if done == limit and loop.trainer.overfit_batches:
        loader._loaded = None  # The next epoch has the same batches.
    loop.epoch_loop.update_restart_stage()
    counts = batches.current
    counts.ready = counts.started = counts.processed = done
    counts.completed = done - loop.epoch_loop.restarted_on_train_batch_end


def _load_late(loop: Any, state: dict[str, Any]) -> None:
    """Have loaders that were set up before the checkpoint was read be set up again.

    `estimated_stepping_batches` sets them up early, and Lightning then never loads their states.
    """
    type(loop).on_load_checkpoint(loop, state)
    if find_caller(*_LOOPS) is None:  # A tuner may restore a checkpoint while the loop runs.
        loop._combined_loader = loop._data_fetcher = None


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
