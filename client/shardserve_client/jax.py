"""JAX: `for batch in to_device(ds.batches(batch_size))`."""

from typing import Any

from .adapting import convert_batch, is_numeric, narrowed, needing
from .batch import Batch
from .stream import Stream

with needing("jax"):
    import jax

__all__ = ["JaxBatch", "to_device"]


class JaxBatch(Batch):
    """A Batch of device arrays. `jax.jit` and `jax.tree` see it as a dict of its features."""


jax.tree_util.register_pytree_node(
    JaxBatch,
    lambda batch: (list(batch.values()), tuple(batch)),
    lambda names, values: JaxBatch(zip(names, values, strict=True)),
)


def to_device(stream: Stream, device: Any = None) -> Stream:
    """Have the stream put its batches on a device, or a sharding, ahead of need.

    Unless `jax_enable_x64` is set, int64 becomes int32, and a value that would change is an
    error. `batch.indices`, strings and Ragged stay on the host.
    """
    is_wide = jax.config.jax_enable_x64  # The setting may be this thread's own.

    def put(name: str, value: Any) -> Any:
        if not is_numeric(value):
            return value
        return jax.device_put(value if is_wide else narrowed(name, value), device)

    def place(batch: Any) -> Any:
        with jax.enable_x64(is_wide):
            if not isinstance(batch, Batch):
                named = jax.tree_util.tree_map_with_path
                return named(lambda path, leaf: put(jax.tree_util.keystr(path), leaf), batch)
            indices = batch.indices
            return convert_batch(batch, lambda n, v: v if v is indices else put(n, v), JaxBatch)

    return stream.map(place)
