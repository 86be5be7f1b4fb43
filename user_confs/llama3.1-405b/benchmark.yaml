name: llama3.1-405b
description: Summarises, searches and answers questions on long documents.
loadgen_name: llama3_1-405b
official: true
model: meta-llama/Llama-3.1-405B-Instruct
revision: be673f326cab4cd22ccfef76109faf68e41aa5f1
model_shape:
  {model_type: llama, num_hidden_layers: 126, hidden_size: 16384, intermediate_size: 53248, vocab_size: 128256}
gated: true
dataset:
  reference: gt_output
  kind: metric
downloads:
  dataset:
    url: https://inference.mlcommons-storage.org/llama3.1_405b/mlperf_llama3.1_405b_dataset_8313_processed_fp16_eval.pkl
    md5: 25d9f2085bbcacb07554cd7f4af303c9
  calibration:
    url: https://inference.mlcommons-storage.org/llama3.1_405b/mlperf_llama3.1_405b_calibration_dataset_512_processed_fp16_eval.pkl
    md5: c5f0b704fc4a94129a7ff2cd2c248932
samples: 8313
generation:  # as in the rules; the reference code has 1 to 2000
  min_new_tokens: 2
  max_new_tokens: 20000
latency:
  Server: {ttft_ms: 6000, tpot_ms: 175}
  Interactive: {ttft_ms: 4500, tpot_ms: 80}
scoring:
  graders: {rouge: rougeL, niah_em: needles, qa_em: short_answer}
  decimals: {tokens_per_sample: 1}
official_scorer:
  script: language/llama3.1-405b/evaluate-accuracy.py
  arguments:
    [--checkpoint-path, "{model}", --mlperf-accuracy-file, "{log}", --dataset-file, "{dataset}", --dtype, int32]
bounds:  # 99% of the reference's scores, and 90% to 110% of its length
  rougeL: {minimum: 21.449934}
  exact_match: {minimum: 89.232165}
  tokens_per_sample: {minimum: 616.212, maximum: 753.148}
ingress_tokens: 20000
closed_scenarios: [[Offline], [Server, Interactive]]
compliance: [TEST06]
user_conf: user.conf
