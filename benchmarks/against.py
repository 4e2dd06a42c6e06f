"""This checkout against another, whose kernels are built, in alternating runs with no peers."""

from collections.abc import Iterator
from itertools import cycle
from statistics import median

from harness import HERE, Options, print_table, ratio
from read_shardserve import WORKLOADS, epochs_of, time_shardserve


def compare(name: str, options: Options) -> Iterator[list[str]]:
    checkouts = {"this": HERE.resolve().parent, "other": options.against}
    orders = cycle([("other", "this"), ("this", "other")])
    rounds = options.repeat(
        name,
        lambda: {side: time_shardserve(name, options, checkouts[side]) for side in next(orders)},
    )
    memory = [f"{max(r[side]['memory'] for r in rounds) / 1e6:.0f}" for side in checkouts]
    for epoch, label in epochs_of(name).items():
        rates, *cpu = (
            [[r[side][epoch][key] for r in rounds] for side in checkouts]
            for key in ("rate", "server_cpu", "client_cpu")
        )
        yield [
            label,
            *(f"{median(side):,.0f}" for side in rates),
            ratio(*rates),
            *(" / ".join(f"{median(side):,.2f}" for side in sides) for sides in cpu),
            " / ".join(memory),
        ]


def run(options: Options) -> None:
    print_table(
        f"Records a second, and CPU seconds for a million: this checkout / {options.against}",
        ("Workload", "This", "Other", "Ratio", "Server CPU", "Client CPU", "Largest process, MB"),
        (row for name in options.choose(WORKLOADS) for row in compare(name, options)),
    )
