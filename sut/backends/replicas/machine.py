"""What a machine has for replicas: its cores and cards, and the NUMA node of each."""

from __future__ import annotations

import os
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

from sut.system import host


@dataclass(frozen=True)
class Accelerator:
    plural: str
    variable: str  # the environment variable that limits which cards a process sees
    resource: str  # Ray's name for it
    query: str  # prints a line per card: its number, any other name that `variable` takes, its PCI address


ACCELERATORS = {
    "cuda": Accelerator(
        "GPUs",
        "CUDA_VISIBLE_DEVICES",
        "GPU",
        "nvidia-smi --query-gpu=index,uuid,pci.bus_id --format=csv,noheader",
    ),
    "hpu": Accelerator(
        "Gaudi cards", "HABANA_VISIBLE_MODULES", "HPU", "hl-smi -Q module_id,bus_id -f csv,noheader"
    ),
}


@dataclass(frozen=True)
class Machine:
    name: str
    boot: str  # the kernel's boot id, which is the same for two cluster nodes on one machine
    numa: dict[int, list[tuple[int, ...]]]  # each NUMA node's usable cores, as their logical CPUs
    quota: float  # the cores' worth of time that its container allows
    memory: int
    cards: dict[str, int | None]  # each one's NUMA node, where known
    hardware: dict[str, object]
    versions: dict[str, str]

    @classmethod
    def survey(cls, accelerator: Accelerator | None, root: Path = host.ROOT) -> Machine:
        return cls(
            name=socket.gethostname(),
            boot=host.read(root / "proc/sys/kernel/random/boot_id"),
            numa=host.numa_nodes(root),
            quota=host.cpu_quota(root),
            memory=host.available_memory(root),
            cards=_cards(accelerator, root) if accelerator else {},
            hardware=host.describe(),
            versions=host.versions(),
        )


def _cards(accelerator: Accelerator, root: Path) -> dict[str, int | None]:
    try:
        listing = subprocess.check_output(accelerator.query.split(), text=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        listing = ""
    cards = [line.replace(",", " ").split() for line in listing.splitlines()]
    cards = [card for card in cards if len(card) > 1 and card[0].isdigit()]
    nodes = {name: _numa_node(address, root) for *names, address in cards for name in names}
    visible = os.environ.get(accelerator.variable)
    names = (
        sorted((card[0] for card in cards), key=int) if visible is None else visible.replace(",", " ").split()
    )
    return {name: nodes.get(name) for name in names if not name.startswith("-")}  # -1 hides every card


def _numa_node(address: str, root: Path) -> int | None:
    # nvidia-smi writes the domain with eight digits, and the kernel with four.
    node = host.read(root / "sys/bus/pci/devices" / address.lower()[-12:] / "numa_node").strip()
    return int(node) if node.isdigit() else None
