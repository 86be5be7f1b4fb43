"""The SUT that the harness sees in place of the replicas."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from qsl import InputError
from sut.hardware.base import SUT, Setup
from sut.hardware.replicas.fleet import LOOK_SECONDS, Fleet
from sut.hardware.replicas.layout import Demand, ranges
from sut.hardware.replicas.link import Link
from sut.hardware.replicas.messages import Ask, Closed, Loaded, Tokens
from sut.hardware.replicas.router import Router
from sut.processes.messages import Notice, ProgressUpdate
from sut.progress import Watcher
from sut.request import DECODINGS, Inbox


class ReplicatedSUT(SUT):
    decodings = DECODINGS  # each replica's own class refuses those that it lacks

    def __init__(self, setup: Setup, device: str, demand: Demand, waiting: Callable[[], int]) -> None:
        """`waiting` counts the requests in the inbox that `serve` is given."""
        super().__init__(setup)
        self._device, self._demand, self._waiting = device, demand, waiting
        self._notices: set[Notice] = set()

    def load(self) -> None:
        watcher = self.setup.watcher
        self._fleet = fleet = Fleet(self._demand, self.setup.options.ray_address, watcher)
        self._links = fleet.links
        fleet.start()
        stages: dict[Link, ProgressUpdate] = {}
        shown = None
        while slowest := next((link for link in self._links if not link.loaded), None):
            stage = stages.get(slowest, ProgressUpdate("Loading" if slowest.connection else "Starting"))
            if shown != (slowest, stage):
                shown = slowest, stage
                watcher.progress(f"{slowest.seat}: {stage.name}", stage.done, stage.total)
            for link in fleet.arrivals():
                link.send(self._setup_of(link))
            for link, message in fleet.messages():
                if isinstance(message, ProgressUpdate):
                    stages[link] = message
                self._note(link, message)
        fleet.stop_listening()
        self._agree()

    def _setup_of(self, link: Link) -> Setup:
        options = replace(self.setup.options, device=self._device, threads=link.seat.threads)
        out = self.setup.out and self.setup.out / f"replica-{link.seat.number}"
        return replace(self.setup, options=options, watcher=Watcher(), out=out)

    def _note(self, link: Link, message: object) -> None:
        if isinstance(message, Loaded):
            link.loaded = message
        elif isinstance(message, Closed):
            link.closed = message
        elif isinstance(message, Notice) and message not in self._notices:
            self._notices.add(message)
            message.tell(self.setup.watcher)

    def _agree(self) -> None:
        """A result names one engine and one precision."""
        loaded = [(link.seat, link.loaded) for link in self._links if link.loaded]
        self.engine, self.dtype, self.sorts_by_length = loaded[0][1]
        for seat, (engine, dtype, _) in loaded:
            if (engine, dtype) != (self.engine, self.dtype):
                raise InputError(
                    f"{seat} runs {engine} in {dtype}, and replica 0 {self.engine} in {self.dtype}. "
                    "Set --engine and --dtype to what all of them can run."
                )

    def serve(self, inbox: Inbox) -> None:
        router = Router(self._links, inbox, self._waiting, self.setup.options.scenario == "Offline")
        for link in self._links:
            link.heard_at = time.monotonic()
        threading.Thread(target=router.knock, name="knock", daemon=True).start()
        next_watch = 0.0
        while not all(link.closed for link in self._links):
            for link, message in self._fleet.messages():
                if isinstance(message, Tokens):
                    router.record(link, message)
                elif isinstance(message, Ask):
                    router.grant(link, message)
                elif isinstance(message, ProgressUpdate):  # of its closing, such as a trace
                    self.setup.watcher.progress(message.name, message.done, message.total)
                else:
                    self._note(link, message)
            if (now := time.monotonic()) > next_watch:
                next_watch = now + LOOK_SECONDS
                self._watch(now)
                inbox.alive()  # silence is judged here, where it has a name

    def _watch(self, now: float) -> None:
        """The other replicas' tokens would hide a silent one from the supervisor."""
        timeout = self.setup.options.timeout
        for link in self._links:
            if not (link.open or link.knocked):
                link.heard_at = now
            elif now - link.heard_at > timeout:
                raise link.failure("hung", f"it was silent for {timeout:g} s (--timeout).")

    def peak_memory(self) -> int:
        return sum(link.closed.peak_memory for link in self._links if link.closed)

    def describe(self) -> dict[str, Any]:
        """Replica 0's facts stand where a single SUT's would, since the submission rules read them there."""
        closed = [(link, link.closed) for link in self._links if link.closed]
        facts, end = closed[0][1].facts, max(link.finished_at for link in self._links)
        replicas = [
            {
                "node": link.seat.node,
                "cpus": ranges(link.seat.cpus),
                "cards": link.seat.cards,
                "samples": link.given,
                "output_tokens": link.tokens,
                "finished_early_s": round(end - link.finished_at, 3),
                "peak_memory_bytes": peak,
                "backend": {key: value for key, value in own.items() if facts.get(key) != value},
            }
            for link, (own, peak) in closed
        ]
        nodes = [{"host": machine.name} | machine.hardware for machine in self._fleet.machines]
        return facts | {"replicas": replicas, "nodes": nodes}

    def close(self) -> None:
        self._fleet.stop()
