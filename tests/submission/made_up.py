"""A dataset in llama3.1-8b's schema, whose answers `tests.suts:Replay` gives word for word."""

import json
import random

from tests import tiny

WORDS = 120  # of five characters: at the official count, gen_len is then within the official bounds


def write_dataset(path, rows):
    generator = random.Random(0)
    prompts = [generator.choices(range(100, tiny.VOCAB), k=WORDS) for _ in range(rows)]
    path.write_text(json.dumps([{"tok_input": prompt, "output": tiny.text(prompt)} for prompt in prompts]))
    return path
