"""Batches of tensors."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from ..adapting import convert_batch, is_numeric
from ..core.arguments import whole_number
from ..core.batch import PER_FEATURE, PER_ROW, Batch
from ..core.ragged import Ragged
from ..errors import RequestError


class RaggedTensor(NamedTuple):
    """Rows of differing lengths, as `torch.nn.EmbeddingBag` takes them.

    Row `i` is `values[offsets[i]:offsets[i + 1]]`. It is a tuple, so `[0]` is `values`.
    """

    values: Any
    offsets: Any

    def unbind(self) -> tuple[Any, ...]:
        """The rows, which share the memory of `values`."""
        edges = pairwise(self.offsets.tolist())
        if not isinstance(inner := self.values, RaggedTensor):
            return tuple(self.values[start:stop] for start, stop in edges)
        return tuple(inner._rows(start, stop) for start, stop in edges)

    def to_dense(self, fill: Any = 0, length: int | None = None) -> Any:
        """One tensor, with every row padded to `length`, or to the longest."""
        items = self.values.to_dense(fill) if isinstance(self.values, RaggedTensor) else self.values
        lengths = self.offsets.diff()
        longest = int(lengths.max()) if len(lengths) else 0
        length = longest if length is None else whole_number("length", length, longest)
        if not (items.is_floating_point() or items.is_complex()):
            held = torch.tensor(fill).to(items.dtype).item()
            if held != fill:
                raise RequestError(f"The fill {fill!r} cannot be held by {items.dtype}.")
        dense = items.new_full((len(lengths), length, *items.shape[1:]), fill)
        is_item = torch.arange(length, device=items.device) < lengths[:, None]
        # Not `dense[is_item] = items`, which torch lacks for the wider unsigned types.
        signed = _SIGNED.get(items.dtype)
        target, items = (dense.view(signed), items.view(signed)) if signed else (dense, items)
        target[is_item] = items[self.offsets[0] : self.offsets[-1]]
        return dense

    def _rows(self, start: int, stop: int) -> "RaggedTensor":
        offsets = self.offsets[start : stop + 1]
        first, last = int(offsets[0]), int(offsets[-1])
        is_nested = isinstance(self.values, RaggedTensor)
        values = self.values._rows(first, last) if is_nested else self.values[first:last]
        return RaggedTensor(values, offsets - first)


_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class TorchBatch(Batch):
    """A Batch whose numbers are tensors, the mask and the indices among them."""

    def __getattr__(self, name: str) -> Any:
        if name not in (*PER_ROW, *PER_FEATURE, "epoch", "state"):
            raise AttributeError(f"'TorchBatch' object has no attribute {name!r}")
        raise AttributeError(
            f"This batch has no {name!r} attribute: it was rebuilt from its items, as DDP, FSDP "
            f"and Lightning's precision plugins do. Read batch[{name!r}], which "
            f"Loader(..., extras=[{name!r}]) provides."
        )

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        return self._apply(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        return self._apply(torch.Tensor.pin_memory)

    def _apply(self, change: Callable[[Any], Any]) -> Self:
        # A tensor that is both an item and an attribute is changed once.
        changed: dict[int, Any] = {}

        def convert(name: str, value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                if id(value) not in changed:
                    changed[id(value)] = change(value)
                return changed[id(value)]
            if isinstance(value, RaggedTensor):
                return RaggedTensor(convert(name, value.values), convert(name, value.offsets))
            if type(value) is dict:
                return {key: convert(name, part) for key, part in value.items()}
            return value

        batch: Self = convert_batch(self, convert, type(self))
        return batch


def as_tensors(name: str, value: Any) -> Any:
    if is_numeric(value):
        try:
            return torch.from_numpy(value)
        except ValueError:  # A transform flipped it, and torch has no negative strides.
            return torch.from_numpy(np.ascontiguousarray(value))
    if isinstance(value, Ragged) and value.dtype.kind != "O":
        return RaggedTensor(as_tensors(name, value.values), torch.from_numpy(value.offsets))
    return value


def as_jagged_tensors(name: str, value: Any) -> Any:
    """As `as_tensors`, but rows with one ragged axis become torch's own jagged tensors."""
    if type(value) is np.ndarray:  # Nearly every value of every batch, so it is kept short.
        try:
            return torch.from_numpy(value)
        except (TypeError, ValueError):
            pass
    if not (isinstance(value, Ragged) and is_numeric(value.values)):
        return as_tensors(name, value)
    lengths = value.lengths
    # Without these bounds, torch pads to the length of the whole batch, or waits for the device.
    return torch.nested.nested_tensor_from_jagged(
        *as_tensors(name, value), min_seqlen=int(lengths.min()), max_seqlen=int(lengths.max())
    )
