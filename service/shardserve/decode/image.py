"""Image and Video: from stored values to their place in the batch."""

import numpy as np

from shardserve_client.core.columns import Column, offsets_of
from shardserve_client.specs import Image, Video
from shardserve_client.specs.decoded import owners

from .augment import IDENTITY, NO_LUCK, Luck
from .items import (
    Task,
    allocate,
    decoded_columns,
    split_values,
)
from .renderer import Order, Painter


def decode_images(spec: Image, task: Task) -> list[Column]:
    rows = task.columns[0]
    if task.layout.type == "bytes":
        values = split_values(rows)
        row_of = owners(task.layout, rows, len(values))
    else:  # Each row's list of numbers is one image.
        assert rows.counts is not None
        numbers = rows.values.astype(task.layout.type, copy=False)
        values = [part.data for part in np.split(numbers, offsets_of(rows.counts)[1:-1])]
        row_of, rows = np.arange(len(values)), Column(numbers, present=rows.counts > 0)
    painter, shape = Painter(spec, task, values, row_of), spec._frame_shape
    batch = None if shape is None else allocate((len(values), *shape), painter.dtype)
    orders = [
        Order(
            number,
            painter.luck(row) if spec._is_random else NO_LUCK,
            None if batch is None else batch[number],
        )
        for number, row in enumerate(row_of.tolist())
    ]
    made, faults = painter.paint(orders, _effort(values, orders))
    failed = (painter.blank(), IDENTITY)
    separate = [made.get(number, failed)[0] for number in range(len(orders))]
    summaries = [made.get(number, failed)[1] for number in range(len(orders))]
    if batch is not None and faults:
        batch[list(faults)] = 0
    geometry = np.tile(IDENTITY, (len(task.places), 1))
    if values:  # Where a row has many images, its first speaks for it.
        filled, firsts = np.unique(row_of, return_index=True)
        geometry[filled] = np.array(summaries)[firsts]
    return [*decoded_columns(rows, separate if batch is None else batch, faults), Column(geometry)]


def decode_videos(spec: Video, task: Task) -> list[Column]:
    rows, values = task.columns[0], split_values(task.columns[0])
    assert rows.counts is not None
    # One crop for a whole clip: its frames share their luck, and must share their size.
    painter = Painter(spec, task, values, owners(task.layout, rows, len(values)))
    lucks = [painter.luck(row) for row in range(len(rows.counts))]
    starts = offsets_of(rows.counts).tolist()
    chosen = [
        _choose_frames(spec, n, luck) for n, luck in zip(rows.counts.tolist(), lucks, strict=True)
    ]
    slots = [(row, step) for row, frames in enumerate(chosen) for step in range(len(frames))]
    lengths = [len(frames) for frames in chosen]
    shape, steps = spec._frame_shape, spec.frames or max(lengths)
    batch = None if shape is None else allocate((len(chosen), steps, *shape), painter.dtype)
    orders = [
        Order(
            starts[row] + chosen[row][step], lucks[row], None if batch is None else batch[row, step]
        )
        for row, step in slots
    ]
    painted, failures = painter.paint(orders, _effort(values, orders))
    made = {slots[number]: result for number, result in painted.items()}

    faults: dict[int, str] = {}
    for number, fault in sorted(failures.items()):
        row, step = slots[number]
        faults.setdefault(row, f"has a frame, number {chosen[row][step]}, that {fault}")
    needs_one_size = batch is None or spec.fit != "stretch"
    for row, step in slots:
        if needs_one_size and row not in faults and made[row, step][1][4:6] != made[row, 0][1][4:6]:
            faults[row] = "has frames of different sizes"

    geometry, clips = np.tile(IDENTITY, (len(chosen), 1)), []
    for row in range(len(chosen)):
        lengths[row] = length = 0 if row in faults else lengths[row]
        if length:
            geometry[row] = made[row, 0][1]
        if batch is not None:
            batch[row, length:] = 0
            continue
        first = made[row, 0][0] if length else painter.blank()
        clips.append(allocate((spec.frames or length, *first.shape), painter.dtype))
        clips[row][length:] = 0
        for step in range(length):
            clips[row][step] = made[row, step][0]
    items = clips if batch is None else batch
    return [*decoded_columns(Column(rows.values), items, faults, lengths=lengths), Column(geometry)]


def _choose_frames(spec: Video, count: int, luck: Luck) -> range | list[int]:
    wanted = spec.frames
    if wanted is None or (spec.sampling == "even" and count <= wanted):
        return range(0, count, spec.stride)
    if spec.sampling == "even":  # The first, the last, and equal steps between; or the middle.
        gaps = wanted - 1
        return (
            [(2 * n * (count - 1) + gaps) // (2 * gaps) for n in range(wanted)]
            if gaps
            else [count // 2]
        )
    spare = max(0, count - 1 - (wanted - 1) * spec.stride)
    start = int(luck.time * (spare + 1)) if spec.sampling == "random" else 0
    return range(start, count, spec.stride)[:wanted]


def _effort(values: list[memoryview], orders: list[Order]) -> int:
    """In bytes to decode; making a byte of output costs far less than decoding one."""
    made = sum(order.out.nbytes for order in orders if order.out is not None)
    return sum(values[order.value].nbytes for order in orders) + made // 16
