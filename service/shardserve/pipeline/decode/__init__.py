"""Decoding on the server."""

from collections.abc import Mapping, Sequence

from shardserve_client import wire
from shardserve_client.columns import Layout
from shardserve_client.specs import Spec


class Decoder:
    """Replaces a frame's encoded columns. Augmentation is keyed by the frame's `wire.PLACES`."""

    def __init__(
        self, specs: Mapping[str, Spec], layouts: Mapping[str, Sequence[Layout]], seed: int
    ) -> None:
        self.has_work = False

    def apply(self, frame: wire.Frame) -> None:
        del frame.tensors[wire.PLACES]
