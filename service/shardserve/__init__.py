"""Serve TFRecord shards as shuffled NumPy batches, without TensorFlow."""

from shardserve_client import __version__

from .convert.writer import Writer
from .decode.client_side import decode_locally
from .opening import open
from .pipeline.transforms.definition import transform

__all__ = ["Writer", "__version__", "decode_locally", "open", "transform"]
