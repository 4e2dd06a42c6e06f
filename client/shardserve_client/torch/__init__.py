"""PyTorch: `DataLoader(TorchDataset(ds, batch_size), batch_size=None)`."""

from ..adapting import needing

with needing("torch"):
    from .batch import RaggedTensor, TorchBatch
    from .dataset import TorchDataset

__all__ = ["RaggedTensor", "TorchBatch", "TorchDataset"]
