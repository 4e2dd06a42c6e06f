"""The public path of `Batch`."""

from .core.batch import Batch as Batch
