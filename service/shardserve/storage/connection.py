"""A connection to a bucket: obstore's clients, with credentials from boto3 or google-auth."""

import contextlib
import json
import os
import threading
from datetime import timedelta
from functools import cached_property
from typing import Any, Literal

from shardserve_client.errors import DataError, RequestError, ShardserveError, UnavailableError

PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
"""Each scheme, and how its variables begin."""

Policy = Literal["once", "read", "list"]

_BACKOFF = {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=1)}
_RETRIES: dict[Policy, dict[str, Any]] = {
    "once": {"max_retries": 0},
    # These cannot be cancelled, so they are brief.
    "read": {"max_retries": 20, "retry_timeout": timedelta(seconds=2), "backoff": _BACKOFF},
    # For each page, and by count, since a slow page deserves another try too.
    "list": {"max_retries": 8, "retry_timeout": timedelta(seconds=25), "backoff": _BACKOFF},
}
_TIMEOUTS = {"connect_timeout": "5s", "read_timeout": "15s", "timeout": "10m"}
_CLIENT_OPTIONS = {
    *_TIMEOUTS,
    "allow_http",
    "allow_invalid_certificates",
    "default_content_type",
    "http1_only",
    "http2_keep_alive_interval",
    "http2_keep_alive_timeout",
    "http2_keep_alive_while_idle",
    "http2_max_frame_size",
    "http2_only",
    "pool_idle_timeout",
    "pool_max_idle_per_host",
    "proxy_ca_certificate",
    "proxy_excludes",
    "proxy_url",
    "randomize_addresses",
    "user_agent",
}
"""obstore reads these from variables only if it is given no options at all."""

_TRUE = {"1", "true", "on", "yes", "y", "requester"}
_DEFAULT_REGION = "us-east-1"
_AWS_KEYS_SECONDS = 360
"""obstore asks again 300 s before the end. Keys from boto3 have 600 s left, or more."""
_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


def variables(scheme: str) -> dict[str, str]:
    """A store's variables that are set, by obstore's names for them."""
    prefix = PREFIXES[scheme]
    return {
        name.removeprefix(prefix).lower(): value
        for name, value in os.environ.items()
        if name.startswith(prefix) and value
    }


def no_credentials(url: str, reason: str = "") -> DataError:
    return DataError(
        f"No credentials were found for {url}{reason and f' ({reason})'}. Log in, or set the "
        f"{PREFIXES[url.partition(':')[0]]}* variables. "
        "For a public bucket, give --anonymous (anonymous=True in Python).",
        "store_refused",
    )


def _boto_core(takes_profile: bool) -> Any:
    """botocore's session. Unless it `takes_profile`, it has the default one whatever is named."""
    import botocore.session

    return botocore.session.Session(None if takes_profile else {"profile": (None,) * 4})


def connect(url: str, anonymous: bool, region: str | None) -> "Connection":
    """Reads the variables, profiles and credentials as they are now."""
    kind = {"s3": _Amazon, "gs": _Google, "az": _Azure}[url.partition(":")[0]]
    try:
        return kind(url, anonymous, region)
    except ImportError as error:
        missing = f"Reading {url} needs {error.name}: install 'shardserve[cloud]'."
        raise RequestError(missing) from None


class Connection:
    """A bucket's settings and credentials, and a client for each retry policy."""

    has_s3_interface = True
    _store_class: str
    _endpoint_names: tuple[str, ...]

    def __init__(self, url: str, anonymous: bool, region: str | None) -> None:
        import obstore.store
        from botocore.exceptions import BotoCoreError, ClientError
        from obstore.exceptions import BaseError

        self.errors = (BaseError, BotoCoreError, ClientError, OSError, ValueError)
        """What a request may raise."""
        self._url = url
        scheme, _, self.name = url.partition("://")
        self._new_store = getattr(obstore.store, self._store_class)
        self._variables = given = variables(scheme)
        self.is_anonymous = anonymous or self.is_on("skip_signature")
        self._endpoint = next(filter(None, map(given.get, self._endpoint_names)), None)
        self._config: dict[str, Any] = {"skip_signature": True} if anonymous else {}
        self._options: dict[str, Any] = dict(_TIMEOUTS)
        self._provider: Any = None
        self._stores: dict[Policy, Any] = {}
        self._lock = threading.Lock()
        self._configure(region)
        urls = [self._endpoint or "", *(v for name, v in given.items() if "endpoint" in name)]
        self._options["allow_http"] = any(url.startswith("http://") for url in urls)
        self._options |= {name: given[name] for name in given.keys() & _CLIENT_OPTIONS}

    def is_on(self, variable: str) -> bool:
        return self._variables.get(variable, "").lower() in _TRUE

    def store(self, policy: Policy) -> Any:
        if (store := self._stores.get(policy)) is None:
            with self._lock:
                store = self._stores[policy] = self._stores.get(policy) or self._open(policy)
        return store

    def find_region(self) -> str | None:
        """The bucket's own, which a store tells even to one who may not read it."""
        return None

    @cached_property
    def s3_client(self) -> Any:
        """boto3's client, for the listings that obstore refuses."""
        raise NotImplementedError

    def _open(self, policy: Policy) -> Any:
        try:
            return self._new_store(
                self.name,
                config=self._config,
                client_options=self._options,
                retry_config=_RETRIES[policy],
                credential_provider=self._provider,
            )
        except self.errors as error:
            reason = str(error).partition("\n")[0][:300].rstrip(". ")
            hint = f"Check the {PREFIXES[self._url.partition(':')[0]]}* variables."
            raise DataError(f"Cannot open {self._url}: {reason}. {hint}", "store_refused") from None

    def _configure(self, region: str | None) -> None:
        """Fill in what obstore does not find by itself."""

    def _boto_client(self, session: Any, is_signed: bool, endpoint: str | None) -> Any:
        from botocore import UNSIGNED
        from botocore.config import Config

        proxy = self._variables.get("proxy_url")
        is_virtual = self.is_on("virtual_hosted_style_request")
        if endpoint and is_virtual:  # obstore's endpoint then has the bucket, and boto3's has not.
            endpoint = endpoint.replace(f"://{self.name}.", "://", 1)
        config = Config(
            region_name=self._config.get("region"),
            s3={"addressing_style": "virtual" if is_virtual else "path"},
            signature_version=None if is_signed else UNSIGNED,
            connect_timeout=5,
            read_timeout=15,
            retries={"mode": "standard"},
            proxies=proxy and {"http": proxy, "https": proxy},
        )
        verify = False if self.is_on("allow_invalid_certificates") else None
        return session.client("s3", endpoint_url=endpoint, verify=verify, config=config)

    def _unusable(self, error: Exception, may_pass: bool) -> ShardserveError:
        message = f"Cannot get credentials for {self._url}: {str(error)[:400].rstrip('. ')}."
        if may_pass:
            return UnavailableError(message, "store_unavailable")
        return DataError(message, "store_refused")


class _Amazon(Connection):
    """S3, or a store that is compatible with it."""

    _store_class = "S3Store"
    _endpoint_names = ("endpoint_url_s3", "endpoint_url", "endpoint")

    @cached_property
    def s3_client(self) -> Any:
        return self._boto_client(self._session(), not self.is_anonymous, self._endpoint)

    def find_region(self) -> str | None:
        from botocore.exceptions import BotoCoreError, ClientError

        with contextlib.suppress(BotoCoreError):
            client = self._boto_client(self._session(), False, self._endpoint)
            try:
                response = client.head_bucket(Bucket=self.name)
            except ClientError as error:
                response = error.response
            headers: dict[str, str] = response["ResponseMetadata"]["HTTPHeaders"]
            return headers.get("x-amz-bucket-region")
        return None

    def _configure(self, region: str | None) -> None:
        from botocore import exceptions

        given = self._variables
        # boto3 would take an empty variable for a name.
        self._takes_profile = bool(given.keys() & {"profile", "default_profile"})
        # obstore reads these itself, with variables of its own, and they outrank any profile.
        is_given = self.is_anonymous or given.keys() & {"access_key_id", "web_identity_token_file"}
        self._config["region"] = region or self._named_region or _DEFAULT_REGION
        try:
            session = self._session()
            self._config["region"] = region or session.region_name
            if not self._endpoint and (endpoint := self._profile_endpoint(session)):
                self._endpoint = self._config["endpoint"] = endpoint
            if not is_given:
                self._provider = self._provider_of(session)
        except (exceptions.BotoCoreError, exceptions.ClientError, OSError, ValueError) as error:
            response = getattr(error, "response", None) or {}
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            is_silent = isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)
            if not is_given:
                raise self._unusable(error, is_silent or status >= 429) from None
            self._takes_profile = False

    @property
    def _named_region(self) -> str | None:
        return self._variables.get("region") or self._variables.get("default_region")

    def _session(self) -> Any:
        """A new one each time, since a session reads its files only once."""
        import boto3

        core = _boto_core(self._takes_profile)
        region = self._named_region or core.get_config_variable("region") or _DEFAULT_REGION
        core.set_config_variable("region", region)  # Assuming a role needs one.
        if metadata := self._variables.get("metadata_endpoint"):
            core.set_config_variable("ec2_metadata_service_endpoint", metadata)
        return boto3.Session(botocore_session=core)

    def _profile_endpoint(self, session: Any) -> str | None:
        """boto3 tells it only as a client's, which differs from the default if one is set."""
        from botocore import UNSIGNED
        from botocore.config import Config

        own, default = (
            session.client(
                "s3", config=Config(signature_version=UNSIGNED, ignore_configured_endpoint_urls=b)
            ).meta.endpoint_url
            for b in (None, True)
        )
        return None if own == default else str(own)

    def _provider_of(self, session: Any) -> Any:
        from obstore.auth.boto3 import Boto3CredentialProvider

        if session.get_credentials() is None:
            raise no_credentials(self._url)
        provider = Boto3CredentialProvider(session, ttl=timedelta(seconds=_AWS_KEYS_SECONDS))
        provider()  # Inside obstore, a failure would lose its type.
        return provider


class _Google(Connection):
    """Google Cloud Storage."""

    _store_class = "GCSStore"
    _endpoint_names = ("base_url",)

    @cached_property
    def s3_client(self) -> Any:
        import boto3

        endpoint = self._endpoint or "https://storage.googleapis.com"
        client = self._boto_client(
            boto3.Session(botocore_session=_boto_core(False)), False, endpoint
        )

        def authorize(request: Any, **unused: Any) -> None:
            token = self._variables.get("bearer_token") or self._google_provider()["token"]
            request.headers["Authorization"] = f"Bearer {token}"

        if not self.is_anonymous:
            client.meta.events.register("before-send", authorize)
        return client

    def _configure(self, region: str | None) -> None:
        # Or an object with Content-Encoding: gzip comes inflated, and its range is ignored.
        self._options["default_headers"] = {"Accept-Encoding": "gzip"}
        own = {"service_account", "service_account_path", "service_account_key", "bearer_token"}
        if self.is_anonymous:  # Never called. Without one, obstore opens a file that it may refuse.
            self._provider = dict
        elif not self._variables.keys() & own:  # obstore reads those itself.
            self._provider = self._google_provider

    @cached_property
    def _google_provider(self) -> Any:
        from google.auth import credentials, exceptions
        from obstore.auth.google import GoogleCredentialProvider

        try:
            found: Any = credentials.with_scopes_if_required(self._account(), _GOOGLE_SCOPES)  # type: ignore[no-untyped-call]
            if hasattr(found, "with_always_use_jwt_access"):  # A key needs no token service.
                found = found.with_always_use_jwt_access(True)
            provider = GoogleCredentialProvider(found)
            provider()  # Inside obstore, a failure would lose its type.
        # An AttributeError comes of a file whose JSON is no object.
        except (exceptions.GoogleAuthError, OSError, ValueError, AttributeError) as error:
            is_absent = isinstance(error, exceptions.DefaultCredentialsError)
            if is_absent and "application_credentials" not in self._variables:
                raise no_credentials(self._url) from None
            is_silent = isinstance(error, exceptions.TransportError)
            raise self._unusable(error, is_silent or getattr(error, "retryable", False)) from None
        return provider

    def _account(self) -> Any:
        """Without scopes, with which google-auth would also look up a project."""
        import google.auth
        from google.oauth2.service_account import Credentials

        accounts: Any = Credentials
        given = self._variables
        if key := given.get("service_account_key"):
            return accounts.from_service_account_info(json.loads(key))
        if path := given.get("service_account") or given.get("service_account_path"):
            return accounts.from_service_account_file(path)
        return google.auth.default()[0]


class _Azure(Connection):
    """Azure Blob Storage, whose credentials obstore finds by itself."""

    has_s3_interface = False
    _store_class = "AzureStore"
    _endpoint_names = ("storage_endpoint", "endpoint")
