"""Saves tiny models as transformers 4.55 writes them, with its own unpatched answers."""

import json
import sys
from pathlib import Path

import torch
import transformers

from sut import StopRules
from tests import tiny

FAMILIES = ["llama3", "mistral", "mixtral", "qwen2", "qwen3", "gpt2"]
FEW_PROMPTS, FEW_RULES = tiny.prompts(3, longest=120), StopRules(40, 30)

if __name__ == "__main__":
    torch.set_num_threads(1)
    # Without their sliding windows, which GaudiSUT refuses.
    tiny.CONFIGS["mistral"] = lambda: transformers.MistralConfig(**tiny.SHAPE, sliding_window=None)
    tiny.CONFIGS["qwen2"] = lambda: transformers.Qwen2Config(**tiny.SHAPE, tie_word_embeddings=True)
    folder = Path(sys.argv[1])
    answers = {
        family: tiny.oracle_answers(tiny.save_model(folder / family, family), FEW_PROMPTS, FEW_RULES)
        for family in FAMILIES
    }
    answers["dataset"] = tiny.oracle_answers(folder / "llama3", tiny.prompts(24), StopRules(140))
    (folder / "answers.json").write_text(json.dumps(answers))
