"""Runs in vLLM's or SGLang's environment. Its own code reads the commands and bodies that come on stdin."""

import argparse
import json
import sys

import torch


def vllm(commands, bodies):
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    for body in bodies:
        request = CompletionRequest(**body)
        assert not request.model_extra, request.model_extra  # it would ignore them
        request.to_sampling_params(request.max_tokens, {})
    return [parser.parse_args(words) for words in commands]


def sglang(commands, bodies):
    if not torch.version.cuda:  # a torchvision built for CUDA cannot register these here, and needs them
        for name in ("nms", "qnms"):
            torch.library.define(
                f"torchvision::{name}", "(Tensor boxes, Tensor scores, float limit) -> Tensor"
            )
    from sglang.srt.managers.io_struct import GenerateReqInput
    from sglang.srt.sampling.sampling_params import SamplingParams
    from sglang.srt.server_args import ServerArgs

    ServerArgs.add_cli_args(parser := argparse.ArgumentParser(allow_abbrev=False))
    for body in bodies:
        GenerateReqInput(**body).normalize_batch_and_arguments()
        settings = SamplingParams(**body["sampling_params"])
        if "min_new_tokens" not in body["sampling_params"]:
            settings.normalize(None)  # as without a tokenizer
        settings.verify(1000)
    return [parser.parse_args(words[1:]) for words in commands]


parsed = {"vllm": vllm, "sglang": sglang}[sys.argv[1]](*json.load(sys.stdin))
print(json.dumps([vars(each) for each in parsed], default=str))
