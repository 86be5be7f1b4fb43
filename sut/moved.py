"""Keeps the import paths of release 0.1.0 working for the modules that have moved since."""

from __future__ import annotations

import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each old module, and the modules that now hold its names.
MOVED = {
    "sut.engine.architecture": ["sut.engine.models"],
    "sut.engine.padded": ["sut.engine.hf.loading"],
    "sut.generation.options": ["sut.options.generation"],
    "sut.harness.benchmark": ["sut.harness.workloads.benchmark"],
    "sut.harness.checking": ["sut.harness.runs.checking"],
    "sut.harness.conf": ["sut.harness.settings.conf"],
    "sut.harness.demo": ["sut.harness.workloads.demo"],
    "sut.harness.explain": ["sut.harness.logs.explain"],
    "sut.harness.findings": ["sut.harness.logs.findings"],
    "sut.harness.scoring": ["sut.harness.runs.scoring"],
    "sut.harness.supervisor": ["sut.harness.runs.running", "sut.harness.supervision.supervisor"],
    "sut.harness.workload": ["sut.harness.workloads.workload"],
    "sut.report.page": ["sut.pages.page"],
    "sut.result": ["sut.records.result"],
}


class MovedModules:
    """A finder and loader for `sys.meta_path`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        names: dict[str, Any] = {}
        for home in MOVED[module.__name__]:
            names |= vars(importlib.import_module(home))
        vars(module).update({name: value for name, value in names.items() if not name.startswith("_")})
