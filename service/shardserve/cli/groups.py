"""Flags that several commands take are declared once, as the fields of a dataclass."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option


def with_groups(command: Callable[..., None], **kinds: type) -> Callable[..., None]:
    """For Typer: the command, with each dataclass parameter replaced by that class's fields.

    `kinds` names a subclass to use for a parameter, in place of its annotation.
    """
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(kind := kinds.get(name, parameter.annotation)):
            groups[name] = kind
            parameters += map(_parameter_of, dataclasses.fields(kind))
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @functools.wraps(command, assigned=("__name__", "__doc__"))
    def run(**flags: Any) -> None:
        given = {
            name: kind(**{field.name: flags.pop(field.name) for field in dataclasses.fields(kind)})
            for name, kind in groups.items()
        }
        command(**given, **flags)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {}
    return run


def _parameter_of(field: dataclasses.Field[Any]) -> inspect.Parameter:
    """The converters know nothing of Typer, so their fields have their help as metadata."""
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if field.default is dataclasses.MISSING else field.default,
        annotation=Annotated[field.type, Option(**field.metadata)]
        if field.metadata
        else field.type,
    )
