"""Options that are lists, written as one string."""

import csv
import re

from shardserve_client.errors import RequestError


def names(text: str | None) -> list[str]:
    """Separated by commas. An item that holds one goes in double quotes."""
    if text is None:
        return []
    return [item.strip() for row in csv.reader([text], skipinitialspace=True) for item in row]


def pairs(flag: str, text: str | None) -> dict[str, str]:
    found = {}
    for item in names(text):
        name, equals, value = item.partition("=")
        if not equals:
            raise RequestError(f"{flag} is like a=1,b=2, so {item!r} will not do.")
        found[name.strip()] = value.strip()
    return found


def renamings(text: str | None) -> dict[str, str]:
    """From "image=x_train,y", each new name and its old one."""
    found: dict[str, str] = {}
    for new, _, old in (item.partition("=") for item in names(text)):
        new, old = new.strip(), (old or new).strip()
        if found.setdefault(new, old) != old:
            raise RequestError(f"--select gives the name {new!r} twice.")
    return found


def height_and_width(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*([1-9]\d{0,4})(?:\s*[xX,]\s*([1-9]\d{0,4}))?\s*", text)
    if not match:
        raise RequestError(f"--size is a height and a width, like 224x224, not {text!r}.")
    return int(match[1]), int(match[2] or match[1])
