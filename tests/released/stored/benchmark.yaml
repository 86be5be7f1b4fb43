name: words
description: Repeats the first words of a prompt.
loadgen_name: words-for-loadgen
checker_name: words-99
official: true
model: model
model_source: random weights
dataset:
  path: rows.jsonl
  builtin: null
  source: made up
  tokens: ids
  text: null
  reference: wanted
  kind: task
  prompt: null
  max_prompt_tokens: 9
  chat_template: false
samples: 12
accuracy_samples: 8
generation:
  max_new_tokens: 16
  min_new_tokens: 2
  stop_sequences: [[200, 201]]
  stop_sequences_by_kind: {code: [[202], [203, 204]]}
  beams: 1
  sampling: {temperature: 0.7, top_p: 0.9, top_k: 40, seed: 5}
accuracy_mode:
  dataset:
    path: questions.jsonl
    tokens: null
    prompt: "{start} {end}"
  generation:
    max_new_tokens: 24
token_latencies: true
latency:
  Server: {ttft_ms: 1500, tpot_ms: 150}
  Interactive: {ttft_ms: 400, tpot_ms: 40}
scoring:
  graders: {code: mbxp, "*": rouge}
  counts: [gen_num, gen_tok_len, tokens_per_sample]
  decimals: {rouge1: 2, rouge2: 3, rougeL: 4, rougeLsum: 4, tokens_per_sample: 1}
  repeats: {code: 2}
  duplicates: counted
  special_tokens: true
  form: quoted
official_scorer:
  script: language/words/evaluate.py
  arguments: [--log, "{log}", --dataset, "{dataset}", --model, "{model}", --scratch, "{folder}"]
bounds:
  rouge1: {minimum: 30}
  tokens_per_sample: {minimum: 2, maximum: 20}
variants:
  words-99.9:
    rouge1: {minimum: 40, maximum: 100}
rounds:
  v6.0: [words-99, words-99.9]
  v6.1: [words-99.9]
system_type: edge
closed_scenarios: [[Offline], [Server, Interactive]]
closed_speculation: {Interactive: example/draft}
compliance: [TEST06, TEST07, TEST09]
compliance_settings:
  TEST07: {min_query_count: 8, test07_accuracy_threshold: 60.5}
  TEST09: {test09_min_output_tokens: 2, test09_max_output_tokens: 20}
user_conf: user.conf
