"""Answers prompts with several models in one process, since importing optimum-habana takes a while."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from sut import Inbox, Request
from sut.backends.gaudi.batcher import Batcher
from sut.backends.gaudi.card import Card
from sut.backends.gaudi.loader import Loading
from sut.backends.gaudi.shapes import SLICED_MODELS, Shapes
from sut.model_files import ModelFiles
from tests.backends.gaudi.make_models import FEW_PROMPTS, FEW_RULES


def answers(folder):
    """Batches are cut short, so that longer answers are resumed as Server does it."""
    files, hearers = ModelFiles(folder), []
    rules = replace(FEW_RULES, eos=files.eos)
    sliced = files.config.model_type in SLICED_MODELS
    lengths = np.array(list(map(len, FEW_PROMPTS)))
    shapes = Shapes.plan(lengths, rules.max_new_tokens, 4, server=True, sliced=sliced, context=files.context)
    card = Card(lambda tokens: hearers[-1](tokens))
    card.load(Loading(folder, "float32", False, None, 1, Path()), rules.eos, shapes.slice_tokens)

    def generate(batch, on_step):
        hearers.append(on_step)
        card.generate(replace(batch, room=min(batch.room, 17)))

    requests = [Request(row, np.array(prompt), rules) for row, prompt in enumerate(FEW_PROMPTS)]
    Batcher(shapes, generate).serve(Inbox.holding(requests))
    return [request.output for request in requests]


if __name__ == "__main__":
    from optimum.habana.transformers import models

    # Off a card, these two fall back on a RoPE that forgets to look up its positions.
    for modeling in (models.mistral.modeling_mistral, models.mixtral.modeling_mixtral):
        modeling.apply_customized_rope = models.llama.modeling_llama.apply_customized_rope
    results = {}
    for folder in sys.argv[1:]:
        try:
            results[Path(folder).name] = answers(folder)
        except Exception as error:
            results[Path(folder).name] = f"{type(error).__name__}: {error}"
    Path("answers.json").write_text(json.dumps(results))
