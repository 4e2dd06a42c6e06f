"""The sidecars of a TensorFlow Datasets folder: features.json and the files of class names.

features.json is a tree, written in one of two forms. The class names in it are only ever
compared, never imported.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardserve_client.core.schema import Schema
from shardserve_client.errors import RequestError
from shardserve_client.specs import Fixed, Image, Raw, Spec, VarLen

from .sidecar import PARSE_ERRORS, Hints, SidecarError, read_sidecar

_OLDER_KINDS = {
    "FeaturesDict": "featuresDict",
    "Sequence": "sequence",
    "Dataset": "sequence",
    "Tensor": "tensor",
    "Scalar": "tensor",
    "ClassLabel": "classLabel",
    "Image": "image",
    "LabeledImage": "image",
    "Video": "video",
    "Audio": "audio",
    "Text": "text",
    "BBoxFeature": "boundingBox",
    "Translation": "translation",
    "TranslationVariableLanguages": "translation",
}


@dataclass(frozen=True)
class _Leaf:
    """A feature, with the lengths of the sequences around it; -1 is any size."""

    path: tuple[str, ...] = ()
    sequences: tuple[int, ...] = ()
    kind: str = ""
    shape: tuple[int, ...] = ()
    dtype: str = "int64"
    encoding: str = "none"
    optional: bool = False

    @property
    def name(self) -> str:
        return "/".join(self.path)


class _Unsupported(Exception):
    """A feature that no spec can read, and which is served as it is stored."""


def read_hints(shard: Path, schema: Schema) -> Hints | None:
    folder = shard.parent
    sidecar = folder / "features.json"
    if not sidecar.exists():
        return _class_names_alone(folder, schema)
    try:
        leaves = list(_leaves(json.loads(read_sidecar(sidecar)), _Leaf()))
    except PARSE_ERRORS as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise SidecarError(f"features.json cannot be read: {reason}.") from None
    hints = Hints()
    for leaf in leaves:
        try:
            _add_spec(hints, leaf, schema)
        except (_Unsupported, RequestError) as error:
            reason = str(error).rstrip(".")
            hints.warnings.append(f"{leaf.name!r} is served as it is stored: {reason}.")
        if leaf.kind in ("classLabel", "image"):  # A LabeledImage's pixels are classes.
            _add_class_names(hints, folder, leaf.path, _stored_key(leaf))
    return hints


def _class_names_alone(folder: Path, schema: Schema) -> Hints | None:
    """The oldest folders have no features.json."""
    if not (folder / "dataset_info.json").exists():
        return None
    hints = Hints()
    for name in schema:
        _add_class_names(hints, folder, tuple(name.split("/")), name)
    return hints if hints.class_names or hints.warnings else None


def _add_class_names(hints: Hints, folder: Path, path: tuple[str, ...], key: str) -> None:
    file = folder / f"{'-'.join(part.replace('/', '.') for part in path)}.labels.txt"
    try:
        if file.exists():
            lines = (line.strip() for line in read_sidecar(file).decode("utf-8-sig").split("\n"))
            hints.class_names[key] = list(filter(None, lines))
    except (OSError, ValueError) as error:
        hints.warnings.append(f"{file.name} cannot be read: {error}.")


def _kind_and_content(node: dict[str, Any]) -> tuple[str, Any]:
    if "jsonFeature" in node:  # The older form, inside the newer.
        node = {"type": node["pythonClassName"], "content": node["jsonFeature"].get("json", {})}
    if "type" not in node:
        kind = next((kind for kind in _OLDER_KINDS.values() if kind in node), "")
        if not kind and "pythonClassName" not in node:
            raise ValueError("it does not describe TFDS features")
        return kind, node.get(kind, {})
    kind, content = _OLDER_KINDS.get(node["type"].rpartition(".")[2], ""), node["content"]
    content = json.loads(content) if isinstance(content, str) else content
    if node["type"].endswith(".TranslationVariableLanguages"):
        return kind, {"variableLanguagesPerExample": True}
    is_bare = kind == "featuresDict" and "proto_cls" not in node
    return kind, {"features": content} if is_bare else content


def _leaves(node: dict[str, Any], outer: _Leaf) -> Iterator[_Leaf]:
    kind, content = _kind_and_content(node)
    if kind == "featuresDict":
        for name, child in content.get("features", {}).items():
            yield from _leaves(child, replace(outer, path=(*outer.path, name)))
    elif kind == "sequence":
        length = int(content.get("length") or -1)
        yield from _leaves(content["feature"], replace(outer, sequences=(*outer.sequences, length)))
    elif kind == "translation":
        names = content.get("languages", ())
        if content.get("variableLanguagesPerExample"):
            names = ("language", "translation")
            outer = replace(outer, sequences=(*outer.sequences, -1))
        for name in names:
            yield replace(outer, path=(*outer.path, name), kind="text", dtype="string")
    elif kind == "text" and content.get("use_encoder"):  # Its tokens are stored.
        yield replace(outer, kind=kind, shape=(-1,))
    elif not kind:
        yield outer
    else:
        shape = content.get("shape") or ((4,) if kind == "boundingBox" else ())
        sizes = shape.get("dimensions", ()) if isinstance(shape, dict) else shape
        usual = {
            "boundingBox": "float32",
            "image": "uint8",
            "video": "uint8",
            "text": "string",
        }.get(kind, "int64")
        leaf = replace(
            outer,
            kind=kind,
            shape=tuple(-1 if size is None else int(size) for size in sizes),
            dtype=content.get("dtype", usual),
            encoding=(content.get("encoding") or "none").lower(),
            optional=bool(content.get("optional")),
        )
        if kind == "video":
            sequences = (*leaf.sequences, leaf.shape[0])
            leaf = replace(leaf, kind="image", sequences=sequences, shape=leaf.shape[1:])
        yield leaf


def _stored_key(leaf: _Leaf) -> str:
    return f"{leaf.name}/ragged_flat_values" if len(leaf.sequences) > 1 else leaf.name


def _add_spec(hints: Hints, leaf: _Leaf, schema: Schema) -> None:
    if not leaf.kind:
        raise _Unsupported("its class is not one of TFDS's own")
    key = _stored_key(leaf)
    has_own_shape = leaf.shape.count(-1) > 1 and leaf.encoding != "none"
    key = f"{key}/value" if has_own_shape else key
    if key not in schema:
        raise _Unsupported("the records have no such feature")
    options: dict[str, Any] = {} if key == leaf.name else {"key": key}
    if leaf.kind != "image" and leaf.encoding == "none":
        spec = hints.specs[leaf.name] = _listed_spec(leaf, schema[key].type, options)
        hints.hidden.update(getattr(spec, "row_lengths", ()))
        return

    # Each item is one bytes value.
    if len(leaf.sequences) > 1:
        raise _Unsupported("it is encoded, in nested sequences")
    # Rows of one item would lose their axis, and items' own shapes come a row at a time.
    options["ragged"] = leaf.sequences in ((-1,), (1,)) or (has_own_shape and bool(leaf.sequences))
    if leaf.optional:
        options["default"] = b""
    if leaf.kind != "image":
        shape = (f"{leaf.name}/shape",) if has_own_shape else leaf.shape
        compression: Any = "zlib" if leaf.encoding == "zlib" else None
        hints.specs[leaf.name] = Raw(leaf.dtype, shape, compression=compression, **options)
        hints.hidden.update(size for size in shape if isinstance(size, str))
    elif len(leaf.shape) == 3 and -1 not in leaf.shape:
        size, channels = leaf.shape[:2], leaf.shape[2]
        hints.specs[leaf.name] = Image(size, channels, stored_dtype=leaf.dtype, **options)
    elif options["ragged"]:
        hints.specs[leaf.name] = VarLen()


def _listed_spec(leaf: _Leaf, stored: str | None, options: dict[str, Any]) -> Spec:
    """For values that lie in the Feature's own list."""
    if stored != "bytes" and leaf.dtype not in (stored, "string", "object", "str"):
        if leaf.dtype == "uint64":
            raise _Unsupported("its uint64 values are the bits of the int64 ones")
        options["dtype"] = leaf.dtype
    if leaf.kind == "audio" and stored == "bytes":  # Each value is a whole file.
        leaf = replace(leaf, shape=())
    if (depth := len(leaf.sequences)) > 1:
        options["row_lengths"] = [f"{leaf.name}/ragged_row_lengths_{n}" for n in range(depth - 1)]
    shape = (-1, *leaf.shape) if depth > 1 else (*leaf.sequences, *leaf.shape)
    if -1 in shape[1:]:
        raise _Unsupported(f"only the first size of its shape {shape} may vary")
    if shape[:1] == (-1,):
        return VarLen(shape[1:], **options)
    if leaf.optional:
        options["default"] = b"" if stored == "bytes" else 0
    return Fixed(shape, **options)
