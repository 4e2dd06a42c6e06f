"""The specs for serialized tensors and audio, which the server decodes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import numpy as np

from ..core.arguments import one_of, whole_number
from ..core.columns import Column, Layout
from ..core.ragged import Ragged
from ..core.schema import Schema, find_feature
from ..errors import RequestError
from . import decoded
from .base import Binding, Output, Spec, as_tuple, require_possible
from .numbers import numeric_dtype


@dataclass(frozen=True, repr=False)
class Tensor(decoded.Decodable):
    """What `tf.io.serialize_tensor` wrote: `[B, *shape]`, or an array for each record.

    -1 in `shape` allows any size. `stored_dtype` refuses tensors of another type; with a fixed
    shape, the first records decide it if it is not given.
    """

    shape: Any = None
    _: KW_ONLY
    stored_dtype: Any = None
    ragged: bool = False

    _decoder = "tensor"

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("ragged", self.ragged, False, True)
        if self.shape is not None:
            sizes = (-1 if size is None else size for size in as_tuple(self.shape))
            self._set(shape=tuple(whole_number("Each size in shape", n, -1) for n in sizes))
            require_possible(self.shape)
        if self.stored_dtype in (bytes, "bytes"):
            self._set(stored_dtype="bytes")
        elif self.stored_dtype is not None:
            self._set(stored_dtype=numeric_dtype("stored_dtype", self.stored_dtype).name)

    @property
    def _is_dense(self) -> bool:
        return self.shape is not None and -1 not in self.shape

    def _probe(self) -> Spec | None:
        is_open = self._is_dense and self.stored_dtype is None
        return Tensor(key=self.key, on_error="mask", ragged=True) if is_open else None

    def _settled(self, probed: Output) -> Spec:
        tensors = probed.value
        while isinstance(tensors, Ragged):
            tensors = tensors.values
        types = Counter(tensor.dtype.name for tensor in tensors if tensor.shape == self.shape)
        if not types:
            return _unsettled(self, "stored_dtype")
        return replace(self, stored_dtype=types.most_common()[0][0].replace("object", "bytes"))

    def _bind(self, key: str, schema: Schema) -> Binding:
        feature = find_feature(schema, key)
        layout = decoded.values_layout(feature, self._tolerates_absence, self.ragged)
        shape = self.shape if self._is_dense else None

        def build(columns: Sequence[Column]) -> Output:
            items, faults, notes = decoded.read_decoded(columns)
            default = decoded.default_item(self.default, np.dtype(notes["dtype"]), shape, key)
            return self._finish(decoded.arrange(layout, columns[0], items, faults, default))

        return Binding((layout,), build, 2)


@dataclass(frozen=True, repr=False)
class Audio(decoded.Decodable):
    """WAV or FLAC as float32 `[B, samples, channels]`, from -1 to 1; see `batch.lengths`.

    A file must have the `channels` and the `sample_rate`, where those are given. It is converted
    to `resample` samples a second, if that is given, and then padded to the longest, or else cut
    or padded to `length`. `sampling="random"` cuts a random window; see `batch.starts`.
    """

    length: int | None = None
    channels: int | None = None
    sample_rate: int | None = None
    _: KW_ONLY
    sampling: Literal["start", "random"] = "start"
    resample: int | None = None
    seed: int = 0

    _decoder = "audio"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("length", "channels", "sample_rate"):
            if (value := getattr(self, name)) is not None:
                self._set(**{name: whole_number(name, value, 1, 1 << 28)})
        if self.resample is not None:
            self._set(resample=whole_number("resample", self.resample, 1, 1 << 20))
        self._set(seed=whole_number("seed", self.seed))
        if one_of("sampling", self.sampling, "start", "random") == "random" and not self.length:
            raise RequestError("With sampling='random', give the length of the window.")

    def _probe(self) -> Spec | None:
        return None if self.channels else Audio(1, key=self.key, on_error="mask")

    def _settled(self, probed: Output) -> Spec:
        assert isinstance(probed.value, np.ndarray) and probed.lengths is not None
        if not probed.lengths.any():
            return _unsettled(self, "channels")
        return replace(self, channels=probed.value.shape[2])

    def _bind(self, key: str, schema: Schema) -> Binding:
        name = find_feature(schema, key).name
        layout = Layout(name, "bytes", 1, required=not self._tolerates_absence)
        default = decoded.default_item(self.default, np.dtype(np.float32), (), key)

        def build(columns: Sequence[Column]) -> Output:
            clips, faults, notes = decoded.read_decoded(columns)
            output = decoded.padded_output(clips, faults, notes, default, self.sampling == "random")
            return decoded.clear_padding(self._finish(output), self)

        return Binding((layout,), build, 2)


def _unsettled(spec: decoded.Decodable, option: str) -> Spec:
    """Unless bad records are put up with, reading one of them will say what is wrong."""
    if spec._tolerates_absence:
        raise RequestError(f"None of the first records fits {spec!r}, so give it {option}.")
    return spec
