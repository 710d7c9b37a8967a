"""A Lightning autoencoder with a callback that takes quantiles of all the weights after every batch."""

import argparse
import time
from typing import Any

import lightning
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

WARM_UP = 10


class Frames(lightning.LightningDataModule):  # type: ignore[misc]
    def train_dataloader(self) -> DataLoader:
        return DataLoader(torch.randn(2000, 48, 64), batch_size=8, shuffle=True)


class Autoencoder(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 16))
        self.decoder = nn.Sequential(nn.Linear(16, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 64))

    def training_step(self, frames: torch.Tensor, batch_index: int) -> torch.Tensor:
        return nn.functional.mse_loss(self.decoder(self.encoder(frames)), frames)

    def configure_optimizers(self) -> dict[str, Any]:
        optimizer = torch.optim.AdamW(self.parameters())
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class WeightMonitor(lightning.Callback):  # type: ignore[misc]
    def __init__(self, every: int) -> None:
        self.every = every
        self.quantiles: list[torch.Tensor] = []
        self.step_ends: list[float] = []

    def on_train_batch_end(self, trainer: lightning.Trainer, module: lightning.LightningModule, *_: Any) -> None:
        if trainer.global_step % self.every == 0:
            weights = nn.utils.parameters_to_vector(module.parameters()).detach()
            self.quantiles.append(torch.quantile(weights, torch.tensor([0.01, 0.5, 0.99])))  # cause: slow-line
        self.step_ends.append(time.perf_counter())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--repaired", action="store_true")
    args = parser.parse_args()

    monitor = WeightMonitor(every=500 if args.repaired else 1)
    trainer = lightning.Trainer(max_steps=args.steps, callbacks=[monitor], gradient_clip_val=1.0, logger=False)
    trainer.fit(Autoencoder(), datamodule=Frames())

    trainer.save_checkpoint("autoencoder.ckpt")
    print(f"{1000 * np.diff(monitor.step_ends[WARM_UP:]).mean():.2f} ms a step")


if __name__ == "__main__":
    main()
