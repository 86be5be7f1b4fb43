"""A tiny model with a DFlash draft, both random."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

from sut.engine.costs import StepCosts
from sut.engine.speculative.drafter import DraftCost, Drafter
from tests import tiny


@pytest.fixture
def always_draft(monkeypatch):
    """Whatever the clock says."""
    monkeypatch.setattr(StepCosts, "draft_cost", lambda *_: DraftCost(0, 1e30))
    monkeypatch.setattr(Drafter, "_worth_a_pass", lambda _, sequences, *rest, **more: sequences)


def save_pair(folder, sizes=tiny.SHAPE | {"num_hidden_layers": 4}, target_layers=(2, 0)):
    torch.manual_seed(0)
    target = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    target.lm_head.weight.data[:-2] = 0  # with three possible tokens, a random draft is often right
    target.save_pretrained(folder / "target")

    own = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    config = transformers.Qwen3Config(**sizes | own, rope_theta=500.0)
    weights = transformers.Qwen3Model(config).state_dict()
    del weights["embed_tokens.weight"]
    hidden = config.hidden_size
    weights |= {
        "fc.weight": 0.1 * torch.randn(hidden, len(target_layers) * hidden),
        "hidden_norm.weight": torch.ones(hidden),
    }
    for gain in (weight for weight in weights.values() if weight.ndim == 1):
        gain += 0.2 * torch.randn_like(gain)
    config.architectures, config.block_size = ["DFlashDraftModel"], 6
    config.num_target_layers = sizes["num_hidden_layers"]
    config.dflash_config = {
        "mask_token_id": 5,
        "target_layer_ids": list(target_layers),
        "input_embedding_scale": 3.0,
    }
    config.save_pretrained(folder / "draft")
    save_file(weights, folder / "draft" / "model.safetensors", {"format": "pt"})
    return folder / "target", folder / "draft"
