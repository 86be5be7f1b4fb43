"""What the client is pointed at for one run: our own server, or the submitter's."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from sut.backends.endpoint import EndpointSUT
from sut.backends.loaded_code import ImportWatch
from sut.harness import fingerprint as fingerprinting
from sut.harness.inputs import Inputs
from sut.harness.supervisor.server_log import move_into
from sut.options.serve import ServeOptions
from sut.progress import Watcher
from sut.records.fingerprint import Fingerprint
from sut.records.result import RunResult
from sut.serving.server import serve
from sut.system import host
from sut.system.failure import RunFailure

PROBE_CONTEXT = 512  # tokens. The given server need not have the model's whole context


@dataclass
class Target:
    urls: list[str]
    model_name: str
    is_up: Callable[[], bool]
    result: RunResult | None = None  # what ran, once the server has been left


class _Quiet(Watcher):
    """A server's count of tokens would take turns with the client's progress."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self.loading = watcher, True

    def progress(self, stage: str, done: int = 0, total: int | None = None, detail: str = "") -> None:
        if self.loading:
            self._watcher.progress(stage, done, total, detail)

    def notice(self, message: str) -> None:
        self._watcher.notice(message)


class _LogKeeper(Watcher):
    """It passes on no notice: those are about LoadGen's runs, and here only declarations count."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self.log: Path | None = None

    def progress(self, stage: str, done: int = 0, total: int | None = None, detail: str = "") -> None:
        self._watcher.progress(stage, done, total, detail)

    def keep_log(self, log: Path) -> None:
        self.log = log


@contextmanager
def own_server(options: ServeOptions, watcher: Watcher) -> Iterator[Target]:
    with serve(replace(options, drain_timeout=0), quiet := _Quiet(watcher)) as server:
        quiet.loading = False
        yield (target := Target([server.url], server.model_name, lambda: server.is_up))
    target.result = server.wait()


@contextmanager
def given_server(options: ServeOptions, watcher: Watcher, fingerprint: Fingerprint) -> Iterator[Target]:
    """The client talks to it directly. It is checked as for a run, and started if the options say so."""
    started, imports = datetime.now().astimezone().isoformat(timespec="seconds"), ImportWatch("endpoint")
    if not options.starts_server:
        options = replace(options, max_model_len=options.max_model_len or PROBE_CONTEXT)
    inputs = Inputs.load(options, keeper := _LogKeeper(watcher))
    EndpointSUT.check_setup(setup := inputs.setup(options, keeper, options.out))
    checked = EndpointSUT(setup)
    checked.is_client = False
    try:
        _load(checked, options.load_timeout)
        facts = checked.describe()
        if len(names := {server["model"] for server in facts["servers"]}) > 1:
            raise RunFailure("The servers name their models differently, and the client sends one name.")
        urls = [server["url"] for server in facts["servers"]]
        yield (target := Target(urls, names.pop() or setup.model.name, lambda: True))
    finally:
        checked.close()
        if keeper.log and options.out:
            move_into(keeper.log, options.out)
    target.result = RunResult(
        status="trial",
        reasons=[],
        benchmark=inputs.benchmark.name,
        model=setup.model.name,
        scenario=options.scenario,
        mode=options.mode,
        engine=checked.engine,
        device=options.device,
        dtype=checked.dtype,
        out=str(options.out),
        started=started,
        backend=facts,
        versions=host.versions(),
        fingerprint=fingerprint,
    )
    fingerprinting.add_backend(target.result, imports.loaded(), [], elsewhere=False)


def _load(server: EndpointSUT, seconds: float) -> None:
    """No supervisor limits this wait. A server that is given up on ends with this process."""
    loaded: futures.Future[None] = futures.Future()

    def load() -> None:
        try:
            server.load()
            loaded.set_result(None)
        except Exception as error:
            loaded.set_exception(error)

    threading.Thread(target=load, name="load", daemon=True).start()
    if not futures.wait([loaded], min(seconds, threading.TIMEOUT_MAX)).done:
        raise RunFailure(f"The server was not ready within {seconds:g} s (`load_timeout:`).")
    loaded.result()
