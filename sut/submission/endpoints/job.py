"""An Endpoints submission: plan the curve, run the client at each point, write the folder, check it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from datetime import date

from qsl.wording import counted
from sut.backends import SUT
from sut.records.folder import Folder
from sut.records.result import REPORT_FILE
from sut.report.html import curve_page
from sut.submission.detection import detect
from sut.submission.endpoints import rules
from sut.submission.endpoints.client_job import ClientJob
from sut.submission.endpoints.definition import CurveDefinition
from sut.submission.endpoints.folder import CurveFolder
from sut.submission.endpoints.plan import Plan, official_seconds
from sut.submission.endpoints.points import PointRun
from sut.submission.endpoints.published import cohort_day, unpublished
from sut.submission.endpoints.system import describe_power, describe_system
from sut.submission.endpoints.tools import Checker
from sut.submission.outcome import slug, stop_at
from sut.submission.source import Source
from sut.wording import duration

UNOFFICIAL_NAME = "model-name-valid"  # the checker's rule


class CurveJob(ClientJob):
    definition: CurveDefinition

    def carry_out(self) -> None:
        checker = Checker(self.checker) if self.checker else None
        self._prepare(checker)
        tree = self._describe()
        self._open_store()
        if self.outcome.dry_run:
            return self._try_out()
        self._write(tree, self._measure())
        if checker:
            self._check(checker, tree)
        self.outcome.commands = tree.upload_commands(self.rehearsal)

    def _prepare(self, checker: Checker | None) -> None:
        definition, benchmark = self.definition, self.benchmark
        lowest, highest = definition.min_concurrency, definition.max_concurrency
        self.plan = Plan.between(lowest, highest) if highest else Plan.of(definition.concurrencies)
        self._prepare_client()
        self._choose_draft()
        model, config = self.model, self.config
        self.stand_ins = list(rules.stand_ins(definition, benchmark, model, config))
        drafter = definition.point.get("speculative_decoding")
        published = checker.published(config.listing.model_name, drafter) if checker else None
        voiding = list(unpublished(definition, published))
        violations = [
            *rules.settings_violations(definition, config),
            *rules.definition_violations(definition, benchmark),
        ]
        violations = violations or list(rules.context_violations(definition, model, config))
        shortcuts = [*rules.short_runs(definition, config), *rules.shortcuts(definition, config)]
        if (day := cohort_day(cohort := definition.target_cohort)) < date.today():
            shortcuts.append(f"The cohort {cohort} has passed: its day was {day}. Name an open one.")
        self.admit(violations, [*self.stand_ins, *shortcuts, *voiding])
        for each in voiding:
            self.remind(f"This would void a submission: {each}")

    def _choose_draft(self) -> None:
        """point.yaml must name a drafter's weights, and we know only those that the benchmark pins."""
        point, model, benchmark = self.definition.point, self.model, self.benchmark
        if not (engine := self._allowed_draft()):
            return
        own = not engine.draft_revision
        name, revision = (model.name, model.revision) if own else (engine.draft, engine.draft_revision)
        if not own or (name, revision) == (benchmark.model, benchmark.revision):
            point.setdefault(
                "speculative_decoding", {"model_id": name, "weight_checksum": f"git-sha1:{revision}"}
            )
        if point.get("speculative_decoding"):
            self._use_draft(engine)
        else:
            self.remind(f"To speculate with {engine.draft}, state `speculative_decoding:` under `point:`.")

    def _violations(self, run: PointRun) -> Iterator[str]:
        return rules.technique_violations(self.definition, run.declarations(self.benchmark))

    def _plan_from(self, each_takes: float) -> tuple[list[str], int]:
        steps, requests, seconds = [], 0, 0.0
        for concurrency in self.plan.concurrencies:
            timed = self.points.samples(concurrency)
            scored = self.config.accuracy_rows * (concurrency in self.plan.scored)
            least, pace = self._least_seconds(concurrency), each_takes / concurrency
            requests += timed + scored
            seconds += max(timed * pace, least) + scored * pace
            steps.append(
                f"Concurrency {concurrency}: at least {counted(timed, 'request')} and {duration(least)}"
                + f", then {scored:,} for accuracy" * bool(scored)
            )
        steps.append(
            f"One request took {duration(each_takes)}. If each takes as long, the whole curve takes "
            f"{duration(seconds)}. Loading and the slower answers of a busy server come on top."
            + " So do longer histories, the tools' delays and the scorer's own agent."
            * self._is_agentic
        )
        return steps, requests

    @property
    def _is_agentic(self) -> bool:
        return bool(self.benchmark.conversations)

    def _least_seconds(self, concurrency: int) -> float:
        stated = self.definition.min_duration
        return official_seconds(concurrency, self._is_agentic) if stated is None else stated

    def _write(self, tree: CurveFolder, runs: list[PointRun]) -> None:
        self.watcher.progress("Writing the folder")
        outcome, upload = self.outcome, self.upload
        source = Source.of([run.result for run in runs])
        tree.write(runs, source, self.deviations if self.rehearsal else None, upload)
        outcome.notes += upload.notes_on(tree.path)
        points = [run.point for run in runs]
        outcome.results = [
            asdict(each) | {"folder": str(tree.curve / f"r{each.concurrency}")} for each in points
        ]
        title = f"{self.model.name} on {tree.system['system_name']}"
        page = curve_page(title, points, self.rehearsal, self.deviations)
        upload.place_text(self.root / REPORT_FILE, page)

    def _describe(self) -> CurveFolder:
        definition, model, questions = self.definition, self.model, self.questions
        techniques = definition.techniques
        is_told = self.sut_class.dtype != SUT.dtype or self.options.dtype != "auto"
        if not (techniques.weight_dtype or is_told or self.device.startswith(("cpu", "cuda", "hpu"))):
            techniques.weight_dtype = questions.answer(("techniques", "weight_dtype"), "such as fp8")
        link = definition.point.get("link_to_model") or (
            questions.answer(("point", "link_to_model"), "where the weights are published")
            if model.is_local
            else f"https://huggingface.co/{model.name}/tree/{model.revision}"
        )
        system = describe_system(definition, detect(self.device, definition.hardware), questions)
        system_id = definition.system_id or slug(system["system_name"])
        listing = None if self.stand_ins else self.config.listing
        path = self.root / definition.submitter / f"{system_id}-{self.config.listing.model_name}"
        power = describe_power(definition, system, system_id)
        pattern = self.config.load_pattern
        return CurveFolder(
            path, definition, listing, system_id, system, power, link, self.plan, pattern, model.settings
        )

    def _measure(self) -> list[PointRun]:
        runs: list[PointRun] = []
        for concurrency in self.plan.concurrencies:
            scored = concurrency in self.plan.scored
            runs.append(run := self.points.measure(concurrency, self._least_seconds(concurrency), scored))
            stop_at(self._violations(run))
            misses = () if self.stand_ins else rules.score_violations(runs, self.benchmark, self.config)
            remedy = "Use the official weights in a more exact dtype."
            stop_at(f"At concurrency {concurrency}, {miss}. {remedy}" for miss in misses)
            stop_at(self.store.mismatches())
        if not self.store.outdated:
            return runs
        self.store.start_over()
        return self._measure()

    def _check(self, checker: Checker, tree: CurveFolder) -> None:
        self.watcher.progress("Running the official checker")
        with Folder(self.folder, self.watcher).writing("checker.log"):
            log = self.folder / "checker.log"
            errors = checker.errors(tree.path, tree.points, self.definition.division, tree.availability, log)
        self.outcome.checked = not errors
        if self.stand_ins and [rule for rule, _ in errors] == [UNOFFICIAL_NAME]:
            self.outcome.notes.append("The official checker's only error is the unofficial model's name.")
        elif errors:
            heading = f"The official checker refuses the folder. Its output is in {log}."
            stop_at([heading, *(f"{rule}: {message}" for rule, message in errors[:10])])
