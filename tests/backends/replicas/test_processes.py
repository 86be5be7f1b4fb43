"""Real replica processes, driven without LoadGen."""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sut import Inbox, InputError, Request, RunOptions, Setup, StopRules
from sut.backends import find_sut
from sut.backends.replicas.fleet import Fleet
from sut.backends.replicas.handle import ReplicaFailure
from sut.backends.replicas.placement import ResourceRequest, ranges
from sut.backends.replicas.replicated import ReplicatedSUT
from sut.model_files import ModelFiles
from sut.system import host
from tests.suts import EOS, FATAL_ROW
from tests.tiny import Notices
from tests.waiting import has_ended, wait_until

RULES = StopRules(20, eos=frozenset([EOS]))
OURS = "tests.backends.replicas.backends:"


class CountingInbox(Inbox):
    def waiting(self):
        return len(self._waiting)


@pytest.fixture
def serve(tmp_path):
    """Answers rows on two replicas. `meanwhile` gets the requests."""

    def serve(device, rows=24, meanwhile=lambda requests: None, replicas=2, **options):
        options = RunOptions(device=device, replicas=replicas, out=tmp_path, **options)
        setup = Setup(
            options=options,
            model=ModelFiles(str(tmp_path)),
            rules=RULES,
            prompt_lengths=np.array([2]),
            watcher=Notices(),
        )
        requests, inbox = (
            [Request(row, np.array([30 + row, 99]), RULES) for row in range(rows)],
            CountingInbox(),
        )
        replicated = ReplicatedSUT(
            setup, device, ResourceRequest.of(options, *find_sut(device)), inbox.waiting
        )
        with ThreadPoolExecutor(1) as thread, contextlib.closing(replicated):
            replicated.load()
            serving = thread.submit(replicated.serve, inbox)
            inbox.put(requests)
            inbox.close()
            try:
                meanwhile(requests)
                serving.result(60)
            finally:
                inbox.take(rows)  # or a thread would go on notifying
        return replicated, [request.output for request in requests]

    return serve


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="the system cannot pin")
def test_each_replica_is_pinned_with_its_share_and_ends_with_the_run(serve):
    replicated, answers = serve(OURS + "Tells", rows=500)
    assert answers == [[30 + row, 99, EOS] for row in range(500)]
    assert replicated.setup.watcher.messages.count("Every replica says this.") == 1
    described = replicated.describe()
    first, second = facts = [described | replica["backend"] for replica in described["replicas"]]
    assert [ranges(own["cpus"]) for own in facts] == [replica["cpus"] for replica in described["replicas"]]
    assert set(first["cpus"]).isdisjoint(second["cpus"]) or len(host.cores()) == 1
    assert first["threads"] == max(1, min(len(host.cores()) // 2, host.cpu_quota() / 2) // 1)
    assert first["memory"] < 0.5 * host.describe()["memory_bytes"]
    assert sum(replica["samples"] for replica in described["replicas"]) == 500
    assert has_ended(first["pid"]) and has_ended(second["pid"])


def test_each_replica_sees_only_its_own_cards(serve, monkeypatch):
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", "2,3,6,7")
    described = serve(OURS + "OnGaudi", tensor_parallel=2)[0].describe()
    assert [(described | each["backend"])["visible"][1] for each in described["replicas"]] == ["2,3", "6,7"]


def test_no_request_waits_for_a_busy_replica(serve):
    replicas = serve(OURS + "OneIsStuck")[0].describe()["replicas"]
    assert max(replica["samples"] for replica in replicas) >= 24 - 7


def test_a_replica_that_only_looks_keeps_nothing_from_the_others(serve):
    replicas = serve(OURS + "OneOnlyLooks", rows=40)[0].describe()["replicas"]
    assert [replica["samples"] for replica in replicas] == [2, 38]


def test_tokens_arrive_before_their_answer_ends(serve, tmp_path):
    def acknowledge(requests):
        for count in (1, 2):
            wait_until(lambda count=count: len(requests[0].output) == count)
            (tmp_path / str(count)).touch()

    assert serve(OURS + "Streams", rows=1, meanwhile=acknowledge, replicas=1)[1] == [[20, 21, EOS]]


def test_strangers_on_the_port_stop_nothing(serve, monkeypatch):
    start, strangers = Fleet.start, []

    def start_among_strangers(fleet):
        start(fleet)
        strangers.extend(socket.create_connection(fleet._server.getsockname()) for _ in range(2))
        strangers[0].sendall(b"GET / HTTP/1.1\r\n\r\n")

    monkeypatch.setattr(Fleet, "start", start_among_strangers)
    assert serve("tests.suts:Echo", rows=4)[1] == [[30 + row, 99, EOS] for row in range(4)]
    for stranger in strangers:
        stranger.close()


@pytest.mark.parametrize(
    ("device", "failure"),
    [
        ("tests.suts:Raises", f"failed on sample {FATAL_ROW}: OSError: the card fell off the bus"),
        ("tests.suts:RaisesInItsOwnThread", "failed on sample .*: the card fell off the bus"),
        ("tests.suts:Segfaults", f"died on sample {FATAL_ROW}: signal 11"),
        ("tests.suts:HoldsTheGil", rf"hung on sample {FATAL_ROW}: it was silent for 2 s \(--timeout\)"),
        (OURS + "LogsWhileStuck", f"hung on sample {FATAL_ROW}: it was silent"),
        ("tests.suts:StopsServing", r"failed with no sample in flight: RuntimeError: serve\(\) returned"),
        (OURS + "OneCrashesWhileLoading", "died while loading: it exited with code 7"),
    ],
)
def test_a_failing_replica_is_named(serve, device, failure):
    with pytest.raises(ReplicaFailure, match=rf"^Replica [01] \(.*\) {failure}"):
        serve(device, timeout=2 if "silent" in failure else 60)


@pytest.mark.parametrize(
    ("backend", "refusal"),
    [("OneRefuses", ": The weights do not fit"), ("OneFallsBack", " runs custom in float32, and replica 0")],
)
def test_one_replica_can_refuse_the_run(serve, backend, refusal):
    with pytest.raises(InputError, match=rf"^Replica 1 \(.*\){refusal}"):
        serve(OURS + backend)


def test_a_replica_opens_the_same_commit_of_a_hub_model(smol, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda _, revision, **__: asked.append(revision) or ""
    )
    assert pickle.loads(pickle.dumps(smol)).name == smol.name
    assert asked == [smol.folder.name] and len(asked[0]) == 40


def test_nothing_imports_ray_without_a_cluster():
    program = "import sys, sut.harness.job; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
