"""Pinning batches and copying them to a device, ahead of need."""

import warnings
from typing import Any

import torch

from .batch import TorchBatch


class Transfer:
    """The copies of one pass. `send` runs on a background thread, and the rest on the caller's."""

    def __init__(self, device: Any, pin_memory: bool) -> None:
        if pin_memory and not torch.cuda.is_available():
            warnings.warn("pin_memory=True has no effect, as CUDA is not available.", stacklevel=3)
            pin_memory = False
        self._device, self._pin_memory = device, pin_memory
        # The current GPU differs between threads, so it is looked up here.
        self._gpu = self._copies = None
        if device is not None and device.type == "cuda":
            self._gpu = torch.cuda.current_device() if device.index is None else device.index
            self._device = torch.device("cuda", self._gpu)
            self._copies = torch.cuda.Stream(self._device)
        elif pin_memory:
            self._gpu = torch.cuda.current_device()

    def send(self, batch: TorchBatch) -> TorchBatch:
        """The batch, pinned or on the device, once every copy has finished."""
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)  # Or pinning would make a context on GPU 0.
        if self._pin_memory:
            batch = batch.pin_memory()
        if self._copies is None:
            return batch if self._device is None else batch.to(self._device)
        with torch.cuda.stream(self._copies):  # The copies overlap with the training step.
            batch = batch.to(self._device, non_blocking=True)
        self._copies.synchronize()
        return batch

    def receive(self, batch: TorchBatch) -> None:
        """Keep the allocator from reusing the batch's memory while the caller's kernels read it."""
        if self._copies is not None:
            stream = torch.cuda.current_stream(self._device)
            batch._apply(lambda tensor: tensor.record_stream(stream))
