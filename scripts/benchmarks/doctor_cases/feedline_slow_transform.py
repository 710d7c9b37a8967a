"""A torch loop over a feedline pipeline, whose run-time transform draws its noise one value at a time."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

import feedline

WARM_UP = 10
Example = dict[str, Any]


def walks(count: int) -> Iterator[Example]:
    rng = np.random.default_rng(0)
    for number in range(count):
        yield {"steps": rng.normal(0, 0.1, (512, 8)).cumsum(axis=0).astype(np.float32), "label": number % 3}


def jitter(example: Example, rng: np.random.Generator) -> Example:
    steps = example["steps"]
    noise = [rng.normal(0, 0.1) for _ in range(steps.size)]  # cause: input-bound
    return example | {"steps": steps + np.reshape(noise, steps.shape)}


def jitter_at_once(example: Example, rng: np.random.Generator) -> Example:
    steps = example["steps"]
    return example | {"steps": steps + rng.normal(0, 0.1, steps.shape)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--repaired", action="store_true")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        builder = feedline.DatasetBuilder(
            {
                "dataset": f"{folder}/shards",
                "preprocess": {"source": {"examples": walks, "args": {"count": 16 * 90}}},
                "pipeline": {"batch": {"size": 16}, "transforms": [jitter_at_once if args.repaired else jitter]},
            }
        )
        builder.prepare()
        loader = builder.pipeline().as_torch()
        model = nn.Sequential(
            nn.Conv1d(8, 96, 5),
            nn.ReLU(),
            nn.Conv1d(96, 96, 5),
            nn.ReLU(),
            nn.AdaptiveAvgPool1d(1),
            nn.Flatten(),
            nn.Linear(96, 3),
        )
        optimizer = torch.optim.Adam(model.parameters())

        step_ends = []
        for epoch in range(args.epochs):
            for batch in loader:
                loss = nn.functional.cross_entropy(model(batch["steps"].transpose(1, 2)), batch["label"].long())
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                step_ends.append(time.perf_counter())
            print(f"epoch {epoch}: loss {loss.item():.3f}")

    torch.save(model.state_dict(), "model.pt")
    print(f"{1000 * np.diff(step_ends[WARM_UP:]).mean():.2f} ms a step")


if __name__ == "__main__":
    main()
