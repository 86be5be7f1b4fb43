submitter: Example
division: open
round: v6.0
benchmark: llama3.1-8b
scenarios: [Offline, Server]
hardware:
  device: endpoint
  engine: transformers
  dtype: bfloat16
  kv_dtype: float32
  kv_memory: 0.5
  batch_size: 3
  threads: 1
  timeout: 300
  load_timeout: 900
  endpoint: ["http://first.invalid:8000", "http://second.invalid:8000"]
  api_model_name: served-model
  replicas: 1
  ray_address: head.invalid:6379
  tensor_parallel: 2
  quant_config: quantisation.json
model: model
model_name: words-model
dataset: prepared.pkl
accuracy_dataset: questions.jsonl
test07_dataset: rows.jsonl
trust_pickle: true
trust_remote_code: true
user_conf: user.conf
min_duration: 0.001
target_qps: {Offline: 40}
techniques:
  pruned: true
  speculation: example/draft
  retraining: one epoch on made-up words
  quantisation: rounded to the nearest value
system_id: example-system
system: {cooling: air}
scorer: scorer.py
scorer_python: scorer-python
