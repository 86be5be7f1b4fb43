"""Where replicas run: on this machine, or on the nodes of a Ray cluster."""

from __future__ import annotations

import importlib
import importlib.util
import logging
import os
import socket
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from qsl import InputError
from sut.backends.replicas.node_agent import NodeAgent
from sut.backends.replicas.placement import ResourceRequest, apportion
from sut.model_files import first_line

CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Node:
    name: str
    replicas: int
    call: Callable[..., futures.Future[Any]]  # calls a method of its NodeAgent, given by name


class LocalCluster:
    """This machine alone, without Ray. Starting Ray probes cloud metadata addresses, whatever we set."""

    address = "127.0.0.1"

    def __init__(self, resources: ResourceRequest) -> None:
        self._agent, self._threads = NodeAgent(), futures.ThreadPoolExecutor(2)
        self.nodes = [Node(socket.gethostname(), resources.replicas, self._call)]

    def _call(self, method: str, *arguments: object) -> futures.Future[Any]:
        return self._threads.submit(getattr(self._agent, method), *arguments)

    def leave(self) -> None:
        self._threads.shutdown()


def check_cluster(address: str) -> None:
    """Refuses a wrong address at once. Ray itself would go on trying it for minutes."""
    name, _, port = address.rpartition(":")
    if address != "auto" and ("/" in name or not name or not port.isdecimal() or int(port) >= 2**16):
        raise InputError(
            f"--ray-address must be auto or the HOST:PORT that `ray start --head` printed, not {address!r}."
        )
    if not importlib.util.find_spec("ray"):
        raise InputError("--ray-address needs Ray: pip install 'llm-sut[ray]'.")
    try:
        if address != "auto":
            socket.create_connection((name.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise InputError(f"No Ray cluster answers at {address}: {error}.") from error


class RayCluster:
    """Ray reserves each node's cores and cards, and runs a NodeAgent there while the driver lives."""

    def __init__(self, resources: ResourceRequest, address: str) -> None:
        self._ray = ray = _join(address)
        self.address: str = ray.util.get_node_ip_address()
        resource = resources.accelerator.resource if resources.accelerator else "CPU"
        alive = [node for node in ray.nodes() if node["Alive"]]
        alive.sort(key=lambda node: (node["NodeManagerAddress"], node["NodeID"]))
        amounts = [int(node["Resources"].get(resource, 0)) for node in alive]
        rooms = [amount // (resources.cards or 1) for amount in amounts]
        if resources.accelerator and sum(rooms) < resources.replicas:
            raise resources.shortage("the cluster's nodes can give them", sum(rooms) * resources.cards)
        if not any(rooms):
            raise InputError(f"No node of the Ray cluster at {address} offers a CPU.")
        counts = iter(apportion(resources.replicas, [room for room in rooms if room]))
        self.nodes = []
        for node, room in zip(alive, rooms, strict=True):
            if count := room and next(counts):
                # Replicas without cards are pinned over all of a node's cores.
                cpus = node["Resources"].get("CPU", 0) * (count / room if resources.accelerator else 1)
                self.nodes.append(
                    self._start_agent(node, count, int(cpus), resource, count * resources.cards)
                )

    def _start_agent(self, node: dict[str, Any], replicas: int, cpus: int, resource: str, cards: int) -> Node:
        strategies = importlib.import_module("ray.util.scheduling_strategies")
        agent = self._ray.remote(
            num_cpus=cpus,
            num_gpus=cards if resource == "GPU" else 0,
            resources={resource: cards} if cards and resource != "GPU" else {},
            scheduling_strategy=strategies.NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
            max_concurrency=2,  # one thread is always waiting in first_death
        )(NodeAgent).remote()
        name = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
        return Node(name, replicas, partial(_call_actor, agent))

    def leave(self) -> None:
        self._ray.shutdown()


def _call_actor(actor: Any, method: str, *arguments: object) -> futures.Future[Any]:
    return getattr(actor, method).remote(*arguments).future()


def _join(address: str) -> Any:
    check_cluster(address)
    # By default Ray finds our address by aiming a socket at a public DNS server. This setting makes it use
    # the address that this machine's node has in the cluster. Despite its name, it works on Linux too.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    ray, folder = importlib.import_module("ray"), Path.cwd()
    # Ray puts the working folder first on its actors' import path. In a results tree, a folder named
    # `accuracy` would then hide our package of that name. So join from the folder that holds our packages.
    os.chdir(Path(__file__).parents[3])
    try:
        ray.init(address, logging_level=logging.WARNING)
    except Exception as error:
        raise InputError(
            f"Cannot join the Ray cluster at {address}: {first_line(error).rstrip('.')}. Run this on one of "
            "its nodes, with its versions of Ray and Python."
        ) from error
    finally:
        os.chdir(folder)
    return ray
