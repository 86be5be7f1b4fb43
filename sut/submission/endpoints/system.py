"""system_desc.json and system_power.json."""

from __future__ import annotations

from qsl import InputError
from qsl.wording import counted
from sut.records.storage import read_json
from sut.submission.endpoints.config import Json
from sut.submission.endpoints.definition import CurveDefinition
from sut.submission.questions import NOT_STATED, Questions
from sut.submission.system import SHORT_NAME, UNKNOWN_COUNT, SystemDescription

_REQUIRED = {
    "system_name": "the name in the results",
    "system_availability_status": "available, preview or rdi",
    "number_of_nodes": "a number",
    "host_processor_core_count": "cores per socket",
    "host_memory_configuration": "such as 16 x 32 GB DDR5-4800",
    "host_network_card_count": "such as 2",
    "accelerators_per_node": "a number, 0 if there are none",
    "driver": "the accelerator's, with its version",
    "serving_framework": "with its version, such as vLLM 0.36.0",
    "operating_system": "with its version",
    "filesystem": "such as ext4",
    "cooling": "air or liquid",
    "tensor_parallel": "cards that share a copy of the model",
    "data_parallel": "copies of the model",
}
_OF_ACCELERATORS = {
    "accelerator_model_name": "such as NVIDIA H200",
    "other_software_stack": "the compute library and its build, such as CUDA 13.0",
}
_BY_STATUS = {
    "available": {"availability_url": "where the system is offered"},
    "preview": {"target_availability_date": "as YYYY-MM-DD"},
}
_NUMBERS = (
    *("number_of_nodes", "accelerators_per_node", "host_processors_per_node", "batch"),
    *("host_processor_core_count", "host_processor_vcpu_count"),
    *("tensor_parallel", "pipeline_parallel", "expert_parallel", "data_parallel"),
)
_OF_A_NODE = (
    *("number_of_nodes", "driver", "filesystem", "cooling", "operating_system", "inference_backend"),
    *("container_link", "other_hardware", "other_software_stack", "hw_notes", "sw_notes"),
)


def describe_system(definition: CurveDefinition, detected: dict[str, str], questions: Questions) -> Json:
    """For a system whose nodes are all alike."""
    known = {name: value for name, value in detected.items() if value}
    if "framework" in known:  # `sut serve`, on this machine
        known["serving_framework"] = known.pop("framework")
    if "accelerators_per_node" in known:  # one of our own SUTs. A user's may split the model in any way
        hardware = definition.hardware
        known |= {
            "tensor_parallel": str(hardware.tensor_parallel or 1),
            "data_parallel": str(hardware.replicas or 1),
            "pipeline_parallel": "1",
            "expert_parallel": "1",
        }
        known |= {"driver": "N/A"} if known["accelerators_per_node"] == "0" else {}
    system = SystemDescription(known, definition.system, _NUMBERS, questions)
    system.require(_REQUIRED)
    system.require(_BY_STATUS.get(system.fields["system_availability_status"].lower(), {}))
    if system.fields["accelerators_per_node"] != "0":
        system.require(_OF_ACCELERATORS)
    questions.require_answers()
    fields = {name: value for name, value in system.fields.items() if value.strip()}
    for name, value in list(fields.items()):
        if value == UNKNOWN_COUNT and not definition.system.get(name):
            if name != "host_processor_core_count":  # the only one that the checker demands
                del fields[name]
        elif not system.is_usable(name, value):
            form = "a whole number" if name in _NUMBERS else f"at most {SHORT_NAME} characters"
            raise InputError(f"`{name}` under `system:` must be {form}, not {value!r}.")
    return _nested({name: int(value) if name in _NUMBERS else value for name, value in fields.items()})


def _nested(fields: Json) -> Json:
    cards = {name: fields.pop(name) for name in list(fields) if name.startswith("accelerator")}
    node = {name: fields.pop(name) for name in list(fields) if name.startswith("host_") or name in _OF_A_NODE}
    count, nodes = cards.get("accelerators_per_node"), node.get("number_of_nodes", int(UNKNOWN_COUNT))
    size = counted(nodes * count, "accelerator") if count else f"{nodes} x CPU node"
    usual = {
        "shortened_system_name": fields["system_name"][:SHORT_NAME].strip(),
        "system_size": NOT_STATED if count is None or nodes < 0 else size,
        "system_node_ensemble_count": 1,
        "system_node_ensemble_total": nodes,
    }
    node |= {"system_node_ensemble_id": 0, "accelerator_info": [] if count == 0 else [cards]}
    return usual | fields | {"node_types": [node]}


def describe_power(definition: CurveDefinition, system: Json, system_id: str) -> Json | None:
    if definition.system_power:
        return read_json(definition.system_power, Json)
    if not (power := definition.power):
        return None
    (node,) = system["node_types"]
    if node.get("number_of_nodes") != 1:
        raise InputError(
            "`power:` covers one node, so it needs `number_of_nodes: 1` under `system:`. For several, give "
            "your own file as `system_power:`."
        )
    kinds = [kind for kind in ("air", "liquid") if kind in node["cooling"].lower()]
    if len(kinds) != 1:
        raise InputError("`power:` needs `cooling` under `system:` to say either air or liquid.")
    published = {"value_w": power.watts, "source_type": power.source_type, "source": power.source}
    nodes = {"node_set_id": 0, "system_node_ensemble_id": 0, "nodes_provisioned": 1}
    return {
        "system_desc_id": system_id,
        "cooling": kinds[0],
        "scale_out": {"present": False},
        "node_sets": [nodes | {"power_method": "published_system", "published_power": published}],
    }
