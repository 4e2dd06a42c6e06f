"""The choice of a forward proxy, from HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY."""

import urllib.request
from ipaddress import ip_address, ip_network

import httpx


def proxy_for(url: str) -> str | None:
    """The URL of the proxy through which to reach a server, if there is one."""
    parts, proxies = httpx.URL(url), urllib.request.getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(parts.netloc.decode()):
        return None
    if any(_covers(entry.strip(), parts) for entry in proxies.get("no", "").split(",")):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _covers(entry: str, url: httpx.URL) -> bool:
    """For the entries that urllib does not know. As in curl, no name is resolved for a range."""
    origins = (f"{url.scheme}://{host}" for host in (url.host, url.netloc.decode()))
    if entry == "*" or entry.rstrip("/") in origins:
        return True
    try:
        return ip_address(url.host) in ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        return False
