name: deepseek-v4_1-flash
description: Replays the conversations of coding and workflow agents. Accuracy is measured on them and on SWE-bench.
official: true
model: deepseek-ai/DeepSeek-V4.1-Flash
revision: dba1be0a40aa45a94ad051997016db3960a90277
model_source: it needs a serving engine
model_shape: {model_type: deepseek_v41, num_hidden_layers: 40, hidden_size: 5120, vocab_size: 129280}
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
  sampling: {temperature: 1, top_p: 0.95}
bounds:
  inline: {minimum: 52.36}
  swe_bench: {minimum: 96.4}
  tokens_per_turn: {minimum: 793, maximum: 970}
