"""A Lightning module whose collate function copies the frames of a batch one value at a time."""

import argparse
import time
from typing import Any

import lightning
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

WARM_UP = 10
FRAMES = 128
BANDS = 10
Example = tuple[torch.Tensor, int]
Batch = tuple[torch.Tensor, torch.Tensor]


def collate(examples: list[Example]) -> Batch:
    padded = torch.zeros(len(examples), FRAMES, BANDS)
    for row, (frames, _) in enumerate(examples):
        for frame, band in np.ndindex(*frames.shape):
            padded[row, frame, band] = frames[frame, band]  # cause: input-bound
    return padded, torch.tensor([label for _, label in examples])


def collate_by_rows(examples: list[Example]) -> Batch:
    padded = torch.zeros(len(examples), FRAMES, BANDS)
    for row, (frames, _) in enumerate(examples):
        padded[row, : len(frames)] = frames
    return padded, torch.tensor([label for _, label in examples])


class KeywordSpotter(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv1d(BANDS, 192, 5),
            nn.ReLU(),
            nn.Conv1d(192, 192, 5),
            nn.ReLU(),
            nn.Conv1d(192, 192, 5),
            nn.ReLU(),
        )
        self.head = nn.Linear(192, 12)
        self.step_ends: list[float] = []

    def training_step(self, batch: Batch, batch_index: int) -> torch.Tensor:
        frames, labels = batch
        loss = nn.functional.cross_entropy(self.head(self.encoder(frames.transpose(1, 2)).mean(-1)), labels)
        self.log("loss", loss)
        return loss

    def on_train_batch_end(self, *_: Any) -> None:
        self.step_ends.append(time.perf_counter())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--repaired", action="store_true")
    args = parser.parse_args()

    lengths = torch.randint(FRAMES - 16, FRAMES + 1, (8 * 85,)).tolist()
    examples = [(torch.randn(length, BANDS), length % 12) for length in lengths]
    loader = DataLoader(examples, batch_size=8, shuffle=True, collate_fn=collate_by_rows if args.repaired else collate)
    model = KeywordSpotter()
    trainer = lightning.Trainer(max_epochs=args.epochs, logger=False, enable_progress_bar=False)
    trainer.fit(model, loader)

    trainer.save_checkpoint("final.ckpt")
    print(f"{1000 * np.diff(model.step_ends[WARM_UP:]).mean():.2f} ms a step")


if __name__ == "__main__":
    main()
