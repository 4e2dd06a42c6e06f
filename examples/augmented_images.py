"""An image classifier whose RandAugment and mixup run on the server.

The dataset has `image` and `label`, with class names, as one from TensorFlow Datasets does.

shardserve serve images=PATH --transforms examples/image_transforms.py &
python examples/augmented_images.py http://127.0.0.1:8000
"""

import sys

import torch
from torch import nn

import shardserve_client as ss
from shardserve_client.torch import Loader

EPOCHS, SIZE = 4, 32


def main(url: str) -> None:
    images = ss.Client(url).dataset("images")
    classes = len(images.schema["label"].class_names or ())
    parts = images.split({"train": 0.8, "test": 0.2})
    augment = [ss.Apply("rand_augment", magnitude=9), ss.Apply("mixup", classes=classes)]
    features = {"image": ss.Image(SIZE, flip=True), "label": None}
    train = Loader(parts["train"], 32, features, apply=augment)
    test = Loader(parts["test"], 256, {"image": ss.Image(SIZE), "label": None}, shuffle=False)

    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 16, 2, 2), nn.ReLU(), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(16 * (SIZE // 8) ** 2, classes))
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)

    def logits(batch: ss.Batch) -> torch.Tensor:
        return model(batch["image"].permute(0, 3, 1, 2) / 127.5 - 1)

    for _ in range(EPOCHS):
        for batch in train:
            losses = nn.functional.cross_entropy(logits(batch), batch["label"], reduction="none")
            optimizer.zero_grad()
            (losses * batch["mask"]).mean().backward()
            optimizer.step()

    right = torch.cat([(logits(b).argmax(1) == b["label"])[b["mask"]] for b in test])
    print(f"accuracy {right.float().mean():.3f} on {len(right)} records")


if __name__ == "__main__":
    main(sys.argv[1])
