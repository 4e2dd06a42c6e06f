"""Pages, a first filter and statistics over HTTP, beside one epoch of tf.data."""

from statistics import median

import httpx

from harness import Options, measure, print_table, serving
from indexing import timed

FILTERS = {"clicks": "label == 1", "tokens": "len(input_ids) <= 128"}

_PAGE = 100
_PAGE_REPEATS = 15


def time_shardserve(name: str, options: Options) -> dict[str, float]:
    """On a new server with an empty cache, once it has indexed."""
    with (
        serving(options.data / name) as server,
        httpx.Client(base_url=server.url, timeout=None) as http,
    ):
        server.wait_until_ready()

        def get(route: str, **query: str | int) -> httpx.Response:
            return http.get(f"/v1/datasets/{name}/{route}", params=query).raise_for_status()

        def page(offset: int) -> float:
            return timed(lambda: get("records", offset=offset, limit=_PAGE))

        def statistics() -> None:
            while get("stats").json()["status"] != "ready":
                pass

        records = get("records", limit=0).json()["total"]
        pages = [(page(0), page(max(records - _PAGE, 0))) for _ in range(_PAGE_REPEATS)]
        first, last = map(median, zip(*pages, strict=True))
        return {
            "records": records,
            "first": first,
            "last": last,
            "filter": timed(lambda: get("records", where=FILTERS[name])),
            "statistics": timed(statistics),
        }


def compare(name: str, options: Options) -> list[str]:
    peer = ("tfdata_peer.py", options.data, name, "--seconds", options.seconds)
    rounds = [time_shardserve(name, options) | measure(*peer) for _ in range(options.rounds)]
    epoch = median(r["records"] / r["records_per_s"] for r in rounds)
    pages = [f"{1000 * median(r[key] for r in rounds):.1f} ms" for key in ("first", "last")]
    scans = [median(r[key] for r in rounds) for key in ("filter", "statistics")]
    cells = [f"{seconds:.2f} s (**{seconds / epoch:.2f}** epochs)" for seconds in scans]
    return [name, *pages, *cells, f"{epoch:.2f} s"]


def run(options: Options) -> None:
    print_table(
        f"Inspecting: pages of {_PAGE} records, and scans of the whole dataset",
        ("Workload", "First page", "Last page", "First filter", "Statistics", "tf.data epoch"),
        (compare(name, options) for name in options.choose(FILTERS)),
    )
