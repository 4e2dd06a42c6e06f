"""Responses of a gateway that look like the server's own, or that httpx cannot parse."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import shardserve_client as ss


def refusal(status, headers, document):
    class Gateway(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(document).encode())

    with HTTPServer(("127.0.0.1", 0), Gateway) as gateway:
        threading.Thread(target=gateway.serve_forever, args=(0.01,)).start()
        try:
            with (
                ss.Client(f"http://127.0.0.1:{gateway.server_port}", retry_seconds=0) as client,
                pytest.raises(ss.ShardserveError) as raised,
            ):
                client.dataset("d")
        finally:
            gateway.shutdown()
    return raised.value


@pytest.mark.parametrize(("status", "code"), [(500, 500), (500, "GW-1"), (502, [1]), (530, 1033)])
def test_a_gateways_own_problem_document_is_an_outage(status, code):
    error = refusal(status, {}, {"status": status, "detail": "No upstream.", "code": code})
    assert isinstance(error, ss.UnavailableError) and "as a gateway does" in str(error)


def test_a_redirect_to_no_address_is_named():
    assert "redirect to no valid address" in str(refusal(302, {"Location": "https:x"}, {}))
