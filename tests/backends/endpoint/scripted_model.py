"""A Llama whose next token depends on its last alone, saved for transformers and as GGUF.

Its tokens are bytes, so each character beyond ASCII takes several.
"""

import itertools

import gguf
import numpy as np
import tokenizers
import transformers

EOS, WIDTH, CONTEXT = 256, 288, 512
# After a prompt that ends in the key comes the answer, then EOS. No byte occurs twice among them.
ANSWERS = {"1": "plain words", "2": "bé東😀c", "3": "Ψxy", "4": ""}
AFTER_BANNED_EOS = "QRS"
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def _byte_symbols():
    """GPT-2's: a printable byte stands for itself, and the others are numbered from 256."""
    alphabet, others = set(tokenizers.pre_tokenizers.ByteLevel.alphabet()), itertools.count(256)
    return [chr(byte) if chr(byte) in alphabet else chr(next(others)) for byte in range(256)]


def _logits():
    """[next, last]"""
    logits = np.zeros((EOS + 2, WIDTH), np.float32)
    logits[EOS], logits[ord(AFTER_BANNED_EOS[0])] = 0.5, 0.25
    for script in (*(key + answer for key, answer in ANSWERS.items()), AFTER_BANNED_EOS):
        for last, following in itertools.pairwise(script.encode()):
            logits[following, last] = 1
    return logits


def save(folder):
    symbols, merge = [*_byte_symbols(), "</s>", "~~"], ("~", "~")  # llama.cpp wants at least one merge
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE({s: token for token, s in enumerate(symbols)}, [merge]))
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="</s>").save_pretrained(folder)
    sizes = {"vocab_size": len(symbols), "max_position_embeddings": CONTEXT}
    transformers.LlamaConfig(**sizes, eos_token_id=EOS).save_pretrained(folder)

    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(32)
    writer.add_block_count(1)
    writer.add_head_count(WIDTH // 32)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(symbols)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if s == "</s>" else gguf.TokenType.NORMAL for s in symbols]
    )
    writer.add_token_merges([" ".join(merge)])
    writer.add_chat_template(TEMPLATE)
    writer.add_bos_token_id(EOS)
    writer.add_eos_token_id(EOS)
    writer.add_add_bos_token(True)  # which must not happen to a prompt of ids
    shapes = {f"attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
    shapes |= {"ffn_gate": (32, WIDTH), "ffn_up": (32, WIDTH), "ffn_down": (WIDTH, 32)}
    tensors = {f"blk.0.{name}": np.zeros(shape) for name, shape in shapes.items()}
    tensors |= dict.fromkeys(["blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"], np.ones(WIDTH))
    tensors |= {"token_embd": np.eye(len(symbols), WIDTH), "output": _logits()}
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder
