"""Cards, cores and memory on machines that we lack, from their /sys and their vendors' tools' output."""

import os
import random
from dataclasses import replace

import pytest

from sut import SUT, InputError, RunOptions
from sut.backends.replicas.machine import ACCELERATORS, Machine
from sut.backends.replicas.placement import ResourceRequest, apportion, place_replicas, ranges, usual_replicas
from sut.system import host
from tests.system.test_host import write
from tests.tiny import Notices

CUDA, HPU = ACCELERATORS["cuda"], ACCELERATORS["hpu"]
ADDRESSES = {"0000:1a:00.0": 0, "0000:3b:00.0": 0, "0000:9c:00.0": 1, "0000:bd:00.0": 1}
LISTINGS = {
    "nvidia-smi": [f"{card}, GPU-{card}f, 0000{address.upper()}" for card, address in enumerate(ADDRESSES)],
    "hl-smi": [f"{module}, {address}" for module, address in zip([2, 3, 0, 1], ADDRESSES, strict=True)],
}


@pytest.fixture
def survey(tmp_path, monkeypatch):
    """Two sockets of four cores with two threads each, and two cards on each socket."""
    files = {f"sys/bus/pci/devices/{address}/numa_node": f"{node}\n" for address, node in ADDRESSES.items()}
    for cpu in range(16):
        files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 8},{cpu % 8 + 8}\n"
        files[f"sys/devices/system/cpu/cpu{cpu}/node{cpu % 8 // 4}/cpulist"] = ""
    for tool, lines in LISTINGS.items():
        files[tool] = "#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in lines)
    write(tmp_path, files)
    for tool in LISTINGS:
        (tmp_path / tool).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    for accelerator in ACCELERATORS.values():
        monkeypatch.delenv(accelerator.variable, raising=False)
    return lambda accelerator=None: Machine.survey(accelerator, tmp_path)


def places(resources, machine):
    placements = place_replicas(resources, [(machine, resources.replicas)], Notices())
    return [
        (",".join(placement.cards), ranges(placement.cpus), placement.threads) for placement in placements
    ]


@pytest.mark.parametrize(
    ("replicas", "expected"),
    [
        (1, [("0-15", 8)]),
        (2, [("0-3,8-11", 4), ("4-7,12-15", 4)]),
        (3, [("0-1,8-9", 2), ("2-3,10-11", 2), ("4-7,12-15", 4)]),
    ],
)
def test_a_replica_has_whole_cores_of_one_numa_node_or_whole_nodes(survey, replicas, expected):
    assert [place[1:] for place in places(ResourceRequest(replicas), survey())] == expected


def test_a_replica_gets_the_cores_next_to_its_card(survey, monkeypatch):
    assert places(ResourceRequest(2, CUDA, 1), survey(CUDA)) == [("0", "0-1,8-9", 2), ("1", "2-3,10-11", 2)]
    assert places(ResourceRequest(2, HPU, 2), survey(HPU)) == [
        ("0,1", "4-7,12-15", 4),
        ("2,3", "0-3,8-11", 4),
    ]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-3f,1")
    assert places(ResourceRequest(2, CUDA, 1), survey(CUDA)) == [
        ("GPU-3f", "4-7,12-15", 4),
        ("1", "0-3,8-11", 4),
    ]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a,MIG-b")
    assert places(ResourceRequest(2, CUDA, 1), survey(CUDA)) == [
        ("MIG-a", "0-3,8-11", 4),
        ("MIG-b", "4-7,12-15", 4),
    ]


def test_too_few_cards_are_refused(survey, monkeypatch, tmp_path):
    with pytest.raises(InputError, match=r"3 of 2 cards each needs 6 Gaudi cards, .* hl-smi shows 4"):
        places(ResourceRequest(3, HPU, 2), survey(HPU))
    (tmp_path / "hl-smi").unlink()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    for accelerator in (HPU, CUDA):
        with pytest.raises(InputError, match="shows 0"):
            places(ResourceRequest(1, accelerator, 1), survey(accelerator))


def test_nodes_on_one_machine_share_its_cores_quota_and_memory(survey):
    machine = replace(survey(), boot="a", quota=6, memory=2 * 10**9)
    placements = place_replicas(
        ResourceRequest(3), [(machine, 1), (replace(machine, boot="b"), 1), (machine, 1)], Notices()
    )
    found = [
        (
            placement.node,
            ranges(placement.cpus),
            placement.threads,
            int(placement.environment[host.MEMORY_SHARE]),
        )
        for placement in placements
    ]
    assert found == [(0, "0-3,8-11", 3, 10**9), (2, "4-7,12-15", 3, 10**9), (1, "0-15", 6, 2 * 10**9)]
    assert [placement.environment["SUT_LOCAL_REPLICA"] for placement in placements] == ["0", "1", "0"]


def test_cores_are_all_used_and_shared_only_with_a_note(survey):
    generator, machine = random.Random(0), replace(survey(), memory=2**40)
    for _ in range(200):
        numa = {node: [(10 * node + cpu,) for cpu in range(generator.randint(1, 6))] for node in range(4)}
        cpus, count = [cpu for cores in numa.values() for (cpu,) in cores], generator.randint(1, 30)
        placements = place_replicas(
            ResourceRequest(count), [(replace(machine, numa=numa), count)], notices := Notices()
        )
        pinned = sorted(cpu for placement in placements for cpu in placement.cpus)
        assert (
            len(placements) == count
            and all(placement.cpus for placement in placements)
            and set(pinned) == set(cpus)
        )
        assert (pinned != cpus) == bool(notices.messages) == (count > len(cpus))


def test_more_replicas_than_memory_can_hold_are_refused(survey):
    with pytest.raises(InputError, match=r"4096 replicas cannot fit the 16\.0 GiB"):
        places(ResourceRequest(4096), replace(survey(), memory=2**34))


def test_a_system_without_affinity_masks_runs_replicas_unpinned(survey):
    assert [cpus for _, cpus, _ in places(ResourceRequest(2), replace(survey(), numa={}))] == ["", ""]


def test_auto_is_a_replica_for_each_numa_node_or_each_set_of_cards(survey, monkeypatch):
    machines = {None: survey(), CUDA: survey(CUDA), HPU: survey(HPU)}
    monkeypatch.setattr(Machine, "survey", machines.get)

    def auto(device, **flags):
        return ResourceRequest.of(RunOptions(replicas=" Auto", **flags), device, SUT)

    assert places(auto("cpu"), machines[None]) == [("", "0-3,8-11", 4), ("", "4-7,12-15", 4)]
    assert [auto("cuda").replicas, auto("hpu", tensor_parallel=2).replicas] == [4, 2]
    for lacking in ({"quota": 1.5}, {"numa": {}}):
        assert usual_replicas(replace(machines[None], **lacking), 0) == 1


def test_only_threads_that_outgrow_a_numa_node_interleave_their_memory(survey, tmp_path):
    assert [host.nodes_spanned(threads, tmp_path) for threads in (4, 5)] == [[], [0, 1]]


@pytest.mark.parametrize("text", ["many", "", "1.5", "0", "-2", "9999"])
def test_replicas_are_a_count_or_auto(text):
    assert RunOptions(replicas="3").replicas == 3
    with pytest.raises(InputError, match=r"--replicas (takes a whole number or auto|must be at)"):
        RunOptions(replicas=text)


def test_replicas_spread_over_nodes_by_size():
    assert [apportion(count, [2, 8, 4]) for count in (2, 3, 7, 14)] == [
        [0, 1, 1],
        [1, 1, 1],
        [1, 4, 2],
        [2, 8, 4],
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ray_address": "auto"}, "Add --replicas"),
        ({"replicas": "auto", "ray_address": "auto"}, "give a number"),
        ({"replicas": 2, "device": "cuda:1"}, "CUDA_VISIBLE_DEVICES"),
        ({"replicas": 2, "device": "endpoint"}, "repeat --endpoint"),
    ],
)
def test_flags_that_cannot_go_together(options, message):
    options = RunOptions(**options)
    with pytest.raises(InputError, match=message):
        ResourceRequest.of(options, options.device, SUT)
