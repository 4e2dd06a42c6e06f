"""Batches as the frames of the wire format."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Protocol

from shardserve.pipeline.job import Job
from shardserve_client.core import wire
from shardserve_client.core.schedule import Cursor, Step
from shardserve_client.errors import ShardserveError, to_problem


class Encoder(Protocol):
    """A stream's format. `previous` is where the batch before this one ended."""

    headers: dict[str, str]
    """Those of the response, in lower case."""

    def batches(self, steps: Sequence[Step], previous: Cursor) -> tuple[list[wire.Piece], int]:
        """The pieces of the first steps, and how many. Called on many threads, in any order."""

    def last(self, error: ShardserveError | None, previous: Cursor) -> list[wire.Piece]: ...


class FrameEncoder:
    """The encoder for Shardserve's own client."""

    def __init__(self, job: Job, plan_id: str) -> None:
        self.headers = {"content-type": wire.MEDIA_TYPE}
        self._job = job
        self._constant = {
            "version": wire.VERSION,
            "plan": plan_id,
            "fingerprint": job.fingerprint,
        }
        cursors = dict.fromkeys(("epoch", "position", "next_epoch", "next_position"), "%d")
        rest = {"rows": str(job.plan.batch_size), **self._constant, "kind": "batch"}
        self._template = json.dumps({**cursors, **rest, "after": "%d:%d"}).encode()

    def batches(self, steps: Sequence[Step], previous: Cursor) -> tuple[list[wire.Piece], int]:
        pieces, count = self._job.read_frames(steps, partial(self._describe, steps, previous))
        if count:
            return pieces, count
        return self._encode(self._job.build(steps[0]).to_frame(), "batch", previous), 1

    def last(self, error: ShardserveError | None, previous: Cursor) -> list[wire.Piece]:
        if error is None:
            return self._encode(wire.Frame({}), "end", previous)
        return self._encode(wire.Frame({"error": json.dumps(to_problem(error))}), "error", previous)

    def _describe(self, steps: Sequence[Step], previous: Cursor, count: int) -> tuple[bytes, ...]:
        """The metadata that `_encode` would give the first steps, which must be whole batches."""
        described = []
        for start, _, after in steps[:count]:
            described.append(self._template % (*start, *after, *previous))
            previous = after
        return tuple(described)

    def _encode(self, frame: wire.Frame, kind: str, previous: Cursor) -> list[wire.Piece]:
        frame.metadata.update(self._constant, kind=kind, after=f"{previous[0]}:{previous[1]}")
        return wire.encode_frame(frame)
