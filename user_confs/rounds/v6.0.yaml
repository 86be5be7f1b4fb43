name: v6.0
seeds:
  qsl_rng_seed: 2465351861681999779
  sample_index_rng_seed: 14276810075590677512
  schedule_rng_seed: 3936089224930324775
benchmarks:
  - deepseek-r1
  - gpt-oss-120b
  - llama2-70b-99
  - llama2-70b-99.9
  - llama3.1-405b
  - llama3.1-8b
  - llama3.1-8b-edge
  - mixtral-8x7b
