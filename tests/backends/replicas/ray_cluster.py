"""A real Ray cluster of two nodes on loopback. Run as a program, it prints its address and lasts as long as
its input stays open. Nothing in it turns to any other address."""

import contextlib
import os
import subprocess
import sys
import tempfile
from unittest import mock

# Each node claims two cards of each kind, which Ray then hands out without opening them.
NODE = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "num_gpus": 2, "resources": {"HPU": 2, "TPU": 0}}


@contextlib.contextmanager
def two_nodes():
    # A short path, for the sockets in it.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        settings = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray aims a socket at a public DNS server
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": folder,
        }
        with subprocess.Popen(
            [sys.executable, "-m", __spec__.name],
            env=os.environ | settings,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as cluster:
            address = cluster.stdout.readline().strip()
            assert address, "The cluster did not start."
            yield address


def main():
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # Even with the dashboard and usage statistics off, the API server probes cloud metadata addresses.
    with mock.patch.object(Node, "start_api_server"):
        head = NODE | {"include_dashboard": False, "no_monitor": True}
        cluster = Cluster(initialize_head=True, head_node_args=head, enable_token_auth=False)
    cluster.add_node(**NODE)
    print(cluster.address, flush=True)
    sys.stdin.read()
    cluster.shutdown()


if __name__ == "__main__":
    main()
