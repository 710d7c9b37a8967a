"""Preprocess on a Ray cluster of two nodes, and kill one while it is converting."""

import json
import os
import sys
import threading
import time
from pathlib import Path

os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "HOME": os.getcwd()}

import psutil
import ray
from ray.cluster_utils import Cluster

import feedline

config, out = json.loads(sys.argv[1]), Path(json.loads(sys.argv[1])["dataset"])
small = {"num_cpus": 1, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 4}
cluster = Cluster(initialize_head=True, head_node_args=small | {"include_dashboard": False, "_system_config": quick})
doomed = cluster.add_node(**small)
ray.init(cluster.address, _node_ip_address="127.0.0.1")
facts = {"nodes": len(ray.nodes())}


def kill_while_converting():
    raylet = psutil.Process(doomed.all_processes["raylet"][0].process.pid)
    while not facts.get("killed"):
        try:
            family = raylet.children(recursive=True)
            if any("preprocess.execution.worker" in " ".join(process.cmdline()) for process in family):
                for process in (raylet, *family):
                    process.kill()
                facts["killed"] = not (out / "manifest.json").exists()
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.01)


threading.Thread(target=kill_while_converting, daemon=True).start()
try:
    facts["examples"] = len(feedline.DatasetBuilder(config).prepare(executor="ray"))
    while facts.get("killed") and all(node["Alive"] for node in ray.nodes()):  # Ray takes a moment to give it up.
        time.sleep(0.1)
    facts["alive"] = sum(node["Alive"] for node in ray.nodes())
finally:
    ray.shutdown()
    cluster.shutdown()
Path("0.json").write_text(json.dumps(facts))
