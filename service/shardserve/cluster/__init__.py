"""Shardserve on a Ray cluster: `read_dataset` for Ray Data, and `application` for Ray Serve."""

import importlib.util

from shardserve_client.errors import RequestError

if importlib.util.find_spec("ray") is None:
    raise RequestError("This needs ray: pip install 'shardserve[ray]'.")

from .data import read_dataset
from .serving import application

__all__ = ["application", "read_dataset"]
