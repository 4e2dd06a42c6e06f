"""The decoder of WAV and FLAC audio."""

import io
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from shardserve.execution.memory import claim
from shardserve_client.core.columns import Array, Column, Layout
from shardserve_client.specs import Audio
from shardserve_client.specs.decoded import BadValueError

from .augment import Draws
from .protocol import Decoded, Decoder, allocate, decode_each, split_values

MAX_SAMPLES = 1 << 28
MAX_RATIO = 256
"""Between a file's sample rate and the one that it is resampled to."""

_FILTER_REACH = 512
"""The samples on each side, at the lower rate, beyond which none adds to a resampled one."""
_SAMPLE = np.dtype(np.float32)


class AudioDecoder(Decoder[Audio]):
    """Gives a clip for each row, padded with silence."""

    def accepts(self, other_layouts: Sequence[Layout]) -> bool:
        layout = self.layout
        is_single = layout.width == 1 and not layout.keep_steps
        return layout.type == "bytes" and is_single and not other_layouts

    def row_bytes(self) -> int:
        return (self.spec.length or 0) * (self.spec.channels or 1) * _SAMPLE.itemsize

    def decode(self, columns: Sequence[Column], cursors: Array) -> Decoded:
        spec, values, present = self.spec, split_values(columns[0]), columns[0].present
        clips: dict[int, Array] = {}
        is_random, starts, places = spec.sampling == "random", [0] * len(values), cursors.tolist()

        def work(row: int) -> None:
            if present is None or present[row]:
                draw = Draws.of(self.seed, spec.seed, *places[row]).time if is_random else 0
                clips[row], starts[row] = _read_clip(values[row], spec, draw)
            elif spec.default is None:
                raise BadValueError("is missing, and has no default")

        faults = decode_each(work, range(len(values)), sum(map(len, values)))
        channels = spec.channels or (clips[min(clips)].shape[1] if clips else 1)
        for row in [row for row, clip in clips.items() if clip.shape[1] != channels]:
            faults[row] = f"has {clips.pop(row).shape[1]} channels, in a batch with {channels}"
            starts[row] = 0
        lengths = [len(clips.get(row, ())) for row in range(len(values))]
        batch = allocate((len(values), spec.length or max(lengths), channels), _SAMPLE)
        batch[...] = 0
        for row, clip in clips.items():
            batch[row, : len(clip)] = clip
        return Decoded(batch, faults, lengths=lengths, starts=starts if is_random else None)


def _read_clip(data: memoryview, spec: Audio, draw: float) -> tuple[Array, int]:
    """float32 `[samples, channels]` and their start, which `draw` places from 0 up to 1."""
    import soundfile  # It loads a shared library, which only those with audio should need.

    head = bytes(data[:12])
    is_wave = head.startswith((b"RIFF", b"RIFX", b"RF64")) and head[8:] == b"WAVE"
    if not is_wave and not head.startswith((b"fLaC", b"ID3")):
        raise BadValueError(f"is not WAV or FLAC: it begins {head!r}")
    if head.startswith(b"RIFF"):
        _refuse_if_cut(data)
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            if not is_wave and file.format != "FLAC":
                raise BadValueError(f"is not WAV or FLAC, but {file.format}")
            stored, rate = file.samplerate, spec.resample or file.samplerate
            _check_format(spec, stored, file.channels)
            total = (2 * file.frames * rate + stored) // (2 * stored)
            count = min(total, spec.length or total)
            start = int(draw * (total - count + 1))
            if rate == stored:
                return _read(file, start, count), start
            return _read_resampled(file, start, count, rate), start
    except soundfile.SoundFileError as error:
        reason = str(getattr(error, "error_string", error)).rstrip(".")
        raise BadValueError(f"is audio that cannot be decoded: {reason}") from None


def _check_format(spec: Audio, rate: int, channels: int) -> None:
    if (wanted := spec.sample_rate) not in (None, rate):
        raise BadValueError(f"should have {wanted:,} samples a second, but has {rate:,}")
    if (wanted := spec.channels) not in (None, channels):
        raise BadValueError(f"should have {wanted} channels, but has {channels}")
    if (wanted := spec.resample) and max(rate, wanted) > MAX_RATIO * min(rate, wanted):
        raise BadValueError(
            f"has {rate:,} samples a second, which differs from {wanted:,} by more than a factor "
            f"of {MAX_RATIO}"
        )


def _read(file: Any, start: int, count: int) -> Array:
    if count * file.channels > MAX_SAMPLES:
        raise BadValueError(f"declares {file.frames:,} samples; the limit is {MAX_SAMPLES:,}")
    claim(count * file.channels * _SAMPLE.itemsize)
    if start:
        file.seek(start)
    samples: Array = file.read(count, "float32", always_2d=True)
    if len(samples) < count:
        found = start + len(samples)
        raise BadValueError(f"is cut short, at {found:,} of its {start + count:,} samples")
    return samples


def _read_resampled(file: Any, start: int, count: int, rate: int) -> Array:
    """A window of the whole clip at `rate`, made of no more than the filter needs."""
    import soxr

    ratio = Fraction(rate, file.samplerate)
    reach = _FILTER_REACH * math.ceil(ratio)
    # Only from a sample that both rates have is the result in phase with that of the whole clip.
    first = max(start - reach, 0) // ratio.numerator * ratio.denominator
    stored = min(math.ceil((start + count + reach) / ratio), file.frames) - first
    if (made := math.ceil(stored * ratio) * file.channels) > MAX_SAMPLES:
        raise BadValueError(f"would be resampled to {made:,} samples; the limit is {MAX_SAMPLES:,}")
    claim(made * _SAMPLE.itemsize)
    samples: Array = soxr.resample(_read(file, first, stored), file.samplerate, rate)
    return samples[start - int(first * ratio) :][:count]


def _refuse_if_cut(data: memoryview) -> None:
    """Libsndfile would give what is there. A program that wrote to a pipe leaves a vast size."""
    at = 12
    while at + 8 <= len(data):
        size, left = int.from_bytes(data[at + 4 : at + 8], "little"), len(data) - at - 8
        if bytes(data[at : at + 4]) == b"data" and left < size < 0x7FFF0000:
            raise BadValueError(f"is cut short, at {left:,} of its {size:,} bytes of audio")
        at += 8 + size + size % 2
