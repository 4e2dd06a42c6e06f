"""Specs say what a feature should become in a batch."""

from collections.abc import Iterable, Mapping

from ..core.schema import Schema, find_feature, stored_names
from ..errors import RequestError
from .arrays import Audio, Tensor
from .base import Binding, Output, Spec, spec_from_json, spec_to_json
from .boxes import Boxes
from .images import Image, Video
from .masks import Mask
from .raw import Raw
from .stored import Fixed, Padded, Record, VarLen, infer_spec
from .text import Text

__all__ = [
    "Audio",
    "Binding",
    "Boxes",
    "Features",
    "Fixed",
    "Image",
    "Mask",
    "Output",
    "Padded",
    "Raw",
    "Record",
    "Spec",
    "Tensor",
    "Text",
    "VarLen",
    "Video",
    "bind",
    "choose_specs",
    "infer_spec",
    "spec_from_json",
    "spec_to_json",
]

Features = Mapping[str, Spec] | Iterable[str] | None


def choose_specs(features: Features, schema: Schema, preset: Mapping[str, Spec]) -> dict[str, Spec]:
    """A spec for each output. `preset` is the dataset's own choice; the schema decides the rest."""
    if features is None:
        if schema.truncated and not preset:
            raise RequestError(
                f"The records have more than {len(schema):,} keys, so name the features to read."
            )
        features = preset or stored_names(schema)
    if isinstance(features, str) or not isinstance(features, Iterable):
        raise RequestError(
            f"features must be a list of names or a dict of specs, not {features!r}."
        )
    given = features.items() if isinstance(features, Mapping) else [(n, None) for n in features]
    specs = {}
    for name, spec in given:
        if not isinstance(name, str) or not isinstance(spec, Spec | None):
            raise RequestError(
                f"features needs names, and specs such as Fixed(): {name!r}, {spec!r}."
            )
        specs[name] = spec or preset.get(name) or infer_spec(find_feature(schema, name))
    if not specs:
        raise RequestError("features is empty: name at least one, or pass None for all.")
    for spec in specs.values():
        spec._check_among(specs)
    return {name: spec._following(specs) for name, spec in specs.items()}


def bind(name: str, spec: Spec, schema: Schema) -> Binding:
    return spec._bind(name if spec.key is None else spec.key, schema)
