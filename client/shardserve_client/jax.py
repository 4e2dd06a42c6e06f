"""JAX: `for batch in to_device(ds.batches(batch_size, rank="auto"), sharding)`."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .adapting import convert_batch, is_numeric, narrowed, needing
from .core.batch import PER_FEATURE, Batch
from .core.columns import Array
from .core.schedule import Cursor
from .errors import RequestError
from .stream import Stream, builder_of, plan_of, replan

with needing("jax"):
    import jax
    import jax.experimental
    from jax.sharding import NamedSharding, PartitionSpec, Sharding

if jax.version.__version_info__ < (0, 5, 1):
    raise ImportError(f"This adapter needs JAX 0.5.1 or later, not {jax.__version__}.")

__all__ = ["JaxBatch", "rank_options", "to_device"]

# JAX 0.8 moved it.
_enable_x64 = vars(jax if hasattr(jax, "enable_x64") else jax.experimental)["enable_x64"]


class JaxBatch(Batch):
    """A Batch of device arrays. `jax.jit` and `jax.tree` see it as a dict of its features."""


jax.tree_util.register_pytree_node(
    JaxBatch,
    lambda batch: (list(batch.values()), tuple(batch)),
    lambda names, values: JaxBatch(zip(names, values, strict=True)),
)


def to_device(stream: Stream, device: Any = None) -> Stream:
    """Have the stream put its batches on a device, or a sharding, ahead of need.

    A sharding over several processes gives global arrays of all ranks' rows, and pads the last
    batch of an epoch that would be short. Unless `jax_enable_x64` is set, int64 becomes int32,
    and a value that would change is an error. `batch.indices`, strings and Ragged stay on the host.
    """
    is_wide = jax.config.jax_enable_x64  # The setting may be this thread's own.
    is_global = isinstance(device, Sharding) and not device.is_fully_addressable
    arrays = _GlobalArrays(stream, device) if is_global else None
    if isinstance(device, Sharding) and not is_global:
        _warn_of_short_batch(stream, device)

    def put(name: str, value: Any, axes: int | None = None) -> Any:
        if not is_numeric(value):
            return value
        value = value if is_wide else narrowed(name, value)
        target = _first_axes(device, value.ndim if axes is None else axes)
        if arrays:
            return arrays.make(name, value, target)
        if isinstance(target, Sharding):
            _require_divisible(name, value.shape, target)
        return jax.device_put(value, target)

    def place(batch: Any) -> Any:
        with _enable_x64(is_wide):
            if not isinstance(batch, Batch):
                named = jax.tree_util.tree_map_with_path
                return named(lambda path, leaf: put(jax.tree_util.keystr(path), leaf), batch)
            if arrays:
                arrays.require_fixed_lengths(batch)
            return convert_batch(batch, converter(batch), JaxBatch)

    def converter(batch: Batch) -> Callable[[str, Any], Any]:
        def convert(name: str, value: Any) -> Any:
            if value is batch.indices:
                return value
            # Only the rows of an affine map correspond to an axis of its image.
            is_map = any(value is matrix for matrix in batch.transforms.values())
            return put(name, value, 1 if is_map else None)

        return convert

    return stream.map(place)


def rank_options(sharding: Any) -> dict[str, int]:
    """The `rank` and `world_size` with which this process reads its rows of that sharding.

    Processes whose devices hold the same rows, as under tensor parallelism, get the same rank.
    """
    held = _parts_held(sharding)
    groups = list(dict.fromkeys(held.values()))
    return {"rank": groups.index(held[jax.process_index()]), "world_size": len(groups)}


class _GlobalArrays:
    """The maker of global arrays from one process's rows.

    It runs on the stream's thread, so it must not communicate, as `jax.device_put` would to
    compare the processes' values. Each process checks by itself that their shapes will agree.
    """

    def __init__(self, stream: Stream, sharding: Any) -> None:
        schedule = plan_of(stream).schedule
        self._builder, self._rows = builder_of(stream), schedule.batch_size
        self._ranks = schedule.world_size
        self._shapes: dict[tuple[str, int], tuple[int, ...]] = {}
        if self._ranks > 1:
            _require_rank(plan_of(stream).rank, self._ranks, sharding)
            _require_divisible("A batch", (schedule.stride,), _first_axes(sharding, 1))
        if schedule.last == "short":
            replan(stream, schedule=replace(schedule, last="pad"))

    def require_fixed_lengths(self, batch: Batch) -> None:
        for name in batch if self._ranks > 1 else ():
            if is_numeric(batch[name]):
                self._builder.require_fixed_length(name, batch)

    def make(self, name: str, value: Array, sharding: Any) -> Any:
        if self._ranks == 1:  # Every process has read the whole batch.
            _require_divisible(name, value.shape, sharding)
            return jax.make_array_from_callback(value.shape, sharding, value.__getitem__)
        expected = self._shapes.setdefault((name, value.ndim), (self._rows, *value.shape[1:]))
        if value.shape != expected and name not in PER_FEATURE:  # Those follow their features.
            raise RequestError(
                f"{name!r} has the shape {value.shape}, not {expected}. To make a global array, "
                "every rank and batch must give one shape, with batch_size rows."
            )
        shape = (self._rows * self._ranks, *value.shape[1:])
        _require_divisible(name, shape, sharding)
        return jax.make_array_from_process_local_data(sharding, value, shape)


def _warn_of_short_batch(stream: Stream, sharding: Any) -> None:
    """Not an error, as the caller may stop before that batch, or pad it with `map`."""
    plan, schedule = plan_of(stream), plan_of(stream).schedule
    if schedule.last != "short" or plan.pack or not (tail := schedule.records % schedule.stride):
        return
    share = schedule.share(next(schedule.steps(Cursor(0, schedule.records - tail))), plan.rank)
    if isinstance(sharding, NamedSharding):
        try:
            rows = (share.size + share.padding,)
            _require_divisible("An epoch's last batch", rows, _first_axes(sharding, 1))
        except RequestError as error:
            warnings.warn(str(error), stacklevel=3)


def _first_axes(device: Any, axes: int) -> Any:
    """A sharding for arrays, such as the mask, that have fewer axes than it names."""
    if isinstance(device, NamedSharding) and len(device.spec) > axes:
        spec = PartitionSpec(*device.spec[:axes])
        return NamedSharding(device.mesh, spec, memory_kind=device.memory_kind)
    return device


def _parts_held(sharding: Any) -> dict[int, frozenset[int]]:
    """By process, in order, where the parts of a batch's rows that its devices hold begin."""
    starts: dict[int, set[int]] = {}
    slices = _first_axes(sharding, 1).devices_indices_map((len(sharding.device_set),))
    for device, (rows,) in slices.items():
        starts.setdefault(device.process_index, set()).add(rows.start or 0)
    held = {process: frozenset(starts[process]) for process in sorted(starts)}
    if jax.process_index() not in held:
        raise RequestError("The sharding has none of this process's devices.")
    groups = {*held.values()}
    if len({*map(len, groups)}) > 1 or sum(map(len, groups)) > len(frozenset().union(*groups)):
        raise RequestError(
            "The processes hold unequal or overlapping parts of this sharding's rows, so ranks "
            "cannot divide them. Rearrange the mesh, or read whole batches with rank=0."
        )
    return held


def _require_rank(rank: int, world_size: int, sharding: Any) -> None:
    needed = rank_options(sharding)
    # Where no processes share rows, any numbering of them serves.
    is_shared = needed["world_size"] < len(_parts_held(sharding))
    if world_size != needed["world_size"] or (is_shared and rank != needed["rank"]):
        raise RequestError(
            f"The stream is rank {rank} of {world_size}, but under this sharding the process is "
            f"rank {needed['rank']} of {needed['world_size']}: processes that hold the same rows "
            "must read the same records. Pass **rank_options(sharding) to batches."
        )


def _require_divisible(name: str, shape: tuple[int, ...], sharding: Any) -> None:
    try:
        sharding.shard_shape(shape)
    except ValueError as error:
        raise RequestError(
            f"{name} has the shape {shape}, which the sharding cannot divide evenly among its "
            'devices. Choose a batch_size that it can, with last="pad" or "drop".'
        ) from error
