"""A policy that predicts 8 normalised actions from 2 images, on a mix of two RLDS datasets.

The datasets have actions of one shape. They name their cameras differently, as in CAMERAS.

shardserve serve kitchen=PATH workshop=PATH &
python examples/robot_policy.py http://127.0.0.1:8000
"""

import sys

import torch
from torch import nn

import shardserve_client as ss
from shardserve_client.torch import Loader

CAMERAS = {"kitchen": "steps/observation/image", "workshop": "steps/observation/rgb"}
WEIGHTS = {"kitchen": 0.7, "workshop": 0.3}
HISTORY, HORIZON, SIZE = 2, 8, 16
STEPS, BATCH_SIZE = 60, 32


def windows(client: ss.Client, name: str, part: str) -> ss.Dataset:
    """Episodes are split before they are cut, as neighbouring windows are much alike."""
    episodes = client.dataset(name).split({"train": 0.8, "test": 0.2})[part]
    episodes = episodes.rename({CAMERAS[name]: "image", "steps/action": "action"})
    return episodes.windows({"image": (1 - HISTORY, 1), "action": (0, HORIZON)})


def main(url: str) -> None:
    client = ss.Client(url)
    sources = [(windows(client, name, "train"), weight) for name, weight in WEIGHTS.items()]
    mixed = ss.mix(sources, length=STEPS * BATCH_SIZE)
    actions = mixed.statistics("action")  # Weighed as the mix draws steps. Keep it with the model.
    features = {
        "image": ss.Image(SIZE, scale=1 / 255, mean=0.5),
        "action": ss.VarLen(len(actions.mean), mean=actions.mean, std=actions.std.clip(1e-6)),
    }

    torch.manual_seed(0)
    layers = [nn.Flatten(), nn.Linear(HISTORY * SIZE * SIZE * 3, 64), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(64, HORIZON * len(actions.mean)))
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)

    def errors(batch: ss.Batch) -> torch.Tensor:
        """The squared errors of the actions, without those beyond an episode's end."""
        predicted = model(batch["image"]).view_as(batch["action"])
        return (predicted - batch["action"])[batch["valid"]["action"]] ** 2

    for batch in Loader(mixed, BATCH_SIZE, features, extras=["valid"]):
        optimizer.zero_grad()
        errors(batch).mean().backward()
        optimizer.step()

    print("mean", *actions.mean.round(4), "std", *actions.std.round(4))
    for name in WEIGHTS:
        test = Loader(windows(client, name, "test"), 256, features, shuffle=False, extras=["valid"])
        print(f"{name}: error {torch.cat([errors(batch).detach() for batch in test]).mean():.3f}")


if __name__ == "__main__":
    main(sys.argv[1])
