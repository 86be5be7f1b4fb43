# How MLCommons' Endpoints client runs this benchmark of MLPerf Inference.
model_name: qwen3.6-27b
dataset: agentic_coding
dataset_link: https://inference.mlcommons-storage.org
context: 32768
needs_dataset: true
head_key: mtp_num_hidden_layers
engines:
  native: {draft: mtp}
  vllm:
    flags: --enable-auto-tool-choice --tool-call-parser qwen3_coder --reasoning-parser qwen3
    draft: mtp
    draft_flags: >-
      --speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'
  sglang:
    flags: --tool-call-parser qwen3_coder --reasoning-parser qwen3
    draft: mtp
    draft_flags: >-
      --speculative-algorithm NEXTN --speculative-num-steps 3 --speculative-eagle-topk 1
      --speculative-num-draft-tokens 4
  llama.cpp: {flags: --jinja}
client:
  model_params: {seed: 42, chat_template_kwargs: {enable_thinking: false}}
  settings:
    runtime: {min_duration_ms: 600000}
    client: {num_workers: 1, max_connections: 1}  # the accuracy rows go one at a time too
  datasets:
    - name: agentic_coding
      type: performance
      accuracy_config: {eval_method: agentic_inference_inline}
      agentic_inference: {turn_timeout_s: 600}
    - name: bfcl_v4::function_calling
      type: accuracy
      generate_params:
        categories: [non_live, live, hallucination]
        category_sample_pct: {non_live: 62, live: 10, hallucination: 10}
        subset_floor: 25
      accuracy_config: {eval_method: bfcl_v4, ground_truth: ground_truth, extractor: function_call_extractor}
