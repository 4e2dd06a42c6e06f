"""The preview: one batch, built as for training, and described for a person to look at."""

import base64
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field

from shardserve.execution.executor import executor
from shardserve.pipeline.job import Job
from shardserve_client.core.batch import PER_FEATURE, Batch
from shardserve_client.core.columns import Array
from shardserve_client.core.lossless import to_json
from shardserve_client.core.ragged import Ragged
from shardserve_client.errors import RequestError
from shardserve_client.specs import Boxes, Fixed, Mask, Raw, Spec, Tensor

from . import media
from .records import Presentation, show_bytes
from .shaping import Shaper

MAX_ROWS = 32

_MAX_VALUES = 256
_MAX_BOXES = 2048
_MAX_WHOLE_VALUES = 1 << 17
_MAX_PIXELS = 24_000_000
"""In all the images of one output."""
_SMALLEST_SIDE = 8
_PALETTE = bytes(
    sum((label >> (3 * bit + band) & 1) << (7 - bit) for bit in range(3))
    for label in range(256)
    for band in range(3)
)
"""Pascal VOC's colours for classes."""
_BRIEF, _WHOLE = Presentation(max_bytes=200), Presentation(max_bytes=1 << 16)


class PreviewRow(BaseModel):
    """One row of an output."""

    shape: list[int | None]
    values: list[Any] = Field(description="The first of them, in row-major order.")
    count: int = Field(description="The values that it has, shown or not.")
    lengths: list[int] | None = Field(
        None, description="If its items are ragged, the values in each of the first."
    )
    length: int | None = Field(None, description="Before padding.")
    frames: int = Field(0, description="The images that it has, shown or not.")
    images: list[str] = Field([], description="Lossless PNG data URLs: one, or a clip's frames.")


class PreviewOutput(BaseModel):
    """One output of the batch, with its first rows."""

    spec: str = Field(
        description="Empty for a transform's own output.", examples=["Image(size=(224, 224))"]
    )
    dtype: str
    shape: list[int | None] = Field(description="Null along an axis that is ragged.")
    is_rescaled: bool = Field(
        description="Whether values were stretched over 0 to 255 to be shown."
    )
    has_palette: bool = Field(
        description="Whether its images are masks, whose PNGs have a colour for each class."
    )
    rows: list[PreviewRow]


class Preview(BaseModel):
    """A description of one batch."""

    indices: list[int] = Field(
        description=f"The first {MAX_ROWS} rows' record numbers; for a chunk, its first record's."
    )
    size: int = Field(description="The rows in the batch, shown or not.")
    errors: dict[int, str] = Field(description="By row, where a spec masks its errors.")
    outputs: dict[str, PreviewOutput]
    attributes: dict[str, PreviewOutput] = Field(
        description="What else the batch says of its rows, such as `steps` and `valid['action']`."
    )


def preview(job: Job, row: int | None = None) -> Preview:
    """A description of the job's first batch: of its first rows, or of one row whole."""
    batch = Shaper(job, copies=3).batch(next(job.steps()))
    size, specs, is_whole = len(batch.mask), job.output_specs, row is not None
    if row is not None and row >= size:
        raise RequestError(f"There is no row {row}: the batch has {size:,}, from 0.")
    numbers = range(min(size, MAX_ROWS)) if row is None else range(row, row + 1)
    has_boxes = any(isinstance(spec, Boxes) for spec in specs.values())
    most = _MAX_BOXES if has_boxes else _MAX_VALUES  # Any output may hold the boxes' labels.
    return Preview(
        indices=[int(np.ravel(batch.indices[number])[0]) for number in numbers],
        size=size,
        errors=batch.errors,
        outputs={
            name: _output(specs.get(name), values, batch.lengths.get(name), numbers, is_whole, most)
            for name, values in batch.items()
        },
        attributes={
            name: _output(None, values, None, numbers, is_whole, _MAX_VALUES)
            for name, values in _attributes(batch).items()
        },
    )


def _attributes(batch: Batch) -> dict[str, Any]:
    """By how Python spells them, after `batch.`."""
    found: dict[str, Any] = {"indices": batch.indices} if isinstance(batch.indices, Ragged) else {}
    if batch.steps is not None:
        found["steps"] = batch.steps
    for part in PER_FEATURE:
        found |= {f"{part}[{name!r}]": values for name, values in getattr(batch, part).items()}
    return found


def _output(
    spec: Spec | None, values: Any, lengths: Array | None, numbers: range, is_whole: bool, most: int
) -> PreviewOutput:
    clips = [_frames(spec, values[number]) for number in numbers]
    is_rescaled = any(clip.dtype != np.uint8 for clip in clips if clip.size)
    low, high = _range(clips) if is_rescaled else (0, 255)
    is_mask = isinstance(spec, Mask) or getattr(spec, "palette", None) == "indices"
    has_palette = is_mask and not is_rescaled and {c.shape[-1] for c in clips if c.size} == {1}
    most *= 4 if isinstance(spec, Boxes) else 1
    shown = []
    for number, clip in zip(numbers, clips, strict=True):
        executor.checkpoint()
        row = values[number]
        limit = _MAX_VALUES if clip.size else _MAX_WHOLE_VALUES if is_whole else most
        items = islice(row, limit) if _is_ragged(row) else None
        shown.append(
            PreviewRow(
                shape=_shape(row),
                values=_first_values(row, limit, _WHOLE if is_whole else _BRIEF),
                count=_count(row),
                lengths=None if items is None else list(map(_count, items)),
                length=None if lengths is None or lengths.ndim > 1 else int(lengths[number]),
                frames=len(clip),
            )
        )
    room = _MAX_PIXELS
    for frame in range(max(map(len, clips))):  # So that no row goes without a first frame.
        for described, clip in zip(shown, clips, strict=True):
            executor.checkpoint()
            if frame < len(clip) and (room := room - clip.shape[1] * clip.shape[2]) >= 0:
                described.images.append(_data_url(clip[frame], low, high, has_palette))
    return PreviewOutput(
        spec=repr(spec) if spec else "",
        dtype=str(values.dtype),
        shape=_shape(values),
        is_rescaled=is_rescaled,
        has_palette=has_palette,
        rows=shown,
    )


def _shape(values: Any) -> list[int | None]:
    if isinstance(values, Ragged):
        return [len(values), None, *_shape(values.values)[1:]]
    return list(getattr(values, "shape", ()))


def _is_ragged(row: Any) -> bool:
    """Whether its items are arrays that may differ in size."""
    is_objects = isinstance(row, np.ndarray) and row.dtype == object and row.size > 0
    return isinstance(row, Ragged) or (is_objects and isinstance(row.flat[0], np.ndarray))


def _count(row: Any) -> int:
    if isinstance(row, Ragged):
        return _count(row.values)
    return sum(map(_count, row.flat)) if _is_ragged(row) else int(getattr(row, "size", 1))


def _first_values(row: Any, limit: int, how: Presentation) -> list[Any]:
    if isinstance(row, Ragged):
        return _first_values(row.values, limit, how)
    if isinstance(row, bytes | str):
        return [show_bytes(row if isinstance(row, bytes) else row.encode(errors="replace"), how)]
    first = np.asarray(row).flat[:limit]
    if first.dtype != object:
        return list(to_json(first))
    values: list[Any] = []
    for item in first:
        values += _first_values(item, limit - len(values), how)
        if len(values) >= limit:
            break
    return values


def _frames(spec: Spec | None, row: Any) -> Array:
    """The row as `[frames, height, width, channels]`; with no frames if it is not an image."""
    nothing = np.empty((0, 0, 0, 0), np.uint8)
    if not isinstance(row, np.ndarray) or row.dtype.kind not in "buif" or not row.size:
        return nothing
    layout = getattr(spec, "layout", None)
    if layout == "CHW" and row.ndim >= 3 and row.shape[-3] in (1, 3, 4):
        row = np.moveaxis(row, -3, -1)
    elif row.ndim == 2 and isinstance(spec, Raw | Fixed | Tensor):
        row = row[..., None]
    if row.ndim not in (3, 4) or row.shape[-1] not in (1, 3, 4):
        return nothing
    if layout is None and min(row.shape[-3:-1]) < _SMALLEST_SIDE:
        return nothing
    return np.reshape(row, (-1, *row.shape[-3:]))


def _range(clips: list[Array]) -> tuple[float, float]:
    finite = [values for clip in clips if (values := clip[np.isfinite(clip)]).size]
    ends = [float(end) for values in finite for end in (values.min(), values.max())]
    return min(ends, default=0), max(ends, default=0)


def _data_url(frame: Array, low: float, high: float, has_palette: bool) -> str:
    if (low, high) != (0, 255) or frame.dtype != np.uint8:
        with np.errstate(all="ignore"):
            stretched = (frame.astype(np.float64) - low) * (255 / (high - low or 1))
        frame = np.nan_to_num(stretched).clip(0, 255).round().astype(np.uint8)
    image = Image.fromarray(frame[..., 0] if frame.shape[-1] == 1 else frame)
    if has_palette:
        image.putpalette(_PALETTE)
    return f"data:image/png;base64,{base64.b64encode(media.encode(image)).decode()}"
