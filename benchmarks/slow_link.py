"""Records a second over a link of 1 Gbit/s, beside tf.data service with compression."""

from dataclasses import replace

import network
import throughput
from harness import Options


def run(options: Options) -> None:
    names, options = options.choose(["clicks"]), replace(options, peers=["service"])
    with network.limited("1gbit"):
        throughput.report("Records a second at 1 Gbit/s", names, options, ["--compress"])
