"""The spec for bounding boxes that follow their image."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

import numpy as np

from ..core.arguments import one_of
from ..core.columns import Array, Column, Layout, offsets_of
from ..core.ragged import Ragged
from ..core.schema import Schema, find_feature
from ..errors import RequestError, RowError
from . import rows
from .base import Binding, Output, Spec
from .images import require_pixels

_DETECTION_API = "image/object/bbox"
_CORNERS = {"yxyx": ("ymin", "xmin", "ymax", "xmax"), "xyxy": ("xmin", "ymin", "xmax", "ymax")}
_OVERSHOOT = 1.5
"""Boxes often reach a little past their image, but not this many times its size."""


@dataclass(frozen=True, repr=False)
class Boxes(Spec):
    """Ragged `[n, 4]` corners, moved as the output called `image` was, and clipped to it.

    The feature has four numbers to a box, or else names four features, as in `key/xmin`. They
    are stored in `order`, as fractions of the image's size, or as pixels if not `normalized`. The
    result has the same form, unless `output_order` or `output_normalized` gives another. A box
    that is cropped away stays, with no area, so that labels still line up.
    """

    image: str
    _: KW_ONLY
    order: Literal["yxyx", "xyxy"] = "yxyx"
    normalized: bool = True
    output_order: Literal["yxyx", "xyxy"] | None = None
    output_normalized: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("order", self.order, "yxyx", "xyxy")
        one_of("normalized", self.normalized, True, False)
        one_of("output_order", self.output_order, None, "yxyx", "xyxy")
        one_of("output_normalized", self.output_normalized, None, True, False)
        if not isinstance(self.image, str):
            raise RequestError(f"image must be the name of an output, not {self.image!r}.")
        if self.default is not None:
            raise RequestError("Boxes takes no default: a record without any has an empty row.")

    def _for_server(self) -> Spec:
        return replace(self, output_order=None, output_normalized=None)

    def _check_among(self, specs: Mapping[str, Spec]) -> None:
        require_pixels(self.image, specs)

    def _bind(self, key: str, schema: Schema) -> Binding:
        prefixes = [] if key in schema else [key] if self.key else [key, _DETECTION_API]
        candidates = [[f"{p}/{corner}" for corner in _CORNERS[self.order]] for p in prefixes]
        keys = next((names for names in candidates if names[0] in schema), [key])
        features = [find_feature(schema, name) for name in keys]
        layouts = [Layout(f.name, "int64" if f.type == "int64" else "float32") for f in features]
        return Binding(tuple(layouts), _read_boxes, finish=self._move)

    def _move(self, output: Output, outputs: Mapping[str, Output]) -> Output:
        boxes, geometry = output.value, outputs[self.image].geometry
        assert isinstance(boxes, Ragged) and isinstance(boxes.values, np.ndarray)
        assert geometry is not None
        each = np.repeat(geometry, boxes.lengths, axis=0)
        # As pairs of (x, y): scale, shift, the stored size, and the size made.
        pairs = [each[:, None, fields] for fields in ([0, 2], [1, 3], [5, 4], [7, 6])]
        scale, shift, before, after = (p[..., ::-1] if self.order == "yxyx" else p for p in pairs)
        stored = boxes.values.reshape(-1, 2, 2)
        if problem := self._contradiction(stored, before):
            warnings.warn(
                f"{self!r}: {problem}. order and normalized say how boxes are stored; "
                "output_order and output_normalized choose the form of the result.",
                stacklevel=1,
            )
        normalized = self.normalized if self.output_normalized is None else self.output_normalized
        corners = stored * (before if self.normalized else 1.0)
        corners = np.sort((corners * scale + shift).clip(0, after), axis=1)
        corners /= after.clip(1) if normalized else 1.0
        # Without an image, there is no move, and no size by which to change the unit.
        corners = np.where(after > 0, corners, stored if normalized == self.normalized else 0)
        if self.output_order not in (None, self.order):
            corners = corners[..., ::-1]
        return Output(Ragged(corners.reshape(-1, 4).astype(np.float32), boxes.offsets))

    def _contradiction(self, stored: Array, sizes: Array) -> str | None:
        """How a batch's `[n, 2, 2]` corners belie their declared form, if they do.

        It quotes no value, so that Python shows the warning once.
        """
        is_real = (sizes > 0).all(axis=(1, 2)) & (stored > 0).any(axis=(1, 2))  # Not padding.
        stored, sizes = stored[is_real], sizes[is_real]
        if not len(stored):
            return None
        if self.normalized and stored.max() > _OVERSHOOT:
            return "the stored values are well above 1, as pixels would be"
        if not self.normalized and stored.max() <= _OVERSHOOT and (stored % 1).any():
            return "the stored boxes all lie within a pixel or so, as fractions would"
        if (stored[:, 1] < stored[:, 0]).any():
            return "a stored box ends before it starts, as a corner and a size could"
        if not self.normalized and (stored > sizes + 1).any():
            if (stored[..., ::-1] <= sizes + 1).all():
                return "the stored boxes fit their images only with x and y swapped"
            if (stored > sizes * _OVERSHOOT).any():
                return "a stored box reaches far beyond its image"
        return None


def _read_boxes(columns: Sequence[Column]) -> Output:
    counts = columns[0].counts
    assert counts is not None
    if len(columns) == 1:
        rows.require_whole_items(columns[0], (4,), 4)
        return Output(rows.ragged_rows(columns[0].values.reshape(-1, 4), columns[0], 4))
    for column in columns:
        for row in np.flatnonzero(column.counts != counts)[:1]:
            raise RowError(row, "has not as many values as the other corners of its boxes")
    return Output(Ragged(np.stack([column.values for column in columns], 1), offsets_of(counts)))
