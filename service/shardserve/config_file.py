"""Reading the TOML file of settings."""

import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from shardserve_client.errors import RequestError, unknown_name

from .text_encoding import detect


def read_config(path: Path, known: Collection[str]) -> dict[str, Any]:
    try:
        if (match := detect(path.read_bytes(), ["utf_8", "utf_16"])) is None:
            raise RequestError(f"The config file {path} is not Unicode text; save it as UTF-8.")
        config = tomllib.loads(str(match))
    except OSError as error:
        raise RequestError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except tomllib.TOMLDecodeError as error:
        raise RequestError(f"{path} is not valid TOML: {error}.") from None

    if (version := config.pop("version", 1)) != 1:
        raise RequestError(f"{path} is of version {version!r}, and only 1 is known.")
    config = {key.replace("-", "_"): value for key, value in config.items()}
    for key in config.keys() - set(known):
        raise RequestError(f"{path}: {unknown_name('setting', key, known)}")
    _anchor_paths(config, path.absolute().parent)
    return config


def _anchor_paths(config: dict[str, Any], folder: Path) -> None:
    """Paths in a config file are relative to it. Values of the wrong type are left to pydantic."""

    def anchored(path: Any) -> Any:
        is_local = isinstance(path, str) and path and "://" not in path
        return str(folder / Path(path).expanduser()) if is_local else path

    def anchored_source(source: Any) -> Any:
        name, equals, path = source.partition("=") if isinstance(source, str) else ("", "", "")
        is_named = equals and "/" not in name and not (folder / source).exists()
        return f"{name}={anchored(path)}" if is_named else anchored(source)

    for key in config.keys() & {"cache_dir", "tls_cert", "tls_key"}:
        config[key] = anchored(config[key])
    if isinstance(paths := config.get("paths"), str | list):
        config["paths"] = [
            anchored_source(s) for s in ([paths] if isinstance(paths, str) else paths)
        ]
    if isinstance(targets := config.get("transforms"), str | list):
        config["transforms"] = [
            anchored(target) if str(target).endswith(".py") else target
            for target in ([targets] if isinstance(targets, str) else targets)
        ]
    tables = config.get("datasets")
    for table in tables.values() if isinstance(tables, dict) else ():
        if isinstance(table, dict) and "path" in table:
            table["path"] = anchored(table["path"])
        options = table.get("options") if isinstance(table, dict) else None
        if isinstance(options, dict) and "root" in options:
            options["root"] = anchored(options["root"])
