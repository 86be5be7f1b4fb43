suite: endpoints
submitter: Example
division: rdi
benchmark: llama3.1-8b
client: client/bin/python
seeds: {id: A, scheduler_rng_seed: 1, sample_index_rng_seed: 2, model_seed: 3}
target_cohort: 2026-12-C0
concurrencies: [1, 2, 5, 9, 17, 33, 64]
system_power: ../../quantisation.json
