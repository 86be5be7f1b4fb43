name: llama2-70b
description: Answers OpenOrca questions.
checker_name: llama2-70b-99.9
official: true
model: meta-llama/Llama-2-70b-chat-hf
revision: e9149a12809580e8602995856f8098ce973d1080  # the reference names none
model_shape:
  {model_type: llama, num_hidden_layers: 80, hidden_size: 8192, intermediate_size: 28672, vocab_size: 32000}
gated: true
downloads:
  dataset:
    url: https://inference.mlcommons-storage.org/open_orca/open_orca_gpt4_tokenized_llama.sampled_24576.pkl.gz
    md5: c247a315b9328365f66d2c2585b35cd4
  calibration:
    url: https://inference.mlcommons-storage.org/open_orca/open_orca_gpt4_tokenized_llama.calibration_1000.pkl.gz
    md5: d04917e08afb675640c9d7a5bb9b5e2a
samples: 24576
generation:
  max_new_tokens: 1024
latency:
  Server: {ttft_ms: 2000, tpot_ms: 200}
  Interactive: {ttft_ms: 450, tpot_ms: 40}
official_scorer:
  script: language/llama2-70b/evaluate-accuracy.py
  arguments:
    [--checkpoint-path, "{model}", --mlperf-accuracy-file, "{log}", --dataset-file, "{dataset}", --dtype, int32]
bounds:  # 99.9% of the reference's scores, and 90% to 110% of its length
  rouge1: {minimum: 44.3867688}
  rouge2: {minimum: 22.0131648}
  rougeL: {minimum: 28.5875838}
  tokens_per_sample: {minimum: 265.005, maximum: 323.895}
variants:
  llama2-70b-99:
    rouge1: {minimum: 43.986888}
    rouge2: {minimum: 21.814848}
    rougeL: {minimum: 28.330038}
ingress_tokens: 1024
closed_scenarios: [[Offline], [Server, Interactive]]
compliance: [TEST06]
user_conf: user.conf
