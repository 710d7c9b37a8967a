"""A torch loop with the number of threads of a far larger machine."""

import argparse
import os
import time

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WARM_UP = 10


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--repaired", action="store_true")
    args = parser.parse_args()

    cores = len(os.sched_getaffinity(0))
    torch.set_num_threads(cores if args.repaired else 16 * cores)  # cause: too-many-threads, same fix

    dataset = TensorDataset(torch.randn(16 * 40, 32, 96), torch.randn(16 * 40, 32, 1))
    loader = DataLoader(dataset, batch_size=16, shuffle=True)
    model = nn.Sequential(*(Block(96) for _ in range(6)), nn.Linear(96, 1))
    optimizer = torch.optim.AdamW(model.parameters())

    step_ends = []
    for epoch in range(args.epochs):
        for features, targets in loader:
            loss = nn.functional.mse_loss(model(features), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step_ends.append(time.perf_counter())
        print(f"epoch {epoch}: loss {loss.item():.3f}")

    torch.save(model.state_dict(), "model.pt")
    print(f"{1000 * np.diff(step_ends[WARM_UP:]).mean():.2f} ms a step")


if __name__ == "__main__":
    main()
