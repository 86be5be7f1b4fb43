"""Starts, watches and ends the replicas of one machine. On a cluster it is a Ray actor."""

from __future__ import annotations

import socket
import time
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path

from sut.backends.replicas.machine import Accelerator, Machine
from sut.backends.replicas.placement import ReplicaPlacement
from sut.system.parent import Child

POLL_SECONDS = 0.05
CONNECT_SECONDS = 60


@dataclass(frozen=True)
class DriverAddress:
    """How to reach the driver, which is the process where LoadGen runs."""

    host: str
    port: int
    key: bytes

    def connect(self, replica: int) -> Connection:
        """Runs in the replica's process. Each end proves that it has the key before anything is unpickled."""
        peer = socket.create_connection((self.host, self.port), CONNECT_SECONDS)
        peer.settimeout(None)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection = Connection(peer.detach())
        answer_challenge(connection, self.key)
        deliver_challenge(connection, self.key)
        connection.send(replica)
        return connection


class NodeAgent:
    def __init__(self) -> None:
        self._replicas: dict[int, Child] = {}

    def survey(self, accelerator: Accelerator | None) -> Machine:
        return Machine.survey(accelerator)

    def start(
        self, placements: list[ReplicaPlacement], driver: DriverAddress, import_path: list[str], folder: str
    ) -> None:
        """The import path and the working folder are the driver's, so that replicas find the same files."""
        for placement in placements:
            self._replicas[placement.number] = Child(
                partial(driver.connect, placement.number),
                environment=placement.environment,
                cpus=placement.cpus,
                import_path=import_path,
                folder=folder if Path(folder).is_dir() else None,
            )

    def first_death(self) -> tuple[int, int]:
        """Waits until a replica exits, and gives its number and exit code. A healthy one never exits."""
        while True:
            for number, replica in self._replicas.items():
                if (code := replica.exit_code()) is not None:
                    return number, code
            time.sleep(POLL_SECONDS)

    def stop(self) -> None:
        for replica in self._replicas.values():
            replica.kill()
        for replica in self._replicas.values():
            replica.exit_code(wait_seconds=None)
