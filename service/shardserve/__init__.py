"""Serve TFRecord shards as shuffled NumPy batches, without TensorFlow."""

from shardserve_client import __version__

from .opening import open

__all__ = ["__version__", "open"]
