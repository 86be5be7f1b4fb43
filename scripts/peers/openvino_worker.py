"""Answers a job file with OpenVINO GenAI."""

from collections.abc import Callable
from typing import Any

import numpy as np
import openvino
import openvino_genai

from .worker import Answer, Job, serve

Generate = Callable[[list[Any]], list[list[int]]]


def continuous(job: Job, config: Any) -> Generate:
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.max_num_batched_tokens = 1024
    scheduler.cache_size = job["cache_gb"]
    scheduler.enable_prefix_caching = False
    pipeline = openvino_genai.ContinuousBatchingPipeline(job["model"], scheduler, "CPU", job["properties"])
    return lambda prompts: [
        each.m_generation_ids[0] for each in pipeline.generate(prompts, [config] * len(prompts))
    ]


def stateful(job: Job, config: Any) -> Generate:
    pipeline = openvino_genai.LLMPipeline(job["model"], "CPU", ATTENTION_BACKEND="SDPA", **job["properties"])
    return lambda prompts: [pipeline.generate(prompt, config).tokens[0] for prompt in prompts]


def prepare(job: Job) -> Answer:
    config = openvino_genai.GenerationConfig()
    config.max_new_tokens, config.min_new_tokens = job["max_new_tokens"], job["min_new_tokens"]
    config.stop_token_ids = set(job["eos"])
    if "BF16" not in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        # Without bfloat16 instructions it refuses that type, and its other 16-bit one takes the place.
        job["properties"] = {
            key: {"bf16": "f16"}.get(value, value) for key, value in job["properties"].items()
        }
    if job["draft"]:
        draft = openvino_genai.draft_model(job["draft"], "CPU", **job["properties"])
        job["properties"]["draft_model"], config.num_assistant_tokens = draft, job["draft_tokens"]
    generate = (stateful if job["stateful"] else continuous)(job, config)
    prompts = [openvino.Tensor(np.array([prompt], dtype=np.int64)) for prompt in job["prompts"]]
    generate(prompts[:1])
    groups = [[prompt] for prompt in prompts] if job["one_at_a_time"] else [prompts]
    return lambda: [list(output) for group in groups for output in generate(group)]


if __name__ == "__main__":
    serve(prepare)
