"""Tensor and Audio: from stored values to their place in the batch."""

import numpy as np

from shardserve.formats.audio import decode_audio
from shardserve.formats.tensor import decode_tensor
from shardserve_client.core.columns import Array, Column
from shardserve_client.specs import Audio, Tensor
from shardserve_client.specs.raw import Misfit

from .items import (
    Allowance,
    Task,
    allocate,
    attempt_each,
    decoded_columns,
    refuse_beyond_limit,
    split_values,
)


def decode_tensors(spec: Tensor, task: Task) -> list[Column]:
    values, size = split_values(task.columns[0]), 0
    tensors: dict[int, Array] = {}

    def work(number: int) -> None:
        nonlocal size
        tensor, shape = decode_tensor(values[number]), spec.shape
        size += tensor.nbytes + (sum(map(len, tensor.flat)) if tensor.dtype == object else 0)
        refuse_beyond_limit(size)
        if shape is not None and not _fits(tensor.shape, shape):
            raise Misfit(f"should have shape {shape}, but has {tensor.shape}")
        if spec.stored_dtype not in (None, _type_name(tensor)):
            raise Misfit(f"should be {spec.stored_dtype}, but is {_type_name(tensor)}")
        if spec._converts and tensor.dtype == object:
            raise Misfit("should be numbers, but is bytes")
        tensors[number] = tensor

    faults = attempt_each(work, len(values), 0)
    wanted = object if spec.stored_dtype == "bytes" else spec.stored_dtype or np.float32
    first = next(iter(tensors.values()), np.empty(0, wanted))
    rows, dtype = task.columns[0], first.dtype.str
    if not spec._is_dense:
        blank = np.empty(0, dtype)
        items = [tensors.get(number, blank) for number in range(len(values))]
        return decoded_columns(rows, items, faults, dtype=dtype)

    batch = allocate((len(values), *spec.shape), first.dtype)
    batch[...] = b"" if batch.dtype == object else 0
    for number, tensor in tensors.items():
        if tensor.dtype == first.dtype:
            batch[number, ...] = tensor
        else:
            faults[number] = f"is {_type_name(tensor)}, in a batch of {_type_name(first)}"
    if batch.dtype.kind in "Oc":  # Safetensors has no such types.
        return decoded_columns(rows, [batch], faults, dtype=dtype, whole=True)
    return decoded_columns(rows, batch, faults, dtype=dtype)


def _fits(found: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return len(found) == len(shape) and all(b in (a, -1) for a, b in zip(found, shape, strict=True))


def _type_name(tensor: Array) -> str:
    return "bytes" if tensor.dtype == object else tensor.dtype.name


def decode_sounds(spec: Audio, task: Task) -> list[Column]:
    rows, allowance = task.columns[0], Allowance()
    values = split_values(rows)
    sounds: dict[int, Array] = {}

    def work(row: int) -> None:
        if rows.present is not None and not rows.present[row]:
            if spec.default is None:
                raise Misfit("is missing, and has no default")
            return
        samples, rate = decode_audio(values[row], spec.length)
        if spec.sample_rate not in (None, rate):
            raise Misfit(f"should have {spec.sample_rate:,} samples a second, but has {rate:,}")
        if spec.channels not in (None, samples.shape[1]):
            raise Misfit(f"should have {spec.channels} channels, but has {samples.shape[1]}")
        sounds[row] = allowance.admit(samples)

    faults = attempt_each(work, len(values), sum(map(len, values)))
    channels = spec.channels or (sounds[min(sounds)].shape[1] if sounds else 1)
    for row in [row for row, sound in sounds.items() if sound.shape[1] != channels]:
        faults[row] = f"has {sounds.pop(row).shape[1]} channels, in a batch with {channels}"
    lengths = [len(sounds.get(row, ())) for row in range(len(values))]
    batch = allocate((len(values), spec.length or max(lengths), channels), np.float32)
    batch[...] = 0
    for row, sound in sounds.items():
        batch[row, : len(sound)] = sound
    return decoded_columns(Column(rows.values), batch, faults, lengths=lengths)
