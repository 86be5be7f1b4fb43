"""An Inference submission: each scenario's runs, the tree, and the official checker."""

from __future__ import annotations

from dataclasses import replace
from itertools import product
from pathlib import Path

from accuracy import sentences
from accuracy.result import figures_in
from qsl.wording import counted
from sut.backends import choose_sut
from sut.backends.replicas.placement import ResourceRequest
from sut.harness.inputs import Inputs, probe_hardware
from sut.harness.scores import score_workload, write_answers
from sut.loadgen.settings.conf import Line, conf_text, read_conf
from sut.options import RunOptions
from sut.progress import Watcher
from sut.records.folder import Folder
from sut.records.result import ANSWERS_FILE, RunResult
from sut.records.tune import CONF_FILE
from sut.submission.detection import agreed, detect
from sut.submission.inference import bandwidth, official, rules
from sut.submission.inference.compliance import verify_compliance
from sut.submission.inference.definition import Definition
from sut.submission.inference.runs import Measured, Runs
from sut.submission.inference.system import describe_system
from sut.submission.inference.tree import Tree
from sut.submission.inference.weights import Weights
from sut.submission.job import Job
from sut.submission.outcome import Stopped, refuse, slug, stop_at
from sut.submission.source import Source
from sut.submission.store import RunStore
from sut.wording import duration
from sut.workloads.benchmark import BUNDLED
from sut.workloads.demo import demo_dataset
from sut.workloads.rounds import bundled_rounds, load_round
from sut.workloads.workload import model_of

LOGGED_BYTES = 8  # of a token in an accuracy log


class InferenceJob(Job):
    definition: Definition

    def carry_out(self) -> None:
        script = self._begin()
        self._show_commands()
        self._inquire()
        self._plan()
        if self.outcome.dry_run:
            return
        self.stores: list[RunStore] = []  # a scenario may have a backend of its own
        results = [self._measure(scenario) for scenario in self.definition.scenarios]
        self._stop_at_changes()
        for each in results:
            stop_at(rules.system_violations(self.system, each.performance))
        self._write(results)
        if script:
            self._check(script, any(inputs.workload.size_violation for inputs in self.inputs.values()))

    def _begin(self) -> Path | None:
        """Checks the file. Returns the checker's script, if there is one."""
        script = self.checker and official.find_checker(self.checker)
        if not (
            script or self.rehearsal or (round := load_round(self.definition.round)).name in bundled_rounds()
        ):
            refuse([f"Only the checker can confirm the seeds of round {round.name}. Give --checker."])
        self._prepare()
        if script:
            refuse(official.round_violations(script, self.definition, self.benchmark))
        return script

    def _prepare(self) -> None:
        definition, benchmark, watcher = self.definition, self.benchmark, self.watcher
        if not (benchmark.official and benchmark.user_conf and benchmark.user_conf.is_relative_to(BUNDLED)):
            refuse(
                [f"{benchmark.name} is no official benchmark. Name one, with your `model:` and `dataset:`."]
            )
        definition.scenarios = list(
            dict.fromkeys(definition.scenarios or [choices[0] for choices in benchmark.closed_scenarios])
        )
        refuse(rules.definition_violations(definition, benchmark))
        if "TEST07" in rules.compliance_tests(definition, benchmark):
            definition.test07_dataset = definition.test07_dataset or benchmark.fetched("test07_dataset")
        if "accuracy_dataset" in benchmark.downloads and not self.rehearsal:  # or `dataset:` would serve both
            definition.accuracy_dataset = definition.accuracy_dataset or benchmark.fetched("accuracy_dataset")
        self.tree = Tree(self.upload, definition, self.rehearsal)
        self.suts = {scenario: choose_sut(definition.options(scenario)) for scenario in definition.scenarios}
        self.model = model_of(benchmark, definition.options(definition.scenarios[0]))
        if self.rehearsal and not definition.dataset:
            definition.dataset = demo_dataset(self.model)
        self.inputs: dict[tuple[str, bool], Inputs] = {}
        for scenario, accuracy in product(definition.scenarios, (False, True)):
            watcher.progress(f"Checking the {scenario} runs")
            self.inputs[scenario, accuracy] = Inputs.load(definition.options(scenario, accuracy), Watcher())
        all_inputs, of_accuracy = self.inputs.values(), self.inputs[definition.scenarios[0], True]
        violations = [found for each in all_inputs for found in rules.input_violations(each)]
        judged = bool(self.checker) or definition.division == "closed" or not self.rehearsal
        violations += rules.scoring_violations(definition, of_accuracy, judged, watcher)
        deviations = [found for each in all_inputs for found in rules.deviations(definition, each)]
        self.admit(violations, [*deviations, *rules.other_test07_data(definition, benchmark)])
        for (scenario, accuracy), inputs in self.inputs.items():
            setup = inputs.setup(definition.options(scenario, accuracy), Watcher(), None)
            inputs.check_against(self.suts[scenario][1], setup)
        if definition.division == "closed" and any(each.needs_weights for _, each in self.suts.values()):
            refuse(rules.weight_violations(self.model, benchmark))

    def _inquire(self) -> None:
        """Settles all that the tree says beside the runs."""
        definition, benchmark, questions = self.definition, self.benchmark, self.questions
        detected, self.weights = [], {}
        for scenario, (device, sut_class) in self.suts.items():
            detected.append(detect(device, definition.for_scenario(scenario).hardware))
            self.weights[scenario] = Weights.inquire(definition, scenario, sut_class, self.model, questions)
            refuse(rules.technique_violations(self.weights[scenario].definition, benchmark, scenario))
        known = agreed(detected) | {"system_type": benchmark.system_type}
        self.system = describe_system(definition, known, questions)
        self.system_id = definition.system_id or slug(self.system["system_name"])
        self.network = bandwidth.inquire(definition, benchmark, self.system_id, self.system, questions)
        questions.require_answers()
        if self.network and not self.rehearsal and (reminder := bandwidth.reminder(self.network)):
            self.remind(reminder)

    def _plan(self) -> None:
        tests, steps = rules.compliance_tests(self.definition, self.benchmark), []
        seconds, logged_tokens = 0.0, 0
        for scenario in self.definition.scenarios:
            timed, scored = self.inputs[scenario, False], self.inputs[scenario, True]
            rows, rate = len(scored.workload.dataset), self.definition.options(scenario).target_qps
            least = timed.settings.test.min_duration_ms / 1000
            seconds += least + (rows / rate if rate else 0)
            logged_tokens += rows * scored.workload.rules.max_new_tokens
            runs = [f"a performance run of at least {duration(least)}", f"accuracy on {counted(rows, 'row')}"]
            steps.append(f"{scenario}: {', '.join([*['tuning'] * (not rate), *runs, *tests])}")
        untimed = "Loading, compliance tests, and tuning and accuracy where no `target_qps:` is stated"
        steps.append(f"The whole takes at least {duration(seconds)}. {untimed}, come on top.")
        self.announce(steps, logged_tokens * LOGGED_BYTES)

    def _open_tree(self, runs: list[RunResult]) -> tuple[str, str]:
        """Writes what comes before the results. Returns the model's folder and the source's."""
        self.watcher.progress("Writing the tree")
        definition, tree, checker_name = self.definition, self.tree, self.benchmark.checker_name
        model_name = checker_name
        tree.mark(self.deviations)
        if definition.division == "open":
            own = slug(f"{Path(self.model.name).name}-{checker_name}") if definition.model else checker_name
            model_name = definition.model_name or own
            tree.add_mapping(model_name, checker_name)
        tree.add_system(self.system_id, self.system)
        code = Source.of(runs, load_round(definition.round))
        return model_name, tree.add_source(checker_name, code)

    def _write(self, results: list[Measured]) -> None:
        runs = [run for each in results for run in (each.performance, each.accuracy)]
        (model_name, source), tree, sections = self._open_tree(runs), self.tree, {}
        for measured in results:
            run = measured.performance
            measurements = self.weights[run.scenario].measurements(run)
            folder = tree.add_result(self.system_id, model_name, measured, measurements, source)
            self.outcome.results.append(measured.summary() | {"folder": str(folder)})
            if self.network:
                sections[folder] = bandwidth.section(self.network, self.benchmark, Path(run.out))
        if sections:
            tree.add_bandwidth(sections)
        self._close_tree()

    def _close_tree(self) -> None:
        self.tree.drop_unused_source()
        self.tree.add_calibration()
        self.outcome.notes += self.upload.notes_on(self.tree.folder)

    def _show_commands(self) -> None:
        """A YAML file may come from anyone, so what it will run is shown before any question or run.

        A dry run also makes the checks of the hardware with which each run starts.
        """
        for scenario, (device, sut_class) in self.suts.items():
            if (options := self.definition.options(scenario)).starts_server or self.outcome.dry_run:
                if resources := ResourceRequest.of(options, device, sut_class):
                    options = replace(options, replicas=resources.replicas)
                setup = self.inputs[scenario, False].setup(options, self.watcher, None)
                probe_hardware(sut_class, setup, resources)

    def _check(self, script: Path, unofficial_data: bool) -> None:
        self.watcher.progress("Running the official checker")
        with Folder(self.folder, self.watcher).writing("checker.log", "checker.csv"):
            log = self.folder / "checker.log"
            errors = official.checker_errors(script, self.root, self.definition, log, unofficial_data)
        self.outcome.checked = not errors
        stop_at(errors)

    def _measure(self, scenario: str) -> Measured:
        options = self.definition.options(scenario)
        inputs = self.inputs[scenario, False]
        if scenario == "Offline" and inputs.workload.size_violation:
            options = self._one_pass(options, len(inputs.workload.dataset))
            inputs = Inputs.load(options, Watcher())
        self.stores.append(store := self.new_store())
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
        stop_at(rules.score_violations(definition, self.benchmark, scenario, measured.scores))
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
        stop_at(violation for store in self.stores for violation in store.mismatches())

    def _finished(self, result: RunResult) -> RunResult:
        if result.status == "failed":
            raise Stopped("failed", [*result.reasons, "The same command resumes with this run."])
        self._stop_at_changes()
        return result

    def _judged(self, result: RunResult) -> RunResult:
        stop_at(rules.run_violations(self.definition, self.benchmark, self._finished(result)))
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
            # What the sentences need was judged at the start.
            if metric in inputs.benchmark.bounds and sentences.NEED not in why:
                raise Stopped("refused", [unscored])
            self.outcome.notes.append(f"{unscored}.")
        return scored.accuracy_txt()
