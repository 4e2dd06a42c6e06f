"""Video files, as a SequenceExample of JPEG frames each."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from shardserve.formats.framing import MAX_RECORD_SIZE
from shardserve_client import specs
from shardserve_client.core.arguments import whole_number
from shardserve_client.errors import RequestError

from ..options import Video, parse_size
from ..reading import Reading, Unreadable, extra
from . import images
from .labels import each_file

av = extra("av", "video")

_TOLERANCE = 1e-3
"""Seconds. Containers round the times of frames."""
_MISSING_SECONDS = 1.0


def read(paths: Sequence[Path], options: Video, reading: Reading) -> Iterator[list[bytes]]:
    size, sizes = specs.Video(parse_size(options.size)).size, set()
    if options.fps is not None and not 0 < options.fps <= 1000:
        raise RequestError(f"--fps must be above 0 and at most 1000, not {options.fps:g}.")
    if options.max_frames is not None:
        whole_number("--max-frames", options.max_frames, 1)
    for features, (frames, (height, width)) in each_file(
        paths, options, reading, lambda path: _load(path, size, options)
    ):
        sizes.add((height, width))
        context = {**features, "num_frames": len(frames), "height": height, "width": width}
        yield [reading.encoder.record(context, {"video_frames": frames})]
    common = sizes.pop() if len(sizes) == 1 else None
    reading.encoder.given_specs["video_frames"] = specs.Video(common)


def _load(
    path: Path, size: tuple[int, int] | None, options: Video
) -> tuple[list[bytes], tuple[int, int]]:
    frames: list[bytes] = []
    total = 0
    # PyAV's default one lasts as long as the thread, and deadlocks the child of a later fork.
    reformatter = av.video.reformatter.VideoReformatter()
    try:
        # A playlist under a video's name must not make FFmpeg fetch anything.
        with av.open(str(path.absolute()), options={"protocol_whitelist": "file"}) as container:
            if not container.streams.video:
                raise Unreadable("it has no video stream")
            chosen = _at_rate(container, options.fps)
            for frame in islice(chosen, options.max_frames):
                stored = reformatter.reformat(frame, format="rgb24").to_ndarray()
                upright = np.rot90(stored, round(frame.rotation / 90))
                size = size or (upright.shape[0], upright.shape[1])
                pixels = images.resize(np.ascontiguousarray(upright), size, options.antialias)
                frames.append(images.encode(pixels, options.quality))
                if (total := total + len(frames[-1]) + 32) > MAX_RECORD_SIZE - (1 << 16):
                    raise Unreadable("it is over 2 GiB as JPEG; see --fps and --size")
    except (av.FFmpegError, OSError) as error:
        raise Unreadable(f"it cannot be decoded as video ({error.strerror})") from None
    if not frames or size is None:
        raise Unreadable("it has no frames")
    return frames, size


def _at_rate(container: Any, fps: float | None) -> Iterator[Any]:
    """The frame that is on the screen at each tick, so one may come twice."""
    frames = _frames(container)
    if fps is None:
        yield from frames
        return
    period = 1 / float(container.streams.video[0].guessed_rate or fps)
    shown, start, time, ticks = None, None, -period, 0
    for frame in frames:
        start = frame.time if start is None else start
        time = time + period if frame.time is None else frame.time - start
        while shown is not None and ticks / fps < time - _TOLERANCE:
            yield shown
            ticks += 1
        shown = frame
    if shown is not None:
        yield from [shown] * (math.ceil((time + period - _TOLERANCE) * fps) - ticks)


def _frames(container: Any) -> Iterator[Any]:
    """FFmpeg ends a cut file in silence, so what was read is held against what it promised."""
    stream, packets, end = container.streams.video[0], 0, 0.0
    for packet in container.demux():
        if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
            end = max(end, float((stamp + (packet.duration or 0)) * packet.time_base))
        if packet.stream is stream:
            if packet.is_corrupt:
                raise Unreadable(f"it is cut short or damaged at byte {packet.pos}")
            packets += bool(packet.size)
            yield from packet.decode()
    promised = (container.duration or 0) / av.time_base
    if stream.frames and stream.average_rate and "avi" in container.format.name:
        promised = float(stream.frames / stream.average_rate)  # Its duration goes by its size.
    lacks_frames = not stream.frames or packets < stream.frames
    if lacks_frames and end < promised - min(_MISSING_SECONDS, promised / 4):
        raise Unreadable(f"it is cut short, at {end:.1f} of its {promised:.1f} seconds")
