"""A tf.data service: its dispatcher, a worker that never imports feedline, or a trainer."""

import json
import sys
import time
from pathlib import Path

import tensorflow as tf

service, role, done = tf.data.experimental.service, sys.argv[1], Path("0.json")
if role == "trainer":
    import feedline

    dataset = feedline.DatasetBuilder(json.loads(sys.argv[2])).pipeline().as_tf(in_graph=True)
    remote = dataset.apply(service.distribute(service.ShardingPolicy.DYNAMIC, "grpc://127.0.0.1:7000"))
    rows = [
        (row, float(features.sum()))
        for batch in remote.as_numpy_iterator()
        for row, features in zip(batch["index"].tolist(), batch["features"], strict=True)
        if row >= 0
    ]
    done.write_text(json.dumps(rows))
elif role == "dispatcher":
    server = service.DispatchServer(service.DispatcherConfig(port=7000))
else:
    server = service.WorkerServer(service.WorkerConfig("127.0.0.1:7000", "127.0.0.1:%port%"))
while not done.exists():
    time.sleep(0.1)
