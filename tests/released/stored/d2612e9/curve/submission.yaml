suite: endpoints
submitter: Example
division: standardized
benchmark: llama3.1-8b
model: ../../model
dataset: rows.jsonl
hardware: {device: "words_sut:FirstWords"}
techniques: {quantisation: no, retraining: no}
min_duration: 0
serving: {max_model_len: 256, max_new_tokens: 16, tpot: 100}
client: client/bin/python
client_settings: {model_params: {max_new_tokens: 16}}
client_timeout: 300
seeds: {id: A, scheduler_rng_seed: 10487924139932647040, sample_index_rng_seed: 586478644936801402, model_seed: 9315206023656308754}
target_cohort: 2026-12-C0
min_concurrency: 1
max_concurrency: 64
min_passes: 1
point: {link_to_model: "https://example.com/model"}
power: {watts: 700, source: "https://example.com/datasheet", source_type: vendor_spec}
system_id: example-system
system: {cooling: air, system_name: Example 1}
