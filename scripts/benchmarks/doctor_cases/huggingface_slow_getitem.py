"""Hugging Face's Trainer over a dataset that parses a whole shard of JSON lines for every example."""

import argparse
import json
import time
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainerCallback, TrainingArguments

WARM_UP = 10
VOCABULARY = 1000
TOKENS = 64


class Reviews(Dataset):  # type: ignore[misc]
    def __init__(self, lines: list[str]) -> None:
        self.lines = lines

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: int) -> dict[str, Any]:
        records = [json.loads(line) for line in self.lines]  # cause: input-bound
        return encode(records[index])


class StepTimer(TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.step_ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.step_ends.append(time.perf_counter())


def encode(record: dict[str, Any]) -> dict[str, Any]:
    return {"input_ids": torch.tensor(record["tokens"]), "labels": record["label"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--repaired", action="store_true")
    args = parser.parse_args()

    rows = np.random.default_rng(0).integers(1, VOCABULARY, (8 * 90, TOKENS)).tolist()
    lines = [json.dumps({"tokens": tokens, "label": tokens[0] % 2}) for tokens in rows]
    dataset = [encode(json.loads(line)) for line in lines] if args.repaired else Reviews(lines)
    config = BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=512,
        max_position_embeddings=TOKENS,
    )
    arguments = TrainingArguments(
        output_dir="output",
        num_train_epochs=args.epochs,
        per_device_train_batch_size=8,
        report_to="none",
        disable_tqdm=True,
    )
    timer = StepTimer()
    trainer = Trainer(BertForSequenceClassification(config), arguments, train_dataset=dataset, callbacks=[timer])
    trainer.train()

    trainer.save_model("final")
    print(f"{1000 * np.diff(timer.step_ends[WARM_UP:]).mean():.2f} ms a step")


if __name__ == "__main__":
    main()
