name: llama3.1-8b
description: Summarises CNN/DailyMail articles.
loadgen_name: llama3_1-8b
official: true
model: meta-llama/Llama-3.1-8B-Instruct
revision: 0e9e39f249a16976918f6564b8830bc894c89659  # the reference's README names a commit of the 405B model
model_shape:
  {model_type: llama, num_hidden_layers: 32, hidden_size: 4096, intermediate_size: 14336, vocab_size: 128256}
gated: true
dataset:
  tokens: tok_input  # `input` is the bare article, without the instruction
downloads:
  dataset:
    url: https://inference.mlcommons-storage.org/llama3.1_8b/datasets/cnn_eval.json
    md5: c41c613c17794d117899fdcdeeadbe3c
  calibration:
    url: https://inference.mlcommons-storage.org/llama3.1_8b/datasets/cnn_dailymail_calibration.json
    md5: 706268fffad9bc1d93be9b29261116d7
samples: 13368
generation:
  max_new_tokens: 128
latency:
  Server: {ttft_ms: 2000, tpot_ms: 100}
  Interactive: {ttft_ms: 500, tpot_ms: 30}
scoring:
  counts: [gen_len, gen_num]
  form: quoted
official_scorer:
  script: language/llama3.1-8b/evaluation.py
  arguments:
    [--model-name, "{model}", --mlperf-accuracy-file, "{log}", --dataset-file, "{dataset}", --dtype, int32]
bounds:  # 99% of the reference's scores, and 90% to 110% of its length
  rouge1: {minimum: 38.391408}
  rouge2: {minimum: 15.748425}
  rougeL: {minimum: 24.250743}
  rougeLsum: {minimum: 35.43507}
  gen_len: {minimum: 7350879.6, maximum: 8984408.4}
ingress_tokens: 2048
closed_scenarios: [[Offline], [Server, Interactive]]
compliance: [TEST06]
user_conf: user.conf
