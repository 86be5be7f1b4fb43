"""A run's replicas as processes: placing them, starting them, reading their messages and ending them."""

from __future__ import annotations

import contextlib
import queue
import secrets
import selectors
import socket
import sys
import threading
import time
from collections.abc import Iterator
from concurrent import futures
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import Any

from qsl import InputError
from sut.backends.replicas.clusters import LocalCluster, Node, RayCluster
from sut.backends.replicas.handle import ReplicaHandle
from sut.backends.replicas.machine import Machine
from sut.backends.replicas.node_agent import DriverAddress
from sut.backends.replicas.placement import ResourceRequest, place_replicas
from sut.backends.replicas.replica import run_replica
from sut.model_files import first_line
from sut.progress import Watcher
from sut.system import host
from sut.system.parent import send_job

LOOK_SECONDS = 0.05
VERDICT_SECONDS = 10  # for a node agent to say why a connection closed


class Fleet:
    def __init__(self, resources: ResourceRequest, ray_address: str | None, watcher: Watcher) -> None:
        if ray_address:
            watcher.progress("Joining the Ray cluster")
        self._cluster = RayCluster(resources, ray_address) if ray_address else LocalCluster(resources)
        self._nodes = self._cluster.nodes
        self.machines = [self._survey(node, resources, watcher) for node in self._nodes]
        counts = [node.replicas for node in self._nodes]
        self.placements = place_replicas(resources, list(zip(self.machines, counts, strict=True)), watcher)
        self.replicas = [ReplicaHandle(placement) for placement in self.placements]
        self._arrivals: queue.SimpleQueue[ReplicaHandle] = queue.SimpleQueue()
        self._selector = selectors.DefaultSelector()
        self._next_look = 0.0

    @staticmethod
    def _survey(node: Node, resources: ResourceRequest, watcher: Watcher) -> Machine:
        watcher.progress(f"Waiting for the cores and cards of {node.name}")
        try:
            machine: Machine = node.call("survey", resources.accelerator).result()
        except Exception as error:
            cause = str(error).strip().rpartition("\n")[2]  # Ray's message ends with the actor's traceback
            raise InputError(
                f"The node {node.name} cannot run replicas. Is llm-sut installed in its Python? {cause}"
            ) from error
        for library, version in host.versions().items():
            if (theirs := machine.versions.get(library, "none")) != version:
                difference = f"The node {node.name} has {library} {theirs}, and this machine {version}."
                if library == "llm-sut":
                    raise InputError(f"{difference} Install the same on every node.")
                watcher.notice(difference)
        return machine

    def start(self) -> None:
        family = socket.AF_INET6 if ":" in self._cluster.address else socket.AF_INET
        server = socket.create_server((self._cluster.address, 0), family=family, backlog=socket.SOMAXCONN)
        driver = DriverAddress(self._cluster.address, server.getsockname()[1], secrets.token_bytes(32))
        self._server = server
        threading.Thread(target=self._accept, args=[driver.key], daemon=True).start()
        starts = []
        for number, node in enumerate(self._nodes):
            own = [placement for placement in self.placements if placement.node == number]
            starts.append(node.call("start", own, driver, sys.path, str(Path.cwd())))
        for start in starts:
            start.result()
        self._deaths = [node.call("first_death") for node in self._nodes]

    def _accept(self, key: bytes) -> None:
        with contextlib.suppress(OSError), self._server:  # until stop_listening
            while True:
                peer, _ = self._server.accept()
                # A thread each, so that a silent peer, such as a port scanner, holds up no replica.
                threading.Thread(target=self._greet, args=[peer, key], daemon=True).start()

    def _greet(self, peer: socket.socket, key: bytes) -> None:
        with contextlib.suppress(AuthenticationError, AssertionError, EOFError, OSError):
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection = Connection(peer.detach())
            deliver_challenge(connection, key)
            answer_challenge(connection, key)
            replica = self.replicas[connection.recv()]
            replica.connection = connection
            self._arrivals.put(replica)

    def arrivals(self) -> Iterator[ReplicaHandle]:
        """The replicas that have connected since the last call. Each now waits for its Setup."""
        while not self._arrivals.empty():
            replica = self._arrivals.get()
            assert replica.connection
            send_job(replica.connection, run_replica)
            self._selector.register(replica.connection, selectors.EVENT_READ, replica)
            yield replica

    def stop_listening(self) -> None:
        with contextlib.suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)

    def messages(self) -> Iterator[tuple[ReplicaHandle, Any]]:
        """Waits briefly, and gives at most one message from each replica. Raises if any has died."""
        for key, _ in self._selector.select(LOOK_SECONDS):
            if (message := key.data.receive()) is None:
                self._look_for_deaths(VERDICT_SECONDS, key.data)
                raise key.data.failure("was lost", "its connection closed.")
            yield key.data, message
        if time.monotonic() > self._next_look:
            self._look_for_deaths()
            self._next_look = time.monotonic() + LOOK_SECONDS

    def _look_for_deaths(self, seconds: float = 0, suspect: ReplicaHandle | None = None) -> None:
        watches = [self._deaths[suspect.placement.node]] if suspect else self._deaths
        for watch in futures.wait(watches, seconds).done:
            if error := watch.exception():
                node = self._deaths.index(watch)
                replica = suspect or next(each for each in self.replicas if each.placement.node == node)
                event = f"was lost with the Ray node {self._nodes[node].name}"
                raise replica.failure(event, first_line(error))
            number, code = watch.result()
            raise self.replicas[number].failure("died", f"{host.cause_of_death(code)}.")

    def stop(self) -> None:
        for stop in [node.call("stop") for node in self._nodes]:
            stop.result()
        futures.wait(self._deaths)
        self._cluster.leave()
