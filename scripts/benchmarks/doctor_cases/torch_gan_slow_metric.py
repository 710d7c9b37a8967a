"""A GAN with two optimizers, which compares its samples with the whole dataset in every step."""

import argparse
import time

import numpy as np
import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

WARM_UP = 10
BATCH_SIZE = 16
LATENT = 32
SAMPLES = 256


def nearest_distance(generated: torch.Tensor, real: torch.Tensor) -> float:
    """Falls towards zero if the generator memorises the training set."""
    nearest = []
    for sample in generated.flatten(1).numpy():
        distances = np.linalg.norm(real.flatten(1).numpy() - sample, axis=1)  # cause: slow-line
        nearest.append(distances.min())
    return float(np.mean(nearest))


def convolutions(inputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv1d(inputs, 32, 5, padding=2),
        nn.LeakyReLU(0.2),
        nn.Conv1d(32, 32, 5, padding=2),
        nn.LeakyReLU(0.2),
        nn.Conv1d(32, 1, 5, padding=2),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=55)
    parser.add_argument("--repaired", action="store_true")
    args = parser.parse_args()

    waves = torch.sin(torch.rand(10_000, 1, 1) * torch.arange(SAMPLES))
    loader = DataLoader(waves, batch_size=BATCH_SIZE, shuffle=True, drop_last=True)
    generator = convolutions(LATENT)
    discriminator = convolutions(1)
    generator_optimizer = torch.optim.Adam(generator.parameters(), 2e-4, betas=(0.5, 0.999))
    discriminator_optimizer = torch.optim.Adam(discriminator.parameters(), 2e-4, betas=(0.5, 0.999))
    measure_every = 500 if args.repaired else 1

    distances = []
    step_ends = []
    for step, real in enumerate(loader, 1):
        fake = generator(torch.randn(BATCH_SIZE, LATENT, SAMPLES))

        discriminator_optimizer.zero_grad()
        discriminator_loss = softplus(-discriminator(real)).mean() + softplus(discriminator(fake.detach())).mean()
        discriminator_loss.backward()
        discriminator_optimizer.step()

        generator_optimizer.zero_grad()
        generator_loss = softplus(-discriminator(fake)).mean()
        generator_loss.backward()
        generator_optimizer.step()

        if step % measure_every == 0:
            distances.append(nearest_distance(fake.detach(), waves))
        step_ends.append(time.perf_counter())
        if step == args.steps:
            break

    torch.save({"generator": generator.state_dict(), "distances": distances}, "gan.pt")
    print(f"{1000 * np.diff(step_ends[WARM_UP:]).mean():.2f} ms a step")


if __name__ == "__main__":
    main()
