"""Tiny random models, and ways to run them without LoadGen."""

import random

import numpy as np
import tokenizers
import torch
import transformers

from sut import Inbox, Request, RunOptions, Setup, Watcher
from sut.backends import CpuSUT
from sut.model_files import ModelFiles

VOCAB = 211
EOS = [2, 7, 11]
SIZES = {"vocab_size": VOCAB, "eos_token_id": EOS[0], "bos_token_id": 1, "initializer_range": 0.15}
SHAPE = SIZES | {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED = {"original_max_position_embeddings": 128}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
# No two of the hidden size, an expert's width and twice that are equal, or a transposition could hide.
QWEN_EXPERTS = SHAPE | {"num_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 44}
GPT_OSS = SHAPE | {"num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 20, "sliding_window": 21}
DEEPSEEK = SHAPE | {
    **{"num_key_value_heads": 6, "first_k_dense_replace": 1, "moe_intermediate_size": 28},
    **{"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2},
    **{
        "q_lora_rank": 26,
        "kv_lora_rank": 37,
        "qk_rope_head_dim": 10,
        "qk_nope_head_dim": 13,
        "v_head_dim": 19,
    },
}
DEEPSEEK_ROPE = {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0} | SCALED
DELTA_NET = SHAPE | {
    **{"num_hidden_layers": 4, "head_dim": 24, "full_attention_interval": 3},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 6},
    **{"linear_key_head_dim": 19, "linear_value_head_dim": 13},
}
DELTA_EXPERTS = QWEN_EXPERTS | DELTA_NET | {"shared_expert_intermediate_size": 52}
RECURRENT_CONFIGS = {
    "qwen3.5": lambda: transformers.Qwen3_5TextConfig(**DELTA_NET, tie_word_embeddings=True),
    "qwen3.5-moe": lambda: transformers.Qwen3_5MoeTextConfig(
        **DELTA_EXPERTS | {"full_attention_interval": 2, "linear_value_head_dim": 70}, attention_bias=True
    ),
    "qwen3-next": lambda: transformers.Qwen3NextConfig(
        **DELTA_EXPERTS, linear_conv_kernel_dim=3, norm_topk_prob=False, mlp_only_layers=[1]
    ),
}
EXPERT_CONFIGS = {
    "granite-moe": lambda: transformers.GraniteMoeConfig(
        **SHAPE, **GRANITE, num_local_experts=7, num_experts_per_tok=3, tie_word_embeddings=True
    ),
    "mixtral-windowed": lambda: transformers.MixtralConfig(**SHAPE, num_local_experts=5, sliding_window=70),
    "qwen3-moe": lambda: transformers.Qwen3MoeConfig(
        **QWEN_EXPERTS, norm_topk_prob=True, mlp_only_layers=[1]
    ),
    "qwen3-moe-sparse": lambda: transformers.Qwen3MoeConfig(**QWEN_EXPERTS, decoder_sparse_step=2),
    "gpt-oss-odd": lambda: transformers.GptOssConfig(**GPT_OSS, swiglu_limit=1.5),
    "deepseek-yarn": lambda: transformers.DeepseekV3Config(**DEEPSEEK, rope_scaling=dict(DEEPSEEK_ROPE)),
    "deepseek-lite": lambda: transformers.DeepseekV3Config(
        **DEEPSEEK | {"q_lora_rank": None},
        n_shared_experts=2,
        norm_topk_prob=False,
        rope_interleave=False,
        attention_bias=True,
    ),
}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA = SHAPE | {"head_dim": 20, "sliding_window": 21, "tie_word_embeddings": False}
GEMMA3 = GEMMA | {"query_pre_attn_scalar": 27, "layer_types": [SLIDING, FULL, SLIDING]}
GEMMA4 = GEMMA | {"global_head_dim": 44, "final_logit_softcapping": 3.0, "hidden_size_per_layer_input": 0}
GEMMA4_KEYS = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.2, 1.1], "long_factor": [1.5, 4.0, 9.0]}
SMALL_FAMILIES = {
    "gemma3": lambda: transformers.Gemma3TextConfig(
        **GEMMA3, rope_scaling={"rope_type": "linear", "factor": 8.0}
    ),
    "gemma4-shared": lambda: transformers.Gemma4TextConfig(
        **GEMMA4 | {"num_hidden_layers": 6, "hidden_size_per_layer_input": 14},
        layer_types=[SLIDING, FULL, SLIDING, SLIDING, FULL, FULL],
        num_kv_shared_layers=3,
        use_double_wide_mlp=True,
        vocab_size_per_layer_input=VOCAB,
    ),
    "gemma4-experts": lambda: transformers.Gemma4TextConfig(
        **GEMMA4_KEYS, enable_moe_block=True, num_experts=7, top_k_experts=3, moe_intermediate_size=44
    ),
    "phi3": lambda: transformers.Phi3Config(**SHAPE, sliding_window=45, pad_token_id=0),
    "phi4-long": lambda: transformers.Phi3Config(
        **SHAPE,
        rope_scaling=dict(LONG_ROPE),
        partial_rotary_factor=0.5,
        original_max_position_embeddings=77,
        pad_token_id=0,
    ),
    "smollm3": lambda: transformers.SmolLM3Config(**SHAPE, no_rope_layer_interval=2, pad_token_id=0),
}
CONFIGS = (
    EXPERT_CONFIGS
    | SMALL_FAMILIES
    | RECURRENT_CONFIGS
    | {
        "granite": lambda: transformers.GraniteConfig(**SHAPE, **GRANITE, attention_bias=True, mlp_bias=True),
        "llama3": lambda: transformers.LlamaConfig(
            **SHAPE, rope_theta=5e5, rope_scaling={"rope_type": "llama3"} | LLAMA3_ROPE | SCALED
        ),
        "llama-linear-biased": lambda: transformers.LlamaConfig(
            **SHAPE, rope_scaling={"rope_type": "linear", "factor": 2.0}, attention_bias=True, mlp_bias=True
        ),
        "llama-dynamic": lambda: transformers.LlamaConfig(
            **SHAPE, rope_scaling={"rope_type": "dynamic", "factor": 2.0}
        ),
        "mistral": lambda: transformers.MistralConfig(**SHAPE, sliding_window=45),
        "qwen2": lambda: transformers.Qwen2Config(
            **SHAPE, tie_word_embeddings=True, use_sliding_window=True, sliding_window=20, max_window_layers=2
        ),
        "qwen3": lambda: transformers.Qwen3Config(
            **SHAPE, head_dim=40, rope_scaling={"rope_type": "yarn", "factor": 4.0} | SCALED
        ),
        "gpt2": lambda: transformers.GPT2Config(**SIZES, n_embd=48, n_layer=2, n_head=4, n_positions=512),
    }
)

ROOMY = SHAPE | {"max_position_embeddings": 40_000}  # for the longest answers that any benchmark allows
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
# The official benchmarks' architectures.
OFFICIAL_CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**ROOMY),
    "gptj": lambda: transformers.GPTJConfig(**SIZES, n_embd=48, n_layer=2, n_head=4, rotary_dim=8),
    "mixtral": lambda: transformers.MixtralConfig(**ROOMY, **EXPERTS),
    "deepseek": lambda: transformers.DeepseekV3Config(
        **ROOMY | {"num_key_value_heads": 6, "first_k_dense_replace": 1, "moe_intermediate_size": 32},
        **{"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
        **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim"], 16),
    ),
    "gpt-oss": lambda: transformers.GptOssConfig(**ROOMY, **EXPERTS, head_dim=16, sliding_window=16),
}


def save_model(folder, family, dtype=torch.float32, **saving):
    """`family` is a config, or the name of one above."""
    torch.manual_seed(0)
    config = (CONFIGS | OFFICIAL_CONFIGS)[family]() if isinstance(family, str) else family
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        biases = [
            (name, buffer) for name, buffer in model.named_buffers() if name.endswith(("bias", "scalar"))
        ]
        for name, parameter in [*model.named_parameters(), *biases]:
            if parameter.ndim == 1 or name.endswith(
                "_bias"
            ):  # gains of one and biases of zero would hide their misuse
                parameter += 0.2 * torch.randn_like(parameter)
            if name.endswith("A_log"):  # from heads that forget at once to those that hardly do
                parameter.copy_(torch.linspace(-6, 3, len(parameter)))
    model.generation_config.eos_token_id = EOS
    model.to(dtype).save_pretrained(folder, **saving)
    vocabulary = {"</s>" if token == EOS[0] else f"w{token}": token for token in range(VOCAB)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(folder)
    return folder


def text(tokens):
    return " ".join(f"w{token}" for token in tokens)


def prompts(count, longest=300):
    generator = random.Random(1)
    lengths = [1, longest] + [generator.randint(2, longest) for _ in range(count - 2)]
    return [[generator.randrange(12, VOCAB) for _ in range(length)] for length in lengths]


class Notices(Watcher):
    def __init__(self):
        self.messages = []

    def notice(self, message):
        self.messages.append(message)


def load_sut(model, rules, longest=300, watcher=None, **options):
    files = model if isinstance(model, ModelFiles) else ModelFiles(str(model))
    sut = CpuSUT(
        Setup(
            options=RunOptions(**options),
            model=files,
            rules=rules,
            prompt_lengths=np.array([longest]),
            watcher=watcher or Watcher(),
        )
    )
    sut.load()
    return sut


def answers(sut, prompts):
    requests = [
        Request(row, np.array(prompt, np.int32), sut.setup.rules) for row, prompt in enumerate(prompts)
    ]
    sut.serve(Inbox.holding(requests))
    return [request.output for request in requests]


def oracle_answers(folder, prompts, rules, **search):
    """Stock transformers in float32, one prompt at a time."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).float()
    limits = {"max_new_tokens": rules.max_new_tokens, "min_new_tokens": rules.min_new_tokens} | search
    outputs = []
    for prompt in prompts:
        tokens = torch.tensor([prompt])
        generated = model.generate(
            tokens, attention_mask=torch.ones_like(tokens), do_sample=False, pad_token_id=0, **limits
        )
        outputs.append(generated[0, len(prompt) :].tolist())
    return outputs


def oracle_logits(oracle, prompt, output):
    """Those from which a transformers model would choose each token of this output."""
    with torch.no_grad():
        return oracle(torch.tensor([prompt + output[:-1]]), logits_to_keep=len(output)).logits[0]


def agreement(oracle, prompts, outputs, rules):
    same = 0
    for prompt, output in zip(prompts, outputs, strict=True):
        logits = oracle_logits(oracle, prompt, output)
        logits[: rules.min_new_tokens, sorted(rules.eos)] = -torch.inf
        same += int((logits.argmax(dim=1) == torch.tensor(output)).sum())
    return same / sum(map(len, outputs))
