"""One rank of a two-process job, which may kill itself after a given number of steps."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader

import shardserve_client as ss
from shardserve_client.torch import TorchDataset


def main(url, folder, rank, last_step):
    store = f"file://{folder}/store-{last_step}"
    distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    torch.manual_seed(0)
    network = nn.Linear(4, 5)
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    # The tail is a single record, so one rank has only padding.
    rows = ss.Client(url).dataset("rows").take(15 * 64 + 1)
    data, checkpoint = TorchDataset(rows, 32, ["x", "label"]), folder / f"checkpoint-{rank}.pt"
    steps = 0
    if checkpoint.exists():
        weights, momentum, state = torch.load(checkpoint)
        network.load_state_dict(weights)
        optimizer.load_state_dict(momentum)
        data.load_state_dict(state)
    for epoch in range(data.state_dict()["epoch"], 3):
        data.set_epoch(epoch)
        for batch in DataLoader(data, batch_size=None, num_workers=0 if last_step else 2):
            losses = nn.functional.cross_entropy(
                model(batch["x"]), batch["label"], reduction="none"
            )
            optimizer.zero_grad()
            (losses * batch.mask).mean().backward()
            optimizer.step()
            if (steps := steps + 1) == last_step:
                torch.save((network.state_dict(), optimizer.state_dict(), batch.state), checkpoint)
                distributed.barrier()
                os.kill(os.getpid(), signal.SIGKILL)

    counts = torch.zeros(len(rows), dtype=torch.int64)
    for batch in TorchDataset(rows, 32, ["id"], shuffle=False, last="pad"):
        counts += torch.bincount(batch["id"][batch.mask], minlength=len(rows))
    distributed.all_reduce(counts)
    distributed.destroy_process_group()
    print(
        json.dumps({"weights": network.weight.tolist(), "counts": counts.tolist(), "steps": steps})
    )


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
