# The benchmark in MLPerf Endpoints. Lengths, sampling and sizes are those of benchmark.yaml.
model_name: deepseek-r1
dataset: legacy_mlperf_deepseek_r1
dataset_link: https://inference.mlcommons-storage.org
context: 23136  # prompts have up to 3,136 tokens
client:
  endpoint_config: {api_type: openai_completions}
  datasets:
    - {name: legacy_mlperf_deepseek_r1, type: performance}
    - name: legacy_mlperf_deepseek_r1
      type: accuracy
      accuracy_config: {eval_method: legacy_mlperf_deepseek_r1, ground_truth: ground_truth}
