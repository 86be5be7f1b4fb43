name: mixtral-8x7b
description: Answers OpenOrca questions, solves GSM8K problems and writes MBXP programs.
official: true
model: mistralai/Mixtral-8x7B-Instruct-v0.1
revision: a60832cb6c88d5cb6e507680d0e9996fbad77050
model_shape:
  {model_type: mixtral, num_hidden_layers: 32, hidden_size: 4096, num_local_experts: 8, vocab_size: 32000}
model_source: >-
  that revision on Hugging Face, whose files have changed since, or mixtral-8x7b-model-checkpoint at
  https://inference.mlcommons-storage.org
dataset:
  file_names: [2024_06_06_mixtral_15k_v4.pkl, 2024.06.06_mixtral_15k_v4.pkl]  # the reference still names these
  reference: gt_output
  kind: dataset
downloads:
  dataset:
    url: https://inference.mlcommons-storage.org/mixtral_8x7b/09292024_mixtral_15k_mintoken2_v1.pkl
    md5: ded6c711288c9bbca02929855557b8c1
  calibration:
    url: https://inference.mlcommons-storage.org/mixtral_8x7b/2024.06.06_mixtral_15k_calibration_v4.pkl
    md5: 75067c9fe5cb5baef216a4b124c61df1
samples: 15000
generation:
  min_new_tokens: 2
  max_new_tokens: 1024
  stop_sequences_by_kind:
    MBXP: [[13, 13940, 28832, 13]]  # a line that closes the code fence
latency:
  Server: {ttft_ms: 2000, tpot_ms: 200}
scoring:
  graders: {OpenOrca: rouge, GSM8K: gsm8k, MBXP: mbxp}
  duplicates: counted
official_scorer:
  script: language/mixtral-8x7b/evaluate-accuracy.py
  arguments:
    [--checkpoint-path, "{model}", --mlperf-accuracy-file, "{log}", --dataset-file, "{dataset}", --dtype, int32]
bounds:  # 99% of the reference's scores
  rouge1: {minimum: 45.142911}
  rouge2: {minimum: 23.119074}
  rougeL: {minimum: 30.156192}
  gsm8k: {minimum: 72.9234}
  mbxp: {minimum: 59.5584}
  tokens_per_sample: {minimum: 130.356, maximum: 160.49}
ingress_tokens: 2048
closed_scenarios: [[Offline], [Server]]
compliance: [TEST06]
user_conf: user.conf
