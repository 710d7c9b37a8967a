"""A torch loop with gradient accumulation over an endless stream, which shuffles its whole buffer for every example."""

import argparse
import itertools
import random
import time
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

WARM_UP = 10
VOCABULARY = 512
CONTEXT = 48
BUFFER_SIZE = 24_000
ACCUMULATE = 2


class Windows(IterableDataset):  # type: ignore[misc]
    def __init__(self, tokens: torch.Tensor, *, swap: bool) -> None:
        self.tokens = tokens
        self.swap = swap

    def __iter__(self) -> Iterator[torch.Tensor]:
        starts = itertools.cycle(range(len(self.tokens) - CONTEXT))
        buffer = list(itertools.islice(starts, BUFFER_SIZE))
        for start in starts:
            buffer.append(start)
            if self.swap:
                index = random.randrange(len(buffer))
                buffer[index], buffer[-1] = buffer[-1], buffer[index]
            else:
                random.shuffle(buffer)  # cause: input-bound
            chosen = buffer.pop()
            yield self.tokens[chosen : chosen + CONTEXT + 1]


class LanguageModel(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 128)
        self.recurrent = nn.GRU(128, 192, batch_first=True)
        self.head = nn.Linear(192, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        states, _ = self.recurrent(self.embedding(tokens))
        return self.head(states)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=70)
    parser.add_argument("--repaired", action="store_true")
    args = parser.parse_args()

    batches = iter(DataLoader(Windows(torch.randint(VOCABULARY, (100_000,)), swap=args.repaired), batch_size=6))
    model = LanguageModel()
    optimizer = torch.optim.AdamW(model.parameters())

    step_ends = []
    step = 0
    while step < args.steps:
        tokens = next(batches)
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        (loss / ACCUMULATE).backward()
        step += 1
        if step % ACCUMULATE == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
        step_ends.append(time.perf_counter())

    torch.save({"model": model.state_dict(), "step": step}, "checkpoint.pt")
    print(f"{1000 * np.diff(step_ends[WARM_UP:]).mean():.2f} ms a step")


if __name__ == "__main__":
    main()
