"""What the client is pointed at for one run: our own server, or the submitter's. Both are supervised."""

from __future__ import annotations

import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from sut.harness.job import run_in_session
from sut.harness.supervisor.messages import Phase
from sut.options.serve import ServeOptions
from sut.progress import Watcher
from sut.records.result import RunResult
from sut.redaction import redact_file
from sut.serving.server import serve
from sut.submission.endpoints.listing import Engine
from sut.submission.endpoints.probes import SAMPLER_FLAGS, empty_cache, probe_server, template_flags
from sut.submission.endpoints.scorers import require_one_url
from sut.submission.endpoints.tools import Client, ClientRun
from sut.system.failure import RunFailure
from sut.system.programs import wait_for_end

if TYPE_CHECKING:
    from sut.harness.session import Session

MOST_LLAMA_SLOTS = 256


class _GivenServerOptions(ServeOptions):
    needs: ClassVar = replace(ServeOptions.needs, other_client=True)


class _Quiet(Watcher):
    """A server's count of tokens would take turns with the client's progress."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self.loading = watcher, True

    def progress(self, stage: str, done: int = 0, total: int | None = None, detail: str = "") -> None:
        if self.loading:
            self._watcher.progress(stage, done, total, detail)

    def notice(self, message: str) -> None:
        self._watcher.notice(message)


def serve_client(options: ServeOptions, client: Client, run: ClientRun, watcher: Watcher) -> RunResult:
    """Each run has a server to itself, so that its counts and its fingerprint are that run's."""
    options = replace(
        options,
        out=run.folder,
        allow_chat_template=run.config.listing.sends_template,
        max_requests=max(options.max_requests, 2 * run.concurrency),
    )
    if not options.starts_server:
        options = replace(options, max_new_tokens=options.max_new_tokens or run.config.longest_answer)
    try:
        result = (_given_server if options.device == "endpoint" else _own_server)(
            options, client, run, watcher
        )
    finally:  # here, since a supervised process that ran the client may have been killed
        if run.log.exists():
            wait_for_end(run.log)
            for written in filter(Path.is_file, run.folder.rglob("*")):
                redact_file(written)
    if result.status == "failed":
        raise RunFailure(" ".join(result.reasons))
    return result


def _own_server(options: ServeOptions, client: Client, run: ClientRun, watcher: Watcher) -> RunResult:
    with serve(replace(options, drain_timeout=0), quiet := _Quiet(watcher)) as server:
        quiet.loading = False
        failure = server.is_up and client.run(
            run, [server.url], server.model_name, watcher, lambda: server.is_up
        )
    result = server.wait()
    if failure and result.status != "failed":  # a server that failed is the cause
        raise RunFailure(failure)
    return result


def _given_server(options: ServeOptions, client: Client, run: ClientRun, watcher: Watcher) -> RunResult:
    """It is started if the options say so, and checked, as for any run. The client talks to it directly."""
    config, engine = run.config, options.engine
    flags = template_flags(engine, config) if config.listing.sends_template else []
    flags += shlex.split(config.listing.engines.get(engine, Engine()).flags)
    if flags := [*flags, *SAMPLER_FLAGS.get(engine, [])]:  # the submitter's come last, and so count
        options = replace(options, engine_args=f"{shlex.join(flags)} {options.engine_args or ''}")
    if not options.starts_server:  # it need not have the model's whole context
        options = replace(options, max_model_len=options.max_model_len or config.context)
    elif engine == "llama.cpp":  # it reserves a whole context for each slot
        slots = options.batch_size or min(run.concurrency, MOST_LLAMA_SLOTS)
        options = replace(
            options, batch_size=slots, max_model_len=options.max_model_len or config.roomy_context
        )
    work = partial(_run_client, client, run)
    with run_in_session(work, _GivenServerOptions(**vars(options)), watcher) as result:
        return result


def _run_client(client: Client, run: ClientRun, session: Session) -> None:
    servers = session.sut.describe()["servers"]
    if len(names := {server["model"] for server in servers}) > 1:
        raise RunFailure("The servers name their models differently, and the client sends one name.")
    urls, name = [server["url"] for server in servers], names.pop() or session.workload.model.name
    require_one_url(run.config.datasets, urls)
    session.reporter.enter(Phase.WAITING, run.title)
    for server in servers:
        probe_server(server, name, run.config, session.sut.setup)
        if session.options.prefix_cache and not session.options.starts_server:
            empty_cache(server, session.sut.setup)
    session.claim_folder()
    if failure := client.run(run, urls, name, session.reporter):
        raise RunFailure(failure)
    session.close()
    session.result.status, session.result.reasons = "trial", []
