"""The fields of an Inference submission's system description."""

from __future__ import annotations

import difflib

from qsl import InputError
from sut.submission.inference.definition import Definition
from sut.submission.questions import Questions
from sut.submission.system import SystemDescription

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
_NUMBERS = ("number_of_nodes", "accelerators_per_node")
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
# The rules and the checker know these too. They are written only where they are stated.
_FURTHER = (
    "host_processor_vcpu_count",
    "power_management",
    "filesystem",
    "boot_firmware_version",
    "management_firmware_version",
    "other_hardware",
    "number_of_type_nics_installed",
    "nics_enabled_firmware",
    "nics_enabled_os",
    "nics_enabled_connected",
    "network_speed_mbit",
    "power_supply_quantity_and_rating_watts",
    "power_supply_details",
    "disk_drives",
    "disk_controllers",
    "system_power_only",
    "system_power_capacity",
    "network_type",
    "network_media",
    "network_rate",
    "network_protocol",
    "network_topology",
    "number_connections",
    "nic_loadgen",
    "number_nic_loadgen",
    "net_software_stack_loadgen",
    "nic_sut",
    "number_nic_sut",
    "net_software_stack_sut",
)
_FIELDS = (*REQUIRED, *OPTIONAL, *_FURTHER)
_MISSPELT = 0.9  # a name that is this like a field's is taken for a slip, and any other for a new field


def describe_system(definition: Definition, known: dict[str, str], questions: Questions) -> dict[str, str]:
    heading = {"submitter": definition.submitter, "division": definition.division}
    known = heading | dict.fromkeys((*REQUIRED, *OPTIONAL), "") | known
    system = SystemDescription(known, _stated_fields(definition, heading), _NUMBERS, questions)
    for name, hint in REQUIRED.items():
        if name.startswith("accelerator_") and system.fields["accelerators_per_node"] == "0":
            system.fields[name] = system.fields[name] or "N/A"
        system.require({name: hint})
    return system.fields


def _stated_fields(definition: Definition, heading: dict[str, str]) -> dict[str, str]:
    """A published description may be pasted whole. The checker allows fields that it does not know."""
    stated = dict(definition.system)
    for name, value in heading.items():
        if (other := stated.pop(name, value)).lower() != value.lower():
            raise InputError(f"`system:` has {other!r} as its {name}, and the file {value!r}. Remove it.")
    # It is left out, since the checker wants the network division's fields wherever it has a value.
    if stated.pop("is_network", "").lower() not in ("", "false", "no"):
        raise InputError("`is_network` is for the network division, which llm-sut lacks. Remove it.")
    for name in stated:
        guesses = difflib.get_close_matches(name.lower(), _FIELDS, n=1, cutoff=_MISSPELT)
        if guesses and name not in _FIELDS:
            raise InputError(f"The system description has no field {name}. Did you mean {guesses[0]}?")
    return stated
