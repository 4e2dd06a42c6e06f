"""Batches as the frames of the wire format."""

import json
from collections.abc import Sequence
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

    def batches(self, steps: Sequence[Step], previous: Cursor) -> tuple[list[wire.Piece], int]:
        return self._encode(self._job.build(steps[0]).to_frame(), "batch", previous), 1

    def last(self, error: ShardserveError | None, previous: Cursor) -> list[wire.Piece]:
        if error is None:
            return self._encode(wire.Frame({}), "end", previous)
        return self._encode(wire.Frame({"error": json.dumps(to_problem(error))}), "error", previous)

    def _encode(self, frame: wire.Frame, kind: str, previous: Cursor) -> list[wire.Piece]:
        frame.metadata.update(self._constant, kind=kind, after=f"{previous[0]}:{previous[1]}")
        return wire.encode_frame(frame)
