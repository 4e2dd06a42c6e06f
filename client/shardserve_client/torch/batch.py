"""Batches of tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from ..adapting import convert_batch, is_numeric
from ..batch import Batch
from ..ragged import Ragged


class RaggedTensor(NamedTuple):
    """Row `i` is `values[offsets[i]:offsets[i + 1]]`, as `torch.nn.EmbeddingBag` takes them."""

    values: Any
    offsets: Any


class TorchBatch(Batch):
    """A Batch whose numbers are tensors, the mask and the indices among them."""

    def __copy__(self) -> Self:
        """DataLoader copies every batch, and the general way takes several times as long."""
        twin = type(self)(self)
        twin.__dict__.update(self.__dict__)
        return twin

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


def as_tensors(name: str, value: Any) -> Any:
    if is_numeric(value):
        try:
            return torch.from_numpy(value)
        except ValueError:  # A transform flipped it, and torch has no negative strides.
            return torch.from_numpy(np.ascontiguousarray(value))
    if isinstance(value, Ragged) and value.dtype.kind != "O":
        return RaggedTensor(as_tensors(name, value.values), torch.from_numpy(value.offsets))
    return value
