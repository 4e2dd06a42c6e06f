"""What a client is not told: other tokens' datasets, the cache's paths, and long echoes."""

import ctypes
import gzip
import re
import shutil
import signal
from pathlib import Path

import pytest

from shardserve.api import redaction
from shardserve.api.app import create_app
from shardserve.catalog.catalog import Catalog
from shardserve.settings import load_settings
from support import Server, framed, numbered, wait_until, write_file, write_shard

ADMIN = {"Authorization": "Bearer admin-1"}
KEY = "k" * 1000
NARROW = {"Authorization": "Bearer narrow-2"}


def every_response(server, name, fingerprint):
    """Of each route in the OpenAPI document, so that a new one is covered too."""
    view = {"dataset": name, "fingerprint": fingerprint}
    pin = {"fingerprint": fingerprint} if fingerprint else {}
    for path, methods in server.http.get("/openapi.json").json()["paths"].items():
        url = path.replace("{name}", name).replace("{index}", "0")
        for method in methods:
            for body in [None] if method == "get" else [{}, view, {"view": view}]:
                yield path, server.http.request(method, url, params=pin, json=body, headers=NARROW)


def test_no_route_names_a_dataset_outside_the_scope(tmp_path):
    for name in ("open/train", "open/validation", "gone/0", "secret/0"):
        write_shard(tmp_path / "all" / f"{name}.tfrecord", numbered(5))
    write_file(tmp_path / "all" / "secret" / "notes.parquet", b"PAR1")
    config = '[[tokens]]\ntoken = "narrow-2"\ndatasets = ["*.train", "*gone*"]'
    flags = ("--config", write_file(tmp_path / "c.toml", config.encode()), "--reload-seconds", 0)
    with Server(tmp_path / "all", *flags, env={"SHARDSERVE_TOKEN": "admin-1"}) as server:

        def listed(token):
            datasets = server.http.get("/v1/datasets", headers=token).json()["datasets"]
            return {dataset["name"]: dataset["fingerprint"] for dataset in datasets}

        everything, own = listed(ADMIN), listed(NARROW)
        (gone,) = [name for name in own if "gone" in name]
        shutil.rmtree(tmp_path / "all" / "gone")
        write_shard(tmp_path / "all" / "secret" / "1.tfrecord", numbered(1))  # Retires a snapshot.
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: gone not in listed(ADMIN))

        assert (len(everything), len(own)) == (4, 2)
        for name, fingerprint in {**everything, "absent": "0" * 32}.items():
            for pin in (None, fingerprint):
                for path, response in every_response(server, name, pin):
                    text = response.text.replace(repr(name), "")
                    assert "secret" not in text and "validation" not in text, (path, name)
                    assert response.status_code < 500, (path, name)
                    if "{name}" in path and name not in own:
                        assert response.status_code in (400, 404), (path, name)
        stats = server.http.get(
            f"/v1/datasets/{gone}/stats?fingerprint={own[gone]}", headers=NARROW
        )
        assert (stats.json()["records"], stats.json()["shared"]) == (5, {})
        for token, count in ((NARROW, 1), (ADMIN, 3)):
            metrics = server.http.get("/metrics", headers=token).text
            assert f'shardserve_datasets{{status="ready"}} {count}.0' in metrics


def test_the_app_offers_routes_no_catalog_of_its_own(tmp_path):
    shard = write_shard(tmp_path / "d.tfrecord", numbered(1))
    app = create_app(Catalog(load_settings(paths=[str(shard)])))
    assert set(app.state) == {"streams", "transforms", "was_ready"}
    assert isinstance(app.state.was_ready, ctypes.c_bool)


def test_errors_hold_no_cache_path_and_cut_what_they_echo(tmp_path):
    cache, long = tmp_path / "private-cache", "x y" * 20_000
    write_shard(tmp_path / "plain" / "0.tfrecord", [{KEY: 0}, {KEY: [1, 2]}])
    records = [{"id": 0, "filler": bytes(10_000)}]
    write_file(tmp_path / "packed" / "0.tfrecord", gzip.compress(framed(records)))
    paths = (tmp_path / "plain", tmp_path / "packed")
    with Server(*paths, "--cache-dir", cache, "--cache-size", 100) as server:
        for path in ("", "/packed", "/packed/schema"):
            text = server.http.get(f"/v1/datasets{path}").text
            assert "in the cache at <cache>," in text and cache.name not in text
        assert f"in the cache at {cache}," in server.log

        view = {"dataset": "plain"}
        for plan in (
            {"view": {"dataset": long}},
            {"view": {**view, "fingerprint": long}},
            {"view": view, "features": [long]},
            {"view": view, long: 1},
        ):
            response = server.http.post("/v1/batches", json=plan)
            assert response.is_client_error and len(response.text) < 4500

        # The first batch is sent, so the second's error ends the stream.
        plan = {
            "view": view,
            "batch_size": 1,
            "shuffle": False,
            "features": {KEY: {"spec": "Fixed", "shape": []}},
        }
        frames = server.http.post("/v1/batches", json=plan)
        assert frames.status_code == 200
        assert len(re.search(rb"detail.*?}", frames.content)[0]) < 500
        assert KEY in server.log


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Cannot list /srv/c/converted-v2/ab/cd: gone.", "Cannot list <cache>: gone."),
        ("0 at /srv/c.", "0 at <cache>."),
        ("OSError('/srv/c/shards-v2/a.index')", "OSError('<cache>')"),
        ("/srv/cifar and data/srv/c are data.", "/srv/cifar and data/srv/c are data."),
        (f"No '{'a ' * 500}' here.", f"No '{('a ' * 111)[:221]}...{'a ' * 37}' here."),
    ],
)
def test_redaction(message, expected, monkeypatch, caplog):
    monkeypatch.setattr(redaction, "_cache_paths", {})
    redaction.hide(Path("/srv/c"))
    assert redaction.redacted(message) == expected
    assert (message in caplog.text) == (message != expected)
