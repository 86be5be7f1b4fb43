name: gpt-oss-120b
description: Samples its answers. Accuracy is measured on AIME, GPQA and LiveCodeBench, and speed on other data.
official: true
model: openai/gpt-oss-120b
revision: b5c939de8f754692c1647ca79fbf85e8c1e70f8a
model_shape:
  {model_type: gpt_oss, num_hidden_layers: 36, hidden_size: 2880, num_local_experts: 128, vocab_size: 201088}
model_source: on Hugging Face
downloads:  # the reasoning effort is part of each file's tokens
  dataset:
    url: https://inference.mlcommons-storage.org/gpt-oss_data/perf/perf_eval_ref.parquet
    md5: e4cd6cef6dd975f3e50c85b3279b358b
  accuracy_dataset:
    url: https://inference.mlcommons-storage.org/gpt-oss_data/acc/acc_eval_ref.parquet
    md5: 29d35424fc8d31461e73a7766446480e
  test07_dataset:
    url: https://inference.mlcommons-storage.org/gpt-oss_data/acc/acc_eval_compliance_gpqa.parquet
    md5: e35e6bc6d7343df1930501bb61e61260
  calibration:
    url: https://inference.mlcommons-storage.org/gpt-oss_data/acc/calibration_unique_sampled1024.parquet
    md5: 3455fea2a2afceb69bdabace1ea90714
samples: 6396
accuracy_samples: 4395
generation:
  max_new_tokens: 10240  # as in the reference and its compliance tests; the rules' table has 10000
  sampling: {temperature: 1, top_p: 1}
accuracy_mode:
  dataset:
    reference: ground_truth
    kind: dataset
  generation:
    max_new_tokens: 32768
latency:
  Server: {ttft_ms: 3000, tpot_ms: 80}
  Interactive: {ttft_ms: 2000, tpot_ms: 15}
scoring:
  graders: {gpqa: harmony_choice_of_4, aime: aime, livecodebench: harmony_livecodebench}
  repeats: {aime25: 8, gpqa_diamond: 5, livecodebench_v6: 3}
  counts: []
  decimals: {exact_match: 3}
  duplicates: scored
  special_tokens: true
  form: lines
official_scorer:  # it always reads int32
  script: language/gpt-oss-120b/eval_mlperf_accuracy.py
  arguments: [--mlperf-log, "{log}", --reference-data, "{dataset}", --tokenizer, "{model}"]
# 99% of the reference's score. The checker's ceiling on length never applies: the scorer prints no length.
bounds:
  exact_match: {minimum: 82.2987}
ingress_tokens: 15330
closed_scenarios: [[Offline], [Server, Interactive]]
closed_speculation: {Interactive: nvidia/gpt-oss-120b-Eagle3-long-context}
closed_draft_tokens: 3
closed_draft_precision: stored
compliance: [TEST07, TEST09]
compliance_settings:
  TEST07:
    accuracy_log_sampling_target: 990
    min_query_count: 990
    test07_accuracy_threshold: 60.698
  TEST09:
    accuracy_log_sampling_target: 10000
    min_query_count: 6396
    test09_min_output_tokens: 1150.38
    test09_max_output_tokens: 1406.02
user_conf: user.conf
