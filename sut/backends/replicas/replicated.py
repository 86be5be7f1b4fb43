"""The SUT that the harness sees in place of the replicas."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from qsl import InputError
from sut.backends.base import SUT, Setup
from sut.backends.loaded_code import LoadedCode
from sut.backends.occupancy import KnowsOccupancy, Occupancy
from sut.backends.relay import RequestFailed, Tokens
from sut.backends.replicas.affinity import Affinity
from sut.backends.replicas.fleet import LOOK_SECONDS, Fleet
from sut.backends.replicas.handle import ReplicaHandle
from sut.backends.replicas.messages import Ask, Closed, Loaded
from sut.backends.replicas.placement import ResourceRequest, ranges
from sut.backends.replicas.router import Router
from sut.engine.speculative.acceptance import acceptance_facts
from sut.progress import Watcher
from sut.records.declarations import DESCRIBE_ERROR
from sut.request import DECODINGS, Inbox
from sut.system.messages import Notice, ProgressUpdate


class ReplicatedSUT(SUT, KnowsOccupancy):
    decodings: tuple[str, ...] = DECODINGS  # the SUT class in each replica refuses those that it lacks

    def __init__(
        self, setup: Setup, device: str, resources: ResourceRequest, waiting: Callable[[], int]
    ) -> None:
        """`waiting` counts the requests in the inbox that `serve` is given."""
        super().__init__(setup)
        self._device, self._resources, self._waiting = device, resources, waiting
        self._notices: set[Notice] = set()

    def load(self) -> None:
        watcher = self.setup.watcher
        self._fleet = fleet = Fleet(self._resources, self.setup.options.ray_address, watcher)
        self._replicas = fleet.replicas
        fleet.start()
        stages: dict[ReplicaHandle, ProgressUpdate] = {}
        shown = None
        while slowest := next((replica for replica in self._replicas if not replica.loaded), None):
            stage = stages.get(slowest, ProgressUpdate("Loading" if slowest.connection else "Starting"))
            if shown != (slowest, stage):
                shown = slowest, stage
                watcher.progress(f"{slowest.placement}: {stage.name}", stage.done, stage.total)
            for replica in fleet.arrivals():
                replica.send(self._setup_of(replica))
            for replica, message in fleet.messages():
                if isinstance(message, ProgressUpdate):
                    stages[replica] = message
                self._note(replica, message)
        fleet.stop_listening()
        self._agree()

    def _setup_of(self, replica: ReplicaHandle) -> Setup:
        options = replace(self.setup.options, device=self._device, threads=replica.placement.threads)
        out = self.setup.out and self.setup.out / f"replica-{replica.placement.number}"
        return replace(self.setup, options=options, watcher=Watcher(), out=out)

    def _note(self, replica: ReplicaHandle, message: object) -> None:
        if isinstance(message, Loaded):
            replica.loaded = message
        elif isinstance(message, Closed):
            replica.closed = message
        elif isinstance(message, Occupancy):
            replica.occupancy = message
        elif isinstance(message, Notice) and message not in self._notices:
            self._notices.add(message)
            message.tell(self.setup.watcher)

    def _agree(self) -> None:
        """Refuses replicas that differ in engine or precision, since a result names only one of each."""
        loaded = [(replica.placement, replica.loaded) for replica in self._replicas if replica.loaded]
        self.engine, self.dtype, self.sorts_by_length, self.decodings, _ = loaded[0][1]
        for placement, (engine, dtype, *_) in loaded:
            if (engine, dtype) != (self.engine, self.dtype):
                raise InputError(
                    f"{placement} runs {engine} in {dtype}, and replica 0 {self.engine} in {self.dtype}. "
                    "Set --engine and --dtype to what all of them can run."
                )

    def serve(self, inbox: Inbox) -> None:
        options = self.setup.options
        affinity = Affinity() if options.prefix_cache else None
        router = Router(self._replicas, inbox, self._waiting, options.scenario == "Offline", affinity)
        for replica in self._replicas:
            replica.heard_at = time.monotonic()
        threading.Thread(target=router.notify, name="notify", daemon=True).start()
        next_watch = 0.0
        while not all(replica.closed for replica in self._replicas):
            for replica, message in self._fleet.messages():
                if isinstance(message, Tokens):
                    router.record(replica, message)
                elif isinstance(message, Ask):
                    router.grant(replica, message)
                elif isinstance(message, RequestFailed):
                    router.fail(replica, message)
                elif isinstance(message, ProgressUpdate):  # while it closes, as when writing a trace
                    self.setup.watcher.progress(message.name, message.done, message.total)
                else:
                    self._note(replica, message)
            if (now := time.monotonic()) > next_watch:
                next_watch = now + LOOK_SECONDS
                self._watch(now)
                router.pass_on_cancels()
                inbox.alive()  # `_watch` finds a silent replica and names it, which the supervisor cannot

    def _watch(self, now: float) -> None:
        """Fails the run if a replica with work is silent. The supervisor sees only the sum of all tokens."""
        timeout = self.setup.options.timeout
        for replica in self._replicas:
            if not (replica.open or replica.notified):
                replica.heard_at = now
            elif now - replica.heard_at > timeout:
                raise replica.failure("hung", f"it was silent for {timeout:g} s (--timeout).")

    def occupancy(self) -> Occupancy:
        each = [replica.occupancy or Occupancy(len(replica.open)) for replica in self._replicas]
        shares = [share for _, share in each if share is not None]
        return Occupancy(sum(running for running, _ in each), sum(shares) / len(shares) if shares else None)

    def peak_memory(self) -> int:
        return sum(replica.closed.peak_memory for replica in self._replicas if replica.closed)

    def loaded_code(self) -> list[LoadedCode]:
        return [state.code for _, state in self._states()]

    def _states(self) -> list[tuple[ReplicaHandle, Closed]]:
        """The last that each replica has said of itself."""
        states = ((each, each.closed or (each.loaded and each.loaded.state)) for each in self._replicas)
        return [(replica, state) for replica, state in states if state]

    def describe(self) -> dict[str, Any]:
        """Replica 0's facts are at the top level, like a single SUT's, where the submission rules look."""
        closed = self._states()
        facts, end = closed[0][1].facts, max(replica.finished_at for replica in self._replicas)
        if (counted := "acceptance_histogram") in facts:
            facts = facts | acceptance_facts(own.get(counted, {}) for _, (own, _, _) in closed)
        replicas = [
            {
                "node": replica.placement.node,
                "cpus": ranges(replica.placement.cpus),
                "cards": replica.placement.cards,
                "samples": replica.given,
                "output_tokens": replica.tokens,
                "finished_early_s": round(end - replica.finished_at, 3),
                "peak_memory_bytes": peak,
                "backend": {key: value for key, value in own.items() if facts.get(key) != value},
            }
            for replica, (own, peak, _) in closed
        ]
        nodes = [{"host": machine.name} | machine.hardware for machine in self._fleet.machines]
        unknown = next((own for _, (own, _, _) in closed if DESCRIBE_ERROR in own), {})
        reuse = {"kv_reuse": True} if any(own.get("kv_reuse") for _, (own, _, _) in closed) else {}
        return facts | unknown | reuse | {"replicas": replicas, "nodes": nodes}

    def close(self) -> None:
        self._fleet.stop()
