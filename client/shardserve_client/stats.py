"""A stream's statistics: where its time goes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from .core.wire import Frame

Limit = Literal["trainer", "server", "link", "building"]

TRAINER_SHARE = 0.1
"""A trainer that waits for less than this share of its time is itself the limit."""

_TRAINER = "Batches are ready when they are asked for, so faster loading would not help."
_SERVER = "The server builds batches too slowly. Give it more cores, or add replicas."
_IN_PROCESS = "This process reads and decodes too slowly. Give it more cores, or use a server."
_LINK = "The link is too slow. Ask for fewer or smaller features, or move nearer to the server."
_BUILDING = "This process is slow to make batches. Read in several, as a DataLoader's workers do."
_MAPPING = "The function given to map is too slow. Give map more workers."
_DECODED = {
    "server": " With cores to spare here, shardserve.decode_locally(dataset) would use them.",
    "link": " shardserve.decode_locally(dataset) fetches media encoded, in far fewer bytes.",
}


@dataclass(frozen=True)
class Stats:
    """Totals since the stream was made. All but the first two include what was read ahead."""

    batches: int = 0
    wait_seconds: float = 0
    """Spent by the caller in `next`. If this is small, the rest does not matter."""
    bytes: int = 0
    """As they were sent, which may be compressed."""
    server_seconds: float = 0
    """Waiting for the first byte of each frame."""
    network_seconds: float = 0
    """Receiving, decompressing and checking the rest."""
    build_seconds: float = 0
    """Making batches of frames."""
    retries: int = 0
    limit: Limit | None = None
    """What has set the pace. None until the second batch."""
    advice: str = ""
    """The same in a sentence, and what would help."""


@dataclass
class ReceivedFrame(Frame):
    """A frame from a server, with the cost of receiving it."""

    size: int = 0
    plain_size: int = 0
    server_seconds: float = 0
    network_seconds: float = 0
    link_seconds: float = 0
    """The part of `network_seconds` that was spent waiting for bytes."""
    retries: int = 0
    """Failed requests since the frame before."""
    is_decoded: bool = False
    """Whether the server decoded media for it."""
    report_stalled: Callable[[float], None] = lambda seconds: None
    """Tells its reader for how long the trainer has waited in all."""


class Meter:
    """Running totals. Only one thread adds to each."""

    def __init__(self) -> None:
        self.batches = self._bytes = self._retries = 0
        self.wait_seconds = self._server = self._network = self._build = 0.0
        self._link = self._receiving = self._stalled = self._elapsed = self._mapping = 0.0
        self._is_remote = self._is_decoded = False

    def add(self, frame: Frame, fetch_seconds: float, build_seconds: float) -> None:
        self._build += build_seconds
        if isinstance(frame, ReceivedFrame):
            self._bytes += frame.size
            self._server += frame.server_seconds
            self._network += frame.network_seconds
            self._link += frame.link_seconds
            self._receiving += max(fetch_seconds - frame.server_seconds - frame.link_seconds, 0)
            self._retries += frame.retries
            self._is_remote, self._is_decoded = True, frame.is_decoded
            frame.report_stalled(self._stalled)
        else:
            self._bytes += frame.nbytes
            self._server += fetch_seconds

    def add_turn(self, seconds: float, stalled: float, mapping: float) -> None:
        """The time from one batch to the next; the trainer's wait in it; and map's part of that."""
        self._elapsed += seconds
        self._stalled += stalled
        self._mapping += mapping

    def read(self) -> Stats:
        seconds = self._server, self._network, self._build
        totals = self.batches, self.wait_seconds, self._bytes, *seconds, self._retries
        return Stats(*totals, *self._diagnose())

    def _diagnose(self) -> tuple[Limit | None, str]:
        if not self._elapsed:
            return None, ""
        if self._stalled < TRAINER_SHARE * self._elapsed:
            return "trainer", _TRAINER
        # The trainer also waits for map when frames are late, but then the reader is never idle.
        fetching = self._server + self._link + self._receiving + self._build
        if self._mapping > self._stalled / 2 and fetching < (1 - TRAINER_SHARE) * self._elapsed:
            return "building", _MAPPING
        causes: list[tuple[float, Limit, str]] = [
            (self._server, "server", _SERVER if self._is_remote else _IN_PROCESS),
            (self._link, "link", _LINK),
            (self._receiving + self._build, "building", _BUILDING),
        ]
        _, limit, advice = max(causes)
        return limit, advice + (_DECODED.get(limit, "") if self._is_decoded else "")
