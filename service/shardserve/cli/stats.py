"""`shardserve stats`, which prints each feature's statistics."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, redirect_stdout
from functools import partial

from shardserve.catalog.naming import printable
from shardserve.inspect.statistics.report import Distribution, FeatureStatistics
from shardserve.inspect.statistics.store import StatisticsStore

from . import console, options
from .console import short_bytes, short_number
from .datasets import conclude, indexed_catalog, print_title, ray_cluster, snapshots_of

_SHOWN_VALUES = 3
_FEW_NUMBERS = 10


def stats(
    sources: options.Sources, as_json: options.AsJson = False, ray: options.Ray = None
) -> None:
    """Show statistics, compare splits, and warn of what looks wrong. A ~ marks an estimate."""
    documents = []
    tables_out = nullcontext() if as_json else redirect_stdout(sys.stdout)  # A cluster diverts it.
    with ray_cluster(ray) as cluster, tables_out:
        catalog = indexed_catalog(sources, cluster)
        summarizer = None
        if cluster:
            from shardserve.cluster.statistics import summarize_chunks

            summarizer = partial(summarize_chunks, cluster)
        store = StatisticsStore(catalog, summarizer)
        for place, snapshot in enumerate(snapshots_of(catalog, is_whole=as_json)):
            with console.progress(f"Reading {snapshot.name}") as report:
                statistics = store.compute(store.request(snapshot), report.set_share)
            if as_json:
                about = {"fingerprint": snapshot.fingerprint, "records": snapshot.records}
                documents.append({"name": snapshot.name, **about, **statistics.model_dump()})
                continue
            print_title(snapshot, snapshot.schema.kind, is_first=not place)
            _print_tables(statistics.features)
            if statistics.warnings or statistics.comparisons:
                print()
            for name, comparison in statistics.comparisons.items():
                if not statistics.shared[name]:  # Otherwise it is a warning.
                    print(printable(comparison.summary))
            for warning in statistics.warnings:
                print(printable(f"Warning: {warning.message}"))
    if as_json:
        console.print_json({"datasets": documents})
    conclude(catalog)


def _print_tables(features: Mapping[str, FeatureStatistics]) -> None:
    """Three narrow tables, since one would not fit a terminal."""
    tables = {
        "feature type missing empty length distinct": _counts,
        "numbers min median max mean std": _figures,
        "values notes": _notes,
    }
    for headings, cells_of in tables.items():
        if rows := [(name, *cells) for name, f in features.items() if (cells := cells_of(f))]:
            print()
            console.print_table(headings.split(), rows)


def _mark(feature: FeatureStatistics, figure: str) -> str:
    return "~" if figure in feature.approximate else ""


def _counts(feature: FeatureStatistics) -> Sequence[str | int]:
    length = (f"{_span(feature.steps)} x " if feature.steps else "") + _span(feature.lengths)
    distinct = f"{_mark(feature, 'distinct')}{feature.distinct:,}"
    return feature.type or "none", feature.missing, feature.empty, length, distinct


def _figures(feature: FeatureStatistics) -> Sequence[str | int]:
    if not (numbers := feature.numbers):
        return ()
    median = _mark(feature, "numbers.quantiles") + short_number(numbers.quantiles["0.5"])
    others = map(short_number, (numbers.max, numbers.mean, numbers.std))
    return short_number(numbers.min), median, *others


def _notes(feature: FeatureStatistics) -> Sequence[str | int]:
    notes = _note_items(feature, _mark(feature, "top"))
    return [", ".join(notes)] if notes else ()


def _span(found: Distribution | None) -> str:
    if found is None:
        return ""
    return f"{found.min}" if found.min == found.max else f"{found.min}..{found.max}"


def _note_items(feature: FeatureStatistics, mark: str) -> list[str]:
    odd = {"NaN": feature.nan, "+inf": feature.positive_infinity, "-inf": feature.negative_infinity}
    notes = [f"{count:,} {name}" for name, count in odd.items() if count]
    if images := feature.images:
        notes += [f"{count:,} {format}" for format, count in images.formats.items()]
        return [*notes, f"{_span(images.width)} x {_span(images.height)} pixels"]
    repeated = [top for top in feature.top[:_SHOWN_VALUES] if top.count > 1]
    if feature.type == "bytes":
        notes += [f"{short_bytes(top.value, 24)} ({mark}{top.count:,})" for top in repeated]
        return notes or [f"{_span(feature.sizes)} bytes"] * bool(feature.sizes)
    if feature.distinct <= _FEW_NUMBERS:
        notes += [f"{short_number(top.value)} ({top.count:,})" for top in repeated]
    return notes
