"""Tokens, TLS and the Host check, on real servers."""

import json
import shutil
import ssl
from urllib.parse import urljoin

import httpx
import pytest
import trustme

import shardserve_client as ss
from shardserve.settings import load_settings
from support import Server, ids, numbered, run_cli, write_file, write_shard

ADMIN, NARROW = "admin-secret-1", "narrow-secret-2"
PIXEL = b"GIF89a\1\0\1\0\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("access")
    for name in ("open/train", "open/test", "secret/0"):
        write_shard(root / f"{name}.tfrecord", [{"id": i, "image": PIXEL} for i in range(5)])
    write_file(root / "secret" / "_hidden-marker", b"")
    return root


@pytest.fixture(scope="module")
def server(root):
    config = f'[[tokens]]\ntoken = "{NARROW}"\ndatasets = ["open.tr*"]'
    arguments = [root / "open", root / "secret", "--log-format", "json"]
    arguments += ["--config", write_file(root / "c.toml", config.encode())]
    with Server(*arguments, env={"SHARDSERVE_TOKEN": ADMIN}) as server:
        yield server
    assert ADMIN not in server.log and NARROW not in server.log


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def test_every_route_but_the_probes_and_pages_needs_a_token(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    assert {"/metrics", "/v1/batches"} < paths.keys()
    wrong = [{}, bearer("wrong"), bearer(""), bearer(ADMIN[:-1]), {"Authorization": ADMIN}]
    for path, methods in {**paths, "/session": ["post", "get", "delete"]}.items():
        for method in methods:
            for headers in wrong:
                url = path.replace("{name}", "secret").replace("{index}", "0")
                headers = {name: value.strip() for name, value in headers.items()}
                response = server.http.request(method, url, headers=headers)
                assert response.status_code == (200 if path in ("/healthz", "/readyz") else 401), (
                    path
                )
    assert response.headers["www-authenticate"] == "Bearer"
    assert server.http.get("/").status_code == 200


def test_the_client_sends_its_token(server, monkeypatch):
    with pytest.raises(ss.RequestError, match="token is wrong") as raised:
        ss.Client(server.url, "wrong").datasets()
    assert raised.value.status == 401
    monkeypatch.setenv("SHARDSERVE_URL", server.url)
    monkeypatch.setenv("SHARDSERVE_TOKEN", ADMIN)
    assert ids(ss.Client().dataset("secret")) == list(range(5))


def test_what_is_out_of_scope_does_not_seem_to_exist(server):
    def ask(name):
        http, headers = server.http, bearer(NARROW)
        view = {
            "mix": {
                "sources": [{"view": {"dataset": n}, "weight": 1} for n in ("open.train", name)]
            }
        }
        tails = ("", "/schema", "/shards", "/stats", "/records", "/records/0/raw", "/batches")
        responses = [http.get(f"/v1/datasets/{name}{tail}", headers=headers) for tail in tails]
        responses.append(http.post("/v1/batches", json={"view": view}, headers=headers))
        responses.append(http.post("/v1/count/records", json=view, headers=headers))
        return [(r.status_code, r.text.replace(name, "NAME")) for r in responses]

    assert ask("secret") == ask("absent") and {status for status, _ in ask("secret")} == {404}
    assert ids(ss.Client(server.url, NARROW).dataset("open.train")) == list(range(5))
    for path in ("/v1/datasets", "/v1/datasets/open.trx", "/v1/datasets/open.train/stats"):
        seen, whole = (server.http.get(path, headers=bearer(t)).text for t in (NARROW, ADMIN))
        assert "open.test" in whole
        assert not any(word in seen for word in ("secret", "open.test", "hidden-marker"))


def test_a_session_cookie_stands_for_its_token(server):
    with httpx.Client(base_url=server.url) as browser:
        cookie = browser.post("/session", headers=bearer(NARROW)).headers["set-cookie"]
        assert "HttpOnly" in cookie and "SameSite=strict" in cookie and NARROW not in cookie
        assert [d["name"] for d in browser.get("/v1/datasets").json()["datasets"]] == ["open.train"]


@pytest.mark.slow
def test_signing_in_to_the_inspector_covers_its_images(server):
    from playwright.sync_api import expect, sync_playwright

    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page = browser.new_page()
        page.goto(server.url)
        for token in ("wrong", NARROW):
            page.locator("input[type=password]").fill(token)
            page.keyboard.press("Enter")
            if token == "wrong":
                expect(page.locator("body")).to_contain_text("token")
                page.wait_for_load_state("networkidle")
        expect(page.locator("body")).to_contain_text("open.train")
        record = page.request.get(f"{server.url}/v1/datasets/open.train/records/0")
        image = page.goto(urljoin(record.url, record.json()["features"]["image"][0]["url"]))
        assert (image.status, image.headers["content-type"]) == (200, "image/gif")
        browser.close()


def test_logs_are_json_with_request_ids(server):
    response = server.http.get("/v1/datasets?token=oops", headers={"X-Request-ID": "abc-1"})
    assert response.headers["x-request-id"] == "abc-1"
    assert len(server.http.get("/", headers={"X-Request-ID": "a b"}).headers["x-request-id"]) == 32
    lines = [json.loads(line) for line in server.log.splitlines()]
    (line,) = [line for line in lines if line.get("request_id") == "abc-1"]
    assert (line["path"], line["status"]) == ("/v1/datasets", 401) and "oops" not in server.log


@pytest.mark.slow
def test_without_a_token_only_loopback_is_served(root):
    result = run_cli("serve", root, "--host", "0.0.0.0", "--port", 0)
    assert result.returncode == 1 and "--no-auth" in result.stderr
    for flags, foreign in [([], 403), (["--no-auth"], 200)]:
        with Server(root, *flags) as server:
            for host, status in [("localhost:1", 200), ("[::1]", 200), ("pages.example", foreign)]:
                assert server.http.get("/v1/datasets", headers={"Host": host}).status_code == status


def test_tls(tmp_path):
    authority, shard = trustme.CA(), write_shard(tmp_path / "d.tfrecord", numbered(3000))
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    issued.cert_chain_pems[0].write_to_path(cert := tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(key := tmp_path / "key.pem")
    trust = ssl.create_default_context(cafile=ca)
    with Server(shard, "--tls-cert", cert, "--tls-key", key, verify=trust) as server:
        assert server.url.startswith("https://")
        assert ids(ss.Client(server.url, ca=ca).dataset("d"), batch_size=2500) == list(range(3000))
        with pytest.raises(ss.ShardserveError, match="certificate"):
            ss.Client(server.url).datasets()
    result = run_cli("serve", shard, "--port", 0, "--tls-cert", cert, "--tls-key", ca)
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "cert.pem" in result.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('token = "hunter2 x"', "printable ASCII"),
        ('token = ["hunter2"]', "token"),
        ('tokens = ["hunter2"]', "tokens"),
        ('[[tokens]]\ntoken = "hunter2"\ndataset = []', "Did you mean 'datasets'"),
        ('token = "hunter2"\n[[tokens]]\ntoken = "hunter2"', "same token"),
    ],
)
def test_a_bad_token_setting_is_not_echoed(tmp_path, text, message):
    with pytest.raises(ss.RequestError, match=message) as raised:
        load_settings(write_file(tmp_path / "c.toml", text.encode()))
    assert "hunter2" not in str(raised.value)
