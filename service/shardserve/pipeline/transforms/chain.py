"""A chain: the transforms of a plan, applied to a batch one after another."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardserve.execution.executor import executor
from shardserve.execution.memory import claim
from shardserve_client import Batch, Ragged
from shardserve_client.core.apply import find_definition
from shardserve_client.core.columns import Array, offsets_of
from shardserve_client.errors import DataError, MismatchError

from ..plan import Apply
from .call import Call, Failure, Result
from .forms import Form, Kind, Value, concatenate, kind_of, shape_of
from .pool import Transform, Transforms

_CALL_SECONDS = 0.05
"""About how long a call lasts, after which other tasks get a turn."""
_MAX_CALL_ROWS = 4096
"""So that the bytes which a worker writes as it begins each row fit in their pipe."""

logger = logging.getLogger("shardserve")


@dataclass
class Profile:
    """What running a transform has shown."""

    forms: dict[str, Form] = field(default_factory=dict)
    row_seconds: float = 0.001

    @property
    def is_complete(self) -> bool:
        return bool(self.forms) and all(form.dtype for form in self.forms.values())


class Chain:
    """Checked transforms with their options. It may be pickled, to run on another machine."""

    def __init__(self, applies: Sequence[Apply], transforms: Transforms, seed: int) -> None:
        self._applies, self.seed = applies, seed
        self.transforms = [_find(apply, transforms) for apply in applies]
        self.profiles = [Profile() for _ in applies]

    def apply(
        self, batch: Batch, cursors: Array, fills: Mapping[str, Any], is_probe: bool = False
    ) -> tuple[Batch, list[Failure]]:
        """The new batch, and the failures to `report`. `cursors` are the rows' own.

        `fills` has the fill of each feature that is padded to the longest row. A probe tolerates
        exceptions, and settles the forms of the outputs.
        """
        failures: list[Failure] = []
        skipped = np.isin(np.arange(len(cursors)), list(batch.errors))
        for place, (apply, profile) in enumerate(zip(self._applies, self.profiles, strict=True)):
            tolerated = ~batch.mask | (is_probe or apply.on_error == "mask")
            result = self._run(place, batch, fills, self._keys(place, cursors), skipped, tolerated)
            named = [
                failure._replace(problem=f"the transform {apply.name!r} {failure.problem}")
                for failure in result.failures
            ]
            if fatal := [failure for failure in named if failure.is_fatal]:
                return batch, fatal
            if not result.columns:  # No row has ever given the outputs' forms.
                problem = f"the transform {apply.name!r} has had no valid row"
                first = [*failures, *named, Failure(0, problem)][0]
                return batch, [] if is_probe else [first._replace(is_fatal=True)]
            if is_probe:
                profile.forms = result.forms
            failures += [failure for failure in named if batch.mask[failure.row]]
            skipped[[failure.row for failure in named]] = True
            batch.mask = mask = batch.mask & ~skipped
            batch.valid = {name: own & mask[:, None] for name, own in batch.valid.items()}
            batch.segment_ids = {n: own * mask[:, None] for n, own in batch.segment_ids.items()}
            batch, fills = _with_outputs(batch, fills, result)
        return batch, failures

    def _keys(self, place: int, cursors: Array) -> Array:
        """Each row's seed, as words of one size, so that no two keys run together."""
        keys = np.empty((len(cursors), 4), "<u8")
        keys[:, 0], keys[:, 1:3], keys[:, 3] = self.seed % 2**64, cursors, place
        return keys.view("<u4")

    def _run(
        self,
        place: int,
        batch: Batch,
        fills: Mapping[str, Any],
        keys: Array,
        skipped: Array,
        tolerated: Array,
    ) -> Result:
        (definition, pool), profile = self.transforms[place], self.profiles[place]
        varying: dict[str, Kind] = {n: k for n, v in batch.items() if (k := kind_of(v)) != "dense"}
        varying.update(dict.fromkeys(fills, "padded"))
        columns: dict[str, Value] = batch
        if not definition["batched"]:  # A row's result must not depend on the other rows' lengths.
            columns = {**batch, **{n: unpadded(batch[n], batch.lengths[n]) for n in fills}}
        # Each output is held as it arrives and once joined. Most sizes are known beforehand.
        claim(unused := 2 * len(keys) * sum(map(_row_bytes, profile.forms.values())))
        whole, parts, start = Result(dict(profile.forms)), [], 0
        while start < len(keys):
            executor.checkpoint()
            count = min(_MAX_CALL_ROWS, math.ceil(_CALL_SECONDS / max(profile.row_seconds, 1e-9)))
            count = len(keys) if definition["batched"] or not profile.is_complete else count
            rows = slice(start, start + count)
            given = columns if definition["batched"] else {n: c[rows] for n, c in columns.items()}
            arguments = given, varying, whole.forms, keys[rows], skipped[rows], tolerated[rows]
            result = pool.run(Call(definition, self._applies[place].options, *arguments))
            whole.forms = result.forms
            whole.failures += [f._replace(row=start + f.row) for f in result.failures]
            if not result.columns or any(failure.is_fatal for failure in result.failures):
                return whole
            profile.row_seconds = result.seconds / len(keys[rows])
            unused -= 2 * sum(map(_bytes, result.columns.values()))
            claim(max(0, -unused))
            parts.append(result.columns)
            start, unused = start + count, max(0, unused)
        whole.columns = {name: concatenate([part[name] for part in parts]) for name in parts[0]}
        return whole


def report(batch: Batch, failures: Sequence[Failure], locate: Callable[[int], str]) -> None:
    """Raise a fatal failure, or put the others in the batch's errors. The first is logged."""
    for failure in failures:
        message = f"{locate(failure.row)}: {failure.problem}."
        if failure is failures[0]:
            level = logging.ERROR if failure.is_fatal else logging.WARNING
            logger.log(level, "%s", f"{message}\n{failure.traceback}".rstrip())
        if failure.is_fatal:
            raise DataError(message, "transform_failed")
        batch.errors[failure.row] = message


def _find(apply: Apply, transforms: Transforms) -> Transform:
    own = transforms[apply.name].definition["version"] if apply.name in transforms else None
    if apply.version not in (None, own):
        has = "no such transform" if own is None else f"version {own!r}"
        raise MismatchError(
            f"The plan has version {apply.version!r} of {apply.name!r}, but the server has {has}."
        )
    find_definition(apply.name, apply.options, {n: t.definition for n, t in transforms.items()})
    return transforms[apply.name]


def _with_outputs(
    batch: Batch, fills: Mapping[str, Any], result: Result
) -> tuple[Batch, dict[str, Any]]:
    """The batch of those outputs, with the lengths that still hold, and its own `fills`."""
    new = batch.with_features(result.columns)
    new.lengths = {
        name: lengths
        for name, lengths in batch.lengths.items()
        if name in new and shape_of(new[name]) == shape_of(batch[name])
    }
    fills = {n: fills.get(n, 0) for n, form in result.forms.items() if form.kind == "padded"}
    for name, fill in fills.items():
        if isinstance(rows := new[name], Ragged):
            new.lengths[name] = rows.lengths
            claim(len(rows) * int(rows.lengths.max()) * rows.values[:1].nbytes)
            is_alike = name in batch and (rows.dtype == object) == (batch[name].dtype == object)
            new[name] = rows.to_dense(fill if is_alike else 0)
        else:
            new.lengths.setdefault(name, np.full(len(rows), rows.shape[1]))
    return new, fills


def unpadded(values: Array, lengths: Array) -> Ragged:
    return Ragged(values[np.arange(values.shape[1]) < lengths[:, None]], offsets_of(lengths))


def _row_bytes(form: Form) -> int:
    return math.prod(size or 0 for size in form.shape) * form.zero.itemsize


def _bytes(value: Any) -> int:
    """With those of the strings and arrays that it refers to."""
    if isinstance(value, Ragged):
        return value.offsets.nbytes + _bytes(value.values)
    if not isinstance(value, np.ndarray):
        return len(value)
    return value.nbytes + (sum(map(_bytes, value.flat)) if value.dtype == object else 0)
