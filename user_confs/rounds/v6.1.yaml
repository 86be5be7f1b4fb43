name: v6.1
seeds:
  qsl_rng_seed: 2085463073848966840
  sample_index_rng_seed: 2747215439041700203
  schedule_rng_seed: 16159082839903944936
benchmarks:
  - deepseek-r1
  - gpt-oss-120b
  - llama2-70b-99.9
  - llama3.1-8b
  - llama3.1-8b-edge
  - qwen3.6-27b
