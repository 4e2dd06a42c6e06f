"""The decoder of serialized tensors."""

import math
from collections.abc import Sequence

import numpy as np

from shardserve.formats.tensor import decode_tensor
from shardserve_client.core.columns import Array, Column, Layout
from shardserve_client.specs import Tensor
from shardserve_client.specs.decoded import BadValueError

from .protocol import Decoded, Decoder, allocate, decode_each, split_values


class TensorDecoder(Decoder[Tensor]):
    """Gives an item for each value. The batch's first valid tensor decides the type."""

    def accepts(self, other_layouts: Sequence[Layout]) -> bool:
        return self.layout.type == "bytes" and not other_layouts

    def row_bytes(self) -> int:
        if not self.spec._is_dense or self.layout.is_ragged:
            return 0
        return (
            (self.layout.width or 1) * int(math.prod(self.spec.shape)) * self._type("u1").itemsize
        )

    def decode(self, columns: Sequence[Column], cursors: Array) -> Decoded:
        values = split_values(columns[0])
        tensors: dict[int, Array] = {}

        def work(number: int) -> None:
            tensors[number] = self._checked(decode_tensor(values[number]))

        faults = decode_each(work, range(len(values)), size=0)  # Parsing holds Python's lock.
        first = next(iter(tensors.values()), np.empty(0, self._type("f4")))
        if not self.spec._is_dense:
            blank = np.empty(0, first.dtype)
            items = [tensors.get(number, blank) for number in range(len(values))]
            return Decoded(items, faults, columns[0], dtype=first.dtype.str)

        batch = allocate((len(values), *self.spec.shape), first.dtype)
        batch[...] = b"" if batch.dtype == object else 0
        for number, tensor in tensors.items():
            if tensor.dtype == first.dtype:
                batch[number, ...] = tensor
            else:
                faults[number] = f"is {_type_name(tensor)}, in a batch of {_type_name(first)}"
        return Decoded(batch, faults, columns[0], dtype=first.dtype.str)

    def _type(self, default: str) -> np.dtype[np.generic]:
        stored = self.spec.stored_dtype
        return np.dtype("O" if stored == "bytes" else stored or default)

    def _checked(self, tensor: Array) -> Array:
        spec = self.spec
        if spec.shape is not None and not _fits(tensor.shape, spec.shape):
            raise BadValueError(f"should have shape {spec.shape}, but has {tensor.shape}")
        if spec.stored_dtype not in (None, _type_name(tensor)):
            raise BadValueError(f"should be {spec.stored_dtype}, but is {_type_name(tensor)}")
        if spec._converts and tensor.dtype == object:
            raise BadValueError("should be numbers, but is bytes")
        return tensor


def _fits(found: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return len(found) == len(shape) and all(b in (a, -1) for a, b in zip(found, shape, strict=True))


def _type_name(tensor: Array) -> str:
    return "bytes" if tensor.dtype == object else tensor.dtype.name
