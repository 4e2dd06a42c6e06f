"""One process of a two-process job on loopback. It saves what each scenario saw, as JSON."""

import json
import sys
import threading
import warnings
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

import shardserve_client as ss


def refusal(attempt):
    try:
        attempt()
    except ss.RequestError as error:
        return str(error)
    return "not refused"


def join_jax(port, rank):
    import jax
    from jax._src.lib import xla_client

    # Gloo would otherwise listen at the address of the host's name.
    runtime = xla_client._xla
    gloo = partial(runtime.make_gloo_tcp_collectives, hostname="127.0.0.1")
    runtime.make_gloo_tcp_collectives = gloo
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )


def jax_scenarios(records):
    import jax
    from jax.experimental import multihost_utils
    from jax.sharding import Mesh, NamedSharding
    from jax.sharding import PartitionSpec as P

    from shardserve_client.jax import rank_options, to_device

    devices, gathering_threads = np.array(jax.devices()), set()
    gather = multihost_utils.process_allgather

    def watched(*arguments, **options):
        gathering_threads.add(threading.current_thread().name)
        return gather(*arguments, **options)

    multihost_utils.process_allgather = watched

    def sharding(order, shape, *spec):
        return NamedSharding(Mesh(devices[order].reshape(shape), ("data", "model")), P(*spec))

    def whole(batch):
        """A collective on the caller's thread, while the stream's thread places later batches."""
        everywhere = NamedSharding(batch.mask.sharding.mesh, P())
        features, mask = replicate(everywhere)((dict(batch), batch.mask))
        mask = np.asarray(mask.addressable_data(0))
        seen = {n: np.asarray(v.addressable_data(0))[mask].tolist() for n, v in features.items()}
        return {**seen, "rows": len(mask), "epoch": batch.epoch}

    def replicate(everywhere):
        return jax.jit(identity, out_shardings=everywhere)

    def identity(tree):
        return tree

    def run(target, size, **options):
        def open_stream():
            return to_device(records.batches(size, ["id", "x"], epochs=3, **options), target)

        unbroken, broken, resumed = open_stream(), open_stream(), open_stream()
        before = [whole(batch) for batch in islice(broken, 9)]
        resumed.load_state_dict(json.loads(json.dumps(broken.state_dict())))
        return [whole(batch) for batch in unbroken], before + [whole(batch) for batch in resumed]

    def first(target, size=8, features=("id",), function=dict, **options):
        stream = records.batches(size, features, **{"rank": "auto", **options}).map(function)
        return [whole(batch) for batch in islice(to_device(stream, target), 3)]

    def short_batch():
        local = NamedSharding(Mesh(np.array(jax.local_devices()), ("data",)), P("data"))
        with warnings.catch_warnings(record=True, action="always") as caught:
            for last in ("short", "pad"):
                to_device(records.batches(8, ["id"], rank=0, last=last), local)
        (warning,) = caught
        return str(warning.message)

    rows = sharding([0, 1, 2, 3], (4, 1), "data")
    shared = sharding([0, 2, 1, 3], (2, 2), "data", "model")
    tokens = {"a": ss.Padded(key="tokens"), "b": ss.Padded(key="tokens")}
    return {
        "runs": {
            "auto": run(rows, 8, rank="auto"),
            "no rank": run(rows, 16),
            "interleaved": run(sharding([2, 0, 3, 1], (4, 1), "data"), 8, rank="auto"),
            "columns": run(sharding([0, 1, 2, 3], (2, 2), "data", "model"), 8, rank="auto"),
            "shared": run(shared, 16, **rank_options(shared)),
        },
        "ranks": [rank_options(rows), rank_options(shared)],
        "packed": first(rows, 2, tokens, pack={"a": 64, "b": 80}),
        "refusals": {
            "rank_options": refusal(lambda: first(shared)),
            "last batch has the shape (5,)": short_batch(),
            "cannot divide": refusal(lambda: first(rows, 3)),
            "Padded(512)": refusal(lambda: first(rows, features=tokens)),
            "batch_size rows": refusal(lambda: first(rows, function=lambda b: {"id": b["id"][:4]})),
        },
        "threads": sorted(gathering_threads - {"MainThread"}),
    }


def keras_scenarios(records, folder, rank):
    import keras
    from keras import distribution
    from keras_support import trained_on

    from shardserve_client.keras import KerasDataset

    class Wrapper(keras.utils.PyDataset):
        def __init__(self, data):
            super().__init__()
            self.data, self.on_epoch_end = data, data.on_epoch_end

        def __len__(self):
            return len(self.data)

        def __getitem__(self, index):
            return self.data[index]

    def data(size=8, x="x", **options):
        return KerasDataset(records, size, x, "id", **options)

    keras.utils.set_random_seed(0)
    early = data()
    distribution.set_distribution(distribution.DataParallel())
    backup = folder / f"backup-{rank}"
    runs = {
        "no rank, resumed": trained_on(early, backup, crash=1) + trained_on(data(), backup),
        "rank": trained_on(data(rank=rank, world_size=2), shuffle=False),
    }
    refusals = {
        "of 2, not 0 of 4": refusal(lambda: data(rank=0, world_size=4)),
        "a second time": refusal(lambda: trained_on(Wrapper(data()))),
    }
    distribution.set_distribution(distribution.DataParallel(auto_shard_dataset=False))
    runs["auto, not sharded by Keras"] = trained_on(data(rank="auto"))
    if keras.backend.backend() == "jax":
        padded = {"tokens": ss.Padded(), "id": None}
        refusals["Padded(512)"] = refusal(lambda: data(x="tokens", features=padded, rank="auto")[0])
        mesh = distribution.DeviceMesh((1, 4), ("batch", "model"))
        layouts = distribution.LayoutMap(mesh)
        distribution.set_distribution(distribution.ModelParallel(layout_map=layouts))
        runs["one replica"] = trained_on(data(16, rank="auto"))
    return {"runs": runs, "refusals": refusals}


def main(url, folder, port, rank, *frameworks):
    records, seen = ss.Client(url).dataset("rows").take(101), {}
    if "torch" in frameworks:
        from torch import distributed

        distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    else:
        join_jax(port, rank)
        seen["jax"] = jax_scenarios(records)
    if "keras" in frameworks:
        seen["keras"] = keras_scenarios(records, folder, rank)
    (folder / f"seen-{rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), *sys.argv[5:])
