"""The preview: one batch, built as for training, and described for a person to look at."""

import base64
from typing import Any

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field

from shardserve.execution.executor import executor
from shardserve.pipeline.job import Job
from shardserve_client.core.columns import Array
from shardserve_client.core.lossless import to_json
from shardserve_client.core.ragged import Ragged
from shardserve_client.specs import Fixed, Raw, Spec, Tensor

from . import media
from .records import Presentation, show_bytes
from .shaping import Shaper

MAX_ROWS = 32

_MAX_VALUES = 256
_MAX_PIXELS = 24_000_000
"""In all the images of one output."""
_SMALLEST_SIDE = 8
_BRIEF = Presentation(max_bytes=200)


class PreviewRow(BaseModel):
    """One row of an output."""

    shape: list[int | None]
    values: list[Any] = Field(description="The first of them, in row-major order.")
    length: int | None = Field(None, description="Before padding.")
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
    rows: list[PreviewRow]


class Preview(BaseModel):
    """A description of one batch."""

    indices: list[int] = Field(description=f"The first {MAX_ROWS} rows' record numbers.")
    errors: dict[int, str] = Field(description="By row, where a spec masks its errors.")
    outputs: dict[str, PreviewOutput]


def preview(job: Job) -> Preview:
    """A description of the job's first batch."""
    batch = Shaper(job, copies=3).batch(next(job.steps()))
    specs = job.output_specs
    outputs = {
        name: _output(specs.get(name), values, batch.lengths.get(name))
        for name, values in batch.items()
    }
    return Preview(indices=batch.indices[:MAX_ROWS].tolist(), errors=batch.errors, outputs=outputs)


def _output(spec: Spec | None, values: Any, lengths: Array | None) -> PreviewOutput:
    rows = [values[row] for row in range(min(len(values), MAX_ROWS))]
    clips = [_frames(spec, row) for row in rows]
    is_rescaled = any(clip.dtype != np.uint8 for clip in clips if clip.size)
    low, high = _range(clips) if is_rescaled else (0, 255)
    shown, room = [], _MAX_PIXELS
    for number, (row, clip) in enumerate(zip(rows, clips, strict=True)):
        length = None if lengths is None or lengths.ndim > 1 else int(lengths[number])
        shown.append(PreviewRow(shape=_shape(row), values=_first_values(row), length=length))
        for frame in clip:
            executor.checkpoint()
            if (room := room - frame.shape[0] * frame.shape[1]) >= 0:
                shown[-1].images.append(_data_url(frame, low, high))
    return PreviewOutput(
        spec=repr(spec) if spec else "",
        dtype=str(values.dtype),
        shape=_shape(values),
        is_rescaled=is_rescaled,
        rows=shown,
    )


def _shape(values: Any) -> list[int | None]:
    if isinstance(values, Ragged):
        return [len(values), None, *_shape(values.values)[1:]]
    return list(getattr(values, "shape", ()))


def _first_values(row: Any) -> list[Any]:
    if isinstance(row, Ragged):
        return _first_values(row.values)
    if isinstance(row, bytes | str):
        return [show_bytes(row if isinstance(row, bytes) else row.encode(errors="replace"), _BRIEF)]
    first = np.asarray(row).flat[:_MAX_VALUES]
    if first.dtype != object:
        return list(to_json(first))
    return [value for item in first for value in _first_values(item)][:_MAX_VALUES]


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


def _data_url(frame: Array, low: float, high: float) -> str:
    if (low, high) != (0, 255) or frame.dtype != np.uint8:
        with np.errstate(all="ignore"):
            stretched = (frame.astype(np.float64) - low) * (255 / (high - low or 1))
        frame = np.nan_to_num(stretched).clip(0, 255).round().astype(np.uint8)
    image = Image.fromarray(frame[..., 0] if frame.shape[-1] == 1 else frame)
    return f"data:image/png;base64,{base64.b64encode(media.encode(image)).decode()}"
