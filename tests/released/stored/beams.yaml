# The values that cannot go with those of benchmark.yaml.
name: beams
dataset:
  builtin: stdlib-docstrings
  text: input
  chat_template: true
generation:
  beams: 4
token_latencies: false
