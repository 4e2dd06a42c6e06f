"""`shardserve.Writer`, which writes Python and NumPy values as TFRecord shards."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from shardserve_client.errors import RequestError
from shardserve_client.specs import Spec

from .encoder import Encoder, UnstorableError
from .output import Arrangement, Output
from .shards import Sharding
from .staging import Staging

_ONE_FILE = re.compile(r"\.(?:tfrecords?|tfrec|records?)(?:\.(gz|zlib))?$", re.I)
_BUFFER_BYTES = 1 << 20


class Writer:
    """Writes dicts of Python and NumPy values as TFRecord shards, which appear at `close`.

    `path` is a folder for the shards, or one file if it ends in `.tfrecord`. Shards are cut at
    `shard_size` bytes or `shard_records` records, or into `shards` equal parts. `specs` says
    what values cannot, such as that some bytes are an `Image()`. With `class_names`, and each
    array's dtype and shape, it goes in a sidecar, by which the result is read with no specs.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        compression: str | None = None,
        shard_size: int | str | None = None,
        shard_records: int | None = None,
        shards: int | None = None,
        specs: Mapping[str, Spec] | None = None,
        class_names: Mapping[str, Sequence[str]] | None = None,
        overwrite: bool = False,
    ) -> None:
        self._output: Output | None = None
        self._encoder = Encoder()
        for name, spec in (specs or {}).items():
            if not isinstance(spec, Spec):
                raise RequestError(f"specs needs specs such as Image(), but {name!r} has {spec!r}.")
            self._encoder.given_specs[name] = spec
        if not isinstance(class_names, Mapping | None):
            raise RequestError('class_names is a dict, such as {"label": ["cat", "dog"]}.')
        for name, names in (class_names or {}).items():
            self._encoder.class_names[name] = [str(label) for label in names]

        if one_file := _ONE_FILE.search(os.fspath(path)):
            if (shard_size, shard_records, shards) != (None, None, None):
                raise RequestError(f"{path} names one file; for several shards, name a folder.")
            implied = (one_file[1] or "").lower().replace("gz", "gzip")
            compression, shard_size = compression or implied, 2**62
        sharding = Sharding.of(compression, shard_size, shard_records, shards)
        staging = Staging(Path(path), overwrite, is_file=bool(one_file))
        self._output = Output(staging, sharding, Arrangement())
        self._path, self._process = path, os.getpid()
        self._buffer: list[bytes] = []
        self._buffered_bytes = 0
        self._is_discarded = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is None:
            self.close()
        else:
            self._discard()

    def __del__(self) -> None:
        if getattr(self, "_output", None) is not None and self._process == os.getpid():
            self._discard()
            warnings.warn(f"{self._path} was not written: its Writer was not closed.", stacklevel=1)

    def write(
        self, features: Mapping[str, Any] | bytes, feature_lists: Mapping[str, Any] | None = None
    ) -> None:
        """One Example; or with `feature_lists`, from names to steps, one SequenceExample.

        A value of None is left out, and `bytes` are a record that is serialized already. A record
        that is refused is not written, and the Writer can go on.
        """
        self._open_output()
        if isinstance(features, bytes) and feature_lists is None:
            record = features
            self._encoder.records += 1
        else:
            _require_dicts(features, feature_lists)
            assert not isinstance(features, bytes)
            try:
                record = self._encoder.record(features, feature_lists)
            except UnstorableError as error:
                raise UnstorableError(f"Record {self._encoder.records}: {error}") from None
        self._buffer.append(record)
        self._buffered_bytes += len(record) + 64
        if self._buffered_bytes >= _BUFFER_BYTES:
            self._flush()

    def write_batch(
        self, columns: Mapping[str, Any], feature_lists: Mapping[str, Any] | None = None
    ) -> None:
        """A record for each row of `columns`: arrays, lists or Ragged, of one length."""
        _require_dicts(columns, feature_lists)
        self._flush()
        before = self._encoder.records
        try:
            for records in self._encoder.batches(columns, feature_lists):
                self._add(records)
        except UnstorableError as error:
            done = self._encoder.records - before
            part = f" The batch's first {done:,} rows were written." if done else ""
            raise UnstorableError(f"{error}{part}") from None

    def close(self) -> None:
        """Finish the shards, and move them into place."""
        if self._output is None and not self._is_discarded:
            return
        self._flush()
        output, self._output = self._open_output(), None
        self._is_discarded = True
        output.commit(self._encoder.specs(), self._encoder.class_names)
        self._is_discarded = False
        for name in sorted(self._encoder.unwritten()):
            warnings.warn(f"{name!r} is in specs or class_names, but in no record.", stacklevel=2)

    def _open_output(self) -> Output:
        if self._output is None:
            state = "has failed, and wrote nothing" if self._is_discarded else "is closed"
            raise RequestError(f"The Writer of {self._path} {state}.")
        return self._output

    def _flush(self) -> None:
        records, self._buffer, self._buffered_bytes = self._buffer, [], 0
        self._add(records)

    def _add(self, records: list[bytes]) -> None:
        output = self._open_output()
        try:
            output.add(records)
        except BaseException:
            self._discard()
            raise

    def _discard(self) -> None:
        if self._output is not None:
            self._output.discard()
            self._output, self._is_discarded = None, True


def _require_dicts(features: Any, feature_lists: Any) -> None:
    for given in (features, {} if feature_lists is None else feature_lists):
        if not hasattr(given, "items"):
            raise RequestError(f"Give a dict from names to values, not {type(given).__name__}.")
