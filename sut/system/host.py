"""The cores and memory that this process may use, container limits included."""

import collections
import gc
import importlib.metadata
import os
import platform
import resource
import signal
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import psutil

from qsl.cpus import ROOT, affinity, control_groups, read, within_quota
from qsl.cpus import cpu_quota as cpu_quota

LIBRARIES = ("llm-sut", "mlcommons-loadgen", "torch", "transformers", "numpy")
MEMORY_SHARE = "SUT_MEMORY_BYTES"  # set for a replica, so that it leaves memory for the other replicas
_CARD_CLASSES = ("0x03", "0x12")  # PCI's display controllers and processing accelerators


def cores(root: Path = ROOT) -> list[tuple[int, ...]]:
    """The affinity mask's physical cores, each as its logical CPUs. Empty where the system has no masks."""
    siblings: dict[str | int, list[int]] = {}
    for cpu in affinity():
        core = read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        siblings.setdefault(core or cpu, []).append(cpu)
    return [tuple(cpus) for cpus in siblings.values()]


def numa_nodes(root: Path = ROOT) -> dict[int, list[tuple[int, ...]]]:
    """Those cores, by the number of their NUMA node."""
    nodes: dict[int, list[tuple[int, ...]]] = {}
    for core in cores(root):
        folder = next((root / f"sys/devices/system/cpu/cpu{core[0]}").glob("node[0-9]*"), None)
        nodes.setdefault(int(folder.name.removeprefix("node")) if folder else 0, []).append(core)
    return dict(sorted(nodes.items()))


def nodes_spanned(threads: int, root: Path = ROOT) -> list[int]:
    """The NUMA nodes that so many threads will spread over. Empty if they fit one."""
    nodes = numa_nodes(root)
    return list(nodes) if len(nodes) > 1 and threads > max(map(len, nodes.values())) else []


def default_threads(root: Path = ROOT) -> int:
    """A thread for each physical core, since the logical CPUs of one core share its arithmetic units."""
    return within_quota(len(cores(root)) or psutil.cpu_count(logical=False) or 1, root)


def available_memory(root: Path = ROOT) -> int:
    """Bytes that can still be allocated. File cache counts as free, since the system gives it up."""
    free = [psutil.virtual_memory().available]
    for group in control_groups("memory", root):
        limit = (read(group / "memory.max") or read(group / "memory.limit_in_bytes")).strip()
        if limit.isdigit():
            usage = dict(line.split() for line in read(group / "memory.stat").splitlines())
            free.append(int(limit) - int(usage.get("anon", usage.get("total_rss", 0))))
    if (share := os.environ.get(MEMORY_SHARE, "")).isdecimal():
        held = psutil.Process().memory_info()
        free.append(max(int(share) - held.rss + getattr(held, "shared", 0), 0))
    return min(free)


def peak_memory() -> int:
    """The most bytes that this process has held."""
    # On Linux getrusage would also count the process that started this one.
    for line in read(ROOT / "proc/self/status").splitlines():
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def favour_latency() -> None:
    """Once a SUT has loaded: a thread that passes on a query or a token must not wait long for its turn."""
    gc.freeze()
    sys.setswitchinterval(0.0005)


def cause_of_death(code: int) -> str:
    """What a process's exit code means."""
    if code >= 0:
        return f"it exited with code {code}"
    hint = ", which is how the system ends a process when memory runs out" if code == -signal.SIGKILL else ""
    return f"signal {-code} ({signal.strsignal(-code)}){hint}"


def describe() -> dict[str, object]:
    names = (line.split(":")[1] for line in read(ROOT / "proc/cpuinfo").splitlines() if "model name" in line)
    return {
        "processor": next(names, platform.machine()).strip(),
        "logical_cpus": os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "system": platform.platform(),
    }


def identity(root: Path = ROOT) -> dict[str, str]:
    """What two machines share if a run is as fast on one as on the other."""
    facts = dict(describe())
    del facts["memory_bytes"]  # the exact size varies from one boot to the next
    facts |= {"memory_gib": round(psutil.virtual_memory().total / 2**30), "usable_cores": default_threads()}
    cards = collections.Counter(
        ":".join(read(card / name).strip() for name in ("vendor", "device"))
        for card in root.glob("sys/bus/pci/devices/*")
        if read(card / "class").startswith(_CARD_CLASSES)
    )
    facts |= {f"cards {kind}": count for kind, count in cards.items()}
    for driver in ("nvidia", "habanalabs"):
        if version := read(root / "sys/module" / driver / "version").strip():
            facts[f"{driver} driver"] = version
    return {name: str(value) for name, value in facts.items()}


def installed_versions(names: Iterable[str], import_path: list[str] | None = None) -> dict[str, str]:
    search = partial(importlib.metadata.distributions, path=import_path or sys.path)
    return {name: first.version for name in names if (first := next(iter(search(name=name)), None))}


def versions() -> dict[str, str]:
    return installed_versions(LIBRARIES) | {"python": platform.python_version()}
