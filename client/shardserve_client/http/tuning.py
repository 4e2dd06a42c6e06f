"""The choice of whether to compress, and of how many connections to use, for one server.

A change is tried when the measured limit suggests it, and undone unless the rate bears it out.
What failed is tried less and less often.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..core.compressed import estimate_ratio
from ..stats import TRAINER_SHARE, Limit, ReceivedFrame

_WINDOW_SECONDS = 0.5
_WINDOW_FRAMES = 4
"""For each connection."""
_MIN_RATIO = 1.2
_MAX_COMPRESSED_RATE = 300e6
"""The bytes a second above which one thread could not decompress fast enough to gain."""
_MAX_FOR_LINK, _MAX_CONNECTIONS = 8, 16
_MIN_GAIN, _MIN_KEPT, _HEADROOM = 1.1, 0.95, 0.8
_FIRST_PAUSE, _MAX_PAUSE = 15.0, 240.0

_Move = Literal["compress", "plain", "more", "fewer"]
_UNDOING: dict[_Move, _Move] = {"compress": "plain", "more": "fewer"}


class Setting(NamedTuple):
    """A way to read from a server."""

    compress: bool = False
    connections: int = 1

    def after(self, move: _Move) -> "Setting":
        if move in ("compress", "plain"):
            return Setting(move == "compress", self.connections)
        count = self.connections * 2 if move == "more" else self.connections // 2
        return Setting(self.compress, max(count, 1))


class _Trial(NamedTuple):
    """A move that the next window judges, with the setting and the rate before it."""

    move: _Move
    before: Setting
    rate: float


@dataclass
class _Window:
    """Totals of the frames since `began`."""

    began: float
    stalled_before: float
    frames: int = 0
    size: int = 0
    plain_size: int = 0
    server_seconds: float = 0
    link_seconds: float = 0


@dataclass
class Tuner:
    """A controller that is told of each frame, and keeps `setting` up to date."""

    compress: bool | None
    """True or False if the user has chosen."""
    setting: Setting = field(init=False)
    workers: int = 1
    """The server's processes, each of which can serve a connection at full speed."""
    max_connections: int = _MAX_CONNECTIONS
    _stalled: float | None = None
    _window: _Window | None = None
    _unsettled: int = 0
    _trial: _Trial | None = None
    _capacities: dict[Setting, float] = field(default_factory=dict)
    _due: dict[_Move, float] = field(default_factory=dict)
    _pauses: dict[_Move, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.setting = Setting(bool(self.compress))

    def report_stalled(self, seconds: float) -> None:
        """From any thread: the total time for which the trainer has waited for batches."""
        self._stalled = seconds

    def add(self, frame: ReceivedFrame, now: float) -> None:
        self._unsettled -= 1
        stalled = self._stalled
        if stalled is None or self._unsettled >= 0:  # First frames carry the cost of connecting.
            return
        window = self._window
        if window:
            window.frames += 1
            window.size += frame.size
            window.plain_size += frame.plain_size
            window.server_seconds += frame.server_seconds
            window.link_seconds += frame.link_seconds
            if now - window.began < _WINDOW_SECONDS:
                return
            if window.frames < _WINDOW_FRAMES * self.setting.connections:
                return
        self._window = _Window(now, stalled)
        if window:
            self._decide(window, frame, now, stalled - window.stalled_before)

    def fall_back(self, now: float) -> None:
        """Return to one connection after a failure, of which the others may be the cause."""
        self._trial = None
        self._postpone("more", now)
        self._change(Setting(self.setting.compress))

    def _decide(self, window: _Window, frame: ReceivedFrame, now: float, stalled: float) -> None:
        seconds = now - window.began
        rate, limit = window.plain_size / seconds, _limit_of(window, seconds, stalled)
        if limit in ("link", "server"):
            self._capacities[self.setting] = rate
        if self._trial:
            return self._judge(self._trial, rate, now)
        is_shrinking = window.plain_size >= _MIN_GAIN * window.size
        lighter: list[_Move] = ["fewer"] if self.setting.connections > 1 else []
        if self.setting.compress and self.compress is None:
            if not is_shrinking:
                self._postpone("compress", now)
                return self._change(self.setting.after("plain"))
            if limit != "link":
                lighter.insert(0, "plain")
        for move in lighter:  # No trial is needed for what has been seen to carry more than this.
            setting = self.setting.after(move)
            if limit != "link" and rate < _HEADROOM * self._capacities.get(setting, 0):
                if limit != "trainer":  # It may be the server that has slowed.
                    self._capacities.pop(setting)
                return self._change(setting)
        for move in [*self._heavier(limit, rate, frame), *lighter]:
            if self._due.get(move, 0) <= now:
                self._trial = _Trial(move, self.setting, rate)
                return self._change(self.setting.after(move))

    def _heavier(self, limit: Limit, rate: float, frame: ReceivedFrame) -> list[_Move]:
        moves: list[_Move] = []
        may_compress = self.compress is None and not self.setting.compress
        is_slow = limit == "link" and rate < _MAX_COMPRESSED_RATE
        if may_compress and is_slow and estimate_ratio(frame) >= _MIN_RATIO:
            moves.append("compress")
        useful = {"link": _MAX_FOR_LINK, "server": self.workers}.get(limit, 1)
        count = self.setting.connections
        if count < useful and 2 * count <= self.max_connections:
            moves.append("more")
        return moves

    def _judge(self, trial: _Trial, rate: float, now: float) -> None:
        self._trial, undoing = None, _UNDOING.get(trial.move)
        if rate < trial.rate * (_MIN_GAIN if undoing else _MIN_KEPT):
            self._postpone(trial.move, now)
            return self._change(trial.before)
        self._pauses.pop(trial.move, None)
        if undoing:
            self._postpone(undoing, now)

    def _postpone(self, move: _Move, now: float) -> None:
        pause = self._pauses.get(move, _FIRST_PAUSE)
        self._due[move], self._pauses[move] = now + pause, min(2 * pause, _MAX_PAUSE)

    def _change(self, setting: Setting) -> None:
        self.setting, self._window, self._unsettled = setting, None, setting.connections


def _limit_of(window: _Window, seconds: float, stalled: float) -> Limit:
    if stalled < TRAINER_SHARE * seconds:
        return "trainer"
    if window.link_seconds > seconds / 2:
        return "link"
    return "server" if window.server_seconds + window.link_seconds > seconds / 2 else "building"
