"""PyTorch: `Loader(ds, batch_size)`, for a plain loop, Lightning or Accelerate."""

from ..adapting import needing

with needing("torch"):
    from .batch import RaggedTensor, TorchBatch
    from .dataset import TorchDataset
    from .loader import Loader

__all__ = ["Loader", "RaggedTensor", "TorchBatch", "TorchDataset"]
