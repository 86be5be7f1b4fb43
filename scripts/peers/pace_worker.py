"""Answers a job file with AMD PACE."""

import torch
from pace.llm import KVCacheType, LLMModel, SamplingConfig
from transformers import BatchEncoding

from .worker import Answer, Job, serve

BATCH = 32


def prepare(job: Job) -> Answer:
    torch.set_num_threads(job["threads"])
    model = LLMModel(job["model"], kv_cache_type=KVCacheType.SLAB_POOL, disable_tqdm=True)
    prompts, eos = job["prompts"], job["eos"]

    def generate(rows: list[int]) -> dict[int, list[int]]:
        width = max(len(prompts[row]) for row in rows)
        ids = torch.tensor([[0] * (width - len(prompts[row])) + prompts[row] for row in rows])
        mask = torch.tensor([[at >= width - len(prompts[row]) for at in range(width)] for row in rows]).long()
        config = SamplingConfig(job["max_new_tokens"], job["min_new_tokens"], temperature=0, eos_token_id=eos)
        padded = model.generate(BatchEncoding({"input_ids": ids, "attention_mask": mask}), config)
        return {
            row: tokens[: next((at + 1 for at, token in enumerate(tokens) if token in eos), None)]
            for row, tokens in zip(rows, padded.output_token_ids[:, width:].tolist(), strict=True)
        }

    generate([0])
    # Its batches are padded, so prompts of like length go together.
    order = sorted(range(len(prompts)), key=lambda row: len(prompts[row]))
    size = 1 if job["one_at_a_time"] else BATCH

    def answer() -> list[list[int]]:
        outputs: dict[int, list[int]] = {}
        for first in range(0, len(order), size):
            outputs |= generate(order[first : first + size])
        return [outputs[row] for row in range(len(prompts))]

    return answer


if __name__ == "__main__":
    serve(prepare)
