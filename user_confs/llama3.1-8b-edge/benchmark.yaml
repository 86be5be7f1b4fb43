name: llama3.1-8b-edge
description: Summarises a sample of the CNN/DailyMail articles, on edge systems.
loadgen_name: llama3_1-8b-edge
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
    url: https://inference.mlcommons-storage.org/llama3.1_8b/datasets/sample_cnn_eval_5000.json
    md5: b9d994f8a8431c89f57b38d33b94a00d
  calibration:
    url: https://inference.mlcommons-storage.org/llama3.1_8b/datasets/cnn_dailymail_calibration.json
    md5: 706268fffad9bc1d93be9b29261116d7
samples: 5000
generation:
  max_new_tokens: 128
scoring:
  counts: [gen_len, gen_num]
  form: quoted
official_scorer:
  script: language/llama3.1-8b/evaluation.py
  arguments:
    [--model-name, "{model}", --mlperf-accuracy-file, "{log}", --dataset-file, "{dataset}", --dtype, int32]
bounds:  # 99% of the reference's scores, and 90% to 110% of its length
  rouge1: {minimum: 38.6694}
  rouge2: {minimum: 15.953553}
  rougeL: {minimum: 24.391125}
  rougeLsum: {minimum: 35.76276}
  gen_len: {minimum: 2746001.7, maximum: 3356224.3}
system_type: edge
closed_scenarios: [[Offline], [SingleStream]]
user_conf: user.conf
