"""Decoding WAV and FLAC."""

import io

from shardserve_client.core.columns import Array
from shardserve_client.specs.raw import Misfit

MAX_SAMPLES = 1 << 28


def decode_audio(data: memoryview, most: int | None) -> tuple[Array, int]:
    """float32 `[samples, channels]`, of `most` samples at most, and the sample rate."""
    import soundfile  # It loads a shared library, which only those with sound should need.

    head = bytes(data[:12])
    is_wave = head.startswith((b"RIFF", b"RIFX", b"RF64")) and head[8:] == b"WAVE"
    if not is_wave and not head.startswith((b"fLaC", b"ID3")):
        raise Misfit(f"is not WAV or FLAC: it begins {head!r}")
    if head.startswith(b"RIFF"):
        _refuse_if_cut(data)
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as sound:
            if not is_wave and sound.format != "FLAC":
                raise Misfit(f"is not WAV or FLAC, but {sound.format}")
            count = min(sound.frames, most or sound.frames)
            if count * sound.channels > MAX_SAMPLES:
                raise Misfit(f"declares {sound.frames:,} samples; the limit is {MAX_SAMPLES:,}")
            samples, rate = sound.read(count, "float32", always_2d=True), sound.samplerate
    except soundfile.SoundFileError as error:
        reason = str(getattr(error, "error_string", error)).rstrip(".")
        raise Misfit(f"is sound that cannot be decoded: {reason}") from None
    if len(samples) < count:
        raise Misfit(f"is cut short, at {len(samples):,} of its {count:,} samples")
    return samples, rate


def _refuse_if_cut(data: memoryview) -> None:
    """Libsndfile would give what is there. A program that wrote to a pipe leaves a vast size."""
    at = 12
    while at + 8 <= len(data):
        size = int.from_bytes(data[at + 4 : at + 8], "little")
        if bytes(data[at : at + 4]) == b"data" and len(data) - at - 8 < size < 0x7FFF0000:
            raise Misfit(f"is cut short, at {len(data) - at - 8:,} of its {size:,} bytes of sound")
        at += 8 + size + size % 2
