"""The fields of the system description that the machine can tell."""

from __future__ import annotations

import platform
import re
from collections.abc import Sequence
from pathlib import Path

import psutil

from sut.options.launch import SERVER_ENGINES
from sut.submission.definition import Hardware
from sut.system import host


def _gigabytes(size: int) -> str:
    return f"{size / 2**30:,.0f} GB"


def _processors(root: Path) -> dict[str, str]:
    cpus = root / "sys/devices/system/cpu"
    sockets = len({host.read(path) for path in cpus.glob("cpu*/topology/physical_package_id")})
    cores = (psutil.cpu_count(logical=False) or 0) // sockets if sockets else 0
    caches = [
        f"L{host.read(cache / 'level')} {host.read(cache / 'type')}: {host.read(cache / 'size')}"
        for cache in sorted(cpus.glob("cpu0/cache/index*"))
    ]
    frequency = host.read(cpus / "cpu0/cpufreq/cpuinfo_max_freq").strip()
    return {
        "host_processor_model_name": str(host.describe()["processor"]),
        "host_processors_per_node": str(sockets or ""),
        "host_processor_core_count": str(cores or ""),
        "host_processor_caches": ", ".join(caches).replace("\n", ""),
        "host_processor_frequency": frequency and f"up to {int(frequency) // 1000} MHz",
    }


def _disks_and_cards(root: Path) -> dict[str, str]:
    disks = [path.parent for path in root.glob("sys/block/*/device")]
    cards = [path.parent for path in root.glob("sys/class/net/*/device")]
    kinds = {_disk_kind(disk) for disk in disks} - {""}
    links = {_link_kind(card) for card in cards}
    sectors = sum(int(host.read(disk / "size") or 0) for disk in disks)
    return {
        "host_storage_capacity": _gigabytes(512 * sectors) if sectors else "",
        "host_storage_type": ", ".join(sorted(kinds)),
        "host_networking": ", ".join(sorted(links)),
        "host_network_card_count": str(len(cards) or ""),
    }


def _disk_kind(disk: Path) -> str:
    if disk.name.startswith(("vd", "xvd")):
        return "virtual disk"
    spins = host.read(disk / "queue/rotational").strip()
    return "NVMe SSD" if disk.name.startswith("nvme") else {"1": "hard disk", "0": "SSD"}.get(spins, "")


def _link_kind(card: Path) -> str:
    if (card / "wireless").exists():
        return "Wi-Fi"
    kind = "InfiniBand" if host.read(card / "type").strip() == "32" else "Ethernet"
    megabits = host.read(card / "speed").strip()
    return f"{int(megabits) / 1000:g} Gb {kind}" if megabits.isdigit() else kind


def _accelerators(device: str, count: int) -> dict[str, str]:
    if device == "cpu":
        return {"accelerators_per_node": "0"}
    if device == "hpu":
        return {"accelerators_per_node": str(count)}
    if not re.fullmatch(r"cuda(:\d+)?", device):
        return {}
    import torch

    card = torch.cuda.get_device_properties(device)
    return {
        "accelerators_per_node": str(count),
        "accelerator_model_name": card.name,
        "accelerator_memory_capacity": _gigabytes(card.total_memory),
        "accelerator_interconnect": "N/A" if count == 1 else "",
    }


def _operating_system() -> str:
    try:
        return f"{platform.freedesktop_os_release()['PRETTY_NAME']}, {platform.release()}"
    except OSError:  # macOS has no os-release
        return platform.platform()


def _host(root: Path) -> dict[str, str]:
    return {
        **_processors(root),
        **_disks_and_cards(root),
        "host_memory_capacity": _gigabytes(psutil.virtual_memory().total),
        "operating_system": _operating_system(),
    }


def detect(device: str, hardware: Hardware, root: Path = host.ROOT) -> dict[str, str]:
    if hardware.chosen_engine in SERVER_ENGINES and not hardware.launch:
        return _host(root)  # its cards and other nodes are unseen
    if device == "endpoint" or hardware.ray_address:  # the model may run on another machine
        return {}
    ours, *others = (f"{name} {version}" for name, version in host.versions().items())
    cards = (hardware.replicas or 1) * (hardware.tensor_parallel or 1)
    found = _host(root) | _accelerators(device, cards)
    count, worker = (
        (found["host_processors_per_node"], found["host_processor_model_name"])
        if device == "cpu"
        else (found.get("accelerators_per_node"), found.get("accelerator_model_name"))
    )
    return found | {
        "system_name": f"{count}x {worker}" if count and worker else "",
        "number_of_nodes": "1",
        "framework": ours,
        "other_software_stack": ", ".join(others),
    }


def agreed(detected: Sequence[dict[str, str]]) -> dict[str, str]:
    """One description covers every scenario, so a field in which their hardware differs is not known."""
    first, *others = detected
    return {name: value for name, value in first.items() if all(each.get(name) == value for each in others)}
