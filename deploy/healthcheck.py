"""The image's health check: fails unless the server in this container passes /healthz."""

import os
import ssl
import sys
from http.client import HTTPConnection, HTTPException, HTTPSConnection

port = int(os.environ.get("SHARDSERVE_PORT") or 8000)
if os.environ.get("SHARDSERVE_TLS_CERT"):
    # The certificate is for the public name, and nothing secret is sent.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    connection = HTTPSConnection("127.0.0.1", port, timeout=4, context=context)
else:
    connection = HTTPConnection("127.0.0.1", port, timeout=4)
try:
    connection.request("GET", "/healthz")
    status = connection.getresponse().status
except (OSError, HTTPException) as error:
    sys.exit(f"No response on port {port}: {error}")
sys.exit(0 if status == 200 else f"/healthz responded with {status}.")
