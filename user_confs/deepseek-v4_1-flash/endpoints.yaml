# The benchmark in MLPerf Endpoints. Lengths, sampling and sizes are those of benchmark.yaml.
model_name: deepseek-v4_1-flash
dataset: mlperf_agentic_inference_dataset
dataset_link: https://endpoints.mlcommons-storage.org
needs_dataset: true
averaged: [swe_bench]
head_key: dspark_n_routed_experts
engines:
  vllm:
    flags: >-
      --tokenizer-mode deepseek_v41 --enable-auto-tool-choice --tool-call-parser deepseek_v41
      --reasoning-parser deepseek_v41
    draft: dspark
    draft_flags: >-
      --speculative-config '{"method": "dspark", "num_speculative_tokens": 5}'
  sglang:
    flags: --tool-call-parser deepseekv41 --reasoning-parser deepseek-v41
    draft: dspark
    draft_flags: --speculative-algorithm DSPARK
client:
  model_params: {top_k: 0, chat_template_kwargs: {thinking: true, reasoning_effort: max}}  # as in published results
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
