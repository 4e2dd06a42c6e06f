"""Stray objects, credentials and settings of object stores, against a mock on loopback."""

import base64
import gzip
import hashlib
import json
import os
import pickle
import subprocess
import sys
from itertools import islice

import pytest
import trustme

import shardserve
import shardserve_client as ss
from mock_store import NEVER, MockStore, Stored
from shardserve.catalog.discovery import discover
from shardserve.storage import bucket
from shardserve.storage.object_store import StoredObject
from shardserve.storage.protocol import Retry
from support import Server, framed, ids, numbered, run_cli, wait_until, write_file

SHARDS = {f"set/{n}.tfrecord": framed(numbered(3, 3 * n)) for n in range(2)}
ALL = list(range(6))
URL = "s3://data/set"
SHARD = framed(numbered(3, 6))
CSV = gzip.compress(b"a,b\n1,2\n" * 9)


@pytest.fixture
def store(monkeypatch, tmp_path, closed_address):
    with MockStore(dict(SHARDS)) as store:
        for name, value in {
            "HOME": tmp_path,
            # A request for any real endpoint ends at a closed port.
            **dict.fromkeys(["https_proxy", "HTTPS_PROXY"], f"http://{closed_address}"),
            **dict.fromkeys(["no_proxy", "NO_PROXY"], "127.0.0.1"),
            "AWS_ENDPOINT_URL": store.endpoint,
            "AWS_CONFIG_FILE": tmp_path / "config",
            "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "credentials",
            "GOOGLE_BASE_URL": store.endpoint,
            "AZURE_STORAGE_ENDPOINT": store.endpoint,
            "AZURE_MSI_ENDPOINT": f"{store.endpoint}/identity",
            "AZURE_STORAGE_ACCOUNT_NAME": "test",
            "SHARDSERVE_CACHE_DIR": tmp_path / "cache",
        }.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS")
        monkeypatch.setattr(bucket, "_buckets", {})
        StoredObject.sniff.cache_clear()
        yield store


@pytest.fixture
def keyed(store, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "test")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", base64.b64encode(b"secret").decode())
    return store


def write_keys(folder, key, profile="default"):
    text = f"[{profile}]\naws_access_key_id = {key}\naws_secret_access_key = secret\n"
    write_file(folder / "credentials", text.encode())


def first_shard(url=URL, **options):
    return discover([url], **options).datasets[0].shards[0].source


def head(shard):
    return shard.read(0, 10, Retry(1)) == SHARDS["set/0.tfrecord"][:10]


def callers(store):
    return {who for who, _ in store.requests}


# Stray objects.

FAULTS = {
    "glacier": ("s3", "", {"refusal": (403, "InvalidObjectState")}, "is archived"),
    "archive": ("az", "", {"refusal": (409, "BlobArchived")}, "is archived"),
    "denied": ("s3", "", {"refusal": (403, "AccessDenied")}, "AccessDenied"),
    "encrypted": ("s3", "", {"refusal": (400, "InvalidRequest")}, "InvalidRequest"),
    "rewritten": ("s3", "", {"refusal": (412, "PreconditionFailed")}, "has changed"),
    "deleted": ("gs", "", {"refusal": (404, "NoSuchKey")}, "has changed"),
    "inflated": ("gs", "", {"is_always_inflated": True}, "Content-Encoding: gzip"),
    "chunked": ("gs", "", {"is_gzip_encoded": True, "is_chunked": True}, "Content-Encoding: gzip"),
    "slashes": ("s3", "/", {}, "its key has an empty"),
    "google slashes": ("gs", "/", {}, "its key has an empty"),
    "dots": ("s3", "../", {}, "its key has an empty"),
    "control": ("s3", "\t", {}, "its key has an empty"),
}


@pytest.mark.parametrize(
    "fault", [pytest.param(n, marks=pytest.mark.slow) if f[1] else n for n, f in FAULTS.items()]
)
def test_a_stray_is_listed_and_a_shard_fails_only_its_dataset(keyed, fault):
    scheme, infix, how, words = FAULTS[fault]
    keyed.page = 1000 if scheme == "az" else 2
    keyed.objects |= {
        f"set/{infix}notes.csv": Stored(CSV, **how),
        "set/other/0.tfrecord": SHARD,
        f"set/other/{infix}1.tfrecord": Stored(gzip.compress(SHARD), **how),
    }
    url = f"{scheme}://data/set"
    (skipped,) = discover([url]).skipped
    assert skipped.file.endswith("notes.csv") and words in skipped.reason
    assert ids(shardserve.open(url, "set")) == ALL
    with pytest.raises(ss.DataError, match=rf"1\.tfrecord.*{words}"):
        shardserve.open(url, "set.other", on_damage="skip")


@pytest.mark.slow
def test_keys_with_two_slashes_hide_no_shard_and_replace_none(keyed):
    keyed.objects |= {
        "set/-a.tfrecord": SHARD,  # It sorts before the second slash.
        "set//0.tfrecord": SHARD,
        "set//": b"",
        "set//logs/run.log": b"some text",
        "/report.csv": b"some text",
    }
    skipped = {found.file for found in discover(["s3://data"]).skipped}
    assert skipped == {"set//0.tfrecord", "set/logs/run.log", "report.csv"}
    assert sorted(ids(shardserve.open(URL))) == list(range(9))


def test_two_slashes_on_azure_fail_their_folder_and_are_named(keyed):
    keyed.objects["set/logs//run.log"] = b"some text"
    good, bad = discover(["az://data/set"]).datasets
    assert len(good.shards) == 2 and "'set/logs//'" in str(bad.failure)


def test_an_archived_shard_that_is_named_by_a_hash_is_not_left_out(keyed):
    keyed.objects = {"set/9fa3": SHARD, "set/c01e": Stored(SHARD, (403, "InvalidObjectState"))}
    with pytest.raises(ss.DataError, match="c01e: it is archived"):
        shardserve.open(URL)


@pytest.mark.parametrize("source", [URL, f"set={URL}", f"set={URL}/*/*"])
def test_an_archived_partition_fails_the_dataset_that_joins_it(keyed, source):
    archived = Stored(SHARD, (403, "InvalidObjectState"))
    keyed.objects = {"set/day=1/000000_0": archived, "set/day=2/000000_0": SHARD}
    with pytest.raises(ss.DataError, match="day=1/000000_0: it is archived"):
        shardserve.open(source, "set")
    assert ids(shardserve.open(URL, "set.day=2")) == [6, 7, 8]


def test_a_partition_that_cannot_be_listed_fails_the_dataset_that_joins_it(keyed):
    keyed.objects = {f"set/day={n}/0.tfrecord": SHARD for n in (1, 2, 3)}
    keyed.unlistable = "set/day=2/"
    with pytest.raises(ss.DataError, match=r"list s3://data/set/day=2 \(AccessDenied"):
        shardserve.open(URL, "set")


def test_an_object_that_may_hold_records_is_warned_of(keyed):
    keyed.objects["set/backup.bin"] = Stored(SHARD, (403, "InvalidObjectState"))
    with pytest.warns(UserWarning, match=r"backup\.bin may hold valid records.*archived"):
        assert ids(shardserve.open(URL)) == ALL


def test_an_archived_sidecar_fails_only_its_folder(keyed):
    sidecar = Stored(b"{}", (403, "InvalidObjectState"))
    keyed.objects |= {"set/old/0.tfrecord": SHARD, "set/old/dataset_info.json": sidecar}
    assert ids(shardserve.open(URL, "set")) == ALL
    with pytest.raises(ss.DataError, match=r"dataset_info\.json: it is archived"):
        shardserve.open(URL, "set.old")


def test_keys_that_expire_during_discovery_make_no_object_a_stray(keyed):
    keyed.objects["set/more"] = Stored(SHARD, (400, "ExpiredToken"))
    with pytest.raises(ss.DataError, match=r"credentials were refused.*ExpiredToken"):
        discover([URL])


def test_gzip_encoded_shards_and_sidecars_are_read(keyed):
    sidecar = json.dumps({"version": 1, "specs": {}, "class_names": {"id": list("abcdef")}})
    plain = {**SHARDS, "set/shardserve.json": sidecar.encode()}
    keyed.objects = {k: Stored(gzip.compress(v), is_gzip_encoded=True) for k, v in plain.items()}
    dataset = shardserve.open("gs://data/set")
    assert ids(dataset) == ALL and list(dataset.schema["id"].class_names) == list("abcdef")


# Credentials.


@pytest.mark.parametrize("refusal", [(403, "InvalidAccessKeyId"), (400, "ExpiredToken")])
def test_rotated_keys_are_read_again(store, tmp_path, refusal):
    write_keys(tmp_path, "test")
    shard = first_shard()
    write_keys(tmp_path, "rotated")
    store.allowed, store.refusal = {"rotated"}, refusal
    assert head(shard)
    store.allowed = set()
    with pytest.raises(ss.DataError, match=f"credentials were refused.*{refusal[1]}"):
        head(shard)


def sso_profile(folder):
    start = "https://sso.invalid/start"
    name = hashlib.sha1(start.encode()).hexdigest()
    token = json.dumps({"accessToken": "token", "expiresAt": NEVER})
    write_file(folder / f".aws/sso/cache/{name}.json", token.encode())
    return f"sso_start_url={start}\nsso_region=us-east-1\nsso_account_id=1\nsso_role_name=reader"


def role_profile(folder):
    write_keys(folder, "base", "base")
    return "role_arn=arn:aws:iam::123456789012:role/reader\nsource_profile=base"


def process_profile(folder):
    keys = {"Version": 1, "AccessKeyId": "process", "SecretAccessKey": "secret"}
    return f"credential_process=cat {write_file(folder / 'keys', json.dumps(keys).encode())}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("who", "profile", "name"),
    [
        ("role", role_profile, "default"),
        ("role", role_profile, "team"),
        ("process", process_profile, "default"),
        ("sso", sso_profile, "default"),
    ],
)
def test_a_profile_gives_its_own_identity(store, tmp_path, monkeypatch, who, profile, name):
    monkeypatch.setattr(  # boto3 settles this as it is imported.
        "botocore.credentials.SSOProvider._SSO_TOKEN_CACHE_DIR", str(tmp_path / ".aws/sso/cache")
    )
    (tmp_path / "config").write_text(f"[profile {name}]\n{profile(tmp_path)}\n")
    if name != "default":
        monkeypatch.setenv("AWS_PROFILE", name)
    store.allowed = {who}
    assert ids(shardserve.open(URL)) == ALL
    assert callers(store) == {who} and store.grants == (who != "process")


def test_a_profile_that_cannot_log_in_is_not_passed_over(store, tmp_path, monkeypatch):
    monkeypatch.setattr("botocore.credentials.SSOProvider._SSO_TOKEN_CACHE_DIR", str(tmp_path))
    (tmp_path / "config").write_text(f"[default]\n{sso_profile(tmp_path)}\n")
    with pytest.raises(ss.DataError, match=r"Cannot get credentials for s3://data: .*SSO"):
        shardserve.open(URL)
    assert not store.requests


def test_an_instances_role_is_found_and_a_failed_renewal_is_an_outage(store, monkeypatch):
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", store.endpoint)
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    store.allowed, store.instance_key = {"first"}, "first"
    shard = first_shard()
    store.allowed, store.instance_key = {"second"}, None
    with pytest.raises(ss.UnavailableError, match="No credentials"):
        shard.read(0, 10, Retry(0))
    store.instance_key = "second"
    assert head(shard)


def test_an_empty_profile_variable_means_the_default(store, tmp_path, monkeypatch):
    write_keys(tmp_path, "test")
    monkeypatch.setenv("AWS_PROFILE", "")
    assert head(first_shard())


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_missing_profile_that_is_not_needed_hinders_no_listing(keyed, monkeypatch, scheme):
    monkeypatch.setenv("AWS_PROFILE", "gone")
    keyed.objects["set/logs//a.log"] = b"started"
    assert head(first_shard(f"{scheme}://data/set"))


def test_a_google_file_that_holds_no_credentials_is_refused(store, tmp_path, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(write_file(tmp_path / "k", b"[]")))
    with pytest.raises(ss.DataError, match="Cannot get credentials for gs://data"):
        first_shard("gs://data/set")


def test_no_python_gives_credentials_for_each_request(store, tmp_path, monkeypatch):
    write_keys(tmp_path, "test")
    shard = first_shard()
    monkeypatch.delattr("botocore.credentials.Credentials.get_frozen_credentials")
    monkeypatch.delattr(bucket, "variables")
    assert all(head(shard) for _ in range(20))


def test_keys_in_variables_outrank_a_profile_even_if_it_is_missing(keyed, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "absent")
    assert ids(shardserve.open(URL)) == ALL


@pytest.mark.slow
@pytest.mark.parametrize(
    "lines", ["endpoint_url = {}", "services = own\n[services own]\ns3 =\n  endpoint_url = {}"]
)
def test_a_profile_may_name_the_endpoint(keyed, tmp_path, monkeypatch, lines):
    (tmp_path / "config").write_text(f"[default]\n{lines.format(keyed.endpoint)}\n")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert ids(shardserve.open(URL)) == ALL


@pytest.mark.slow
@pytest.mark.parametrize("given", ["", "us-west-2"])
def test_the_region_is_discovered(keyed, monkeypatch, given):
    if given:
        monkeypatch.setenv("AWS_REGION", given)
    keyed.region = "eu-north-1"
    assert ids(shardserve.open(URL)) == ALL


@pytest.fixture
def federated(store, tmp_path, monkeypatch):
    account = {
        "type": "external_account",
        "audience": "pool",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{store.endpoint}/v1/token",
        "credential_source": {"file": str(write_file(tmp_path / "token", b"from-the-pod"))},
    }
    path = write_file(tmp_path / "account.json", json.dumps(account).encode())
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path))


@pytest.mark.slow
def test_googles_federated_credentials_are_exchanged_for_a_token(store, federated):
    store.allowed = {"federated"}
    store.objects["set//run.log"] = b"some text"
    assert ids(shardserve.open("gs://data/set")) == ALL


def test_a_google_key_file_needs_no_token_service(store, tmp_path, monkeypatch):
    key = trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.bytes().decode()
    account = {"type": "service_account", "client_email": "reader@example.invalid"}
    account |= {"private_key": key, "private_key_id": "1", "project_id": "project"}
    account |= {"token_uri": f"{store.endpoint}/token"}
    path = write_file(tmp_path / "account.json", json.dumps(account).encode())
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path))

    class SignedByTheAccount:
        def __contains__(self, token):
            return b"reader@example" in base64.urlsafe_b64decode(token.split(".")[1] + "==")

    store.allowed = SignedByTheAccount()
    assert ids(shardserve.open("gs://data/set")) == ALL and not store.grants


# Public buckets.


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_anonymous_is_suggested_and_reads_a_public_bucket(store, scheme):
    store.allowed, url = {None}, f"{scheme}://data/set"
    with pytest.raises(ss.DataError, match=r"No credentials were found.*--anonymous"):
        shardserve.open(url)
    assert ids(shardserve.open(url, anonymous=True)) == ALL
    store.allowed = set()
    with pytest.raises(ss.DataError, match="without credentials"):
        shardserve.open(url, anonymous=True)


@pytest.mark.parametrize("variable", ["SHARDSERVE_ANONYMOUS", "{}_SKIP_SIGNATURE"])
@pytest.mark.parametrize(("scheme", "prefix"), [("s3", "AWS"), ("gs", "GOOGLE"), ("az", "AZURE")])
def test_a_variable_leaves_credentials_unused(
    keyed, federated, monkeypatch, scheme, prefix, variable
):
    keyed.allowed = {None}
    monkeypatch.delenv("GOOGLE_BEARER_TOKEN")
    monkeypatch.setenv(variable.format(prefix), "true")
    assert ids(shardserve.open(f"{scheme}://data/set")) == ALL and not keyed.grants


@pytest.mark.slow
def test_anonymous_reaches_commands_workers_and_other_machines(store, tmp_path):
    store.allowed = {None}
    assert run_cli("count", URL, "--anonymous").stdout == "6\n"
    reader = "import pickle, sys; print(pickle.load(sys.stdin.buffer).sniff().is_shard)"
    sent = pickle.dumps(first_shard(anonymous=True))
    assert subprocess.check_output([sys.executable, "-c", reader], input=sent) == b"True\n"
    config = write_file(tmp_path / "server.toml", b"anonymous = true\n")
    with Server(URL, "--config", config, "--workers", 2) as server:
        for sparse in tmp_path.rglob("*.mirror"):
            sparse.write_bytes(bytes(sparse.stat().st_size))
        store.requests.clear()
        assert ids(ss.Client(server.url).dataset("set")) == ALL and callers(store) == {None}


# Settings and retries.


@pytest.mark.parametrize(("scheme", "prefix"), [("s3", "AWS"), ("gs", "GOOGLE"), ("az", "AZURE")])
def test_obstores_own_variables_are_kept(keyed, monkeypatch, scheme, prefix):
    monkeypatch.setenv(f"{prefix}_USER_AGENT", "mine")
    assert ids(shardserve.open(f"{scheme}://data/set")) == ALL
    assert {headers["User-Agent"] for _, headers in keyed.requests} == {"mine"}
    monkeypatch.setenv(f"{prefix}_READ_TIMEOUT", "soon")
    with pytest.raises(ss.DataError, match=rf'"soon".*{prefix}_\*'):
        shardserve.open(f"{scheme}://data/set")


@pytest.mark.slow
def test_a_page_is_tried_again_however_long_the_listing_has_taken(keyed):
    keyed.page, keyed.faults = 1, [None, (5.2, 503)]
    assert len(discover([URL]).datasets[0].shards) == 2
    assert not keyed.faults


@pytest.mark.slow
def test_a_replica_whose_keys_expire_is_passed_over(store, tmp_path):
    filler = {"x": bytes(20_000)}
    store.objects = {"set/0.tfrecord": framed([{"id": n, **filler} for n in range(200)])}
    store.allowed, store.refusal = {"a", "b"}, (400, "ExpiredToken")

    def replica(key):
        keys = {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": "secret"}
        return Server(URL, "--cache-size", "1MB", "--cache-dir", tmp_path / key, env=keys)

    with replica("a") as one, replica("b") as other:
        dataset = ss.Client([one.url, other.url]).dataset("set")
        with dataset.batches(4, shuffle=False, epochs=3) as stream:
            batches = list(islice(stream, 3))
            store.allowed = {"b"}
            store.requests.clear()
            batches += stream
        assert [n for batch in batches for n in batch["id"].tolist()] == list(range(200)) * 3
        assert callers(store) == {"a", "b"}
        with pytest.raises(ss.DataError, match="ExpiredToken"):
            list(ss.Client(one.url).dataset("set").batches(4, shuffle=False))


@pytest.mark.slow
def test_a_replica_that_starts_with_refused_keys_is_passed_over_and_recovers(store, tmp_path):
    local = write_file(tmp_path / "local.tfrecord", SHARD)
    write_keys(tmp_path, "expired")
    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "secret"}
    store.objects = {"set/train.tfrecord": framed(numbered(6)), "set/test.tfrecord": SHARD}
    with Server(URL, local) as bad, Server(URL, local, env=keys) as good:
        assert "set.train" in ss.Client([bad.url, good.url]).datasets()
        assert ids(ss.Client([bad.url, good.url]).dataset("set.train")) == ALL
        with pytest.raises(ss.DataError, match="InvalidAccessKeyId"):
            ss.Client(bad.url).dataset("set")
        write_keys(tmp_path, "test")
        wait_until(lambda: bad.http.get("/v1/datasets/set.train").json().get("status") == "ready")


@pytest.mark.slow
def test_the_suite_leaves_no_default_endpoint(closed_address):
    import boto3

    session = boto3.Session(region_name="us-east-1")
    assert session.get_credentials() is None
    for service in ("s3", "sts", "sso"):
        assert session.client(service).meta.endpoint_url == f"http://{closed_address}"
    assert os.environ["GCE_METADATA_HOST"] == closed_address
