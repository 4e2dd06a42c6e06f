"""Shardserve on a Ray cluster: `read_dataset` for Ray Data, and `application` for Ray Serve."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardserve.settings import Settings, load_settings
from shardserve_client import Dataset
from shardserve_client.errors import RequestError, unknown_name
from shardserve_client.specs import Features

if importlib.util.find_spec("ray") is None:
    raise RequestError("This needs ray: pip install 'shardserve[ray]'.")

__all__ = ["application", "read_dataset"]

_AUTOSCALING = {"min_replicas": 1, "max_replicas": 8, "target_ongoing_requests": 4}
_MAX_ONGOING_REQUESTS = 256


def read_dataset(dataset: Dataset, features: Features = None, **options: Any) -> Any:
    """A `ray.data.Dataset` of a served or opened dataset, or of any view of one.

    Its columns are those of the server's Arrow streams. `features` is as for `batches`, and
    `options` go to `ray.data.read_datasource`.
    """
    import ray.data  # With pandas, it takes seconds, which `--ray` need not wait.

    from .source import Source

    if not isinstance(dataset, Dataset):
        raise RequestError(
            f"Give a dataset from Client.dataset or shardserve.open, not {dataset!r:.80}."
        )
    return ray.data.read_datasource(Source(dataset, features), **options)


def application(settings: Mapping[str, Any]) -> Any:
    """What `ray.serve.run` takes, and a builder for the `serve` command and its config files.

    `settings` has the keys of the server's config file, and SHARDSERVE_* variables count too.
    Its `config` names such a file, and its `deployment` holds options of `ray.serve.deployment`.
    """
    from ray import serve  # Slow to import, and `--ray` does not need it.

    from .replica import Replica

    given = {key.replace("-", "_"): value for key, value in settings.items()}
    config, deployment = given.pop("config", None), given.pop("deployment", {})
    for key in given.keys() - Settings.model_fields.keys():
        raise RequestError(unknown_name("setting", key, Settings.model_fields))
    loaded = load_settings(Path(config) if config else None, **given)
    loaded.sources()
    if not (loaded.all_tokens() or loaded.no_auth):  # Where Ray listens is not ours to know.
        raise RequestError(
            "Anyone who can reach Ray Serve could read the data: set SHARDSERVE_TOKEN, or allow "
            "it with no_auth."
        )

    # What was not chosen, such as the cache folder, is left to each node.
    chosen = {"threads": 1, **{name: getattr(loaded, name) for name in loaded.model_fields_set}}
    defaults = {
        "name": "shardserve",
        "max_ongoing_requests": _MAX_ONGOING_REQUESTS,
        "ray_actor_options": {"num_cpus": chosen["threads"]},
        "graceful_shutdown_timeout_s": 5,
    }
    if "num_replicas" not in deployment:
        defaults["autoscaling_config"] = _AUTOSCALING
    return serve.deployment(serve.ingress()(Replica), **{**defaults, **deployment}).bind(chosen)
