"""Learn MNIST with Accelerate, alone or under `accelerate launch`. Run it again to resume.

shardserve serve mnist=PATH &
python examples/train_accelerate.py http://127.0.0.1:8000 checkpoint
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

import shardserve_client as ss
from shardserve_client.torch import Loader

EPOCHS = 8
FEATURES = {"x": ss.Fixed(784, key="image_floats"), "y": ss.Fixed(key="image_class")}


def main(url: str, checkpoint: Path) -> None:
    torch.manual_seed(0)
    accelerator = Accelerator()
    model = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)

    parts = ss.Client(url).dataset("mnist").split({"train": 0.8, "test": 0.2})
    loader = Loader(parts["train"], 32, FEATURES)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if checkpoint.exists():
        accelerator.load_state(checkpoint)

    for epoch in range(loader.epoch, EPOCHS):
        loader.set_epoch(epoch)
        for step, batch in enumerate(loader):
            losses = nn.functional.cross_entropy(model(batch["x"]), batch["y"], reduction="none")
            optimizer.zero_grad()
            accelerator.backward((losses * batch["mask"]).mean())
            optimizer.step()
            if step % 10 == 0:
                accelerator.save_state(checkpoint)

    # Gathering needs as many rows on each process, so the last batch is padded.
    test = Loader(parts["test"], 64, FEATURES, shuffle=False, last="pad", device=accelerator.device)
    results = []
    with torch.no_grad():
        for batch in test:
            right = model(batch["x"]).argmax(1) == batch["y"]
            right, mask = accelerator.gather_for_metrics((right, batch["mask"]))
            results += right[mask].tolist()
    accelerator.print(f"accuracy {sum(results) / len(results):.3f} on {len(results)} records")
    accelerator.end_training()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
