# The benchmark in MLPerf Endpoints. Lengths, sampling and sizes are those of benchmark.yaml.
model_name: qwen3_6-35b-a3b
dataset: mlperf_agentic_inference_dataset
dataset_link: https://endpoints.mlcommons-storage.org
needs_dataset: true
averaged: [swe_bench]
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
  model_params: {presence_penalty: 1.5, repetition_penalty: 1.0, chat_template_kwargs: {preserve_thinking: true}}
  datasets:
    - name: mlperf_agentic_inference_dataset
      type: performance
      accuracy_config: {eval_method: agentic_inference_inline}
      agentic_inference: {enable_salt: true, inject_tool_delay: true, stop_issuing_on_first_user_complete: false}
    - name: swe_bench
      type: accuracy
      accuracy_config:
        eval_method: swe_bench_scorer
        extras:
          swebench_service_url: http://localhost:18080
          swebench_service_auth_token: ${SWEBENCH_SERVICE_AUTH_TOKEN:-}
          subset: verified
          num_instances: 200
          workers: 10  # else the point's concurrency, and one at a time may outlast the service's 24 hours
          swebench_template: qwen_tools
