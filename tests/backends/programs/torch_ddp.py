"""One rank of a linear regression under DDP. The second epoch is taken up midway by a new pipeline."""

import itertools
import json
import sys
from pathlib import Path

import torch

import feedline

builder = feedline.DatasetBuilder(json.loads(sys.argv[1]))
pipeline = builder.pipeline()  # From torchrun's variables.
torch.distributed.init_process_group("gloo")
layer = torch.nn.Linear(80, 1, bias=False)
torch.nn.init.zeros_(layer.weight)
model = torch.nn.parallel.DistributedDataParallel(layer)
optimizer, seen = torch.optim.SGD(model.parameters(), 0.01), []


def train(batches):
    for batch in batches:
        errors = model(batch["features"][:, 0])[:, 0] - batch["token_lengths"]
        loss = (errors**2 * batch["weight"]).sum() / batch["global_weight"]
        optimizer.zero_grad()
        (loss * torch.distributed.get_world_size()).backward()  # DDP takes the mean of the ranks.
        optimizer.step()
        seen.append(batch["index"].tolist())


train(pipeline.as_torch())
train(itertools.islice(pipeline.as_torch(), 2))
restored = builder.pipeline()  # From the process group.
restored.load_state_dict(pipeline.state_dict())
train(restored.as_torch())
result = {"weights": layer.weight[0].tolist(), "seen": seen}
Path(f"{torch.distributed.get_rank()}.json").write_text(json.dumps(result))
torch.distributed.destroy_process_group()
