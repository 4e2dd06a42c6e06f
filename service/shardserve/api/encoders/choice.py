"""Choosing a stream's format by the request's `Accept`."""

import re
from importlib.util import find_spec

from shardserve.execution.executor import executor
from shardserve.pipeline.job import Job
from shardserve_client.core import compressed, wire
from shardserve_client.errors import RequestError

from .frames import Encoder, FrameEncoder
from .json_lines import JsonLinesEncoder
from .zstandard import ZstandardEncoder

ARROW = "application/vnd.apache.arrow.stream"
JSON_LINES = ("application/x-ndjson", "application/jsonl", "application/jsonlines")

_FRAMES = (wire.MEDIA_TYPE, "application/octet-stream", "application/*", "*/*")
_QUALITY = re.compile(r";\s*q=([01](?:\.\d*)?)")
_STORE_OVERLAP = 3
"""Short requests to have open at once: two may wait for the store while one is built and sent."""


class NotAcceptableError(RequestError):
    """The request accepts no format that the server can send."""

    code = "not_acceptable"
    status = 406


def choose_encoder(accept: str | None, job: Job, plan_id: str) -> Encoder:
    wanted = _preferences(accept or "*/*")
    for media_type in wanted:
        if media_type in (*_FRAMES, compressed.MEDIA_TYPE):
            frames = FrameEncoder(job, plan_id)
            frames.headers["shardserve-workers"] = str(executor.settings.workers)
            if job.is_direct:
                frames.headers["shardserve-overlap"] = str(_STORE_OVERLAP)
            return frames if media_type in _FRAMES else ZstandardEncoder(frames)
        if media_type in JSON_LINES:
            return JsonLinesEncoder(job, media_type)
        if media_type == ARROW and find_spec("pyarrow"):
            try:
                from .arrow import ArrowEncoder
            except ImportError as error:  # As with a new PyArrow beside NumPy 1.
                raise NotAcceptableError(f"The server cannot import pyarrow: {error}.") from None
            return ArrowEncoder(job, media_type)
    if ARROW in wanted:
        raise NotAcceptableError("Arrow needs pyarrow on the server: install the `arrow` extra.")
    raise NotAcceptableError(
        f"Batches cannot be sent as {accept!r}: accept {wire.MEDIA_TYPE}, {ARROW} or "
        f"{JSON_LINES[0]}."
    )


def _preferences(accept: str) -> list[str]:
    """Media types, best first. At equal quality, one that is named outranks a wildcard."""
    ranks = {}
    for offer in accept.lower().split(","):
        media_type = offer.partition(";")[0].strip()
        if quality := float(found[1]) if (found := _QUALITY.search(offer)) else 1.0:
            ranks[media_type] = (-quality, "*" in media_type)
    return sorted(ranks, key=ranks.__getitem__)
