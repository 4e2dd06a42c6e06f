"""The decoder of WAV and FLAC audio."""

import io
from collections.abc import Sequence

import numpy as np

from shardserve.execution.memory import claim
from shardserve_client.core.columns import Array, Column, Layout
from shardserve_client.specs import Audio
from shardserve_client.specs.decoded import BadValueError

from .protocol import Decoded, Decoder, allocate, decode_each, split_values

MAX_SAMPLES = 1 << 28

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

        def work(row: int) -> None:
            if present is None or present[row]:
                clips[row] = self._checked(*_read_audio(values[row], spec.length))
            elif spec.default is None:
                raise BadValueError("is missing, and has no default")

        faults = decode_each(work, range(len(values)), sum(map(len, values)))
        channels = spec.channels or (clips[min(clips)].shape[1] if clips else 1)
        for row in [row for row, clip in clips.items() if clip.shape[1] != channels]:
            faults[row] = f"has {clips.pop(row).shape[1]} channels, in a batch with {channels}"
        lengths = [len(clips.get(row, ())) for row in range(len(values))]
        batch = allocate((len(values), spec.length or max(lengths), channels), _SAMPLE)
        batch[...] = 0
        for row, clip in clips.items():
            batch[row, : len(clip)] = clip
        return Decoded(batch, faults, lengths=lengths)

    def _checked(self, clip: Array, rate: int) -> Array:
        if (wanted := self.spec.sample_rate) not in (None, rate):
            raise BadValueError(f"should have {wanted:,} samples a second, but has {rate:,}")
        if (wanted := self.spec.channels) not in (None, clip.shape[1]):
            raise BadValueError(f"should have {wanted} channels, but has {clip.shape[1]}")
        return clip


def _read_audio(data: memoryview, most: int | None) -> tuple[Array, int]:
    """float32 `[samples, channels]`, of `most` samples at most, and the sample rate."""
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
            count = min(file.frames, most or file.frames)
            if count * file.channels > MAX_SAMPLES:
                raise BadValueError(
                    f"declares {file.frames:,} samples; the limit is {MAX_SAMPLES:,}"
                )
            claim(count * file.channels * _SAMPLE.itemsize)
            samples, rate = file.read(count, "float32", always_2d=True), file.samplerate
    except soundfile.SoundFileError as error:
        reason = str(getattr(error, "error_string", error)).rstrip(".")
        raise BadValueError(f"is audio that cannot be decoded: {reason}") from None
    if len(samples) < count:
        raise BadValueError(f"is cut short, at {len(samples):,} of its {count:,} samples")
    return samples, rate


def _refuse_if_cut(data: memoryview) -> None:
    """Libsndfile would give what is there. A program that wrote to a pipe leaves a vast size."""
    at = 12
    while at + 8 <= len(data):
        size, left = int.from_bytes(data[at + 4 : at + 8], "little"), len(data) - at - 8
        if bytes(data[at : at + 4]) == b"data" and left < size < 0x7FFF0000:
            raise BadValueError(f"is cut short, at {left:,} of its {size:,} bytes of audio")
        at += 8 + size + size % 2
