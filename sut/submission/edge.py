"""An agentic benchmark of MLPerf Inference. The Endpoints client measures it, and the tree is Inference's."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from qsl.wording import counted
from sut.harness.division import forbidden
from sut.records.endpoints import ACCURACY_FILE, CONFIG_FILE, SUMMARY_FILE
from sut.submission.endpoints import rules as client_rules
from sut.submission.endpoints.client_job import ClientJob
from sut.submission.endpoints.definition import ClientDefinition, Seeds
from sut.submission.endpoints.points import PointRun
from sut.submission.inference import documents, rules
from sut.submission.inference.definition import Definition
from sut.submission.inference.job import InferenceJob
from sut.submission.inference.tree import Tree
from sut.submission.outcome import refuse, stop_at
from sut.wording import duration
from sut.workloads.rounds import load_round

SCENARIO = "SingleStream"
_OF_LOADGEN = ("user_conf", "target_qps", "per_scenario", "scorer", "accuracy_dataset", "test07_dataset")


class EdgeDefinition(Definition, ClientDefinition):
    min_passes: ClassVar[int] = 1  # a second would find its unsalted prompts in the cache

    @property
    def seeds(self) -> Seeds:
        seeds = load_round(self.round).seeds
        return Seeds(
            id=self.round,
            scheduler_rng_seed=seeds.schedule_rng_seed,
            sample_index_rng_seed=seeds.sample_index_rng_seed,
            model_seed=0,  # the benchmark has its own
        )


class EdgeJob(ClientJob, InferenceJob):
    definition: EdgeDefinition

    def carry_out(self) -> None:
        script = self._begin()
        self._inquire()
        self._open_store()
        if self.outcome.dry_run:
            return self._try_out()
        run = self.points.measure(1, 0, scored=True)
        stop_at([*self._violations(run), *self.store.mismatches()])
        stop_at(rules.score_violations(self.definition, self.benchmark, SCENARIO, run.report.scores))
        self._write_run(run)
        if script:
            self._check(script, unofficial_data=not self.config.is_official)

    def _prepare(self) -> None:
        definition, benchmark = self.definition, self.benchmark
        definition.scenarios = definition.scenarios or [SCENARIO]
        unused = [f"`{key}:`" for key in _OF_LOADGEN if getattr(definition, key)]
        unused += [each for each in definition.scenarios if each != SCENARIO]
        refuse(f"MLCommons' client runs {benchmark.name} in {SCENARIO}. Remove {each}." for each in unused)
        refuse(rules.definition_violations(definition, benchmark))
        self.tree = Tree(self.upload, definition, self.rehearsal)
        self._prepare_client()
        model, config, serving = self.model, self.config, definition.serving
        self.suts = {SCENARIO: (self.device, self.sut_class)}
        if engine := self._allowed_draft():
            self._use_draft(engine)
        violations = list(client_rules.settings_violations(definition, config))
        violations = violations or list(client_rules.context_violations(definition, model, config))
        is_closed = definition.division == "closed"
        deviations = [
            *client_rules.other_data(benchmark, config),
            *client_rules.shortcuts(definition, config),
        ]
        if is_closed and (other_model := benchmark.shape_violation(model)):
            deviations.append(other_model)
        self.admit(violations, deviations)
        if is_closed and self.sut_class.needs_weights:
            refuse(rules.weight_violations(model, benchmark))
        if config.is_official:  # the model's own context would take an edge system's memory
            serving.max_model_len = serving.max_model_len or config.context

    def _violations(self, run: PointRun) -> Iterator[str]:
        used = run.declarations(self.benchmark)
        yield from (f"{violation} {remedy}." for violation, remedy in forbidden(used, "open"))
        yield from rules.closed_violations(self.definition, self.benchmark, SCENARIO, used)
        yield from rules.system_violations(self.system, run.result)

    def _plan_from(self, each_takes: float) -> tuple[list[str], int]:
        turns, rows = self.config.rows, self.config.accuracy_rows
        requests = turns + rows
        return [
            f"{SCENARIO}: {counted(turns, 'turn')}, then {counted(rows, 'row')} for accuracy",
            f"One turn took {duration(each_takes)}. If each request takes as long, the whole takes "
            f"{duration(requests * each_takes)}. Loading and longer histories come on top.",
        ], requests

    def _write_run(self, run: PointRun) -> None:
        result, summary, point = run.result, run.report.summary, run.point
        mean_ms = summary.latency.total / summary.n_samples_completed / 1e6
        figures: dict[str, Any] = {"tokens_per_second": point.tokens_per_second, "mean_turn_ms": mean_ms}
        model_name, source = self._open_tree([result])
        cached = result.backend.get("cached_prompt_tokens") if result.input_tokens else None
        facts = {
            "Mean time of a turn (ms)": f"{mean_ms:,.1f}",
            "Tokens/s": f"{point.tokens_per_second:,.1f}",
            **point.scores,
            **documents.engine_facts(self.definition, result, result),
            "Prefix cache": "on, and empty at the start" if result.declarations.kv_reuse else "off",
            "Prompt tokens from it": None if cached is None else f"{cached / result.input_tokens:.1%}",
            "The client's commit": summary.git_sha,
        }
        hardware = self.definition.hardware.model_dump(mode="json", exclude_defaults=True)
        facts["Settings"] = shlex.join(f"{key}={value}" for key, value in hardware.items()) or None
        method = (
            f"`sut submit`, of this submitter's `{source}`, ran MLCommons' client with `{CONFIG_FILE}`.\n"
        )
        readme = documents.summary(f"{self.benchmark.name}, {SCENARIO}", facts, self.rehearsal) + method
        files = {name: run.report.folder / name for name in (CONFIG_FILE, SUMMARY_FILE, ACCURACY_FILE)}
        measurements = self.weights[SCENARIO].measurements(result)
        folder = self.tree.add_files(Path(self.system_id, model_name, SCENARIO), files, measurements, readme)
        self.outcome.results.append(
            {"scenario": SCENARIO, **figures, "scores": point.scores, "compliance": [], "folder": str(folder)}
        )
        self._close_tree()
