"""Runs a real Ray cluster on loopback until its input ends: two nodes, each with a CPU and two made-up GPUs."""

import sys

from ray._private.node import Node
from ray.cluster_utils import Cluster

NODE = {"num_cpus": 1, "num_gpus": 2, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}

if __name__ == "__main__":
    # Even with usage reports off, that process asks the clouds' metadata addresses, and reports that they are off.
    Node.start_api_server = lambda *_, **__: None
    cluster = Cluster(initialize_head=True, head_node_args={**NODE, "include_dashboard": False})
    cluster.add_node(**NODE)
    print(cluster.address, flush=True)
    sys.stdin.read()
    cluster.shutdown()
