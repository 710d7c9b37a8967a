"""One worker of a linear regression under MultiWorkerMirroredStrategy."""

import json
import os
import sys
from pathlib import Path

import tensorflow as tf

import feedline

number = int(sys.argv[2])
task = {"type": ["chief", "worker"][number], "index": 0}
os.environ["TF_CONFIG"] = json.dumps(
    {"cluster": {"chief": ["127.0.0.1:7001"], "worker": ["127.0.0.1:7002"]}, "task": task}
)
strategy = tf.distribute.MultiWorkerMirroredStrategy()
builder, seen = feedline.DatasetBuilder(json.loads(sys.argv[1])), []
with strategy.scope():
    weights = tf.Variable(tf.zeros(80), aggregation=tf.VariableAggregation.SUM)


@tf.function
def step(batch):
    with tf.GradientTape() as tape:
        errors = tf.linalg.matvec(batch["features"][:, 0], weights) - tf.cast(batch["token_lengths"], tf.float32)
        loss = tf.reduce_sum(errors**2 * batch["weight"]) / batch["global_weight"]
    return tape.gradient(loss, weights)


with builder.pipeline() as pipeline:
    batches = pipeline.as_tf(strategy)
    for _ in range(2):
        for batch in batches:
            weights.assign_sub(0.01 * strategy.reduce("SUM", strategy.run(step, (batch,)), None))
            seen.append(tf.concat(strategy.experimental_local_results(batch["index"]), 0).numpy().tolist())
try:
    builder.pipeline(world_size=1).as_tf(strategy)
except feedline.ConfigError as error:
    result = {"weights": weights.numpy().tolist(), "seen": seen, "refusal": str(error)}
    Path(f"{number}.json").write_text(json.dumps(result))
