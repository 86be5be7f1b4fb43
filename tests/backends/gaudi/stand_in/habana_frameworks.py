"""Stands in for Intel's PyTorch bridge. "hpu" is the CPU, and each call that matters is recorded."""

import json
import os
import signal
import sys
import types
from functools import wraps
from pathlib import Path

import torch as pytorch  # this module's `torch` is to be the bridge's

FOLDER = Path(os.environ["STAND_IN_FOLDER"])
SETTINGS = ("PT_HPU", "HLS_", "QUANT_")
MEMORY = {"Limit": 96 << 30, "InUse": 1 << 30, "MaxInUse": 2 << 30}


def timing():
    return (FOLDER / "out" / "requests.jsonl").exists()


def record(call, **details):
    line = {"call": call, "pid": os.getpid(), "rank": int(os.getenv("RANK", "0")), "timing": timing()}
    with (FOLDER / "calls.jsonl").open("a") as log:
        log.write(json.dumps(line | details, default=str) + "\n")


def module(name, **members):
    """Makes `name` importable."""
    made = sys.modules[name] = types.ModuleType(name)
    vars(made).update(members, __path__=[])
    parent, _, leaf = name.rpartition(".")
    setattr(sys.modules[parent], leaf, made)


def graph_key(value):
    """As in the bridge, a graph belongs to its tensors' shapes and to every other argument's value."""
    if isinstance(value, dict | list | tuple):
        return tuple(map(graph_key, value.items() if isinstance(value, dict) else value))
    return tuple(value.shape) if pytorch.is_tensor(value) else value


def wrap_in_hpu_graph(model):
    record("wrap_in_hpu_graph")
    forward, seen = model.forward, set()

    @wraps(forward)
    def replay(*, bypass_hpu_graphs=False, **inputs):
        assert inputs.get("lazy_mode", True)
        if os.getenv("STAND_IN_KILL_RANK", "none") == os.getenv("RANK") and timing():
            os.kill(os.getpid(), signal.SIGKILL)
        if (key := graph_key(inputs)) not in seen:
            seen.add(key)
            record("compile", ids=list(inputs["input_ids"].shape), graph=not bypass_hpu_graphs)
        return forward(**inputs)

    model.forward, model.clear_inputs = replay, lambda: None
    return model


def move(model, *arguments, to=pytorch.nn.Module.to, **options):
    if arguments == ("hpu",):
        record("to_hpu")
        return model
    return to(model, *arguments, **options)


def profile(*, activities, real=pytorch.profiler.profile, **options):
    """torch's own profiler, less the activity that it has no device for."""
    assert pytorch.profiler.ProfilerActivity.HPU in activities
    profiler = real(activities=[pytorch.profiler.ProfilerActivity.CPU], **options)
    for name in ("start", "step", "stop"):
        call = getattr(profiler, name)
        setattr(profiler, name, lambda name=name, call=call: (record(f"profiler.{name}"), call()))
    return profiler


def mixture_of_experts(hidden_states, expert_routing_table, router_weights, w1, w2, w3, **_):
    total = pytorch.zeros_like(hidden_states)
    for expert, (gate, up, down) in enumerate(zip(w1, w2, w3, strict=True)):
        share = (router_weights * (expert_routing_table == expert)).sum(dim=1, keepdim=True)
        total += (
            share * (pytorch.nn.functional.silu(hidden_states @ gate.T) * (hidden_states @ up.T)) @ down.T
        )
    return total


def device_count():
    record(
        "device_count", environment={key: os.environ[key] for key in os.environ if key.startswith(SETTINGS)}
    )
    return 2


pytorch.nn.Module.to, pytorch.profiler.profile = move, profile
pytorch.ops.hpu.mixture_of_experts = mixture_of_experts
__path__ = []
module("habana_frameworks.torch")
module(
    "habana_frameworks.torch.core",
    mark_step=lambda: None,
    hpu_set_env=lambda: record("hpu_set_env"),
    hpu_initialize=lambda model, **options: record("hpu_initialize", **options),
)
module(
    "habana_frameworks.torch.hpu",
    device_count=device_count,
    get_device_name=lambda: "GAUDI2",
    memory_stats=MEMORY.copy,
    wrap_in_hpu_graph=wrap_in_hpu_graph,
)
module("habana_frameworks.torch.hpex")
module("habana_frameworks.torch.hpex.kernels", FusedSDPA=None)
module("habana_frameworks.torch.utils")
module(
    "habana_frameworks.torch.utils.experimental",
    _get_device_type=lambda: 2,
    synDeviceType=types.SimpleNamespace(synDeviceGaudi=1, synDeviceGaudi2=2, synDeviceGaudi3=3),
)
