"""Hugging Face's Trainer, whose collator waits for a teacher's scores from a server for each batch, with no workers."""

import argparse
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import (
    DistilBertConfig,
    DistilBertForSequenceClassification,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

WARM_UP = 10
VOCABULARY = 800
TOKENS = 96


@dataclass
class Teacher:
    latency: float

    def score(self, tokens: torch.Tensor) -> torch.Tensor:
        # Stands in for the request, so that the script needs no server.
        time.sleep(self.latency)  # cause: input-bound, same fix
        return tokens.float().mean(1) / VOCABULARY


@dataclass
class DistillationCollator:
    teacher: Teacher

    def __call__(self, examples: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        tokens = torch.stack([example["input_ids"] for example in examples])
        return {"input_ids": tokens, "labels": self.teacher.score(tokens)}


class StepTimer(TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.step_ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.step_ends.append(time.perf_counter())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=75)
    parser.add_argument("--repaired", action="store_true")
    args = parser.parse_args()

    # One core is left for loading.
    torch.set_num_threads(1)
    config = DistilBertConfig(vocab_size=VOCABULARY, dim=96, n_layers=2, n_heads=2, hidden_dim=384, num_labels=1)
    timer = StepTimer()
    trainer = Trainer(
        model=DistilBertForSequenceClassification(config),
        args=TrainingArguments(
            output_dir="output",
            max_steps=args.steps,
            per_device_train_batch_size=4,
            warmup_steps=10,
            logging_steps=25,
            dataloader_num_workers=2 if args.repaired else 0,
            report_to="none",
        ),
        train_dataset=[{"input_ids": row} for row in torch.randint(1, VOCABULARY, (2000, TOKENS))],
        data_collator=DistillationCollator(Teacher(latency=0.028)),
        callbacks=[timer],
    )
    trainer.train()

    trainer.save_model("student")
    print(f"{1000 * np.diff(timer.step_ends[WARM_UP:]).mean():.2f} ms a step")


if __name__ == "__main__":
    main()
