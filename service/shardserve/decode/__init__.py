"""Decoding images, video, tensors and sound.

A decoder takes a spec and its stored columns, and gives the columns that the spec's `build`
expects. It raises nothing for a bad value: the fault travels with the batch to the client, which
knows whether to mask the row, and can ask where the record lies.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardserve.execution.meter import meter
from shardserve_client.core import wire
from shardserve_client.core.columns import Column, Layout
from shardserve_client.errors import RequestError
from shardserve_client.specs import Audio, Image, Spec, Tensor, Video

from .items import Task

__all__ = ["Decoder", "preload"]


def preload() -> None:
    """Import the codecs now, so that a server's first batch does not wait for them."""
    _decoder_of(Image())


def _decoder_of(spec: Spec) -> Callable[[Any, Task], list[Column]] | None:
    if not isinstance(spec, Image | Video | Tensor | Audio):
        return None
    from . import arrays, image  # Commands that decode nothing start sooner without the codecs.

    decoders: dict[type[Spec], Callable[[Any, Task], list[Column]]] = {
        Image: image.decode_images,
        Video: image.decode_videos,
        Tensor: arrays.decode_tensors,
        Audio: arrays.decode_sounds,
    }
    return next(decode for kind, decode in decoders.items() if isinstance(spec, kind))


class Decoder:
    """Replaces a frame's encoded columns. Augmentation is keyed by the frame's `wire.PLACES`."""

    def __init__(
        self, specs: Mapping[str, Spec], layouts: Mapping[str, Sequence[Layout]], seed: int
    ) -> None:
        self._seed = seed
        self._work = [
            (name, spec, decode, _checked(name, spec, layouts[name]))
            for name, spec in specs.items()
            if (decode := _decoder_of(spec))
        ]
        self.has_work = bool(self._work)

    def apply(self, frame: wire.Frame) -> None:
        tensors, began = frame.tensors, time.perf_counter()
        places = tensors.pop(wire.PLACES)
        for name, spec, decode, layouts in self._work:
            stored = [
                Column._make(tensors.pop(part, None) for part in wire.tensor_names(name, number))
                for number in range(len(layouts))
            ]
            task = Task(layouts[0], stored, places, self._seed)
            for number, column in enumerate(decode(spec, task)):
                wire.put_column(tensors, wire.tensor_names(name, number), column)
            meter.cache_hits.update(task.cache_hits)
        meter.decode_seconds += time.perf_counter() - began


def _checked(name: str, spec: Spec, layouts: Sequence[Layout]) -> Sequence[Layout]:
    """A plan may bring its own layouts, which must be ones that the spec could have chosen."""
    first, *sizes = layouts
    shape = getattr(spec, "stored_shape", None) or ()
    is_flat = first.width is None and not first.keep_steps
    fits = [
        first.type == "bytes" or (isinstance(spec, Image) and shape and is_flat),
        is_flat or not isinstance(spec, Video),
        (first.width == 1 and not first.keep_steps) or not isinstance(spec, Audio),
        len(sizes) == sum(isinstance(size, str) for size in shape),
        all((s.type, s.width, s.keep_steps) == ("int64", None, False) for s in sizes),
    ]
    if not all(fits):
        raise RequestError(f"The layouts of {name!r} do not suit {spec!r}.")
    return layouts
