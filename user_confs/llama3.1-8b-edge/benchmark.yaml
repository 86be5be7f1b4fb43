name: llama3.1-8b-edge
description: Summarises a sample of the CNN/DailyMail articles, on edge systems.
loadgen_name: llama3_1-8b-edge
official: true
model: meta-llama/Llama-3.1-8B-Instruct
revision: 0e9e39f249a16976918f6564b8830bc894c89659  # the reference's README names a commit of the 405B model
model_shape:
  {model_type: llama, num_hidden_layers: 32, hidden_size: 4096, intermediate_size: 14336, vocab_size: 128256}
model_source: gated on Hugging Face
dataset:
  file_names: [sample_cnn_eval_5000.json]
  source: >-
    sample_cnn_eval_5000.json, in llama3-1-8b-sample-cnn-eval-5000 at https://inference.mlcommons-storage.org
  tokens: tok_input  # `input` is the bare article, without the instruction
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
rounds:
  v6.0: [llama3.1-8b-edge]
  v6.1: [llama3.1-8b-edge]
system_type: edge
closed_scenarios: [[Offline], [SingleStream]]
user_conf: user.conf
