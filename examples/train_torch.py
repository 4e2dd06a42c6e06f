"""Learn MNIST with PyTorch, alone or under torchrun. Run it again to resume from its checkpoint.

shardserve serve mnist=PATH &
python examples/train_torch.py http://127.0.0.1:8000 checkpoint.pt
"""

import os
import sys
from pathlib import Path

import torch
from torch import distributed, nn

import shardserve_client as ss
from shardserve_client.torch import Loader

EPOCHS = 8
FEATURES = {"x": ss.Fixed(784, key="image_floats"), "y": ss.Fixed(key="image_class")}


def main(url: str, checkpoint: Path) -> None:
    torch.manual_seed(0)
    network = model = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    if is_distributed := "RANK" in os.environ:
        distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)

    parts = ss.Client(url).dataset("mnist").split({"train": 0.8, "test": 0.2})
    loader = Loader(parts["train"], 32, FEATURES)
    saved = {"network": network, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            saved[name].load_state_dict(state)

    for epoch in range(loader.epoch, EPOCHS):
        loader.set_epoch(epoch)
        for step, batch in enumerate(loader):
            losses = nn.functional.cross_entropy(model(batch["x"]), batch["y"], reduction="none")
            optimizer.zero_grad()
            (losses * batch["mask"]).mean().backward()
            optimizer.step()
            if step % 10 == 0 and os.environ.get("RANK", "0") == "0":
                states = {name: part.state_dict() for name, part in saved.items()}
                torch.save(states, partial := checkpoint.with_suffix(".new"))
                partial.replace(checkpoint)

    totals = torch.zeros(2, dtype=torch.int64)
    for batch in Loader(parts["test"], 64, FEATURES, shuffle=False):
        right = network(batch["x"]).argmax(1) == batch["y"]
        totals += torch.stack([right[batch["mask"]].sum(), batch["mask"].sum()])
    if is_distributed:
        distributed.all_reduce(totals)
        distributed.destroy_process_group()
    print(f"accuracy {totals[0] / totals[1]:.3f} on {totals[1]} records")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
