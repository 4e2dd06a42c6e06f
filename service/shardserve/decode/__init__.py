"""Decoding: the stored columns of images, video, audio and tensors become arrays."""

import time
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any

from shardserve.execution.memory import claim
from shardserve.execution.meter import meter
from shardserve_client.core.columns import Array, Column, Layout
from shardserve_client.errors import RequestError
from shardserve_client.specs import Spec

from .protocol import Decoded, Decoder


def load_decoders() -> dict[str, type[Decoder[Any]]]:
    """Each decoder, by the name that specs give. Commands that need none start sooner without."""
    from .audio import AudioDecoder
    from .image import ImageDecoder, VideoDecoder
    from .tensor import TensorDecoder

    return {
        "image": ImageDecoder,
        "video": VideoDecoder,
        "audio": AudioDecoder,
        "tensor": TensorDecoder,
    }


class Decoders(dict[str, Decoder[Any]]):
    """The decoders of a plan, by output. Most specs need none."""

    def __init__(
        self,
        specs: Mapping[str, Spec],
        layouts: Mapping[str, Sequence[Layout]],
        seed: int,
        view_key: Hashable,
        shared_features: Container[str | None] = (),
    ) -> None:
        for name, spec in specs.items():
            if spec._decoder:
                decoder, layout = load_decoders()[spec._decoder], layouts[name][0]
                self[name] = decoder(spec, layout, seed, view_key, layout.key in shared_features)
                if not self[name].accepts(layouts[name][1:]):
                    raise RequestError(f"The layouts of {name!r} do not suit {spec!r}.")
        self.row_bytes = sum(decoder.row_bytes() for decoder in self.values())

    def decode(self, stored: Mapping[str, Sequence[Column]], cursors: Array) -> dict[str, Decoded]:
        began, outputs = time.perf_counter(), {}
        for name, decoder in self.items():
            outputs[name] = decoder.decode(stored[name], cursors)
            claim(outputs[name].framing_bytes())
        meter.decode_seconds += time.perf_counter() - began
        return outputs
