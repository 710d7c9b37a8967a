"""A torch loop with tqdm and a schedule, whose settings ask for a thread for each example of a batch."""

import argparse
import time
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from tqdm import trange  # type: ignore[import-untyped]

WARM_UP = 10


@dataclass
class Settings:
    steps: int
    threads: int = 1
    batch_size: int = 64
    learning_rate: float = 1e-3


def set_up(settings: Settings) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(settings.threads)  # cause: too-many-threads, same fix


def train(settings: Settings) -> tuple[nn.Module, list[float]]:
    series = torch.randn(4096, 16, 64)
    layer = nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, settings.learning_rate, total_steps=settings.steps)

    step_ends = []
    progress = trange(settings.steps)
    for _ in progress:
        clean = series[torch.randint(len(series), (settings.batch_size,))]
        masked = clean * (torch.rand(settings.batch_size, 16, 1) > 0.25)
        loss = nn.functional.mse_loss(model(masked), clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=loss.item(), refresh=False)
        step_ends.append(time.perf_counter())
    return model, step_ends


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=70)
    parser.add_argument("--repaired", action="store_true")
    args = parser.parse_args()

    settings = Settings(args.steps)
    settings.threads = torch.get_num_threads() if args.repaired else settings.batch_size
    set_up(settings)
    model, step_ends = train(settings)

    torch.save(model.state_dict(), "encoder.pt")
    print(f"{1000 * np.diff(step_ends[WARM_UP:]).mean():.2f} ms a step")


if __name__ == "__main__":
    main()
