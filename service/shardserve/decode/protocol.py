"""The `Decoder` protocol, its result, and the functions that all decoders use."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from shardserve.execution.memory import claim
from shardserve.execution.parallel import for_each
from shardserve_client.core.columns import Array, Column, Layout, offsets_of, packed_bytes
from shardserve_client.specs import Spec
from shardserve_client.specs.decoded import BadValueError

S = TypeVar("S", bound=Spec)

_PARALLEL_BYTES = 4096
"""Values smaller than this are not worth a second thread."""
_OBJECT_BYTES = 512
"""What Python's objects take for each value while it is decoded."""


class Decoded(NamedTuple):
    """One output of a batch, decoded."""

    items: Array | list[Array]
    """One array if all items must have the same shape."""
    faults: dict[int, str]
    """By item. They travel to the client, which masks the row or raises an error that names it."""
    grouping: Column | None = None
    """A column whose counts, steps and presence group the items in rows, if not one to a row."""
    dtype: str | None = None
    """The items' type, if the spec need not give it."""
    lengths: list[int] | None = None
    """Each item's frames or samples, before padding."""
    transforms: Array | None = None
    """For images, the fields of each row's `Transform`."""
    starts: list[int] | None = None
    """The frame or sample at which each item begins, if the spec leaves that open."""

    def framing_bytes(self) -> int:
        """The size of the copy that `to_columns` makes."""
        return sum(
            sum(map(len, item.flat)) if item.dtype == object else item.nbytes
            for item in self._separate_items() or ()
        )

    def to_columns(self) -> list[Column]:
        """The form on the wire, which the client's `read_decoded` reads."""
        notes: dict[str, Any] = {"faults": sorted(self.faults.items())}
        notes |= {"dtype": self.dtype} if self.dtype else {}
        notes |= {} if self.lengths is None else {"lengths": self.lengths}
        notes |= {} if self.starts is None else {"starts": self.starts}
        values: Any = self.items
        if (items := self._separate_items()) is not None:
            notes |= {} if items is self.items else {"whole": True}
            notes["forms"] = [(_wire_type(item), item.shape) for item in items]
            parts: Any = (b"".join(i.flat) if i.dtype == object else i.ravel() for i in items)
            values = np.frombuffer(bytearray().join(parts), np.uint8)
        columns = [
            self.grouping._replace(values=values, sizes=None) if self.grouping else Column(values),
            Column(np.frombuffer(json.dumps(notes).encode(), np.uint8)),
        ]
        return columns if self.transforms is None else [*columns, Column(self.transforms)]

    def _separate_items(self) -> list[Array] | None:
        """Those to send as bytes, end to end. Safetensors has no objects or complex numbers."""
        if isinstance(self.items, list):
            return self.items
        return [self.items] if self.items.dtype.kind in "Oc" else None


def _wire_type(item: Array) -> str | list[int]:
    return [len(value) for value in item.flat] if item.dtype == object else item.dtype.str


@dataclass
class Decoder(ABC, Generic[S]):
    """The decoder of one output of a plan. Many threads use it at once, each for a whole batch."""

    spec: S
    layout: Layout
    """That of the encoded values, which are the output's first column."""
    seed: int
    view_key: Hashable
    """Equal for plans that read the same records."""
    is_shared: bool = False
    """Whether a stored value is in several rows, as in windows of several steps."""

    @abstractmethod
    def accepts(self, other_layouts: Sequence[Layout]) -> bool:
        """Whether the spec could have chosen these layouts. A plan may bring its own."""

    @abstractmethod
    def row_bytes(self) -> int:
        """The least that a decoded row takes, as far as the spec tells."""

    @abstractmethod
    def decode(self, columns: Sequence[Column], cursors: Array) -> Decoded:
        """`cursors` has each row's epoch and position, which key its random choices."""


def packed_values(column: Column) -> tuple[Array, Array]:
    """A bytes column's values end to end, and their offsets."""
    data, sizes = packed_bytes(column)
    claim(_OBJECT_BYTES * len(sizes))
    return data, offsets_of(sizes)


def split_values(column: Column) -> list[memoryview]:
    data, offsets = packed_values(column)
    memory = data.data
    return [memory[start:stop] for start, stop in pairwise(offsets.tolist())]


def decode_each(work: Callable[[int], None], numbers: Sequence[int], size: int) -> dict[int, str]:
    """Call `work` on values of `size` bytes in all, and give the faults of those that failed."""
    faults = {}

    def attempt(index: int) -> None:
        try:
            work(numbers[index])
        except BadValueError as error:
            faults[numbers[index]] = str(error)

    for_each(attempt, len(numbers), in_parallel=size >= len(numbers) * _PARALLEL_BYTES)
    return faults


def allocate(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """An empty array, which counts against `--batch-memory`."""
    claim(math.prod(shape) * dtype.itemsize)
    return np.empty(shape, dtype)
