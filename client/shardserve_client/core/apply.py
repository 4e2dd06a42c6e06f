"""`Apply`, which names one of the server's transforms, and the frames that carry their results.

Such a frame holds a finished batch. Its `applied` metadata says how the tensors make it up.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from ..errors import RequestError, unknown_name
from . import wire
from .arguments import one_of
from .batch import Batch, BatchBuilder
from .columns import Array, object_array, offsets_of
from .ragged import Ragged

Definitions = Mapping[str, Mapping[str, Any]]
"""A server's transforms by name, as `GET /v1/transforms` describes them."""

_COPIED_BYTES = 1 << 16


@dataclass(init=False)
class Apply:
    """A transform that the server has loaded, with options that JSON can hold.

    With `on_error="mask"`, a row for which it raises an exception is masked, and holds zeros.
    """

    name: str
    options: dict[str, Any]
    on_error: str

    def __init__(
        self, name: str, /, *, on_error: Literal["error", "mask"] = "error", **options: Any
    ) -> None:
        if not isinstance(name, str):
            raise RequestError(
                f"Apply takes the name of a transform that the server has loaded, not {name!r:.80}."
            )
        self.name, self.on_error = name, one_of("on_error", on_error, "error", "mask")
        self.options = {option: _as_json(option, options[option]) for option in sorted(options)}


def _as_json(option: str, value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False, default=lambda item: item.tolist()))
    except (AttributeError, TypeError, ValueError):
        raise RequestError(f"The option {option} must be JSON, unlike {value!r:.80}.") from None


def as_applies(given: Apply | Sequence[Apply] | None) -> list[Apply]:
    applies = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    checked = [apply for apply in applies if isinstance(apply, Apply)]
    if len(checked) < len(applies):
        raise RequestError(f'apply takes Apply("name") or a list of them, not {given!r:.80}.')
    return checked


def apply_to_json(apply: Apply, definitions: Definitions | None) -> dict[str, Any]:
    """As a plan has it: checked and held to its version, if the definitions are known."""
    if definitions is None:
        return dict(vars(apply))
    definition = find_definition(apply.name, apply.options, definitions)
    return {**vars(apply), "version": definition["version"]}


def find_definition(
    name: str, options: Mapping[str, Any], definitions: Definitions
) -> Mapping[str, Any]:
    """The definition of that transform, which must take those options."""
    if name not in definitions:
        advice = "" if definitions else " Load some with --transforms, or open(transforms=)."
        raise RequestError(
            unknown_name("transform", name, definitions) + advice, "unknown_transform"
        )
    definition = definitions[name]
    for option in options:
        if option not in definition["options"] and not definition["takes_any_option"]:
            raise RequestError(unknown_name(f"{name} option", option, definition["options"]))
    for option in definition["required"]:
        if option not in options:
            raise RequestError(f"{name} needs the option {option!r}.")
    return definition


def applied_frame(batch: Batch, metadata: Mapping[str, str]) -> wire.Frame:
    tensors: dict[str, Array] = {}
    attributes = {n: v for n, v in vars(batch).items() if n not in ("epoch", "errors", "state")}
    layout = {
        "features": _put(tensors, "", dict(batch)),
        "attributes": _put(tensors, ":", attributes),
        "errors": batch.errors,
    }
    return wire.Frame({**metadata, "applied": json.dumps(layout)}, tensors)


class AppliedBuilder(BatchBuilder):
    """A builder of the batches that a server has transformed. Its specs are those of the inputs."""

    def __init__(self, inputs: BatchBuilder) -> None:
        vars(self).update(vars(inputs))
        self._inputs = inputs

    def build(self, frame: wire.Frame) -> Batch:
        layout = json.loads(frame.metadata["applied"])
        batch = Batch(_get(frame.tensors, layout["features"]))
        vars(batch).update(_get(frame.tensors, layout["attributes"]))
        batch.errors = {int(row): error for row, error in layout["errors"].items()}
        batch.epoch = int(frame.metadata["epoch"])
        return batch

    def is_padded_to_longest(self, name: str, batch: Batch) -> bool:
        if name not in self.specs:
            return name in batch.lengths
        return self._inputs.is_padded_to_longest(name, batch)


def _put(tensors: dict[str, Array], name: str, value: Any) -> Any:
    """Add the value's tensors under that name, and give the JSON by which `_get` finds it."""
    if value is None:
        return None
    if isinstance(value, dict):
        prefix = name if name in ("", ":") else f"{name}:"
        names = {key: prefix + wire.tensor_names(key)[0] for key in value}
        return {"dict": {key: _put(tensors, names[key], part) for key, part in value.items()}}
    if isinstance(value, Ragged):
        offsets = _put(tensors, f"{name}:offsets", value.offsets)
        return {"offsets": offsets, "values": _put(tensors, f"{name}:values", value.values)}
    if value.dtype != object:
        tensors[name] = value
        return name
    items, shape = list(value.flat), value.shape
    if items and isinstance(items[0], np.ndarray):
        arrays = [_put(tensors, f"{name}:{number}", item) for number, item in enumerate(items)]
        return {"shape": shape, "arrays": arrays}
    is_text = any(isinstance(item, str) for item in items)
    items = [i.encode(errors="surrogatepass") if isinstance(i, str) else i for i in items]
    tensors[name] = np.frombuffer(b"".join(items), np.uint8)
    tensors[f"{name}:sizes"] = np.fromiter(map(len, items), np.int64, len(items))
    return {"shape": shape, "text" if is_text else "bytes": name}


def _get(tensors: Mapping[str, Array], layout: Any) -> Any:
    if layout is None:
        return None
    if isinstance(layout, str):  # Labels that a caller keeps must not keep a whole frame alive.
        return tensors[layout].copy() if tensors[layout].nbytes < _COPIED_BYTES else tensors[layout]
    if "dict" in layout:
        return {key: _get(tensors, part) for key, part in layout["dict"].items()}
    if "offsets" in layout:
        return Ragged(_get(tensors, layout["values"]), tensors[layout["offsets"]].copy())
    if "arrays" in layout:
        items = [_get(tensors, part) for part in layout["arrays"]]
    else:
        name = layout.get("text", layout.get("bytes"))
        data, edges = tensors[name].tobytes(), offsets_of(tensors[f"{name}:sizes"]).tolist()
        items = [data[start:stop] for start, stop in pairwise(edges)]
        if "text" in layout:
            items = [item.decode(errors="surrogatepass") for item in items]
    return object_array(items, len(items)).reshape(layout["shape"])
