"""Batches, and the builder that makes them of frames."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..errors import DataError, RequestError, RowError
from ..specs import Output, Spec, bind
from . import wire
from .buffers import BufferPool
from .ragged import Ragged
from .schema import Schema
from .views import seed_number

SOURCES = ":sources"
DATASETS = ":datasets"

# The attributes of a batch that hold an array, and those that hold one for each feature.
PER_ROW = ("mask", "indices", "sources", "steps")
PER_FEATURE = ("lengths", "present", "transforms", "starts", "segment_ids", "positions", "valid")


class Batch(dict[str, Any]):
    """Features by name, each an array or a Ragged with a row for each record."""

    indices: NDArray[np.int64]
    """Each row's record number in its stored dataset; -1 on padding rows."""
    mask: NDArray[np.bool_]
    """False on rows that are only padding, or that are in `errors`."""
    lengths: dict[str, NDArray[np.int64]]
    """For padded features, the items in each row before padding."""
    present: dict[str, NDArray[np.bool_]]
    """For features with a default, False where it stood in."""
    transforms: dict[str, NDArray[np.float32]]
    """For images, each row's 3x3 affine map from stored (x, y, 1) to the pixels given."""
    starts: dict[str, NDArray[np.int64]]
    """For video and audio, the frame or sample of the whole clip at which each row begins."""
    errors: dict[int, str]
    """By row, what went wrong where a spec has `on_error="mask"`."""
    epoch: int
    state: dict[str, Any]
    """Resumes from just after this batch."""
    sources: NDArray[np.int64] | None
    """For a mix, which of its sources each row is from; -1 on padding rows."""
    segment_ids: dict[str, NDArray[np.int64]]
    """For packed features, which of its row's records each item is from: 1, 2, ...; or else 0."""
    positions: dict[str, NDArray[np.int64]]
    """For packed features and chunks, each item's place in its segment."""
    steps: NDArray[np.int64] | None
    """For windows, each row's own step; for chunks, where it begins in its first record."""
    valid: dict[str, NDArray[np.bool_]]
    """For the features of windows, `[B, W]`: False beyond the record's ends."""

    def with_features(self, features: Mapping[str, Any]) -> Self:
        """A batch of other features, with this one's mask, indices, state and the rest."""
        batch = type(self)(features)
        batch.__dict__.update(self.__dict__)
        return batch

    def rngs(self, seed: int = 0) -> list[np.random.Generator]:
        """A random generator for each row, padding rows included, that a resume reproduces.

        It depends on the stream's seed, the epoch, the row's record and `seed`, which tells two
        uses apart. A mix repeats records, so there it also depends on the row's place.
        """
        columns = [self.indices, *(places[:, 0] for places in self.positions.values())]
        if self.steps is not None:
            columns.append(self.steps)
        if self.sources is not None:
            rows = len(self.mask)
            columns += [self.sources, np.arange(rows), np.full(rows, self.state["position"])]
        firsts = [c.values[c.offsets[:-1]] if isinstance(c, Ragged) else c for c in columns]
        shared = [n % 2**64 for n in (self.state["seed"], self.epoch, seed_number(seed))]
        # As 64-bit words, a padding row's -1 is valid, and no two keys run together.
        keys = np.array([[*shared, *[0] * len(firsts)]] * len(self.mask), np.uint64)
        keys[:, len(shared) :] = np.column_stack(firsts).astype(np.uint64)
        return [np.random.default_rng(key) for key in keys.view(np.uint32)]

    def __copy__(self) -> Self:
        return self.with_features(self)


class BatchBuilder:
    """A maker of batches from frames, by specs. A locator names the records of one dataset."""

    def __init__(
        self, specs: Mapping[str, Spec], schema: Schema, *locators: Callable[[int], str]
    ) -> None:
        self.specs = specs
        self.bindings = {name: bind(name, spec, schema) for name, spec in specs.items()}
        self.pack: dict[str, int] = {}
        """The row length of each output that is packed."""
        self._locators = locators
        self._buffers = BufferPool()
        self._names = {
            name: [wire.tensor_names(name, n) for n in range(b.decoded_columns or len(b.layouts))]
            for name, b in self.bindings.items()
        }

    def build(self, frame: wire.Frame) -> Batch:
        batch, rows = Batch(), int(frame.metadata["rows"])
        batch.indices = frame.tensors[wire.INDICES].astype(np.int64)
        batch.mask = np.zeros(len(batch.indices), bool)
        batch.mask[:rows], batch.indices[rows:] = True, -1
        batch.epoch = int(frame.metadata["epoch"])
        batch.lengths, batch.present, batch.transforms, batch.errors = {}, {}, {}, {}
        batch.starts, batch.segment_ids, batch.positions = {}, {}, {}
        batch.steps, batch.valid = None, {}
        sources = frame.tensors.get(SOURCES)
        batch.sources = None if sources is None else np.where(batch.mask, sources, -1)
        with self._buffers.in_use():
            outputs = self.outputs(frame)
        for name, output in outputs.items():
            batch[name] = output.value
            if output.lengths is not None:
                batch.lengths[name] = output.lengths
            if output.present is not None:
                batch.present[name] = output.present
            if output.transforms is not None:
                batch.transforms[name] = output.transforms
            if output.starts is not None:
                batch.starts[name] = output.starts
            for error in output.errors:
                if batch.mask[error.row]:
                    batch.mask[error.row] = False
                    batch.errors[error.row] = self._explain(name, error, frame)
        return batch

    def outputs(self, frame: wire.Frame) -> dict[str, Output]:
        outputs, get_column = {}, partial(wire.get_column, frame.tensors)
        try:
            for name, binding in self.bindings.items():
                outputs[name] = binding.build([*map(get_column, self._names[name])])
            for name, binding in self.bindings.items():
                if binding.finish:
                    outputs[name] = binding.finish(outputs[name], outputs)
        except RowError as error:
            raise DataError(self._explain(name, error, frame), "bad_feature") from None
        except MemoryError as error:
            message = f"There is not enough memory for a batch of {name!r}. {error}"
            raise RequestError(message, "batch_too_large") from None
        return outputs

    def is_padded_to_longest(self, name: str, batch: Batch) -> bool:
        """Whether that feature's second axis can differ from one batch to another."""
        if name not in batch.lengths or name in batch.segment_ids:
            return False
        return not any(getattr(self.specs[name], size, None) for size in ("length", "frames"))

    def require_fixed_length(self, name: str, batch: Batch) -> None:
        """Refuse a feature whose shape would differ between the ranks of one global array."""
        if self.is_padded_to_longest(name, batch):
            raise RequestError(
                f"{name!r} is padded to each rank's longest row, but a global array needs one "
                "shape. Give its spec a length, such as Padded(512)."
            )

    def _explain(self, name: str, error: RowError, frame: wire.Frame) -> str:
        key = self.bindings[name].layouts[0].key or name
        datasets = frame.tensors.get(DATASETS)
        locate = self._locators[0 if datasets is None else datasets[error.row]]
        return f"{locate(int(frame.tensors[wire.INDICES][error.row]))}: {key!r} {error.problem}."
