"""Choosing a stream's format by the request's `Accept`."""

from shardserve.pipeline.job import Job

from .frames import Encoder, FrameEncoder


def choose_encoder(accept: str | None, job: Job, plan_id: str) -> Encoder:
    return FrameEncoder(job, plan_id)
