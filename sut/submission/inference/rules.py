"""What the rules forbid and the official checker lets through. Every violation comes with its remedy."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from accuracy import missed_bounds
from accuracy.readiness import sentence_need
from sut.engine.sparsity import is_pruned
from sut.engine.weights.compression import states_pruning
from sut.harness.division import FREE_IN_OPEN, forbidden, forbidden_in_closed
from sut.harness.inputs import Inputs
from sut.harness.loads.loadgen import UNPROVEN_TPOT
from sut.loadgen.logs.detail import DETAIL_LOG, DetailLog
from sut.loadgen.logs.findings import error_reasons, invalid_reasons
from sut.model_files import ModelFiles
from sut.progress import Watcher
from sut.records.declarations import Declarations, draft_facts
from sut.records.result import RunResult
from sut.submission.inference.definition import Definition
from sut.workloads.benchmark import Benchmark
from sut.workloads.rounds import load_round
from sut.workloads.workload import load_workload

_TO_OPEN = "or set `division: open`"


def definition_violations(definition: Definition, benchmark: Benchmark) -> Iterator[str]:
    if not benchmark.is_in(round := load_round(definition.round)):
        rounds = [name for name, names in benchmark.rounds.items() if benchmark.checker_name in names]
        remedy = f"Set `round: {rounds[-1]}`." if rounds else "`sut benchmarks` lists those that are."
        yield f"{benchmark.checker_name} is no benchmark of round {round.name}. {remedy}"
        return
    for key in ("target_qps", "per_scenario"):
        if unused := [name for name in getattr(definition, key) if name not in definition.scenarios]:
            yield f"{key} names {unused[0]}, which is not among the scenarios. Add it there, or remove it."
    if any(definition.options(scenario).protocol in ("text", "chat") for scenario in definition.scenarios):
        yield "A run by text or chat cannot be submitted. Use a server that gives token ids."
    if definition.division == "open":
        return
    for choices in benchmark.closed_scenarios:
        if not set(choices) & set(definition.scenarios):
            yield f"The closed division needs {' or '.join(choices)}. Add it to `scenarios:`."
    for scenario in definition.scenarios:
        if not any(scenario in choices for choices in benchmark.closed_scenarios):
            yield f"{benchmark.name} has no {scenario} in the closed division. Remove it, {_TO_OPEN}."
        yield from technique_violations(definition.for_scenario(scenario), benchmark, scenario)


def technique_violations(definition: Definition, benchmark: Benchmark, scenario: str) -> Iterator[str]:
    """`definition` is this scenario's."""
    if definition.division == "open":
        return
    declared, hardware = Declarations.of(definition.techniques.model_dump()), definition.hardware
    yield from _forbidden_techniques(declared, benchmark, scenario)
    if hardware.draft:
        flags = hardware.model_dump()
        facts = draft_facts(flags | benchmark.draft_defaults(scenario, flags))
        # A folder's name does not tell which draft it holds, so there the declared name counts.
        if declared.speculation and Path(hardware.draft).is_absolute():
            facts["speculation"] = declared.speculation
        yield from _forbidden_techniques(Declarations.of(facts), benchmark, scenario)


def compliance_tests(definition: Definition, benchmark: Benchmark) -> list[str]:
    """The open division needs none. TEST06 holds for any model, so it is run there too."""
    return [test for test in benchmark.compliance if definition.division == "closed" or test == "TEST06"]


def _forbidden_techniques(used: Declarations, benchmark: Benchmark, scenario: str) -> Iterator[str]:
    for violation, remedy in forbidden_in_closed(used, benchmark, scenario):
        yield f"{violation} {remedy}, {_TO_OPEN}."


def input_violations(inputs: Inputs) -> Iterator[str]:
    """Those that stop even a rehearsal."""
    for reason in inputs.schedule.violations:
        yield f"The {inputs.settings.scenario} run cannot be VALID. {reason}"
    for line in inputs.settings.mistaken_lines:
        yield f"{line} Mend or remove it."


def scoring_violations(
    definition: Definition, inputs: Inputs, judged: bool, watcher: Watcher
) -> Iterator[str]:
    """`inputs` are an accuracy run's. Unless they are `judged`, a rehearsal's scores need not be complete."""
    benchmark, options = inputs.benchmark, definition.options(inputs.settings.scenario, True)
    if (scorer := benchmark.official_scorer) and definition.scorer:
        return
    needs = inputs.scoring_needs(options, watcher)
    if judged and (need := sentence_need(benchmark.scoring, benchmark.bounds)):
        needs.append(need)
    yield from needs
    if needs and scorer:
        yield f"Or set `scorer:` to your copy of {scorer.script} from mlcommons/inference."


def deviations(definition: Definition, inputs: Inputs) -> Iterator[str]:
    """What makes it a rehearsal: unofficial data, or runs shorter or easier than the rules'."""
    if inputs.workload.size_violation:
        yield f"{inputs.workload.size_violation} Use the official file: `sut benchmarks` says where it is."
    if definition.division == "closed" and (
        violation := inputs.benchmark.shape_violation(inputs.workload.model)
    ):
        yield f"{violation} Use the official model, {_TO_OPEN}."
    free = FREE_IN_OPEN if definition.division == "open" else ()
    for name in () if inputs.settings.accuracy else inputs.settings.deviations:
        if name not in free:
            yield f"{name} is not as the benchmark prescribes. Remove the setting that changes it."


def other_test07_data(definition: Definition, benchmark: Benchmark) -> Iterator[str]:
    """The test would first read its file after the performance and accuracy runs."""
    if "TEST07" in compliance_tests(definition, benchmark):
        options = replace(definition.options(definition.scenarios[0]), dataset=definition.test07_dataset)
        rows = len(load_workload(benchmark, options).dataset)
        if rows != (official := benchmark.compliance_settings["TEST07"]["min_query_count"]):
            yield f"`test07_dataset:` has {rows:,} rows, and not {official:,}. Leave it to `sut fetch`."


def weight_violations(model: ModelFiles, benchmark: Benchmark) -> Iterator[str]:
    """For the closed division. Pruned weights are often stored dense, so a sample of them is looked at."""
    from safetensors import safe_open

    from sut.engine.weights.checkpoint import Safetensors

    shares_of_zeros = []
    path = model.weight_files[len(model.weight_files) // 2]
    if path.suffix == ".safetensors":
        Safetensors([path])  # names a damaged file
        with safe_open(path, "pt") as file:
            names = file.keys()
            for matrix in [file.get_slice(name) for name in names if name.endswith("_proj.weight")][:8]:
                if matrix.get_dtype() in ("F32", "F16", "BF16"):
                    shares_of_zeros.append(float((matrix[:64] == 0).float().mean()))
    pruned = states_pruning(model.settings) or is_pruned((1, share) for share in shares_of_zeros)
    return _forbidden_techniques(Declarations(pruned=pruned), benchmark, "")


def run_violations(definition: Definition, benchmark: Benchmark, result: RunResult) -> Iterator[str]:
    """Judged by LoadGen's logs, which are what gets submitted."""
    folder, title = Path(result.out), f"The {result.scenario} {result.mode} run"
    again = f"Mend the cause, or delete {folder} to have it run again."
    if result.status == "trial" or result.random_weights or result.traffic:
        yield f"{title} is a trial, or has random weights or synthetic traffic. Delete {folder}."
    elif not (folder / DETAIL_LOG).exists():
        yield f"{title} left no logs. {' '.join(result.reasons)} {again}"
    else:
        log = DetailLog.read(folder)
        reasons = error_reasons(log) + (invalid_reasons(log) if result.mode == "performance" else [])
        reasons += [reason for reason in result.reasons if reason == UNPROVEN_TPOT]
        if reasons:
            target = (
                "Change or remove its `target_qps:`. " if result.scenario in definition.target_qps else ""
            )
            yield f"{title} is INVALID. {' '.join(reasons)} {target}{again}"
    for violation, remedy in forbidden(result.declarations, "open"):
        yield f"{title} cannot be submitted. {violation} {remedy}, and delete {folder} to have it run again."
    yield from closed_violations(definition, benchmark, result.scenario, result.declarations)


def closed_violations(
    definition: Definition, benchmark: Benchmark, scenario: str, used: Declarations
) -> Iterator[str]:
    """`used` is what a run declares."""
    if definition.division == "closed":
        stated = definition.for_scenario(scenario).techniques.speculation
        if (used.draft_is_unnamed and stated) or (used.speculation_is_unseen and stated is not None):
            used = replace(used, speculation=stated, speculation_is_unseen=False)  # only the submitter knows
        yield from _forbidden_techniques(used, benchmark, scenario)


def system_violations(system: Mapping[str, str], result: RunResult) -> Iterator[str]:
    """transformers decides only while loading over how many GPUs to spread a model."""
    if (used := result.declarations.gpus_used) > int(system["accelerators_per_node"]) >= 0:
        yield (
            f"The {result.scenario} run used {used} GPUs, more than the system's description has. State "
            "`accelerators_per_node`, `accelerator_interconnect` and `system_name` under `system:`."
        )


def score_violations(
    definition: Definition, benchmark: Benchmark, scenario: str, scores: Mapping[str, float]
) -> Iterator[str]:
    if definition.division == "closed":
        for miss in missed_bounds(scores, benchmark.bounds):
            yield f"In {scenario}, {miss}. Use the reference weights in a more exact dtype, {_TO_OPEN}."
    elif definition.scorer and (absent := [metric for metric in benchmark.bounds if metric not in scores]):
        yield f"In {scenario}, the scorer gave no {absent[0]}. Check that `scorer:` is this benchmark's."
