"""What a submission does in either suite, if MLCommons' client makes its measurements."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from functools import cache

from qsl import InputError
from sut.backends import choose_sut
from sut.records.endpoints import CONFIG_FILE, EVENTS_FILE
from sut.submission.endpoints.config import ClientConfig
from sut.submission.endpoints.listing import Engine
from sut.submission.endpoints.points import PointRun, Points
from sut.submission.endpoints.scorers import missing_scorers
from sut.submission.endpoints.tools import Client
from sut.submission.job import Job
from sut.submission.outcome import refuse, stop_at
from sut.workloads.workload import model_of

NO_COMMIT = "The client will not record its commit, which the rules want. Install it with `pip install -e`."
NO_CALLS = (
    "The model called no tool where the recording does, so the server seems not to read its calls. "
    "Start it with the model's tool-call parser."
)


class ClientJob(Job):
    @abstractmethod
    def _violations(self, run: PointRun) -> Iterator[str]:
        """Of the techniques that a run shows."""

    @abstractmethod
    def _plan_from(self, each_takes: float) -> tuple[list[str], int]:
        """The steps, and the number of requests in them. `each_takes` is one request's seconds."""

    def _prepare_client(self) -> None:
        self.watcher.progress("Checking the submission")
        definition, benchmark = self.definition, self.benchmark
        self.client = Client(definition.client, self.path.absolute().parent, definition.client_timeout)
        if definition.serving.prefix_cache is None:
            definition.serving.prefix_cache = benchmark.kv_reuse
        self.options = definition.serve_options()
        self.device, self.sut_class = choose_sut(self.options)
        self.model = model = model_of(benchmark, self.options)
        if not model.has_tokenizer:
            raise InputError(
                f"The client counts tokens with the model's tokenizer, which {model.name} lacks."
            )
        shares_cores = self.device == "cpu" or self.rehearsal
        self.config = ClientConfig(
            definition, benchmark, model, self.rehearsal, self.folder, shares_cores, self.client.own_settings
        )

    def _allowed_draft(self) -> Engine | None:
        """The engine's, if it is at hand and the submitter has not chosen for themselves."""
        hardware, listing = self.definition.hardware, self.config.listing
        name = "native" if (self.options.engine, self.device) == ("auto", "cpu") else self.options.engine
        theirs = f"{hardware.launch} {hardware.engine_args}"
        engine, stated = listing.engines.get(name, Engine()), self.definition.techniques.speculation
        if hardware.draft or stated not in (None, engine.draft) or "--spec" in theirs:
            return None
        has_head = self.model.text_settings.get(listing.head_key)
        return engine if engine.draft and (engine.draft_revision or has_head) else None

    def _use_draft(self, engine: Engine) -> None:
        hardware = self.definition.hardware
        self.definition.techniques.speculation = engine.draft
        if engine.draft_flags:
            hardware.engine_args = f"{engine.draft_flags} {hardware.engine_args or ''}"
        else:
            hardware.draft = engine.draft
        self.remind(
            f"It speculates with {engine.draft}. To turn that off: `techniques: {{speculation: no}}`."
        )

    def _open_store(self) -> None:
        if not self.client.knows_its_commit:
            self.remind(NO_COMMIT)
        # Once, and only if there is a run to make: finished runs need no server.
        self.store, try_out = self.new_store(), cache(self._try_out)
        self.points = Points(
            self.definition, self.benchmark, self.config, self.client, self.store, self.watcher, try_out
        )

    def _try_out(self) -> None:
        """The checks that need the client, and the plan that follows from its first requests."""
        self.watcher.progress("Checking the client's scorers")
        refuse(missing_scorers(self.client, self.config.datasets))
        trial = self.points.one_request()
        stop_at(self._violations(trial))
        # A setting may remove a seed, or name a ruleset with others. The upload would still state ours.
        ran, seeds = (trial.report.folder / CONFIG_FILE).read_text("utf-8"), self.definition.seeds
        refuse(
            f"The client did not take the seed {seed}. Remove what replaces it from `client_settings:`."
            for seed in (seeds.scheduler_rng_seed, seeds.sample_index_rng_seed)
            if str(seed) not in ran
        )
        summary, recorded = trial.report.summary, self.config.conversations
        ends = summary.finish_reason_counts
        if recorded and recorded.begins_with_call and ends and not (ends.get("tool_calls") or self.rehearsal):
            stop_at([NO_CALLS])
        count = max(summary.n_samples_completed, 1)
        steps, requests = self._plan_from(summary.seconds / count)
        self.announce(steps, requests * (trial.report.folder / EVENTS_FILE).stat().st_size // count)
