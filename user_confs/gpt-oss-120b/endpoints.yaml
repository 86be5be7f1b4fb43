# The benchmark in MLPerf Endpoints. Lengths, sampling and sizes are those of benchmark.yaml.
model_name: gpt-oss-120b
dataset: mlperf_gpt_oss_performance
dataset_link: https://inference.mlcommons-storage.org
context: 35840  # 3,072 for a prompt of the accuracy run
needs_dataset: true
client:
  endpoint_config: {api_type: openai_completions}
  model_params: {skip_special_tokens: false}
  datasets:
    - {name: performance-rows, type: performance, parser: {input_tokens: input_tokens}}
    - name: aime25::gptoss
      type: accuracy
      accuracy_config: {eval_method: pass_at_1, ground_truth: answer, extractor: boxed_math_extractor, num_repeats: 8}
    - name: gpqa::gptoss
      type: accuracy
      accuracy_config: {eval_method: pass_at_1, ground_truth: ground_truth, extractor: abcd_extractor, num_repeats: 5}
    - name: livecodebench::gptoss
      type: accuracy
      accuracy_config: {eval_method: code_bench_scorer, extractor: python_code_extractor, num_repeats: 3}
