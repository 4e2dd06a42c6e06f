"""A stream's statistics: where its time goes."""

from dataclasses import dataclass

from .core.wire import Frame


@dataclass(frozen=True)
class Stats:
    """Totals since the stream was made. All but the first two include what was read ahead."""

    batches: int = 0
    wait_seconds: float = 0
    """Spent by the caller in `next`. If this is small, the rest does not matter."""
    bytes: int = 0
    server_seconds: float = 0
    """Waiting for the first byte of each frame."""
    network_seconds: float = 0
    """Receiving and checking the rest."""
    build_seconds: float = 0
    """Making batches of frames."""
    retries: int = 0


@dataclass
class ReceivedFrame(Frame):
    """A frame from a server, with the cost of receiving it."""

    size: int = 0
    server_seconds: float = 0
    network_seconds: float = 0
    retries: int = 0
    """Failed requests since the frame before."""


class Meter:
    """Running totals. Only one thread adds to each."""

    def __init__(self) -> None:
        self.batches = self.bytes = self.retries = 0
        self.wait_seconds = self.server_seconds = self.network_seconds = self.build_seconds = 0.0

    def add(self, frame: Frame, fetch_seconds: float, build_seconds: float) -> None:
        self.build_seconds += build_seconds
        if isinstance(frame, ReceivedFrame):
            self.bytes += frame.size
            self.server_seconds += frame.server_seconds
            self.network_seconds += frame.network_seconds
            self.retries += frame.retries
        else:
            self.bytes += frame.nbytes
            self.server_seconds += fetch_seconds

    def read(self) -> Stats:
        return Stats(**vars(self))
