"""A torch loop whose dataset reads each image from slow storage, with no workers."""

import argparse
import time

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

WARM_UP = 10


class RemoteImages(Dataset):  # type: ignore[misc]
    def __init__(self, count: int) -> None:
        self.images = torch.randn(64, 3, 32, 32)
        self.labels = torch.randint(10, (count,)).tolist()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        # The sleep stands in for a read from a network disk.
        time.sleep(0.0012)  # cause: input-bound, same fix
        return self.images[index % len(self.images)], self.labels[index]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--repaired", action="store_true")
    args = parser.parse_args()

    loader = DataLoader(RemoteImages(32 * 105), batch_size=32, shuffle=True, num_workers=2 if args.repaired else 0)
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
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    criterion = nn.CrossEntropyLoss()

    step_ends = []
    for epoch in range(args.epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            loss = criterion(model(images), labels)
            loss.backward()
            optimizer.step()
            step_ends.append(time.perf_counter())
        print(f"epoch {epoch}: loss {loss.item():.3f}")

    torch.save(model.state_dict(), "model.pt")
    print(f"{1000 * np.diff(step_ends[WARM_UP:]).mean():.2f} ms a step")


if __name__ == "__main__":
    main()
