"""Settings. A flag outranks its SHARDSERVE_* variable, which outranks the config file."""

import contextlib
import math
import os
import re
import resource
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from platformdirs import user_cache_path
from pydantic import (
    AfterValidator,
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    NoDecode,
    SettingsConfigDict,
    SettingsError,
)

from shardserve_client.errors import RequestError, unknown_name
from shardserve_client.specs import Spec, spec_from_json

from .config_file import read_config


def available_cores(root: Path = Path("/")) -> int:
    """The cores that this process may use, by its affinity mask and its cgroups' quotas."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for group in _cgroups(root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # No limit is "max" in v2, -1 in v1.
                quota, period = (int(n) for f in names for n in (group / f).read_text().split())
                cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def memory_limit(root: Path = Path("/")) -> int:
    """The memory that this process may use: the machine's, or the least of its own limits."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS))
    memory = min([memory, *(limit for limit in limits if limit != resource.RLIM_INFINITY)])
    for group in _cgroups(root):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                memory = min(memory, int((group / name).read_text()))
    return memory


def _cgroups(root: Path) -> Iterator[Path]:
    """The folders of this process's cgroups, v1 and v2, and of all their ancestors."""
    yield root / "sys/fs/cgroup"
    with contextlib.suppress(OSError, ValueError):
        groups, mounts = (
            os.fsdecode((root / "proc/self" / name).read_bytes())
            for name in ("cgroup", "mountinfo")
        )
        pattern = r"^\S+ \S+ \S+ (\S+) /(\S*) .* - (cgroup2?) \S+ (\S+)$"
        for *paths, version, options in re.findall(pattern, mounts, re.MULTILINE):
            # A container's mount shows only the part of the hierarchy below `top`.
            top, folder = (re.sub(r"\\([0-7]{3})", lambda n: chr(int(n[1], 8)), p) for p in paths)
            for _, controllers, path in (line.split(":", 2) for line in groups.splitlines()):
                if controllers.split(",")[0] in (
                    options.split(",") if version == "cgroup" else [""]
                ):
                    own = Path(path).relative_to(top) if Path(path).is_relative_to(top) else Path()
                    yield from (root / folder / level for level in (own, *own.parents))


class DatasetSettings(BaseModel):
    """A `[datasets.NAME]` table."""

    model_config = ConfigDict(extra="forbid")

    path: str | None = None
    kind: (
        Literal["csv", "jsonl", "text", "binary", "images", "video", "arrays", "parquet"] | None
    ) = None
    """What to convert it from, where its files' names do not tell."""
    options: dict[str, Any] = {}
    features: dict[str, dict[str, Any]] = {}

    @field_validator("features")
    @classmethod
    def _are_specs(cls, features: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        for spec in features.values():
            spec_from_json(spec)
        return features


def _is_sendable(token: SecretStr) -> SecretStr:
    """A secret from a file often ends in a newline, which is no part of it."""
    if not re.fullmatch(r"[!-~]+", secret := token.get_secret_value().strip()):
        raise ValueError("a token must be printable ASCII, without spaces.")
    return SecretStr(secret)


Token = Annotated[SecretStr, AfterValidator(_is_sendable)]


class TokenSettings(BaseModel):
    """A `[[tokens]]` table."""

    model_config = ConfigDict(extra="forbid")

    token: Token
    datasets: list[str] | None = None


class Settings(BaseSettings):
    """The settings of a server or a command."""

    model_config = SettingsConfigDict(env_prefix="SHARDSERVE_", env_ignore_empty=True)

    paths: Annotated[list[str], NoDecode] = []
    datasets: dict[str, DatasetSettings] = {}
    transforms: Annotated[list[str], NoDecode] = []
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    cache_dir: Path = Field(default_factory=lambda: user_cache_path("shardserve"))
    cache_size: ByteSize = ByteSize(100 << 30)
    min_fetch_size: ByteSize = ByteSize(16_000)
    """The least mean size of records that a global shuffle requests from a store one by one."""
    on_damage: Literal["fail", "skip"] = "fail"
    anonymous: bool = False
    threads: int = Field(default_factory=available_cores, ge=1, le=1024)
    workers: int = Field(1, ge=1, le=1024)
    """Unless it is given, `shardserve serve` chooses it: see api/sizing.py."""
    stream_memory: ByteSize = Field(
        default_factory=lambda: ByteSize(min(1 << 30, memory_limit() // 8))
    )
    batch_memory: ByteSize = Field(
        default_factory=lambda: ByteSize(min(4 << 30, memory_limit() // 4))
    )
    max_streams: int = Field(2048, ge=1)
    decode_cache: ByteSize = Field(
        default_factory=lambda: ByteSize(min(4 << 30, memory_limit() // 4))
    )
    stall_seconds: float = Field(60, gt=0)
    reload_seconds: float | None = Field(None, ge=0, allow_inf_nan=False)
    log_format: Literal["text", "json"] = "text"
    token: Token | None = None
    tokens: list[TokenSettings] = []
    no_auth: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None
    _reconvert: Callable[[], list[str]] | None = None

    @model_validator(mode="after")
    def _tokens_differ(self) -> Self:
        tokens = [token for token, _ in self.all_tokens()]
        if len(set(tokens)) < len(tokens):
            raise ValueError("the same token is given twice, so its scope is unclear.")
        return self

    @field_validator("paths", "transforms", mode="before")
    @classmethod
    def _split_as_a_shell_does(cls, paths: Any) -> Any:
        return shlex.split(paths) if isinstance(paths, str) else paths

    @field_validator("cache_dir")
    @classmethod
    def _absolute(cls, folder: Path) -> Path:
        return folder.expanduser().absolute()

    def sources(self) -> list[str]:
        named = [f"{name}={d.path}" for name, d in self.datasets.items() if d.path]
        if not (sources := [*self.paths, *named]):
            raise RequestError("Give at least one PATH of TFRecord shards.")
        return sources

    def with_copies(self, sources: list[str], reconvert: Callable[[], list[str]]) -> Self:
        """Serving converted copies, which `reconvert` brings up to date and names again."""
        tables = {name: d.model_copy(update={"path": None}) for name, d in self.datasets.items()}
        settings = self.model_copy(update={"paths": sources, "datasets": tables})
        settings._reconvert = reconvert
        return settings

    def current_sources(self) -> list[str]:
        return self._reconvert() if self._reconvert else self.sources()

    def all_tokens(self) -> list[tuple[str, list[str] | None]]:
        """Each with the datasets that it is limited to, if it is."""
        given = [(self.token, None), *((table.token, table.datasets) for table in self.tokens)]
        return [(token.get_secret_value(), datasets) for token, datasets in given if token]

    def preset(self, dataset: str) -> dict[str, Spec]:
        features = self.datasets.get(dataset, DatasetSettings()).features
        return {name: spec_from_json(spec) for name, spec in features.items()}


def load_settings(config: Path | None = None, **flags: Any) -> Settings:
    """Flags that are None were not given."""
    if config is None and (named := os.environ.get("SHARDSERVE_CONFIG")):
        config = Path(named)
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    try:
        variables = EnvSettingsSource(Settings)()
        written = read_config(config, Settings.model_fields) if config else {}
        return Settings(**{**written, **variables, **given})
    except ValidationError as error:
        raise RequestError(_explain(error)) from None
    except SettingsError as error:
        raise RequestError(f"A SHARDSERVE_* variable is not JSON: {error}.") from None


def _explain(error: ValidationError) -> str:
    first = error.errors()[0]
    where = ".".join(map(str, first["loc"])) or "the settings"
    is_secret = where.startswith("token")
    if first["type"] == "extra_forbidden":
        known = (TokenSettings if is_secret else DatasetSettings).model_fields
        return f"In {where}: {unknown_name('setting', first['loc'][-1], known)}"
    if first["type"] == "value_error":
        return f"In {where}: {first['ctx']['error']}"
    fault = "is not valid" if is_secret else f"cannot be {first['input']!r}"
    return f"The setting {where} {fault}: {first['msg'].lower()}."
