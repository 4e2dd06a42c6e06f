"""The builders of batches of windows and of chunks, and the choice among all builders."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..errors import RequestError
from ..specs import Image, Padded, Raw, Spec, Tensor, Text, VarLen, Video, bind
from . import wire
from .batch import Batch, BatchBuilder
from .columns import Array, object_array, offsets_of
from .packing import ROW_SIZES, Pack, PackedBuilder
from .ragged import Ragged
from .rows import RECORD_STEPS, STEPS, RowKind, as_var_len, rows_of
from .schema import Schema

Locator = Callable[[int], str]


def choose_builder(
    specs: Mapping[str, Spec], schema: Schema, pack: Pack | None, *locators: Locator
) -> BatchBuilder:
    """`specs` have been through `fit_specs`."""
    if not (rows := rows_of(schema)):
        if pack is None:
            return BatchBuilder(specs, schema, *locators)
        return PackedBuilder(pack, specs, schema, *locators)
    if pack is not None:
        raise RequestError(f"pack fills rows with records, but these rows are {rows}.")
    return (WindowBuilder if rows.name == "windows" else ChunkBuilder)(
        rows, specs, schema, *locators
    )


class WindowBuilder(BatchBuilder):
    """A builder of batches of windows. The server sends them with their edges repeated."""

    def __init__(
        self, rows: RowKind, specs: Mapping[str, Spec], schema: Schema, *locators: Locator
    ) -> None:
        super().__init__(specs, schema, *locators)
        self._has_zeros, self._offsets = rows.has_zeros, {}
        for name, binding in self.bindings.items():
            if span := rows.spans.get(binding.layouts[0].key):  # type: ignore[arg-type]
                self._offsets[name] = np.arange(span.start, span.stop)
                if not _gives_steps(specs[name], binding.layouts[0].type, span.stop - span.start):
                    raise RequestError(
                        f"{specs[name]} does not give an item for each step, so it cannot read "
                        f"the windows of {name!r}."
                    )

    def build(self, frame: wire.Frame) -> Batch:
        batch, steps = super().build(frame), frame.tensors[STEPS]
        batch.steps = np.where(batch.indices < 0, -1, steps)
        for name, offsets in self._offsets.items():
            places = steps[:, None] + offsets
            valid = (places >= 0) & (places < frame.tensors[RECORD_STEPS][:, None])
            value = self._by_step(name, batch[name], len(offsets))
            batch[name] = _cleared(value, valid) if self._has_zeros else value
            batch.valid[name] = valid & batch.mask[:, None]
            batch.lengths.pop(name, None)
        return batch

    def _by_step(self, name: str, value: Array | Ragged, width: int) -> Array | Ragged:
        """`[B, W, ...]`, with another axis if a step has several items."""
        if not isinstance(value, Ragged):  # A clip.
            items = value.reshape(-1, *value.shape[2:])
        elif isinstance(items := value.values, Ragged):  # type: ignore[assignment]
            return value
        count, rest = divmod(len(items), len(value) * width)
        if rest:
            raise RequestError(
                f"A step of {name!r} does not hold whole items of {self.specs[name]}."
            )
        return items.reshape(len(value), width, *[count] * (count > 1), *items.shape[1:])


def _gives_steps(spec: Spec, stored_type: str, width: int) -> bool:
    if isinstance(spec, Video):
        return spec.size is not None and spec.frames in (None, width) and spec.stride == 1
    if isinstance(spec, VarLen):
        return not spec.row_lengths
    return isinstance(spec, Image | Raw | Tensor | Text) and stored_type == "bytes"


def _cleared(value: Array | Ragged, valid: Array) -> Array | Ragged:
    """The windows, with nothing or zeros in the steps that are not valid."""
    if isinstance(value, Ragged):
        steps = value.values
        assert isinstance(steps, Ragged)
        kept = np.repeat(valid.ravel(), len(steps) // valid.size)
        return Ragged(Ragged(steps[kept].values, offsets_of(steps.lengths * kept)), value.offsets)
    if value.dtype == object:
        beyond = value[~valid]
        value[~valid] = object_array(map(_blank, beyond.flat), beyond.size).reshape(beyond.shape)
    else:
        value[~valid] = 0
    return value


def _blank(item: Any) -> Any:
    return np.zeros_like(item) if isinstance(item, np.ndarray) else type(item)()


class ChunkBuilder(PackedBuilder):
    """A builder of batches of chunks. The server sends each segment as if it were a record."""

    def __init__(
        self, rows: RowKind, specs: Mapping[str, Spec], schema: Schema, *locators: Locator
    ) -> None:
        keys = {name: bind(name, spec, schema).layouts[0].key for name, spec in specs.items()}
        cut = {name: str(key) for name, key in keys.items() if key in rows.spans}
        if not cut:
            raise RequestError(f"These rows are chunks of {list(rows.spans)}; read one of those.")
        for name, key in cut.items():
            spec, feature = specs[name], schema[key]
            size = feature.length if feature.feature_list else 1
            if not isinstance(spec, VarLen | Padded) or np.prod(spec.shape) != size:
                item = f"steps of {size} values" if feature.feature_list else "single values"
                raise RequestError(
                    f"The chunks of {name!r} are {item}, which {spec} does not read."
                )
        lengths = {name: rows.spans[key].stop for name, key in cut.items()}
        super().__init__(lengths, specs, schema, *locators)
        for name, key in cut.items():
            if isinstance(spec := specs[name], Padded):  # Only whole rows are padded.
                self.bindings[name] = bind(name, as_var_len(spec, schema[key]), schema)

    def build(self, frame: wire.Frame) -> Batch:
        batch = super().build(frame)
        firsts = offsets_of(frame.tensors[ROW_SIZES])[:-1]
        is_real = firsts < int(frame.metadata["rows"])
        batch.steps = np.where(is_real, frame.tensors[STEPS][firsts], -1)
        return batch
