"""`sut submit`: refuse what can be known to fail, make the runs, judge them, write the tree, check it."""

from __future__ import annotations

from dataclasses import replace
from itertools import product
from pathlib import Path

from accuracy import sentences
from accuracy.result import figures_in
from qsl import InputError
from qsl.files import user_path
from sut.backends import choose_sut
from sut.harness.inputs import Inputs
from sut.harness.scores import score_workload, write_answers
from sut.loadgen.settings.conf import Line, conf_text, read_conf
from sut.options import RunOptions
from sut.progress import Watcher
from sut.records.folder import Folder, sole_use
from sut.records.result import ANSWERS_FILE, RunResult
from sut.records.tune import CONF_FILE
from sut.submission.detection import agreed, detect
from sut.submission.endpoints.definition import CurveDefinition
from sut.submission.endpoints.job import CurveJob
from sut.submission.endpoints.tools import Checker
from sut.submission.inference import bandwidth, official, rules, system
from sut.submission.inference.compliance import verify_compliance
from sut.submission.inference.definition import Definition, suite_of
from sut.submission.inference.runs import Measured, Runs
from sut.submission.inference.tree import Tree
from sut.submission.inference.weights import Weights
from sut.submission.outcome import Stopped, Submission, refuse, slug, stop_at
from sut.submission.questions import Ask, Questions
from sut.submission.source import Source, build_files
from sut.submission.store import RunStore
from sut.submission.upload import Upload
from sut.workloads.benchmark import BUNDLED, load_benchmark
from sut.workloads.demo import demo_dataset
from sut.workloads.workload import find_model


def submit(
    path: Path | str,
    out: Path | str | None = None,
    *,
    rehearsal: bool = False,
    checker: Path | str | None = None,
    min_duration: float | None = None,
    ask: Ask | None = None,
    watcher: Watcher | None = None,
) -> Submission:
    """Call it again to resume. `ask` answers for the facts that the machine cannot tell."""
    path, watcher = user_path(path), watcher or Watcher()
    definition = (CurveDefinition if suite_of(path) == "endpoints" else Definition).read(path)
    if min_duration is not None:
        definition.min_duration = min_duration
    is_curve = isinstance(definition, CurveDefinition)
    script = official.find_checker(user_path(checker)) if checker and not is_curve else None
    curve_checker = Checker(user_path(checker)) if checker and is_curve else None
    root = user_path(out or ("rehearsal" if rehearsal else "submission")).absolute()
    outcome = Submission(rehearsal=rehearsal, out=str(root), suite=definition.suite)
    try:
        with sole_use(folder := root / "runs"):
            if isinstance(definition, CurveDefinition):
                CurveJob(definition, path.absolute().parent, root, folder, outcome, watcher).carry_out(
                    ask, curve_checker
                )
            else:
                job = _Job(definition, root, folder, outcome, bool(script), watcher)
                job.carry_out(ask)
                if script:
                    job.check(script)
    except Stopped as stop:
        outcome.status, outcome.reasons = stop.status, stop.reasons
    except OSError as error:
        raise InputError(f"The submission in {root} stopped: {error}. Finished runs are kept.") from error
    return outcome


class _Job:
    def __init__(
        self,
        definition: Definition,
        root: Path,
        folder: Path,
        outcome: Submission,
        checks: bool,
        watcher: Watcher,
    ) -> None:
        self.definition, self.outcome, self.watcher = definition, outcome, watcher
        self.root, self.folder = root, folder
        self.stores: list[RunStore] = []  # a scenario may have a backend of its own
        self.benchmark = benchmark = load_benchmark(definition.benchmark)
        if not (benchmark.official and benchmark.user_conf and benchmark.user_conf.is_relative_to(BUNDLED)):
            refuse(
                [f"{benchmark.name} is no official benchmark. Name one, with your `model:` and `dataset:`."]
            )
        definition.scenarios = list(
            dict.fromkeys(definition.scenarios or [choices[0] for choices in benchmark.closed_scenarios])
        )
        refuse(rules.faults_of_definition(definition, benchmark))
        self.upload = Upload(root, folder, watcher)
        self.tree = Tree(self.upload, definition, outcome.rehearsal)
        self.suts = {scenario: choose_sut(definition.options(scenario)) for scenario in definition.scenarios}
        self.model = find_model(
            benchmark, definition.model, definition.trust_remote_code, definition.revision
        )
        if outcome.rehearsal and not definition.dataset:
            definition.dataset = demo_dataset(self.model)
        self.inputs: dict[tuple[str, bool], Inputs] = {}
        for scenario, accuracy in product(definition.scenarios, (False, True)):
            watcher.progress(f"Checking the {scenario} runs")
            self.inputs[scenario, accuracy] = Inputs.load(definition.options(scenario, accuracy), Watcher())
        faults = [
            fault for each in self.inputs.values() for fault in rules.faults_of_inputs(definition, each)
        ]
        judged = checks or definition.division == "closed" or not outcome.rehearsal
        faults += rules.faults_of_scoring(
            definition, self.inputs[definition.scenarios[0], True], judged, watcher
        )
        short = [fault for each in self.inputs.values() for fault in rules.shortfalls(definition, each)]
        self.shortfalls = list(dict.fromkeys(short))
        if short and not outcome.rehearsal:
            faults += [*short, "To try the steps with other data or shorter runs, add --rehearsal."]
        refuse(faults)
        for (scenario, accuracy), inputs in self.inputs.items():
            inputs.check_against(
                self.suts[scenario][1], inputs.setup(definition.options(scenario, accuracy), Watcher(), None)
            )
        if definition.division == "closed" and any(each.needs_weights for _, each in self.suts.values()):
            refuse(rules.faults_of_weights(self.model, benchmark))
        build_files()  # an installation that lacks them is refused now, and not after the runs

    def carry_out(self, ask: Ask | None) -> None:
        definition, tree, checker_name = self.definition, self.tree, self.benchmark.checker_name
        self._show_commands()
        questions = Questions(self.folder / "system.json", ask, self.outcome.rehearsal)
        detected, weights = [], {}
        for scenario, (device, sut_class) in self.suts.items():
            detected.append(detect(device, definition.for_scenario(scenario).hardware))
            weights[scenario] = Weights.inquire(definition, scenario, sut_class, self.model, questions)
            refuse(rules.faults_of_techniques(weights[scenario].definition, self.benchmark, scenario))
        known = agreed(detected) | {"system_type": self.benchmark.system_type}
        described = system.describe_system(definition, known, questions)
        system_id = definition.system_id or slug(described["system_name"])
        network = bandwidth.inquire(definition, self.benchmark, system_id, described, questions)
        questions.require_answers()
        if network and not self.outcome.rehearsal and (reminder := bandwidth.reminder(network)):
            self.watcher.notice(reminder)
            self.outcome.notes.append(reminder)

        results = [self._measure(scenario) for scenario in definition.scenarios]
        self._stop_at_changes()
        stop_at(fault for each in results for fault in rules.faults_of_system(described, each.performance))

        self.watcher.progress("Writing the tree")
        model_name = checker_name
        tree.mark(self.shortfalls)
        if definition.division == "open":
            own = slug(f"{Path(self.model.name).name}-{checker_name}") if definition.model else checker_name
            model_name = definition.model_name or own
            tree.add_mapping(model_name, checker_name)
        tree.add_system(system_id, described)
        runs = [run for each in results for run in (each.performance, each.accuracy)]
        code = Source.of([sut_class for _, sut_class in self.suts.values()], runs)
        source, sections = tree.add_source(checker_name, code, runs[0].versions), {}
        for scenario, measured in zip(definition.scenarios, results, strict=True):
            measurements = weights[scenario].measurements(measured.performance)
            folder = tree.add_result(system_id, model_name, measured, measurements, source)
            self.outcome.add(measured, folder)
            if network:
                sections[folder] = bandwidth.section(network, self.benchmark, Path(measured.performance.out))
        tree.drop_unused_source()
        tree.add_calibration()
        if sections:
            tree.add_bandwidth(sections)
        self.outcome.notes += self.upload.notes_on(tree.folder)

    def _show_commands(self) -> None:
        """A YAML file may come from anyone, so what it will run is shown before any question or run."""
        for scenario, (_, sut_class) in self.suts.items():
            if (options := self.definition.options(scenario)).starts_server:
                sut_class.probe_setup(self.inputs[scenario, False].setup(options, self.watcher, None))

    def check(self, script: Path) -> None:
        self.watcher.progress("Running the official checker")
        unofficial = any(inputs.workload.size_fault for inputs in self.inputs.values())
        with Folder(self.folder, self.watcher).writing("checker.log", "checker.csv"):
            faults = official.checker_faults(
                script, self.root, self.definition, self.folder / "checker.log", skip_dataset_size=unofficial
            )
        self.outcome.checked = not faults
        stop_at(faults)

    def _measure(self, scenario: str) -> Measured:
        options = self.definition.options(scenario)
        inputs = self.inputs[scenario, False]
        if scenario == "Offline" and inputs.workload.size_fault:
            options = self._one_pass(options, len(inputs.workload.dataset))
            inputs = Inputs.load(options, Watcher())
        self.stores.append(store := RunStore(self.folder, self.watcher, self.outcome.notes))
        while not (measured := self._run_all(scenario, options, Runs(store, inputs, self.watcher))):
            store.start_over()
        return measured

    def _run_all(self, scenario: str, options: RunOptions, runs: Runs) -> Measured | None:
        """None if a run shows that the backend has changed since a kept one, which must then be repeated."""
        definition = self.definition
        accuracy_options = definition.options(scenario, accuracy=True)
        performance = self._judged(runs.performance(options))
        user_conf = Path(performance.out, CONF_FILE)
        accuracy = self._judged(runs.accuracy(accuracy_options, user_conf))
        if runs.store.outdated:
            return None
        accuracy_txt = self._accuracy_txt(accuracy)
        measured = Measured(performance, accuracy, user_conf, accuracy_txt, figures_in(accuracy_txt))
        stop_at(rules.faults_of_scores(definition, self.benchmark, scenario, measured.scores))
        for test in rules.compliance_tests(definition, self.benchmark):
            own = replace(options, dataset=definition.test07_dataset) if test == "TEST07" else options
            tested = self._finished(runs.compliance(test, own, user_conf))
            if runs.store.outdated:
                return None
            logs = Path(tested.out)
            measured.compliance.append(verdict := verify_compliance(test, logs, own, self.watcher))
            again = f"Mend the cause, and delete {logs} to have it run again."
            stop_at(f"{test} fails in {scenario}. {reason} {again}" for reason in verdict.reasons)
        return measured

    def _one_pass(self, options: RunOptions, rows: int) -> RunOptions:
        """A rehearsal's Offline run need not repeat a small dataset up to the official count."""
        lines = read_conf(options.user_conf) if options.user_conf else []
        if not any(line.key == "min_query_count" and line.scenario in ("*", "Offline") for line in lines):
            lines.append(Line("*", "Offline", "min_query_count", str(rows)))
        Folder(self.folder, self.watcher).write("rehearsal.conf", conf_text(lines))
        return replace(options, user_conf=self.folder / "rehearsal.conf")

    def _stop_at_changes(self) -> None:
        """Earlier scenarios count too, since the tree has one source and one system."""
        stop_at(fault for store in self.stores for fault in store.misfits())

    def _finished(self, result: RunResult) -> RunResult:
        if result.status == "failed":
            raise Stopped("failed", [*result.reasons, "The same command resumes with this run."])
        self._stop_at_changes()
        return result

    def _judged(self, result: RunResult) -> RunResult:
        stop_at(rules.faults_of_run(self.definition, self.benchmark, self._finished(result)))
        return result

    def _accuracy_txt(self, result: RunResult) -> str:
        """Scored from LoadGen's log each time, since the run's own accuracy.txt may have been edited."""
        if self.definition.scorer and self.benchmark.official_scorer:
            self.watcher.progress("Running the official scorer")
            return official.official_accuracy_txt(
                self.definition, self.benchmark.official_scorer, result, self.watcher
            )
        inputs = self.inputs[result.scenario, True]
        options, answers = self.definition.options(result.scenario, True), Path(result.out, ANSWERS_FILE)
        scored = score_workload(result, inputs, options, self.watcher)
        if inputs.benchmark.scoring.runs_programs:  # the run's own scoring may have been interrupted
            with Folder(result.out, self.watcher).writing(ANSWERS_FILE):
                write_answers(answers, scored, inputs.workload, self.watcher)
        for metric, why in scored.unscored.items():
            unscored = f"In {result.scenario}, {metric} is not scored: {why}"
            if (
                metric in inputs.benchmark.bounds and sentences.NEED not in why
            ):  # that was judged at the start
                raise Stopped("refused", [unscored])
            self.outcome.notes.append(f"{unscored}.")
        return scored.accuracy_txt()
