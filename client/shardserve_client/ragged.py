"""The public path of `Ragged`."""

from .core.ragged import Ragged as Ragged
