"""Read shuffled NumPy batches from a Shardserve server."""

from ._version import __version__
from .aio import AsyncClient, AsyncDataset, AsyncStream
from .client import Client
from .core.apply import Apply
from .core.batch import Batch
from .core.ragged import Ragged
from .core.schema import Feature, Schema
from .dataset import Dataset
from .errors import (
    DataError,
    MismatchError,
    NotFoundError,
    RequestError,
    ShardserveError,
    UnavailableError,
)
from .mixing import mix
from .specs import (
    Audio,
    Boxes,
    Fixed,
    Image,
    Mask,
    Padded,
    Raw,
    Record,
    Spec,
    Tensor,
    Text,
    VarLen,
    Video,
)
from .stream import Stream

__all__ = [
    "Apply",
    "AsyncClient",
    "AsyncDataset",
    "AsyncStream",
    "Audio",
    "Batch",
    "Boxes",
    "Client",
    "DataError",
    "Dataset",
    "Feature",
    "Fixed",
    "Image",
    "Mask",
    "MismatchError",
    "NotFoundError",
    "Padded",
    "Ragged",
    "Raw",
    "Record",
    "RequestError",
    "Schema",
    "ShardserveError",
    "Spec",
    "Stream",
    "Tensor",
    "Text",
    "UnavailableError",
    "VarLen",
    "Video",
    "__version__",
    "mix",
]
