"""Collation of a NumPy batch into the inputs of a Hugging Face model."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from ..adapting import is_numeric, require_dense
from ..core.columns import Array
from ..core.ragged import Ragged

IGNORE_INDEX = -100
LABEL_ALIASES = ("label", "label_ids")


def examples_of(features: Mapping[str, Any], lengths: Mapping[str, Array]) -> list[dict[str, Any]]:
    """A dict for each row, as a data collator takes them: without padding, which it adds itself."""
    columns = [
        [row[:length] for row, length in zip(value, lengths[name], strict=True)]
        if name in lengths
        else value
        for name, value in features.items()
    ]
    return [
        dict(zip(features, map(_plain, row), strict=True)) for row in zip(*columns, strict=True)
    ]


def padded_inputs(
    features: Mapping[str, Any],
    lengths: Mapping[str, Array],
    label_names: Collection[str],
    pad_token_id: int | None,
    masked_input: str | None,
) -> dict[str, Any]:
    """Tensors with the names, types and padding that models expect, where there is no collator.

    `masked_input` names the feature whose lengths give the attention mask.
    """
    inputs: dict[str, Array] = {}
    for name, value in features.items():
        sizes = value.lengths if isinstance(value, Ragged) else lengths.get(name)
        dense = value.to_dense() if isinstance(value, Ragged) else value
        dense = require_dense(name, dense, "Without a data_collator, Trainer")
        if name in LABEL_ALIASES and name not in label_names:
            if "labels" in features:
                continue
            name = "labels"
        is_label = name == "labels" or name in label_names
        if is_label or name == "input_ids":
            dense = dense.astype(np.float32 if dense.dtype.kind == "f" else np.int64)
        if sizes is not None:
            valid = np.arange(dense.shape[1]) < sizes[:, None]
            if is_label and dense.dtype.kind == "i":
                dense[~valid] = IGNORE_INDEX
            if name == "input_ids" and pad_token_id is not None:
                dense[~valid] = pad_token_id
            if name == masked_input and "attention_mask" not in features:
                inputs["attention_mask"] = valid.astype(np.int64)
        inputs[name] = dense
    return {name: torch.from_numpy(value) for name, value in inputs.items()}


def _plain(value: Any) -> Any:
    """Python's own numbers and lists, as `datasets` gives; but a tensor for two axes or more."""
    if is_numeric(value) and value.ndim > 1:
        return torch.from_numpy(value)
    return value.tolist() if hasattr(value, "tolist") else value
