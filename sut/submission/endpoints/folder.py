"""The folder that MLCommons' checker reads, in which each point is also a run that its uploader takes.

The client's own files go into it unchanged.
"""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from sut.backends.base import WARM_UP_SAMPLES
from sut.records.endpoints import ACCURACY_FILE, CONFIG_FILE, SUMMARY_FILE
from sut.records.storage import json_text, write_whole
from sut.submission.documents import MARKER, plain, rehearsal_marker
from sut.submission.endpoints.config import STAND_IN, Json, merged
from sut.submission.endpoints.definition import CurveDefinition
from sut.submission.endpoints.listing import Listing
from sut.submission.endpoints.plan import Plan
from sut.submission.endpoints.points import PointRun
from sut.submission.precision import held_precision
from sut.submission.source import Source
from sut.submission.upload import Upload, copy_files

SOURCE, DOCS = "src/llm-sut", "docs"
POWER_FILE, UPLOADER = "system_power.json", "endpoints-submission-cli"


@dataclass(frozen=True)
class CurveFolder:
    path: Path
    definition: CurveDefinition
    listing: Listing | None  # None where the model or the data is a stand-in
    system_id: str
    system: Json
    power: Json | None
    link_to_model: str
    plan: Plan
    load_pattern: str
    model_settings: Json

    @property
    def model_name(self) -> str:
        return self.listing.model_name if self.listing else STAND_IN

    @property
    def curve(self) -> Path:
        return self.path / "results" / self.system_id / self.model_name

    @property
    def points(self) -> list[Path]:
        return [self.curve / f"r{each}" for each in self.plan.concurrencies]

    @property
    def availability(self) -> str:
        return self.system["system_availability_status"].lower()

    def upload_commands(self, rehearsal: bool) -> list[str]:
        """The first prints an ID for each point, and the second takes them all."""
        division, test = self.definition.division.lower(), ["--test"] * rehearsal
        create = shlex.join([UPLOADER, "runs", "create", *test, "--path", f"{self.curve}/r"])
        words = [UPLOADER, "submissions", "create", *test, "--division", division]
        words += [
            "--scenario",
            "con" if division == "serviced" else "cop",
            "--availability",
            self.availability,
        ]
        if self.availability == "preview":
            words += ["--target-availability-date", self.system["target_availability_date"]]
        words += ["--shared-src", str((self.path / SOURCE).parent), "--shared-docs", str(self.path / DOCS)]
        numbers = self.plan.concurrencies
        return [
            f"for n in {' '.join(map(str, numbers))}; do {create}$n; done",
            shlex.join(words) + "".join(f" --run-ids ID_OF_R{each}" for each in numbers),
        ]

    def write(
        self, runs: Sequence[PointRun], source: Source, deviations: list[str] | None, upload: Upload
    ) -> None:
        """`deviations` is None unless it is a rehearsal."""
        if deviations is not None:  # first, so that no result is ever unmarked
            upload.place_text(self.path / MARKER, rehearsal_marker(deviations))

        def fill_results(folder: Path) -> None:
            for run in runs:
                self._add_point(folder / self.model_name / f"r{run.concurrency}", run, runs[-1].concurrency)
            if self.power:
                for each in (folder, *(folder / self.model_name).iterdir()):
                    write_whole(each / POWER_FILE, json_text(self.power) + "\n")

        upload.place(self.path / SOURCE, partial(source.copy_to, further="`docs/README.md` has the method."))
        upload.place(self.curve.parent, fill_results)
        upload.place_text(self.path / DOCS / "README.md", self._method(runs[-1]))
        upload.place_text(self.path / DOCS / "software_disclosure.md", self._software())
        if deviations is None:
            upload.remove(self.path / MARKER)

    def _add_point(self, folder: Path, run: PointRun, highest: int) -> None:
        for name in (CONFIG_FILE, SUMMARY_FILE, *[ACCURACY_FILE] * (run.report.scored or run.report.agentic)):
            places = name, Path(name).name  # the uploader's, and the checker's
            copy_files(dict.fromkeys(places, run.report.folder / name), folder)
        heading = {"division": self.definition.division, "max_supported_concurrency": highest}
        system = {"submitter_org_names": self.definition.submitter} | self.system | heading
        write_whole(folder / "system_desc.json", json_text(system) + "\n")
        # The submitter's keys add to the description, and never change what was measured.
        stated = merged(self._description(run), self.definition.point)
        point = merged(stated, heading | self._facts(run, highest))
        write_whole(folder / "point.yaml", yaml.safe_dump(point, sort_keys=False))

    def _description(self, run: PointRun) -> Json:
        steps = [f"While loading, each replica answers {WARM_UP_SAMPLES} synthetic prompts."]
        if run.result.device == "endpoint":
            steps = ["Before the client starts, a few synthetic prompts check the server."]
        no_warm_up = dict.fromkeys(("duration_s", "requests_issued", "requests_completed", "concurrency"), 0)
        return {
            "dataset_name": self.listing.dataset if self.listing else STAND_IN,
            "dataset_type": "Performance",
            "dataset_link": self.listing.dataset_link if self.listing else "none",
            "model_precision": self._precision(run),
            "link_to_model": self.link_to_model,
            "warmup": no_warm_up | {"data_source": "none", "initialization_steps": steps},
        }

    def _facts(self, run: PointRun, highest: int) -> Json:
        seeds = self.definition.seeds
        ran: Any = yaml.safe_load((run.report.folder / CONFIG_FILE).read_bytes())
        return {
            "concurrency": run.concurrency,
            "region": self.plan.region_of(run.concurrency),
            "offline": "elected" if run.concurrency == highest and not run.report.agentic else "none",
            "dataset": self.listing.dataset if self.listing else STAND_IN,
            "model_name": self.model_name,
            "shared_src": SOURCE,
            "shared_docs": DOCS,
            "seed_set": seeds.id,
            "target_cohort": self.definition.target_cohort,
            **({"steady_state": steady.disclosure()} if (steady := run.steady) else {}),
            "runtime_settings": {
                "load_pattern": self.load_pattern,
                "stream_all_chunks": ran["settings"]["client"].get("stream_all_chunks"),
                "runtime": seeds.model_dump(exclude={"id"}),
            },
        }

    def _precision(self, run: PointRun) -> str:
        return self.definition.techniques.precision(held_precision(run.result, self.model_settings))

    def _method(self, run: PointRun) -> str:
        result, techniques = run.result, self.definition.techniques
        facts = {
            "Engine": f"{result.engine}, on {result.device}",
            "Precision": self._precision(run),
            "Settings": self.definition.hardware.model_dump(mode="json", exclude_defaults=True) or None,
            "Quantisation": techniques.quantisation,
            "Prefix cache": "on, and empty at the start of each point" * result.declarations.kv_reuse,
            "Retraining": techniques.retraining,
            "The client's commit": run.report.summary.git_sha,
        }
        return (
            "# Method\n\nMLCommons' client measured each point, with the `config.yaml` in its folder. "
            "An accuracy run followed its performance run at once, on the same server."
            + " The highest concurrency is elected as the Offline point." * (not run.report.agentic)
            + f"\n\n{_listed(facts)}"
        )

    def _software(self) -> str:
        (node,) = self.system["node_types"]
        facts = {
            "Serving framework": self.system["serving_framework"],
            "Libraries": node.get("other_software_stack"),
            "Driver": node["driver"],
            "Operating system": node["operating_system"],
            "Container": node.get("container_link"),
        }
        return f"# Software disclosure\n\n{_listed(facts)}"


def _listed(facts: Json) -> str:
    return "".join(f"- {name}: {plain(value)}\n" for name, value in facts.items() if value)
