"""A Trainer class that validates after each short epoch, and whose workers then log in to a database again."""

import argparse
import time

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCH_SIZE = 8
STEPS_PER_EPOCH = 24
Batch = tuple[torch.Tensor, torch.Tensor]


def connect(worker: int) -> None:
    time.sleep(0.8)  # Stands in for the login, since a connection cannot be shared across a fork.


class Trainer:
    def __init__(self, model: nn.Module, train: TensorDataset, validation: Batch, *, keep_workers: bool) -> None:
        self.model = model
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        self.validation = validation
        self.loader = DataLoader(  # cause: worker-restarts, same fix
            train,
            batch_size=BATCH_SIZE,
            shuffle=True,
            num_workers=1,
            worker_init_fn=connect,
            persistent_workers=keep_workers,
        )
        self.epoch_ends: list[float] = []

    def loss(self, batch: Batch) -> torch.Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.model(images), labels)

    def train_epoch(self) -> None:
        self.model.train()
        for batch in self.loader:
            self.optimizer.zero_grad()
            self.loss(batch).backward()
            self.optimizer.step()

    def validate(self) -> float:
        self.model.eval()
        with torch.no_grad():
            return float(self.loss(self.validation))

    def fit(self, epochs: int) -> None:
        for epoch in range(epochs):
            self.train_epoch()
            print(f"epoch {epoch}: validation loss {self.validate():.3f}")
            self.epoch_ends.append(time.perf_counter())


def scans(count: int) -> Batch:
    return torch.randn(count, 1, 32, 32), torch.randint(4, (count,))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--repaired", action="store_true")
    args = parser.parse_args()

    # One core is left for the worker.
    torch.set_num_threads(1)
    model = nn.Sequential(
        nn.Conv2d(1, 48, 3),
        nn.ReLU(),
        nn.Conv2d(48, 64, 3),
        nn.ReLU(),
        nn.Conv2d(64, 64, 3),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 4),
    )
    train = TensorDataset(*scans(BATCH_SIZE * STEPS_PER_EPOCH))
    trainer = Trainer(model, train, scans(BATCH_SIZE), keep_workers=args.repaired)
    trainer.fit(args.epochs)

    torch.save(model.state_dict(), "model.pt")
    print(f"{1000 * np.diff(trainer.epoch_ends).mean() / STEPS_PER_EPOCH:.2f} ms a step")


if __name__ == "__main__":
    main()
