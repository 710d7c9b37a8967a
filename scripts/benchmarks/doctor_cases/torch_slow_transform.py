"""A torch loop whose two workers smooth each signal with a loop in Python."""

import argparse
import time
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.utils.data import DataLoader, Dataset

WARM_UP = 10
WIDTH = 25
Signal = NDArray[np.float32]


def smooth(signal: Signal) -> Signal:
    padded = np.pad(signal, WIDTH // 2)
    means = [sum(padded[start : start + WIDTH]) / WIDTH for start in range(len(signal))]  # cause: input-bound
    return np.array(means, np.float32)


def smooth_with_numpy(signal: Signal) -> Signal:
    return np.convolve(signal, np.full(WIDTH, 1 / WIDTH), "same").astype(np.float32)


class Recordings(Dataset):  # type: ignore[misc]
    def __init__(self, count: int, transform: Callable[[Signal], Signal]) -> None:
        rng = np.random.default_rng(0)
        self.signals = rng.standard_normal((count, 2048), np.float32)
        self.labels = rng.integers(5, size=count)
        self.transform = transform

    def __len__(self) -> int:
        return len(self.signals)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        signal = self.transform(self.signals[index])
        return torch.from_numpy(signal)[None], int(self.labels[index])


def train_epoch(model: nn.Module, loader: DataLoader, optimizer: torch.optim.Optimizer) -> list[float]:
    model.train()
    step_ends = []
    for number, (signals, labels) in enumerate(loader):
        loss = nn.functional.cross_entropy(model(signals), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if number % 25 == 0:
            print(f"step {number}: loss {loss.item():.3f}")
        step_ends.append(time.perf_counter())
    return step_ends


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--repaired", action="store_true")
    args = parser.parse_args()

    dataset = Recordings(16 * 100, smooth_with_numpy if args.repaired else smooth)
    loader = DataLoader(dataset, batch_size=16, shuffle=True, num_workers=2, persistent_workers=True)
    model = nn.Sequential(
        nn.Conv1d(1, 32, 9, stride=2),
        nn.ReLU(),
        nn.Conv1d(32, 64, 9, stride=2),
        nn.ReLU(),
        nn.Conv1d(64, 64, 9, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(64, 5),
    )
    optimizer = torch.optim.Adam(model.parameters())

    step_ends = []
    for _ in range(args.epochs):
        step_ends += train_epoch(model, loader, optimizer)

    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "checkpoint.pt")
    print(f"{1000 * np.diff(step_ends[WARM_UP:]).mean():.2f} ms a step")


if __name__ == "__main__":
    main()
