"""`sut submit` for Endpoints: plan the curve, run the client at each point, write the folder, check it."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

from qsl import InputError
from sut.backends import SUT, choose_sut
from sut.progress import Watcher
from sut.records.folder import Folder
from sut.records.result import REPORT_FILE
from sut.report.curve_page import curve_page
from sut.submission.detection import detect
from sut.submission.endpoints import rules
from sut.submission.endpoints.config import ClientConfig
from sut.submission.endpoints.definition import CurveDefinition
from sut.submission.endpoints.folder import CurveFolder
from sut.submission.endpoints.plan import Plan, official_seconds
from sut.submission.endpoints.points import PointRun, Points
from sut.submission.endpoints.system import describe_power, describe_system
from sut.submission.endpoints.tools import Checker, Client
from sut.submission.outcome import Submission, refuse, slug, stop_at
from sut.submission.questions import Ask, Questions
from sut.submission.source import Source, build_files
from sut.submission.store import RunStore
from sut.submission.upload import Upload
from sut.workloads.benchmark import load_benchmark
from sut.workloads.workload import find_model

UNOFFICIAL_NAME = "model-name-valid"  # the checker's rule
NO_COMMIT = "The client will not record its commit, which the rules want. Install it with `pip install -e`."


class CurveJob:
    def __init__(
        self,
        definition: CurveDefinition,
        beside: Path,
        root: Path,
        folder: Path,
        outcome: Submission,
        watcher: Watcher,
    ) -> None:
        """Refuses all that can be known to fail. The client runs in `beside`, the YAML file's folder."""
        self.definition, self.root, self.folder, self.outcome, self.watcher = (
            definition,
            root,
            folder,
            outcome,
            watcher,
        )
        self.beside = beside
        watcher.progress("Checking the submission")
        highest = definition.max_concurrency
        self.plan = (
            Plan.between(definition.min_concurrency, highest)
            if highest
            else Plan.of(definition.concurrencies)
        )
        self.benchmark = benchmark = load_benchmark(definition.benchmark)
        self.client = Client(definition.client, beside, definition.client_timeout)
        self.options = definition.serve_options()
        self.device, self.sut_class = choose_sut(self.options)
        self.model = model = find_model(
            benchmark, definition.model, definition.trust_remote_code, definition.revision
        )
        if not model.has_tokenizer:
            raise InputError(
                f"The client counts tokens with the model's tokenizer, which {model.name} lacks."
            )
        self.config = config = ClientConfig(definition, benchmark, model, outcome.rehearsal, folder)
        self.stand_ins = list(rules.stand_ins(definition, benchmark, model, config))
        self.shortfalls = [*self.stand_ins, *rules.shortcuts(definition, config)]
        faults = list(rules.faults_of_definition(definition, config))
        if self.shortfalls and not outcome.rehearsal:
            faults += [
                *self.shortfalls,
                "To try the steps with another model or shorter runs, add --rehearsal.",
            ]
        refuse(faults)
        build_files()

    def carry_out(self, ask: Ask | None, checker: Checker | None) -> None:
        outcome, tree = self.outcome, self._describe(ask)
        if not self.client.knows_its_commit:
            outcome.notes.append(NO_COMMIT)
            self.watcher.notice(NO_COMMIT)
        self.watcher.inform(f"The concurrencies are {', '.join(map(str, self.plan.concurrencies))}.")
        runs = self._measure()
        self.watcher.progress("Writing the folder")
        source = Source.of([self.sut_class], [run.result for run in runs])
        upload = Upload(self.root, self.folder, self.watcher)
        tree.write(runs, source, self.shortfalls if outcome.rehearsal else None, upload)
        outcome.notes += upload.notes_on(tree.path)
        points = [run.point for run in runs]
        outcome.results = [
            asdict(each) | {"folder": str(tree.curve / f"r{each.concurrency}")} for each in points
        ]
        title = f"{self.model.name} on {tree.system['system_name']}"
        page = curve_page(title, points, outcome.rehearsal, self.shortfalls)
        upload.place_text(self.root / REPORT_FILE, page)
        if checker:
            self._check(checker, tree.path)

    def _describe(self, ask: Ask | None) -> CurveFolder:
        definition, model = self.definition, self.model
        questions = Questions(self.folder / "system.json", ask, self.outcome.rehearsal)
        techniques, is_told = (
            definition.techniques,
            self.sut_class.dtype != SUT.dtype or self.options.dtype != "auto",
        )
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
        return CurveFolder(
            path, definition, listing, system_id, system, describe_power(definition, system, system_id), link
        )

    def _measure(self) -> list[PointRun]:
        definition, shares_cores = self.definition, self.device == "cpu" or self.outcome.rehearsal
        store = RunStore(self.folder, self.watcher, self.outcome.notes)
        points = Points(
            self.options,
            self.benchmark,
            self.config,
            self.client,
            definition.min_passes,
            shares_cores,
            self.beside,
            store,
            self.watcher,
        )

        def measure(concurrency: int) -> PointRun:
            seconds = (
                official_seconds(concurrency) if definition.min_duration is None else definition.min_duration
            )
            run = points.measure(concurrency, seconds, concurrency in self.plan.scored)
            stop_at(rules.faults_of_run(definition, run, None if self.stand_ins else self.benchmark))
            stop_at(store.misfits())
            return run

        runs = list(map(measure, self.plan.concurrencies))
        while store.outdated:
            store.start_over()
            runs = list(map(measure, self.plan.concurrencies))
        return runs

    def _check(self, checker: Checker, tree: Path) -> None:
        self.watcher.progress("Running the official checker")
        with Folder(self.folder, self.watcher).writing("checker.log"):
            errors = checker.errors(tree, log := self.folder / "checker.log")
        self.outcome.checked = not errors
        if self.stand_ins and [rule for rule, _ in errors] == [UNOFFICIAL_NAME]:
            self.outcome.notes.append("The official checker's only error is the unofficial model's name.")
        elif errors:
            heading = f"The official checker refuses the folder. Its output is in {log}."
            stop_at([heading, *(f"{rule}: {message}" for rule, message in errors[:10])])
