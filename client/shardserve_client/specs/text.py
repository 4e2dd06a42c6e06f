"""The spec for bytes that hold text."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core.columns import Column, object_array, stored_values
from ..core.schema import Schema, find_feature
from ..errors import RequestError
from . import rows
from .base import Binding, Output, Spec
from .decoded import arrange, values_layout


@dataclass(frozen=True, repr=False)
class Text(Spec):
    """Bytes values as `str`, in the shape that they would have as bytes."""

    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            "".encode(codecs.lookup(self.encoding).name)
        except (LookupError, TypeError):
            raise RequestError(f"There is no text encoding {self.encoding!r}.") from None

    def _bind(self, key: str, schema: Schema) -> Binding:
        default = None
        if self.default is not None:
            default = rows.default_array(self.default, np.dtype(object), key, text=True)
            default = rows.default_row(default, (), key)
        feature, optional = find_feature(schema, key), default is not None
        layout = values_layout(feature, optional, ragged=not optional and not feature.length)

        def build(columns: Sequence[Column]) -> Output:
            texts, faults = stored_values(columns[0], "bytes").tolist(), {}
            for index, value in enumerate(texts):
                try:
                    texts[index] = value.decode(self.encoding)
                except UnicodeError as error:
                    faults[index] = f"is not {self.encoding} text ({error})"
            output = arrange(layout, columns[0], object_array(texts, len(texts)), faults, default)
            if output.errors:
                raise output.errors[0]
            return output

        return Binding((layout,), build)
