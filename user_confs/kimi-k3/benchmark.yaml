name: kimi-k3
description: Replays the conversations of coding and workflow agents. Accuracy is measured on them and on SWE-bench.
official: true
model: moonshotai/Kimi-K3
revision: f831ab66814297da540d832a5235f8e904f29d06
model_source: it needs a serving engine
model_shape: {model_type: kimi_k3, num_hidden_layers: 93, hidden_size: 7168, num_experts: 896, vocab_size: 163840}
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
  sampling: {temperature: 1, top_p: 1}
bounds:
  inline: {minimum: 58.32}
  swe_bench: {minimum: 93.5}
  tokens_per_turn: {minimum: 425, maximum: 520}
