"""Serve TFRecord shards as shuffled NumPy batches, without TensorFlow."""

from shardserve_client import __version__

from .convert.writer import Writer
from .opening import open
from .pipeline.decode.worker import decode_locally

__all__ = ["Writer", "__version__", "decode_locally", "open"]
