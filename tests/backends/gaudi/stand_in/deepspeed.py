"""Stands in for Habana's DeepSpeed. It really splits a Llama, over gloo, so ranks must keep in step."""

import os
import socket
from types import SimpleNamespace

import torch
from accelerate import init_empty_weights
from habana_frameworks import module, record, wrap_in_hpu_graph
from safetensors.torch import load_file


class LinearAllreduce(torch.nn.Module):
    """Without `forward`: optimum-habana's ScopedLinearAllReduce must take its place."""

    def __init__(self, weight):
        super().__init__()
        self.weight, self.bias, self.mp_group = weight, None, torch.distributed.group.WORLD


def init_distributed(dist_backend, auto_mpi_discovery, **rendezvous):
    record("init_distributed", backend=dist_backend)
    assert not auto_mpi_discovery, "without MASTER_ADDR this would import mpi4py"
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name[:2] == "lo")
    torch.distributed.init_process_group("gloo", **rendezvous)


def OnDevice(dtype, device):
    record("OnDevice", device=device)
    return init_empty_weights()


def init_inference(model, dtype, tensor_parallel, enable_cuda_graph, injection_policy, checkpoint):
    record("init_inference", **tensor_parallel)
    for shard in checkpoint["checkpoints"]:
        weights = {name: weight.to(dtype) for name, weight in load_file(shard).items()}
        model.load_state_dict(weights, strict=False, assign=True)
    ((layer_class, reduced),) = injection_policy.items()
    rank, ranks = torch.distributed.get_rank(), tensor_parallel["tp_size"]
    for layer in [each for each in model.modules() if type(each) is layer_class]:
        for name, linear in list(layer.named_modules()):
            if isinstance(linear, torch.nn.Linear):
                linear.weight = torch.nn.Parameter(linear.weight.chunk(ranks, int(name in reduced))[rank])
                if name in reduced:
                    layer.set_submodule(name, LinearAllreduce(linear.weight))
    return SimpleNamespace(module=wrap_in_hpu_graph(model) if enable_cuda_graph else model)


__path__ = []
module("deepspeed.comm", inference_all_reduce=torch.distributed.all_reduce)
module("deepspeed.module_inject")
module("deepspeed.module_inject.layers", LinearAllreduce=LinearAllreduce)
