"""A tiny language model on three sources, weighed by tokens, that ends on more books and code.

Each dataset has documents of any length in `input_ids`, with tokens below 256, such as bytes.

shardserve serve web=PATH books=PATH code=PATH &
python examples/language_model.py http://127.0.0.1:8000
"""

import sys

import torch
from torch import nn

import shardserve_client as ss
from shardserve_client.torch import Loader

WEIGHTS = {"web": 0.7, "books": 0.2, "code": 0.1}
FINAL_WEIGHTS = [0.2, 0.4, 0.4]
STEPS, FINAL_STEP, BATCH_SIZE = 80, 60, 16
CONTEXT, WIDTH, SEPARATOR = 32, 32, 256


class Model(nn.Module):
    """A causal transformer of one layer."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.head = nn.Embedding(SEPARATOR + 1, WIDTH), nn.Linear(WIDTH, SEPARATOR + 1)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, 0, batch_first=True)

    def forward(self, batch: ss.Batch) -> torch.Tensor:
        """The loss of each predicted token that is not padding."""
        inputs, targets = batch["input_ids"][:, :-1], batch["input_ids"][:, 1:]
        causal = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        logits = self.head(self.layer(self.tokens(inputs) + self.positions, causal))
        is_token = batch["segment_ids"]["input_ids"][:, 1:] > 0
        return nn.functional.cross_entropy(logits[is_token], targets[is_token], reduction="none")


def chunks(documents: ss.Dataset) -> ss.Dataset:
    """Rows overlap by one token, so that each token is a target once."""
    return documents.chunks("input_ids", CONTEXT + 1, separator=SEPARATOR, overlap=1)


def main(url: str) -> None:
    client = ss.Client(url)
    # Split before cutting, so that no document is in both parts.
    parts = {name: client.dataset(name).split({"train": 0.9, "test": 0.1}) for name in WEIGHTS}
    sources = [(chunks(parts[name]["train"]), weight) for name, weight in WEIGHTS.items()]
    stages = {FINAL_STEP * BATCH_SIZE: FINAL_WEIGHTS}
    mixed = ss.mix(sources, length=STEPS * BATCH_SIZE, stages=stages)

    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    tokens = torch.zeros(2, len(WEIGHTS))
    for step, batch in enumerate(Loader(mixed, BATCH_SIZE, ["input_ids"], extras=["segment_ids"])):
        optimizer.zero_grad()
        model(batch).mean().backward()
        optimizer.step()
        sources_of_rows = batch.sources.values()[batch.sources.offsets()[:-1]]
        counts = batch.lengths["input_ids"].float()
        tokens[int(step >= FINAL_STEP)].index_add_(0, sources_of_rows, counts)

    for name, (first, final) in zip(WEIGHTS, (tokens / tokens.sum(1, True)).T, strict=True):
        test = chunks(parts[name]["test"])
        loader = Loader(test, 64, ["input_ids"], shuffle=False, extras=["segment_ids"])
        loss = torch.cat([model(batch).detach() for batch in loader]).mean()
        print(f"{name}: loss {loss:.3f}, share of tokens {first:.2f} and then {final:.2f}")


if __name__ == "__main__":
    main(sys.argv[1])
