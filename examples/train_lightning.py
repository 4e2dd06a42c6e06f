"""Learn MNIST with Lightning, on any number of devices. Run it again to resume from its checkpoint.

shardserve serve mnist=PATH &
python examples/train_lightning.py http://127.0.0.1:8000 checkpoints
"""

import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import shardserve_client as ss
from shardserve_client.torch import Loader

FEATURES = {"x": ss.Fixed(784, key="image_floats"), "y": ss.Fixed(key="image_class")}


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch):
        losses = nn.functional.cross_entropy(self.network(batch["x"]), batch["y"], reduction="none")
        return (losses * batch["mask"]).mean()

    def test_step(self, batch):
        right = self.network(batch["x"]).argmax(1) == batch["y"]
        counts = {"right": right[batch["mask"]].float().sum(), "rows": batch["mask"].float().sum()}
        self.log_dict(counts, reduce_fx="sum", sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


def main(url: str, folder: Path) -> None:
    torch.manual_seed(0)
    parts = ss.Client(url).dataset("mnist").split({"train": 0.8, "test": 0.2})
    saver = ModelCheckpoint(folder, "latest", every_n_train_steps=30, enable_version_counter=False)
    trainer = lightning.Trainer(
        max_epochs=8, callbacks=[saver], logger=False, enable_progress_bar=False
    )
    model, latest = Classifier(), folder / "latest.ckpt"
    train = Loader(parts["train"], 32, FEATURES)
    trainer.fit(model, train, ckpt_path=latest if latest.exists() else None)

    test = Loader(parts["test"], 64, FEATURES, shuffle=False)
    (counts,) = trainer.test(model, test, verbose=False)
    trainer.print(
        f"accuracy {counts['right'] / counts['rows']:.3f} on {counts['rows']:.0f} records"
    )


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
