submitter: Example
division: open
benchmark: llama3.1-8b
scenarios: [Offline]
model: example/words
revision: main
livecodebench: ../questions.jsonl
hardware:
  engine: vllm
  launch: example-server serve
  engine_args: --lanes 4
  protocol: vllm
  stream_interval: 2
  draft: ngram
  block_size: 4
