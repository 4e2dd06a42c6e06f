"""Mixes: datasets that draw from several others by weight."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, TypeVar

from .aio import AsyncDataset
from .core import views
from .core.arguments import whole_number
from .core.reshaping import merge_presets, merge_schemas
from .core.source import Description
from .core.stages import stages_json
from .dataset import Dataset
from .errors import RequestError

D = TypeVar("D", Dataset, AsyncDataset)


def mix(
    sources: Iterable[tuple[D, float]],
    length: int | None = None,
    seed: int = 0,
    stages: Mapping[int, Sequence[float]] | None = None,
) -> D:
    """A dataset that draws records from each source in proportion to its weight.

    An epoch has `length` records, or as many as the sources together. Each source goes on from
    where the last epoch left it, and starts again, reshuffled, when it runs out.

    `stages` gives other weights from a row of the stream on, counted through the epochs. A state
    loads under any stages that agree up to its position.
    """
    is_pairs = isinstance(sources, Iterable) and not isinstance(sources, Dataset | AsyncDataset)
    pairs = list(sources.items() if isinstance(sources, Mapping) else sources) if is_pairs else []
    if not pairs or not all(
        isinstance(pair, tuple | list)
        and len(pair) == 2
        and isinstance(pair[0], Dataset | AsyncDataset)
        for pair in pairs
    ):
        raise RequestError(f"mix takes a list of (dataset, weight) pairs, not {sources!r:.200}.")
    parts = [given if isinstance(given, Dataset) else given._dataset for given, _ in pairs]
    for part in parts:
        part._require_undamaged()
    weights = views.weights(weight for _, weight in pairs)
    if length is not None:
        length = whole_number("length", length, 1, views.MAX_MIX_LENGTH)
    weighted = [{"view": p._view, "weight": w} for p, w in zip(parts, weights, strict=True)]
    options: dict[str, Any] = {"length": length, "seed": views.seed_number(seed)}
    if stages is not None and (listed := stages_json(stages, len(parts))):
        options["stages"] = listed
    view = {"mix": {"sources": weighted, **options}}
    schema = merge_schemas([part.schema for part in parts])
    description = Description(
        "+".join(part.name for part in parts),
        views.fingerprint(view),
        0,
        schema,
        merge_presets([(part.schema, part._description.preset) for part in parts], schema),
    )
    mixed = parts[0]._derive(
        view,
        _description=description,
        _source=reduce(lambda one, other: one.join(other), (part._source for part in parts)),
        _stored=tuple(stored for part in parts for stored in part._stored),
    )
    return AsyncDataset(mixed) if isinstance(pairs[0][0], AsyncDataset) else mixed  # type: ignore[return-value]
