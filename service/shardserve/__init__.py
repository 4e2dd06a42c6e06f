"""Serve TFRecord shards as shuffled NumPy batches, without TensorFlow."""

try:
    from shardserve_client import __version__
except ImportError as error:
    if error.name != "shardserve_client":
        raise
    raise ImportError(
        "shardserve has lost the files of its client: shardserve-client held them too, and "
        "uninstalling it removed them. To repair it, repeat the `pip install` of shardserve, "
        "adding `--force-reinstall --no-deps`."
    ) from None

from .convert.writer import Writer
from .decode.client_side import decode_locally
from .opening import open
from .pipeline.transforms.definition import transform

__all__ = ["Writer", "__version__", "decode_locally", "open", "transform"]
