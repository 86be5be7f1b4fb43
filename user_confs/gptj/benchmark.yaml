name: gptj
description: Summarises CNN/DailyMail articles with four beams. Retired after v5.0, so it is run and scored only.
checker_name: gptj-99
official: true
retired: true
model_shape:
  {model_type: gptj, n_layer: 28, n_embd: 4096}
model_source: >-
  MLCommons' fine-tune of EleutherAI/gpt-j-6B, with that model's tokenizer files in its folder:
  gpt-j-model-checkpoint at https://inference.mlcommons-storage.org
dataset:
  file_names: [cnn_eval.json]
  source: cnn_eval.json, made by language/gpt-j/download_cnndm.py in mlcommons/inference
  prompt: |-  # Stanford Alpaca's, on which the model was fine-tuned
    Below is an instruction that describes a task, paired with an input that provides further context. Write a response that appropriately completes the request.

    ### Instruction:
    {instruction}

    ### Input:
    {input}

    ### Response:
  chat_template: false
  max_prompt_tokens: 1919
  reference: output
samples: 13368
generation:
  min_new_tokens: 30
  max_new_tokens: 128
  beams: 4
token_latencies: false  # Server allows a whole answer 20 s, and LoadGen assumes 69 tokens for each
scoring:
  counts: [gen_len, gen_num]
  form: quoted
official_scorer:
  script: language/gpt-j/evaluation.py
  arguments:
    [--mlperf-accuracy-file, "{log}", --dataset-file, "{dataset}", --dtype, int32]
bounds:  # 99% of the reference's scores, and 90% of its length
  rouge1: {minimum: 42.556635}
  rouge2: {minimum: 19.922265}
  rougeL: {minimum: 29.688219}
  gen_len: {minimum: 3615190.2}
variants:
  gptj-99.9:
    rouge1: {minimum: 42.9435135}
    rouge2: {minimum: 20.1033765}
    rougeL: {minimum: 29.9581119}
user_conf: user.conf
