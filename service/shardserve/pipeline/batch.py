"""A batch as the server holds it: its rows, and each output's columns."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

from shardserve.decode.protocol import Decoded
from shardserve_client.core import wire
from shardserve_client.core.batch import DATASETS, SOURCES
from shardserve_client.core.columns import Column
from shardserve_client.core.packing import ROW_SIZES
from shardserve_client.core.rows import RECORD_STEPS, STEPS
from shardserve_client.core.schedule import Step

from .views.selection import Numbers


@dataclass(slots=True)
class Rows:
    """One rank's share of a step."""

    step: Step
    cursors: Numbers
    """Each record's epoch and position, `[records, 2]`."""
    real: int
    """How many of the records are not padding."""
    row_sizes: Numbers | None = None
    """With packing, the records in each row; with chunks, the segments."""
    next_window: str | None = None
    """With bucketing, the window that the step leaves unfinished."""


@dataclass(slots=True)
class BatchColumns:
    """What `Job.build` gives. Each output is in either `stored` or `decoded`."""

    rows: Rows
    indices: Numbers
    """Each record's number in its stored dataset."""
    stored: dict[str, list[Column]]
    decoded: dict[str, Decoded]
    needs_decoding: bool
    """Whether decoding is left to the client, which then needs the cursors."""
    datasets: Numbers | None = None
    sources: Numbers | None = None
    """In a mix, the stored dataset and the source of each record."""
    steps: Numbers | None = None
    record_steps: Numbers | None = None
    """For windows and segments of chunks, where each lies in its record, and that one's length."""

    def to_frame(self) -> wire.Frame:
        rows, step = self.rows, self.rows.step
        metadata = {"next_window": rows.next_window} if rows.next_window else {}
        metadata.update(
            epoch=str(step.start.epoch),
            position=str(step.start.position),
            next_epoch=str(step.after.epoch),
            next_position=str(step.after.position),
            rows=str(rows.real),
        )
        outputs = self.stored | {name: d.to_columns() for name, d in self.decoded.items()}
        names = _tensor_names(tuple(outputs), tuple(map(len, outputs.values())))
        parts = chain(
            (rows.row_sizes, self.indices, self.datasets, self.sources),
            (self.steps, self.record_steps),
            *chain.from_iterable(outputs.values()),
            [rows.cursors if self.needs_decoding else None],
        )
        tensors = {name: part for name, part in zip(names, parts, strict=True) if part is not None}
        return wire.Frame(metadata, tensors)

    def to_equal_frames(self, metadata: Sequence[bytes]) -> list[wire.Piece]:
        """The rows, dealt evenly into encoded frames. All must have one size, and no fault."""
        notes = {wire.tensor_names(name, 1)[0] for name in self.decoded}
        return wire.encode_equal_frames(self.to_frame().tensors, notes, metadata)


def plain_tensor_names(outputs: Mapping[str, Sized]) -> tuple[bytes, ...]:
    """The names in a frame that has only record numbers and these outputs' stored columns."""
    parts = (wire.tensor_names(name, n) for name in outputs for n in range(len(outputs[name])))
    return tuple(name.encode() for name in chain([wire.INDICES], *parts))


@lru_cache(maxsize=32)
def _tensor_names(outputs: tuple[str, ...], column_counts: tuple[int, ...]) -> list[str]:
    """A name for each part that `to_frame` lists. A stream's frames all have the same."""
    names = [ROW_SIZES, wire.INDICES, DATASETS, SOURCES, STEPS, RECORD_STEPS]
    for output, count in zip(outputs, column_counts, strict=True):
        names += (name for number in range(count) for name in wire.tensor_names(output, number))
    return [*names, wire.PLACES]
