"""Comparing a dataset with its sibling splits, from their profiles."""

from fractions import Fraction

from shardserve.execution.executor import executor
from shardserve_client.core.lossless import to_json

from .drift import Side, find_drift
from .findings import share_of
from .profile import Profile
from .report import (
    Comparison,
    Distribution,
    FeatureComparison,
    FeatureStatistics,
    Finding,
    Overlay,
    SharedValue,
    Statistics,
)
from .sketches import MAX_BINS

_SHOWN_VALUES = 10


def add_comparison(statistics: Statistics, own: Profile, name: str, sibling: Profile) -> None:
    """Add to a dataset's statistics what the sibling split of that name shows."""
    shared = min(own.hashes.shared_with(sibling.hashes), own.records)
    stride = max(own.hashes.stride, sibling.hashes.stride)
    statistics.shared[name] = shared
    if stride > 1 and "shared" not in statistics.approximate:
        statistics.approximate.append("shared")
    if shared:
        about = "about " if stride > 1 else ""
        summary = f"The split {name!r} also holds {about}{share_of(shared, own.records)}."
        statistics.warnings.append(Finding(code="shared", sibling=name, message=summary))
    elif stride > 1:
        summary = f"Of 1 record in {stride:,} that was checked, none is also in {name!r}."
    else:
        summary = f"Shares no records with {name!r}."
    comparison = statistics.comparisons[name] = Comparison(records=sibling.records, summary=summary)
    for feature in filter(sibling.samples.__contains__, own.samples):
        executor.checkpoint()
        here, there = (
            Side(found.records, found.statistics.features[feature], found.samples[feature])
            for found in (own, sibling)
        )
        comparison.features[feature] = FeatureComparison(
            histograms=_overlays(here.stats, there.stats),
            top=_commonest(here.stats, there.stats),
            values=there.stats.values,
        )
        if difference := find_drift(feature, here, there, name):
            message = f"{feature!r} drifts: {difference}."
            finding = Finding(code="drift", feature=feature, sibling=name, message=message)
            statistics.warnings.append(finding)


def _distributions(stats: FeatureStatistics) -> dict[str, Distribution | None]:
    found = {name: getattr(stats, name) for name in ("numbers", "lengths", "steps", "sizes")}
    if images := stats.images:
        found |= {"images.width": images.width, "images.height": images.height}
    return found


def _overlays(here: FeatureStatistics, there: FeatureStatistics) -> dict[str, Overlay]:
    """Of the numbers, and of whatever else varies."""
    theirs = _distributions(there)
    return {
        name: _overlay(one, other)
        for name, one in _distributions(here).items()
        if one and (other := theirs.get(name))
        if name == "numbers" or len({one.min, one.max, other.min, other.max}) > 1
    }


def _overlay(one: Distribution, other: Distribution) -> Overlay:
    """Exact, because every histogram's bins are a power of two wide, and aligned to that."""
    edges = [[Fraction(edge) for edge in found.histogram.edges] for found in (one, other)]
    width = max(side[1] - side[0] for side in edges)
    low, high = min(side[0] for side in edges), max(side[-2] for side in edges)
    while high // width - low // width >= MAX_BINS:
        width *= 2
    first, last = low // width, high // width
    counts = [[0] * (last - first + 1) for _ in edges]
    for total, side, found in zip(counts, edges, (one, other), strict=True):
        for edge, count in zip(side, found.histogram.counts, strict=False):
            total[edge // width - first] += count
    number = float if float in (type(one.min), type(other.min)) else int
    common = to_json([number(bin * width) for bin in range(first, last + 2)])
    ends = sorted((one.min, one.max, other.min, other.max), key=Fraction)
    return Overlay(
        edges=common, counts=counts[0], sibling_counts=counts[1], min=ends[0], max=ends[-1]
    )


def _commonest(here: FeatureStatistics, there: FeatureStatistics) -> list[SharedValue]:
    sides = here, there
    if here.images or here.type != there.type or not (here.values and there.values):
        return []
    counts = [{repr(top.value): top.count for top in side.top} for side in sides]
    shares = [(top.count / s.values, top.value) for s in sides for top in s.top if top.count > 1]
    shares.sort(key=lambda pair: -pair[0])
    found = []
    for key, value in list({repr(value): value for _, value in shares}.items())[:_SHOWN_VALUES]:
        mine, theirs = (
            known.get(key, 0 if len(known) == side.distinct else None)
            for known, side in zip(counts, sides, strict=True)
        )
        found.append(SharedValue(value=value, count=mine, sibling_count=theirs))
    return found
