"""A stream's batches as tensors, each with whether it ends its epoch."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from ..adapting import convert_batch, extras_of
from ..core.batch import Batch
from ..errors import RequestError
from ..stream import Stream
from .batch import TorchBatch, as_jagged_tensors
from .transfer import Transfer

Reading = Iterator[tuple[TorchBatch, bool]]


def read(stream: Stream, extras: Sequence[str], transfer: Transfer | None) -> Reading:
    convert = partial(_convert, extras)
    with stream:
        if transfer:
            stream.map(lambda batch: transfer.send(convert(batch)))
        for batch, is_last in _mark_last(stream):
            if transfer:
                transfer.receive(batch)
            yield batch if transfer else convert(batch), is_last


def _mark_last(stream: Stream) -> Iterator[tuple[Any, bool]]:
    """An error comes after the batches before it."""
    held = None
    try:
        for batch in stream:
            if not isinstance(batch, Batch):
                raise RequestError(_NOT_A_DICT)
            if held is not None:
                yield held, batch.epoch != held.epoch
            held = batch
    except Exception:
        if held is not None:
            yield held, held.state["epoch"] != held.epoch
        raise
    if held is not None:
        yield held, True


_NOT_A_DICT = "transform must return a dict, so that the mask is kept."


def _convert(extras: Sequence[str], batch: Any) -> TorchBatch:
    if not isinstance(batch, Batch):
        raise RequestError(_NOT_A_DICT)
    converted: TorchBatch = convert_batch(batch, as_jagged_tensors, TorchBatch)
    converted.update(extras_of(converted, extras))
    return converted
