"""A torch loop over a small dataset, whose workers are slow to start and start again in every epoch."""

import argparse
import time

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def connect(worker: int) -> None:
    # The sleep stands in for opening a database.
    time.sleep(0.4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--repaired", action="store_true")
    args = parser.parse_args()

    dataset = TensorDataset(torch.randn(32 * 10, 3, 32, 32), torch.randint(10, (32 * 10,)))
    loader = DataLoader(  # cause: worker-restarts, same fix
        dataset,
        batch_size=32,
        shuffle=True,
        num_workers=2,
        worker_init_fn=connect,
        persistent_workers=args.repaired,
    )
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(64, 64, 3, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(64 * 16 * 16, 10),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    epoch_ends = []
    for epoch in range(args.epochs):
        total = torch.zeros(())
        for images, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            total += loss.detach()
        print(f"epoch {epoch}: loss {total.item() / len(loader):.3f}")
        epoch_ends.append(time.perf_counter())

    torch.save(model.state_dict(), "model.pt")
    print(f"{1000 * np.diff(epoch_ends).mean() / len(loader):.2f} ms a step")


if __name__ == "__main__":
    main()
