"""Tiny random models with EAGLE3 and MTP heads. Each head is also an oracle, made of transformers' layers."""

import copy
import json
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from tests import tiny

SIZES = tiny.SHAPE | {"num_hidden_layers": 8}
DRAFT_TOKENS = [0, 100, tiny.VOCAB - 2, tiny.VOCAB - 1]
TAPS = "eagle_aux_hidden_state_layer_ids"


def save_target(folder, config):
    """With three possible tokens, a random head is often right."""
    tiny.save_model(folder, config)
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"][:-2] = 0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


class Head(nn.Module):
    def randomise(self):
        for parameter in self.parameters():
            parameter.data = 0.15 * torch.randn_like(parameter) + (parameter.ndim == 1)

    @torch.no_grad()
    def guess(self, target, tokens, guesses):
        """The state and the token that follow these guesses, all computed afresh."""
        streams, model = [], target.model
        hooks = [
            part.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0]))
            for part in (*model.layers, model.norm)
        ]
        states = self.read(streams, model(torch.tensor([tokens[:-1]])).last_hidden_state)
        for hook in hooks:
            hook.remove()
        for depth in range(len(guesses) + 1):
            fed_back, token = self(target, torch.tensor([tokens[1:] + guesses[:depth]]), states)
            states = torch.cat([states, fed_back[:, -1:]], dim=1)
        return fed_back[0, -1], token


class Eagle3(Head):
    def __init__(self, layer, taps, flags, own=("lm_head", "d2t")):
        super().__init__()
        self.layer, self.taps, self.flags, self.own = layer, taps, flags, own
        width, self.body = layer.hidden_size, transformers.AutoModel.from_config(layer)
        self.fc = nn.Linear(len(taps) * width, width, bias=False)
        self.lm_head = nn.Linear(width, len(DRAFT_TOKENS), bias=False)
        first = self.body.layers[0]
        first.hidden_norm = nn.RMSNorm(width, layer.rms_norm_eps)
        for name in ("q_proj", "k_proj", "v_proj"):
            channels = getattr(first.self_attn, name).out_features
            setattr(first.self_attn, name, nn.Linear(2 * width, channels, layer.attention_bias))
        if flags.get("norm_before_fc"):
            self.input_norm = nn.RMSNorm(len(taps) * width, layer.rms_norm_eps)
        if flags.get("fc_norm"):
            self.fc_norm = nn.ModuleList(nn.RMSNorm(width, layer.rms_norm_eps) for _ in taps)
        self.randomise()

    def read(self, streams, _):
        norms = getattr(self, "fc_norm", [nn.Identity()] * len(self.taps))
        joined = torch.cat([norm(streams[tap]) for norm, tap in zip(norms, self.taps, strict=True)], dim=2)
        return self.fc(getattr(self, "input_norm", nn.Identity())(joined))

    def forward(self, target, tokens, states):
        first, unnormed = self.body.layers[0], []
        embedded = (self.body if "embed_tokens" in self.own else target.model).embed_tokens(tokens)
        normed = first.hidden_norm(states)
        joined = torch.cat([first.input_layernorm(embedded), normed], dim=2)
        with (
            first.input_layernorm.register_forward_hook(lambda *_: joined),
            self.body.norm.register_forward_pre_hook(lambda _, inputs: unnormed.append(inputs[0])),
        ):
            residual = normed if self.flags.get("norm_before_residual") else states
            output = self.body(inputs_embeds=residual).last_hidden_state
        channel = int((self if "lm_head" in self.own else target).lm_head(output[0, -1]).argmax())
        token = DRAFT_TOKENS[channel] if "lm_head" in self.own else channel
        return output if self.flags.get("norm_output") else unnormed[0], token

    def save(self, folder, form, **stated):
        weights = {name.removeprefix("body."): weight for name, weight in self.state_dict().items()}
        weights["d2t"] = torch.tensor(DRAFT_TOKENS) - torch.arange(len(DRAFT_TOKENS))
        weights["t2d"] = torch.isin(torch.arange(tiny.VOCAB), torch.tensor(DRAFT_TOKENS))
        for name in {"embed_tokens", "lm_head", "d2t"}.difference(self.own):
            weights.pop(name if name == "d2t" else f"{name}.weight")
        stated["draft_vocab_size"] = len(DRAFT_TOKENS) if "lm_head" in self.own else tiny.VOCAB
        if form == "speculators":
            settings = {"speculators_model_type": "eagle3", "transformer_layer_config": self.layer.to_dict()}
        else:
            weights = {name.replace("layers.0.", "midlayer."): weight for name, weight in weights.items()}
            kind = "LlamaForCausalLM" + "Eagle3" * (form == "specforge")
            settings = self.layer.to_dict() | {"architectures": [kind]}
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(settings | stated))
        if form == "original":
            torch.save(weights, folder / "pytorch_model.bin")
        else:
            save_file(weights, folder / "model.safetensors")
        return folder


class Mtp(Head):
    def __init__(self, config):
        super().__init__()
        layer, width = copy.deepcopy(config), config.hidden_size
        layer.num_hidden_layers, layer.first_k_dense_replace, layer.layer_types = 1, 0, ["full_attention"]
        self.body = transformers.AutoModel.from_config(layer)
        self.embedding_norm, self.state_norm = (copy.deepcopy(self.body.norm) for _ in range(2))
        self.join = nn.Linear(2 * width, width, bias=False)
        self.randomise()

    def read(self, _, normed):
        return normed

    def forward(self, target, tokens, states):
        parts = self.embedding_norm(target.model.embed_tokens(tokens)), self.state_norm(states)
        output = self.body(inputs_embeds=self.join(torch.cat(parts, dim=2))).last_hidden_state
        return output, int(target.lm_head(output[0, -1]).argmax())

    def save(self, folder, config):
        """Into the model's own checkpoint, under the published names."""
        if config.model_type == "deepseek_v3":
            prefix = layer = f"model.layers.{config.num_hidden_layers}."
            names, key = ("enorm", "hnorm", "eh_proj", "shared_head.norm"), "num_nextn_predict_layers"
        else:
            prefix, layer, key = "mtp.", "mtp.layers.0.", "mtp_num_hidden_layers"
            names = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
        self.body.save_pretrained(folder / "head", save_original_format=config.model_type == "deepseek_v3")
        own, weights = (load_file(each / "model.safetensors") for each in (folder / "head", folder))
        weights |= {layer + name.split("layers.0.")[1]: own[name] for name in own if "layers.0." in name}
        parts = (self.embedding_norm, self.state_norm, self.join, self.body.norm)
        weights |= {
            f"{prefix}{name}.weight": part.weight.data for name, part in zip(names, parts, strict=True)
        }
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        settings = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(settings | {key: 1}))


def llama_layer(sizes=SIZES, **changes):
    own = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    return transformers.LlamaConfig(**sizes | own | {"rope_theta": 500.0} | changes)


def qwen_layers():
    kinds = ["sliding_attention", "full_attention"]
    own = {"num_hidden_layers": 2, "head_dim": 16, "use_sliding_window": True, "sliding_window": 9}
    return transformers.Qwen3Config(**SIZES | own, layer_types=kinds)


EVERY_TENSOR = ("embed_tokens", "lm_head", "d2t")
NEWER = {"fc_norm": True, "norm_output": True, "norm_before_residual": False}
# Each head, its format, and what its config.json says beyond its layer.
EAGLE3_HEADS = {
    "original": lambda: (Eagle3(llama_layer(), (2, 4, 5), {}), "original", {}),
    "specforge-outputs": lambda: (
        Eagle3(llama_layer(attention_bias=True), (2, 3, 7), {}),
        "specforge",
        {"eagle_config": {TAPS: [1, 2, 6], "use_aux_hidden_state": True}},
    ),
    "specforge-inputs": lambda: (
        Eagle3(llama_layer(), (2, 3, 7), {"norm_before_fc": True}, own=()),
        "specforge",
        {"eagle_config": {TAPS: [2, 3, 7], "norm_before_fc": True}},
    ),
    "speculators": lambda: (
        Eagle3(llama_layer(), (1, 4, 8), {"norm_before_residual": True}, EVERY_TENSOR),
        "speculators",
        {TAPS: [1, 4, 8]},
    ),
    "speculators-newer": lambda: (
        Eagle3(qwen_layers(), (0, 6), NEWER, EVERY_TENSOR),
        "speculators",
        {TAPS: [0, 6]} | NEWER,
    ),
}
MTP_MODELS = {"deepseek": "deepseek-yarn", "qwen3.5": "qwen3.5", "qwen3.5-moe": "qwen3.5-moe"}


def save(folder, kind, target=None):
    """The model's folder, --draft, and a function like `Head.guess` for that model."""
    if kind in MTP_MODELS:
        config = tiny.CONFIGS[MTP_MODELS[kind]]()
        config.tie_word_embeddings = False
        model, head, draft = save_target(folder, config), Mtp(config), "mtp"
        head.save(folder, config)
    else:
        model = save_target(folder, target or transformers.LlamaConfig(**SIZES))
        head, form, stated = EAGLE3_HEADS[kind]()
        draft = str(head.save(folder / "head", form, **stated))
    return folder, draft, lambda tokens, guesses: head.eval().guess(model, tokens, guesses)


class Guessed(NamedTuple):
    tokens: list[int]
    earlier: list[int]  # guesses of the same round
    state: torch.Tensor
    token: int
    probability: float | None


def watch(engine):
    """A list that will hold all that the head guesses."""
    seen, guess = [], engine.drafter.guess

    def watched(sequences):
        guesses = guess(sequences)
        for each, own in zip(sequences, guesses, strict=True):
            for token, probability, _ in own:
                state = torch.as_tensor(each.draft.state.head)[0].cpu()
                seen.append(Guessed(each.tokens[:], each.draft.guess[:], state, token, probability))
        return guesses

    engine.drafter.guess = watched
    return seen


def assert_like_oracle(seen, oracle, count=10, tolerance=1e-3):
    """Every state depends on all the rows before it, so a few will do."""
    assert seen
    for tokens, earlier, state, token, _ in seen[:: -max(len(seen) // count, 1) | 1]:
        expected, best = oracle(tokens, earlier)
        assert (state - expected).norm() < tolerance * expected.norm()
        assert token == best or tolerance > 1e-3
