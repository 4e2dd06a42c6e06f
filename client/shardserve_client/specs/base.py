"""The base of all specs: their options, their JSON form, and binding to a schema."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..core.arguments import whole_number
from ..core.buffers import memory_claim as memory_claim
from ..core.columns import Array, Column, Layout
from ..core.lossless import from_tagged, to_tagged
from ..core.ragged import Ragged
from ..core.schema import Schema
from ..errors import RequestError, RowError, unknown_name

_MAX_AXES = 60
_MAX_VALUES = 1 << 40
"""So that NumPy can still describe a batch of them."""


class Output(NamedTuple):
    """One feature of a batch."""

    value: Array | Ragged
    lengths: Array | None = None
    present: Array | None = None
    transforms: Array | None = None
    geometry: Array | None = None
    """For each row's image: the scale and shift of x and of y, its stored size, and its new one."""
    errors: Sequence[RowError] = ()
    """Rows to mask, where the spec asks for that rather than an error."""
    starts: Array | None = None


class Binding(NamedTuple):
    """A spec with every choice made: the columns it needs, and how they become its output."""

    layouts: tuple[Layout, ...]
    build: Callable[[Sequence[Column]], Output]
    decoded_columns: int = 0
    """How many columns `build` gets, where the server's decoders replace the stored ones."""
    finish: Callable[[Output, Mapping[str, Output]], Output] | None = None
    """A last step, for an output that depends on the others."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Spec:
    """How to read one feature.

    `key` is its stored name, if that differs from the name asked for. `default` stands in
    where it is missing or empty.
    """

    key: str | None = None
    default: Any = None

    _decoder: ClassVar[str | None] = None
    """The name of the server's decoder, if the spec needs one."""
    _by_name: ClassVar[dict[str, type["Spec"]]] = {}

    def __init_subclass__(cls, abstract: bool = False) -> None:
        if not abstract:
            Spec._by_name.setdefault(cls.__name__, cls)

    def __post_init__(self) -> None:
        if not isinstance(self.key, str | None):
            raise RequestError(f"key must be a feature's name, not {self.key!r}.")
        self._set(default=frozen(self.default))

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._options().items())
        return f"{type(self).__name__}({options})"

    def _set(self, **options: Any) -> None:
        for name, value in options.items():
            object.__setattr__(self, name, value)

    def _options(self) -> dict[str, Any]:
        """Those that were given, and differ from their defaults."""
        given = (field for field in fields(self) if field.init)
        ordered = sorted(given, key=lambda field: bool(field.kw_only))
        values = ((field, getattr(self, field.name)) for field in ordered)
        return {field.name: value for field, value in values if value != field.default}

    def _for_server(self) -> "Spec":
        """Without the options that only the client acts on, which an older server would refuse."""
        return self

    def _probe(self) -> "Spec | None":
        """A looser spec for the first records, if they must settle what the schema cannot."""
        return None

    def _settled(self, probed: Output) -> "Spec":
        return self

    def _check_among(self, specs: Mapping[str, "Spec"]) -> None:
        """Refuse to be one of these, if it needs an output that they lack."""

    def _following(self, specs: Mapping[str, "Spec"]) -> "Spec":
        """With the options that it takes from another of these."""
        return self

    def _bind(self, key: str, schema: Schema) -> Binding:
        raise NotImplementedError


def frozen(value: Any) -> Any:
    """Arrays and lists as tuples of Python values, so that specs compare and hash."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value


def as_tuple(value: Any) -> tuple[Any, ...]:
    value = frozen(value)
    return value if isinstance(value, tuple) else (value,)


def as_shape(value: Any) -> tuple[int, ...]:
    shape = tuple(whole_number("Each size in shape", size, 1) for size in as_tuple(value))
    require_possible(shape)
    return shape


def require_possible(shape: Sequence[Any]) -> None:
    """Sizes that are not known yet count as 1."""
    sizes = (max(size, 1) for size in shape if isinstance(size, int))
    if len(shape) > _MAX_AXES or math.prod(sizes) > _MAX_VALUES:
        raise RequestError(
            f"A shape may have {_MAX_AXES} axes and {_MAX_VALUES:,} values, unlike {shape!r:.200}."
        )


def spec_to_json(spec: Spec) -> dict[str, Any]:
    options = {name: to_tagged(value) for name, value in spec._options().items()}
    return {"spec": type(spec).__name__, **options}


def spec_from_json(document: Mapping[str, Any]) -> Spec:
    options = dict(document)
    name = options.pop("spec", None)
    if not isinstance(name, str) or name not in Spec._by_name:
        raise RequestError(unknown_name("spec", name, Spec._by_name))
    kind = Spec._by_name[name]
    known = {field.name: field for field in fields(kind) if field.init}
    for option in options.keys() - known.keys():
        raise RequestError(unknown_name(f"{name} option", option, known))
    for option, field in known.items():
        if field.default is MISSING and option not in options:
            raise RequestError(f"{name} needs the option {option!r}.")
    try:
        return kind(**{option: from_tagged(value) for option, value in options.items()})
    except RequestError:
        raise
    except (TypeError, ValueError) as error:
        raise RequestError(f"{name} has a bad option: {error}.") from error
