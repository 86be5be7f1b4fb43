"""Which replica gets which cards, cores and memory."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from qsl import InputError
from sut.backends.base import SUT
from sut.backends.replicas.machine import ACCELERATORS, Accelerator, Machine
from sut.options import RunOptions
from sut.progress import Watcher
from sut.system import host

Item = TypeVar("Item")
Core = tuple[int, ...]
LEAST_MEMORY = 2**26  # about what a replica's process takes before it has a model


@dataclass(frozen=True)
class ResourceRequest:
    """What the flags ask for."""

    replicas: int
    accelerator: Accelerator | None = None
    cards: int = 0  # for each replica
    threads: int | None = None

    @classmethod
    def of(cls, options: RunOptions, device: str, sut_class: type[SUT]) -> ResourceRequest | None:
        """None for a run without replicas."""
        if not options.replicas:
            if options.ray_address:
                raise InputError("--ray-address spreads replicas over a cluster. Add --replicas.")
            return None
        if device == "endpoint":
            raise InputError("--replicas starts no servers. Start several, and repeat --endpoint.")
        if options.device.lower().startswith("cuda:"):
            raise InputError(
                f"--device {options.device} is one GPU. With --replicas, give --device cuda and choose the "
                "GPUs with CUDA_VISIBLE_DEVICES."
            )
        accelerator = ACCELERATORS.get(sut_class.accelerator or device)
        cards = (options.tensor_parallel or 1) if accelerator else 0
        if options.ray_address and not options.replica_count:
            raise InputError(
                "--replicas auto counts on this machine alone. With --ray-address, give a number."
            )
        replicas = options.replica_count or usual_replicas(Machine.survey(accelerator), cards)
        return cls(replicas, accelerator, cards, options.threads)

    def shortage(self, place: str, cards: int) -> InputError:
        assert self.accelerator
        each = f" of {self.cards} cards each" if self.cards > 1 else ""
        return InputError(
            f"--replicas {self.replicas}{each} needs {self.replicas * self.cards} {self.accelerator.plural}, "
            f"and {place} {cards}."
        )


@dataclass(frozen=True)
class ReplicaPlacement:
    """Where one replica runs, and with what."""

    number: int
    node: int  # a position in the cluster's list of nodes
    host: str
    cpus: list[int]  # empty where the system cannot pin
    threads: int
    cards: list[str]
    environment: dict[str, str]

    def __str__(self) -> str:
        cards = f", card{'s' * (len(self.cards) > 1)} {','.join(self.cards)}" if self.cards else ""
        cpus = f", CPU{'s' * (len(self.cpus) > 1)} {ranges(self.cpus)}" if self.cpus else ""
        return f"Replica {self.number} ({self.host}{cards}{cpus})"


def usual_replicas(machine: Machine, cards: int) -> int:
    """As many as can have so many cards each, or else one for each NUMA node that can be kept busy."""
    return max(1, len(machine.cards) // cards if cards else int(min(len(machine.numa), machine.quota)))


def ranges(numbers: Sequence[int]) -> str:
    """As taskset writes them: 0-3,8."""
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda at: at[1] - at[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def apportion(count: int, sizes: Sequence[float]) -> list[int]:
    """Divides `count` in proportion to the sizes. Each gets one, the largest first, before any gets two."""
    counts = [0] * len(sizes)
    for _ in range(count):
        counts[min(range(len(sizes)), key=lambda at: (counts[at] / sizes[at], -sizes[at]))] += 1
    return counts


def _split(items: Sequence[Item], parts: int) -> list[Sequence[Item]]:
    """Consecutive slices of nearly equal length. With fewer items than parts, some parts share an item."""
    edges = [part * len(items) // parts for part in range(parts + 1)]
    return [items[start : max(end, start + 1)] for start, end in itertools.pairwise(edges)]


def _share_cores(numa: dict[int, list[Core]], card_nodes: list[int | None]) -> list[Sequence[Core]]:
    """Cores for each replica, given the NUMA node of its card where that is known.

    A replica gets either a part of one NUMA node, or several whole ones.
    """
    if not all(card_node in numa for card_node in card_nodes):
        if len(card_nodes) < len(numa) or not numa:
            groups = _split(list(numa.values()), len(card_nodes))
            return [[core for cores in group for core in cores] for group in groups]
        counts = apportion(len(card_nodes), [len(cores) for cores in numa.values()])
        card_nodes = [node for node, count in zip(numa, counts, strict=True) for _ in range(count)]
    shares = {
        node: _split(cores, card_nodes.count(node)) for node, cores in numa.items() if node in card_nodes
    }
    return [shares[card_node].pop(0) for card_node in card_nodes if card_node is not None]


def place_replicas(
    resources: ResourceRequest, nodes: Sequence[tuple[Machine, int]], watcher: Watcher
) -> list[ReplicaPlacement]:
    """`nodes` has each node's machine and its count of replicas."""
    # Nodes on one machine, such as containers, share its cores and memory.
    # For each machine, this lists the node and the cards of every replica on it.
    sharing: dict[tuple[str, str], list[tuple[int, list[str]]]] = {}
    for node, (machine, count) in enumerate(nodes):
        if count * resources.cards > len(machine.cards):
            assert resources.accelerator
            source = f"{resources.accelerator.variable} or else {resources.accelerator.query.split()[0]}"
            raise resources.shortage(f"on {machine.name}, {source} shows", len(machine.cards))
        free = iter(machine.cards)
        places = [(node, list(itertools.islice(free, resources.cards))) for _ in range(count)]
        sharing.setdefault((machine.boot or machine.name, repr(machine.numa)), []).extend(places)

    placements: list[ReplicaPlacement] = []
    for places in sharing.values():
        machine, first = nodes[places[0][0]][0], len(placements)
        if len(places) * LEAST_MEMORY > machine.memory:
            raise InputError(
                f"{len(places)} replicas cannot fit the {machine.memory / 2**30:.1f} GiB that are free on "
                f"{machine.name}. Lower --replicas."
            )
        card_nodes = [nodes[node][0].cards[cards[0]] if cards else None for node, cards in places]
        for (node, cards), cores in zip(places, _share_cores(machine.numa, card_nodes), strict=True):
            usable = len(cores) or host.default_threads() // len(places)
            threads = resources.threads or max(1, int(min(usable, machine.quota / len(places))))
            environment = {
                "SUT_REPLICA": str(len(placements)),
                "SUT_LOCAL_REPLICA": str(len(placements) - first),
                "OMP_NUM_THREADS": str(threads),
            }
            if resources.accelerator:
                environment[resources.accelerator.variable] = ",".join(cards)
            else:
                environment[host.MEMORY_SHARE] = str(machine.memory // len(places))
            cpus = sorted(cpu for core in cores for cpu in core)
            placements.append(
                ReplicaPlacement(
                    len(placements), node, nodes[node][0].name, cpus, threads, cards, environment
                )
            )
        threads = sum(placement.threads for placement in placements[first:])
        available = len({cpu for placement in placements[first:] for cpu in placement.cpus})
        if 0 < available < threads:
            watcher.notice(f"On {machine.name}, the replicas' {threads} threads share {available} CPUs.")
    return placements
