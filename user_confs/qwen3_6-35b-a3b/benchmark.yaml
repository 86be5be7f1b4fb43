name: qwen3_6-35b-a3b
description: Replays the conversations of coding and workflow agents. Accuracy is measured on them and on SWE-bench.
official: true
model: Qwen/Qwen3.6-35B-A3B
revision: 995ad96eacd98c81ed38be0c5b274b04031597b0
model_shape:
  {model_type: qwen3_5_moe, num_hidden_layers: 40, hidden_size: 2048, num_experts: 256, vocab_size: 248320}
downloads:
  dataset:
    url: https://endpoints.mlcommons-storage.org/mlperf_agentic_inference_dataset/mlperf_agentic_inference_dataset.jsonl
    md5: 1fcacbcb79bee4258f70c65030ba4ebc
  licence:
    url: https://endpoints.mlcommons-storage.org/mlperf_agentic_inference_dataset/LICENSES.txt
    md5: 0420872225ffc616358548d2dad2135d
  notice:
    url: https://endpoints.mlcommons-storage.org/mlperf_agentic_inference_dataset/NOTICE
    md5: 9193be0afcdb89eb352513ce0532dc97
conversations: 613
accuracy_samples: 200
kv_reuse: true  # within a conversation, and of the system prompt within a pass. The client's salts see to that
generation:
  max_new_tokens: 8192
  sampling: {temperature: 1, top_p: 0.95, top_k: 20}
bounds:
  inline: {minimum: 55.86}
  swe_bench: {minimum: 69}
  tokens_per_turn: {minimum: 344, maximum: 422}
