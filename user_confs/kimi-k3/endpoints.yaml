# The benchmark in MLPerf Endpoints. Lengths, sampling and sizes are those of benchmark.yaml.
model_name: kimi-k3
dataset: mlperf_agentic_inference_dataset
dataset_link: https://endpoints.mlcommons-storage.org
needs_dataset: true
averaged: [swe_bench]
engines:
  vllm:
    flags: --enable-auto-tool-choice --tool-call-parser kimi_k3 --reasoning-parser kimi_k3
    draft: Inferact/Kimi-K3-DSpark
    draft_revision: cf6b8244620e7ea4b0651d214f28e89eac75bed6
    draft_flags: >-
      --speculative-config '{"method": "dspark", "model": "Inferact/Kimi-K3-DSpark",
      "revision": "cf6b8244620e7ea4b0651d214f28e89eac75bed6", "num_speculative_tokens": 7}'
  sglang:
    flags: --tool-call-parser kimi_k3 --reasoning-parser kimi_k3
    draft: RadixArk/Kimi-K3-DSpark
    draft_revision: 3c5bac301d9cf392706189d82ed947feca6c2f0f
    draft_flags: >-
      --speculative-algorithm DSPARK --speculative-draft-model-path RadixArk/Kimi-K3-DSpark
      --speculative-draft-model-revision 3c5bac301d9cf392706189d82ed947feca6c2f0f
client:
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
