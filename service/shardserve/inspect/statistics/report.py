"""The statistics of a dataset, as they are served and cached."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from shardserve_client.core.schema import ValueType

Number = int | float | str
"""An integer past 2^53 is a string."""


class Histogram(BaseModel):
    """Counts of numbers, by bin."""

    edges: list[Number] = Field(description="A bin holds its left edge, and not its right.")
    counts: list[int]


class Distribution(BaseModel):
    """The distribution of finite numbers."""

    min: Number
    max: Number
    mean: float
    std: float = Field(description="The population's standard deviation.")
    quantiles: dict[str, float] = Field(examples=[{"0.25": 1.0, "0.5": 2.5, "0.75": 4.0}])
    histogram: Histogram


class TopValue(BaseModel):
    """A common value."""

    value: Any
    count: int


class ImageStatistics(BaseModel):
    """The formats and sizes of a feature's images."""

    formats: dict[str, int] = Field(examples=[{"jpeg": 980, "png": 20}])
    unreadable: int = Field(description="Those whose header cannot be read.")
    width: Distribution | None
    height: Distribution | None


class FeatureStatistics(BaseModel):
    """The statistics of one feature."""

    type: ValueType | None
    missing: int = Field(description="Records without the feature.")
    empty: int = Field(description="Records that have it, with no values or no steps.")
    mistyped: int = Field(description="Records that give it another type; they are left out.")
    values: int = Field(description="In all records together.")
    nan: int = 0
    positive_infinity: int = 0
    negative_infinity: int = 0
    numbers: Distribution | None = None
    distinct: int = Field(0, description="Among finite numbers, or bytes values.")
    top: list[TopValue] = Field([], description="The commonest values.")
    lengths: Distribution | None = Field(
        None, description="Values in each record that has it; for a feature list, in each step."
    )
    steps: Distribution | None = None
    sizes: Distribution | None = Field(None, description="Of bytes values.")
    images: ImageStatistics | None = None
    approximate: list[str] = Field(
        [], description="The figures that are estimates.", examples=[["numbers.quantiles", "top"]]
    )


class Overlay(Histogram):
    """A histogram, with a sibling split's on the same axes."""

    sibling_counts: list[int]
    min: Number = Field(description="Of both splits, as `max` is.")
    max: Number


class SharedValue(BaseModel):
    """A value that is common here or in a sibling split."""

    value: Any
    count: int | None = Field(description="Null if it is not among the split's `top`.")
    sibling_count: int | None


class FeatureComparison(BaseModel):
    """One feature, here and in a sibling split."""

    histograms: dict[str, Overlay] = Field(
        description="Of `numbers`, and of `lengths`, `steps`, `sizes`, `images.width` and "
        "`images.height` where those vary."
    )
    top: list[SharedValue] = Field(description="The commonest values of either, if any repeats.")
    values: int = Field(description="In all of the sibling's records together.")


class Comparison(BaseModel):
    """A dataset beside a sibling split. Drift is among the warnings."""

    records: int = Field(description="In the sibling.")
    summary: str = Field(examples=["Shares no records with 'clicks.eval'."])
    features: dict[str, FeatureComparison] = {}


class Finding(BaseModel):
    """A warning about the data."""

    code: Literal[
        "mixed_types",
        "constant",
        "no_values",
        "not_finite",
        "sorted",
        "duplicates",
        "shared",
        "drift",
    ]
    feature: str | None = None
    sibling: str | None = Field(None, description="The split that it was compared with.")
    message: str


class Statistics(BaseModel):
    """The statistics of a dataset."""

    features: dict[str, FeatureStatistics] = {}
    duplicates: int | None = Field(None, description="Records with the values of an earlier one.")
    shared: dict[str, int] = Field({}, description="By sibling split, records that it has too.")
    approximate: list[str] = Field([], description="Those of the two above that are estimates.")
    comparisons: dict[str, Comparison] = Field({}, description="By sibling split.")
    warnings: list[Finding] = []
