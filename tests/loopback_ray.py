"""A real Ray cluster that never leaves 127.0.0.1. As a script it takes the nodes as JSON, and obeys its input."""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager
from types import SimpleNamespace

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this makes Ray use 127.0.0.1 on Linux too, and not look for its address by a route to 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_AUTH_MODE": "token",
}


@contextmanager
def cluster(project, *nodes):
    """Each node is Ray's arguments for it, and `env`. The first is the head, which the project's pytest joins."""
    project.env |= ENVIRONMENT | {"RAY_AUTH_TOKEN": secrets.token_hex()}
    with tempfile.TemporaryDirectory(prefix="ray") as folder:  # a short path, for its sockets
        project.env["RAY_TMPDIR"] = folder
        pipe = subprocess.PIPE
        command = [sys.executable, __file__, json.dumps(nodes)]
        with subprocess.Popen(
            command, cwd=folder, env=project.env, stdin=pipe, stdout=pipe, text=True, process_group=0
        ) as process:

            def answer():
                return next(line for line in process.stdout if line.startswith("> "))[2:].strip()

            def kill(number):
                print(number, file=process.stdin, flush=True)
                answer()

            try:
                yield SimpleNamespace(address=answer(), kill=kill)
            finally:
                process.communicate()


def main():
    os.environ.update(ENVIRONMENT)
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # With the dashboard and usage statistics both off, Ray's API server still asks the clouds' metadata services.
    assert callable(Node.start_api_server)
    Node.start_api_server = lambda *_, **__: None
    ray, nodes = Cluster(), []
    try:
        for arguments in json.loads(sys.argv[1]):
            os.environ.update(arguments.pop("env", {}))
            local = {"node_ip_address": "127.0.0.1", "include_dashboard": False, "include_log_monitor": False}
            nodes.append(ray.add_node(**local, no_monitor=True, **arguments))
        print(f"> {ray.address}", flush=True)
        for line in sys.stdin:
            ray.remove_node(nodes[int(line)], allow_graceful=False)
            print("> killed", flush=True)
    except Exception:
        traceback.print_exc()
    finally:
        for node in reversed(nodes):
            node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
        if os.getpgrp() == os.getpid():  # a killed node's agents would linger for a minute
            os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
