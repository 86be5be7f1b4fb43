"""An Endpoints submission: plan the curve, run the client at each point, write the folder, check it."""

from __future__ import annotations

from dataclasses import asdict
from datetime import date
from functools import cache

from qsl import InputError
from qsl.wording import counted
from sut.backends import SUT, choose_sut
from sut.records.endpoints import EVENTS_FILE
from sut.records.folder import Folder
from sut.records.result import REPORT_FILE
from sut.report.html import curve_page
from sut.submission.detection import detect
from sut.submission.endpoints import rules
from sut.submission.endpoints.config import ClientConfig
from sut.submission.endpoints.definition import CurveDefinition
from sut.submission.endpoints.folder import CurveFolder
from sut.submission.endpoints.plan import Plan, official_seconds, passes_for
from sut.submission.endpoints.points import PointRun, Points
from sut.submission.endpoints.published import cohort_day, unpublished
from sut.submission.endpoints.scorers import missing_scorers
from sut.submission.endpoints.system import describe_power, describe_system
from sut.submission.endpoints.tools import Checker, Client
from sut.submission.job import Job
from sut.submission.outcome import refuse, slug, stop_at
from sut.submission.source import Source
from sut.wording import duration
from sut.workloads.workload import find_model

UNOFFICIAL_NAME = "model-name-valid"  # the checker's rule
NO_COMMIT = "The client will not record its commit, which the rules want. Install it with `pip install -e`."


class CurveJob(Job):
    definition: CurveDefinition

    def carry_out(self) -> None:
        checker = Checker(self.checker) if self.checker else None
        self._prepare(checker)
        tree = self._describe()
        if not self.client.knows_its_commit:
            self.remind(NO_COMMIT)
        # Once, and only if there is a run to make: a finished curve needs no server.
        self.store, try_out = self.new_store(), cache(self._try_out)
        self.points = Points(
            self.definition, self.benchmark, self.config, self.client, self.store, self.watcher, try_out
        )
        if self.outcome.dry_run:
            return try_out()
        self._write(tree, self._measure())
        if checker:
            self._check(checker, tree)
        self.outcome.commands = tree.upload_commands(self.rehearsal)

    def _prepare(self, checker: Checker | None) -> None:
        self.watcher.progress("Checking the submission")
        definition, benchmark = self.definition, self.benchmark
        lowest, highest = definition.min_concurrency, definition.max_concurrency
        self.plan = Plan.between(lowest, highest) if highest else Plan.of(definition.concurrencies)
        self.client = Client(definition.client, self.path.absolute().parent, definition.client_timeout)
        self.options = definition.serve_options()
        self.device, self.sut_class = choose_sut(self.options)
        self.model = model = find_model(
            benchmark, definition.model, definition.trust_remote_code, definition.revision
        )
        if not model.has_tokenizer:
            raise InputError(
                f"The client counts tokens with the model's tokenizer, which {model.name} lacks."
            )
        shares_cores = self.device == "cpu" or self.rehearsal
        self.config = config = ClientConfig(
            definition, benchmark, model, self.rehearsal, self.folder, shares_cores, self.client.own_settings
        )
        self.stand_ins = list(rules.stand_ins(definition, benchmark, model, config))
        drafter = definition.point.get("speculative_decoding")
        published = checker.published(config.listing.model_name, drafter) if checker else None
        voiding = list(unpublished(definition, published))
        violations = list(rules.definition_violations(definition, config))
        violations = violations or list(rules.context_violations(definition, model, config))
        self.admit(violations, [*self.stand_ins, *rules.shortcuts(definition, config), *voiding])
        for each in voiding:
            self.remind(f"This would void a submission: {each}")
        if not self.rehearsal and (day := cohort_day(definition.target_cohort)) < date.today():
            self.remind(f"The cohort {definition.target_cohort} has passed: its day was {day}.")

    def _try_out(self) -> None:
        """The checks that need the client, and the plan that follows from its one request."""
        self.watcher.progress("Checking the client's scorers")
        refuse(missing_scorers(self.client, self.config.datasets))
        trial = self.points.one_request()
        stop_at(rules.run_violations(self.definition, trial, None))
        rows, each_takes = self.config.rows, trial.report.summary.seconds
        steps, requests, seconds = [], 0, 0.0
        for concurrency in self.plan.concurrencies:
            timed = rows * max(passes_for(concurrency, 0, rows, {}), self.definition.min_passes)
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
        )
        self.announce(steps, requests * (trial.report.folder / EVENTS_FILE).stat().st_size)

    def _least_seconds(self, concurrency: int) -> float:
        stated = self.definition.min_duration
        return official_seconds(concurrency) if stated is None else stated

    def _write(self, tree: CurveFolder, runs: list[PointRun]) -> None:
        self.watcher.progress("Writing the folder")
        outcome, upload = self.outcome, self.upload
        source = Source.of([self.sut_class], [run.result for run in runs])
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
        return CurveFolder(path, definition, listing, system_id, system, power, link, self.plan)

    def _measure(self) -> list[PointRun]:
        definition, store = self.definition, self.store

        def measure(concurrency: int) -> PointRun:
            run = self.points.measure(
                concurrency, self._least_seconds(concurrency), concurrency in self.plan.scored
            )
            stop_at(rules.run_violations(definition, run, None if self.stand_ins else self.benchmark))
            stop_at(store.mismatches())
            return run

        runs = list(map(measure, self.plan.concurrencies))
        while store.outdated:
            store.start_over()
            runs = list(map(measure, self.plan.concurrencies))
        return runs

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
