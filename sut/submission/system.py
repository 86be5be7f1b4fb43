"""The system description: what was detected, then what the submitter states or is asked."""

from __future__ import annotations

import difflib
import json
from collections.abc import Callable
from pathlib import Path

from qsl import InputError
from sut.records.storage import read_json, write_whole
from sut.submission.definition import Definition

Ask = Callable[[str], str]
STATUSES = ("available", "preview", "rdi")
# The fields that may not be empty, each with what to say of it.
REQUIRED = {
    "status": "available, preview or rdi",
    "system_type": "datacenter or edge",
    "system_name": "the name in the results table",
    "number_of_nodes": "a number",
    "host_processor_model_name": "the processor",
    "host_processors_per_node": "sockets",
    "host_processor_core_count": "cores per socket",
    "host_memory_capacity": "such as 512 GB",
    "host_memory_configuration": "such as 16 x 32 GB DDR5-4800",
    "host_storage_capacity": "such as 2 TB",
    "host_storage_type": "such as NVMe SSD",
    "host_networking": "such as 100 Gb Ethernet",
    "host_network_card_count": "a number",
    "host_networking_topology": "such as Ethernet on a switch",
    "accelerators_per_node": "a number, 0 if there are none",
    "accelerator_model_name": "the card",
    "accelerator_memory_capacity": "per card",
    "accelerator_memory_configuration": "such as HBM3",
    "accelerator_host_interconnect": "such as PCIe Gen5 x16",
    "accelerator_interconnect": "such as NVLink",
    "cooling": "such as air",
    "framework": "the inference software",
    "operating_system": "with its version",
    "other_software_stack": "libraries and drivers",
}
_REHEARSAL_DEFAULTS = {"status": "rdi", "number_of_nodes": "1", "accelerators_per_node": "1"}
OPTIONAL = (
    "system_type_detail",
    "host_processor_frequency",
    "host_processor_caches",
    "host_processor_interconnect",
    "accelerator_frequency",
    "accelerator_interconnect_topology",
    "accelerator_on-chip_memories",
    "hw_notes",
    "sw_notes",
)


def describe_system(
    definition: Definition, known: dict[str, str], answers_file: Path, ask: Ask | None, rehearsal: bool
) -> dict[str, str]:
    """Answers are kept in `answers_file`, so that a resumed submission asks nothing twice."""
    for name in definition.system:
        if name not in (*REQUIRED, *OPTIONAL):
            guess = difflib.get_close_matches(name, (*REQUIRED, *OPTIONAL), n=1, cutoff=0)[0]
            raise InputError(f"The system description has no field {name}. Did you mean {guess}?")
    answers = read_json(answers_file, dict[str, str]) if answers_file.exists() else {}
    system = dict.fromkeys((*REQUIRED, *OPTIONAL), "") | known | answers | definition.system
    missing = []
    for name, hint in REQUIRED.items():
        if name.startswith("accelerator_") and system["accelerators_per_node"] == "0":
            system[name] = system[name] or "N/A"
        if rehearsal and _is_unusable(name, system[name]) and name not in definition.system:
            system[name] = _REHEARSAL_DEFAULTS.get(name, "not stated")
        while ask and _is_unusable(name, system[name]):
            system[name] = ask(f"{name} ({hint})").strip()
            if not _is_unusable(name, system[name]):
                answers[name] = system[name]
                write_whole(answers_file, json.dumps(answers, indent=2))
        if _is_unusable(name, system[name]):
            missing.append(f"  {name}:  # {hint}")
    if missing:
        lines = "\n".join(missing)
        raise InputError(f"The machine cannot tell these. State them in the YAML file:\nsystem:\n{lines}")
    return {"submitter": definition.submitter, "division": definition.division} | system


def _is_unusable(name: str, value: str) -> bool:
    if name == "status":
        return value.lower() not in STATUSES
    if name == "system_type":
        return value not in ("datacenter", "edge", "datacenter,edge", "edge,datacenter")
    return not (value.isdecimal() if name in ("number_of_nodes", "accelerators_per_node") else value.strip())
