# The commands, flags and YAML keys of d2612e9, and the names that its manual shows. See README.md.
commands:
  run:
    arguments: []
    flags: {--json: switch=False, --benchmark --lg-model-name: value='demo', --model --model-path: value=None, --dataset --dataset-path: value=None,
      --scenario: value='Offline', --accuracy: switch=False, --device: value='auto', --engine: value='auto', --dtype: value='auto',
      --user-conf: value=None, --audit-conf: value=None, --round: value=None, --target-qps: value=None, --min-duration: value=None,
      --ttft: value=None, --tpot: value=None, --samples: value=None, --total-sample-count: value=None, --batch-size: value=None,
      --max-new-tokens: value=None, --threads: value=None, --kv-dtype: value='auto', --kv-memory: value=None, --random-weights: switch=False,
      --input-tokens: value=None, --trust-pickle: switch=False, --timeout: value=120, --load-timeout: value=1800,
      --out --output-log-dir: value=None, --overwrite: switch=False, --endpoint --api-server: values=None, --api-model-name: value=None,
      --replicas: value=None, --ray-address: value=None, --tensor-parallel: value=None, --quant-config: value=None,
      --profile: switch=False, --draft: value=None, --block-size: value=None, --trust-remote-code: switch=False,
      --revision: value=None, --sut-option: values=None, --output-tokens: value=None, --launch: value=None, --engine-args: value=None,
      --protocol: value=None, --stream-interval: value=None, --livecodebench: value=None, --tensor-parallel-size: value=None,
      --input-file: value=None, --mode: value=None, --max-samples: value=None, --num-samples: value=None, --server-url: value=None,
      --max-concurrency: value=None, --log-dir: value=None, --mlperf-conf: value=None, --num-workers: value=None,
      --enable-log-trace: switch=False, --generation-config: value=None, --output-file: value=None, --skip-samples: value=None,
      --backend: value=None, --output-dir: value=None, --vllm: switch=False, --verbose: switch=False}
  check:
    arguments: []
    flags: {--json: switch=False, --benchmark --lg-model-name: value='demo', --model --model-path: value=None, --dataset --dataset-path: value=None,
      --scenario: value='Offline', --accuracy: switch=False, --device: value='auto', --engine: value='auto', --dtype: value='auto',
      --user-conf: value=None, --audit-conf: value=None, --round: value=None, --target-qps: value=None, --min-duration: value=None,
      --ttft: value=None, --tpot: value=None, --samples: value=None, --total-sample-count: value=None, --batch-size: value=None,
      --max-new-tokens: value=None, --threads: value=None, --kv-dtype: value='auto', --kv-memory: value=None, --random-weights: switch=False,
      --input-tokens: value=None, --trust-pickle: switch=False, --timeout: value=120, --load-timeout: value=1800,
      --out --output-log-dir: value=None, --overwrite: switch=False, --endpoint --api-server: values=None, --api-model-name: value=None,
      --replicas: value=None, --ray-address: value=None, --tensor-parallel: value=None, --quant-config: value=None,
      --profile: switch=False, --draft: value=None, --block-size: value=None, --trust-remote-code: switch=False,
      --revision: value=None, --sut-option: values=None, --output-tokens: value=None, --launch: value=None, --engine-args: value=None,
      --protocol: value=None, --stream-interval: value=None, --livecodebench: value=None, --tensor-parallel-size: value=None,
      --input-file: value=None, --mode: value=None, --max-samples: value=None, --num-samples: value=None, --server-url: value=None,
      --max-concurrency: value=None, --log-dir: value=None, --mlperf-conf: value=None, --num-workers: value=None,
      --enable-log-trace: switch=False, --generation-config: value=None, --output-file: value=None, --skip-samples: value=None,
      --backend: value=None, --output-dir: value=None, --vllm: switch=False, --verbose: switch=False}
  tune:
    arguments: []
    flags: {--json: switch=False, --benchmark --lg-model-name: value='demo', --model --model-path: value=None, --dataset --dataset-path: value=None,
      --scenario: value='Offline', --device: value='auto', --engine: value='auto', --dtype: value='auto', --user-conf: value=None,
      --round: value=None, --target-qps: value=None, --min-duration: value=None, --ttft: value=None, --tpot: value=None,
      --total-sample-count: value=None, --batch-size: value=None, --max-new-tokens: value=None, --threads: value=None,
      --kv-dtype: value='auto', --kv-memory: value=None, --random-weights: switch=False, --input-tokens: value=None,
      --trust-pickle: switch=False, --timeout: value=120, --load-timeout: value=1800, --out --output-log-dir: value=None,
      --overwrite: switch=False, --endpoint --api-server: values=None, --api-model-name: value=None, --replicas: value=None,
      --ray-address: value=None, --tensor-parallel: value=None, --quant-config: value=None, --profile: switch=False,
      --draft: value=None, --block-size: value=None, --trust-remote-code: switch=False, --revision: value=None,
      --sut-option: values=None, --output-tokens: value=None, --launch: value=None, --engine-args: value=None, --protocol: value=None,
      --stream-interval: value=None, --livecodebench: value=None, --tensor-parallel-size: value=None, --input-file: value=None,
      --mode: value=None, --max-samples: value=None, --server-url: value=None, --max-concurrency: value=None, --log-dir: value=None,
      --mlperf-conf: value=None, --num-workers: value=None, --enable-log-trace: switch=False, --generation-config: value=None,
      --output-file: value=None, --skip-samples: value=None, --backend: value=None, --output-dir: value=None, --vllm: switch=False,
      --verbose: switch=False}
  submit:
    arguments: [value]
    flags: {--out: value=None, --rehearsal: switch=False, --min-duration: value=None, --checker: value=None, --json: switch=False,
      --verbose: switch=False}
  compliance:
    arguments: [value]
    flags: {--logs: value=None, --json: switch=False, --benchmark --lg-model-name: value='demo', --model --model-path: value=None,
      --dataset --dataset-path: value=None, --scenario: value='Offline', --device: value='auto', --engine: value='auto',
      --dtype: value='auto', --user-conf: value=None, --round: value=None, --target-qps: value=None, --min-duration: value=None,
      --ttft: value=None, --tpot: value=None, --total-sample-count: value=None, --batch-size: value=None, --max-new-tokens: value=None,
      --threads: value=None, --kv-dtype: value='auto', --kv-memory: value=None, --random-weights: switch=False,
      --input-tokens: value=None, --trust-pickle: switch=False, --timeout: value=120, --load-timeout: value=1800,
      --out --output-log-dir: value=None, --overwrite: switch=False, --endpoint --api-server: values=None, --api-model-name: value=None,
      --replicas: value=None, --ray-address: value=None, --tensor-parallel: value=None, --quant-config: value=None,
      --profile: switch=False, --draft: value=None, --block-size: value=None, --trust-remote-code: switch=False,
      --revision: value=None, --sut-option: values=None, --output-tokens: value=None, --launch: value=None, --engine-args: value=None,
      --protocol: value=None, --stream-interval: value=None, --livecodebench: value=None, --tensor-parallel-size: value=None,
      --input-file: value=None, --mode: value=None, --max-samples: value=None, --server-url: value=None, --max-concurrency: value=None,
      --log-dir: value=None, --mlperf-conf: value=None, --num-workers: value=None, --enable-log-trace: switch=False,
      --generation-config: value=None, --output-file: value=None, --skip-samples: value=None, --backend: value=None,
      --output-dir: value=None, --vllm: switch=False, --verbose: switch=False}
  sweep:
    arguments: []
    flags: {--concurrency: value=None, --json: switch=False, --csv: switch=False, --benchmark --lg-model-name: value='demo',
      --model --model-path: value=None, --dataset --dataset-path: value=None, --device: value='auto', --engine: value='auto',
      --dtype: value='auto', --target-qps: value=None, --min-duration: value=None, --ttft: value=None, --tpot: value=None,
      --batch-size: value=None, --max-new-tokens: value=None, --threads: value=None, --kv-dtype: value='auto', --kv-memory: value=None,
      --random-weights: switch=False, --input-tokens: value=None, --trust-pickle: switch=False, --timeout: value=120,
      --load-timeout: value=1800, --out --output-log-dir: value=None, --overwrite: switch=False, --endpoint --api-server: values=None,
      --api-model-name: value=None, --replicas: value=None, --ray-address: value=None, --tensor-parallel: value=None,
      --quant-config: value=None, --profile: switch=False, --draft: value=None, --block-size: value=None, --trust-remote-code: switch=False,
      --revision: value=None, --sut-option: values=None, --output-tokens: value=None, --launch: value=None, --engine-args: value=None,
      --protocol: value=None, --stream-interval: value=None, --price-per-hour: value=None, --max-duration: value=None,
      --vllm: switch=False, --verbose: switch=False}
  serve:
    arguments: []
    flags: {--json: switch=False, --benchmark --lg-model-name: value='demo', --model --model-path: value=None, --device: value='auto',
      --engine: value='auto', --dtype: value='auto', --tpot: value=None, --batch-size: value=None, --max-new-tokens: value=None,
      --threads: value=None, --kv-dtype: value='auto', --kv-memory: value=None, --random-weights: switch=False,
      --timeout: value=120, --load-timeout: value=1800, --out --output-log-dir: value=None, --overwrite: switch=False,
      --endpoint --api-server: values=None, --api-model-name: value=None, --replicas: value=None, --ray-address: value=None,
      --tensor-parallel: value=None, --quant-config: value=None, --profile: switch=False, --draft: value=None, --block-size: value=None,
      --trust-remote-code: switch=False, --revision: value=None, --sut-option: values=None, --launch: value=None,
      --engine-args: value=None, --protocol: value=None, --stream-interval: value=None, --host: value='127.0.0.1',
      --port: value=8000, --served-model-name: value=None, --max-model-len: value=None, --max-requests: value=4096,
      --allow-chat-template: switch=False, --drain-timeout: value=300, --vllm: switch=False, --verbose: switch=False}
  generate:
    arguments: [values=None]
    flags: {--chat: switch=False, --json: switch=False, --benchmark --lg-model-name: value='demo', --model --model-path: value=None,
      --dataset --dataset-path: value=None, --device: value='auto', --engine: value='auto', --dtype: value='auto',
      --samples: value=None, --batch-size: value=None, --max-new-tokens: value=None, --threads: value=None, --kv-dtype: value='auto',
      --kv-memory: value=None, --trust-pickle: switch=False, --timeout: value=120, --load-timeout: value=1800, --out --output-log-dir: value=None,
      --overwrite: switch=False, --endpoint --api-server: values=None, --api-model-name: value=None, --replicas: value=None,
      --ray-address: value=None, --tensor-parallel: value=None, --quant-config: value=None, --profile: switch=False,
      --draft: value=None, --block-size: value=None, --trust-remote-code: switch=False, --revision: value=None,
      --sut-option: values=None, --launch: value=None, --engine-args: value=None, --protocol: value=None, --stream-interval: value=None,
      --prompts-file: value=None, --raw: switch=False, --thinking --no-thinking: switch=None, --temperature: value=None,
      --top-k: value=None, --top-p: value=None, --repetition-penalty: value=None, --seed: value=None, --max-input-tokens: value=None,
      --log-dtype: value='int32', --speed-up: switch=False, --vllm: switch=False, --verbose: switch=False}
  bench:
    arguments: []
    flags: {--json: switch=False, --benchmark --lg-model-name: value='demo', --model --model-path: value=None, --device: value='auto',
      --engine: value='auto', --dtype: value='auto', --samples: value=None, --batch-size: value='1', --max-new-tokens: value=128,
      --threads: value=None, --kv-dtype: value='auto', --kv-memory: value=None, --random-weights: switch=False,
      --input-tokens: value=128, --timeout: value=120, --load-timeout: value=1800, --out --output-log-dir: value=None,
      --overwrite: switch=False, --endpoint --api-server: values=None, --api-model-name: value=None, --replicas: value=None,
      --ray-address: value=None, --tensor-parallel: value=None, --quant-config: value=None, --profile: switch=False,
      --draft: value=None, --block-size: value=None, --trust-remote-code: switch=False, --revision: value=None,
      --sut-option: values=None, --output-tokens: value=None, --launch: value=None, --engine-args: value=None, --protocol: value=None,
      --stream-interval: value=None, --iterations: value=10, --warmup: value=2, --text: value=None, --vllm: switch=False,
      --verbose: switch=False}
  explain:
    arguments: [value]
    flags: {--json: switch=False, --verbose: switch=False}
  compare:
    arguments: [value, value]
    flags: {--max-slowdown: value=None, --max-latency-rise: value=None, --max-score-drop: value=None, --benchmark: value=None,
      --model: value=None, --dataset: value=None, --trust-pickle: switch=False, --json: switch=False, --csv: switch=False,
      --verbose: switch=False}
  report:
    arguments: [values]
    flags: {--out: value=None, --json: switch=False, --verbose: switch=False}
  score:
    arguments: [value]
    flags: {--dataset --dataset-path: value=None, --model --model-path: value=None, --benchmark --lg-model-name: value=None,
      --dtype: value='auto', --samples: value=None, --trust-pickle: switch=False, --trust-remote-code: switch=False,
      --revision: value=None, --livecodebench: value=None, --answers: value=None, --json: switch=False, --verbose: switch=False}
  prepare:
    arguments: [value]
    flags: {--model --model-path: value, --out: value, --prompt: value=None, --reference: value=None, --raw: switch=False,
      --split: value=None, --subset: value=None, --samples: value=None, --overwrite: switch=False, --trust-pickle: switch=False,
      --trust-remote-code: switch=False, --revision: value=None, --json: switch=False, --verbose: switch=False}
  benchmarks:
    arguments: [value=None]
    flags: {--json: switch=False, --verbose: switch=False}
yaml_keys:
  benchmark: [name, description, loadgen_name, checker_name, official, model, model_source, dataset.path, dataset.builtin,
    dataset.source, dataset.tokens, dataset.text, dataset.reference, dataset.kind, dataset.prompt, dataset.max_prompt_tokens,
    dataset.chat_template, samples, accuracy_samples, generation.max_new_tokens, generation.min_new_tokens, generation.stop_sequences,
    generation.stop_sequences_by_kind, generation.beams, generation.sampling.temperature, generation.sampling.top_p,
    generation.sampling.top_k, generation.sampling.seed, accuracy_mode.dataset.path, accuracy_mode.dataset.builtin,
    accuracy_mode.dataset.source, accuracy_mode.dataset.tokens, accuracy_mode.dataset.text, accuracy_mode.dataset.reference,
    accuracy_mode.dataset.kind, accuracy_mode.dataset.prompt, accuracy_mode.dataset.max_prompt_tokens, accuracy_mode.dataset.chat_template,
    accuracy_mode.generation.max_new_tokens, accuracy_mode.generation.min_new_tokens, accuracy_mode.generation.stop_sequences,
    accuracy_mode.generation.stop_sequences_by_kind, accuracy_mode.generation.beams, accuracy_mode.generation.sampling.temperature,
    accuracy_mode.generation.sampling.top_p, accuracy_mode.generation.sampling.top_k, accuracy_mode.generation.sampling.seed,
    token_latencies, latency.*.ttft_ms, latency.*.tpot_ms, scoring.graders, scoring.counts, scoring.decimals, scoring.repeats,
    scoring.duplicates, scoring.special_tokens, scoring.form, official_scorer.script, official_scorer.arguments,
    bounds.*.minimum, bounds.*.maximum, variants.*.*.minimum, variants.*.*.maximum, rounds, system_type, closed_scenarios,
    closed_speculation, compliance, compliance_settings, user_conf, retired, revision, model_shape, dataset.file_names,
    accuracy_mode.dataset.file_names, ingress_tokens]
  submission: [submitter, division, round, benchmark, scenarios, hardware.device, hardware.engine, hardware.dtype,
    hardware.kv_dtype, hardware.kv_memory, hardware.batch_size, hardware.threads, hardware.timeout, hardware.load_timeout,
    hardware.endpoint, hardware.api_model_name, hardware.replicas, hardware.ray_address, hardware.tensor_parallel,
    hardware.quant_config, model, model_name, dataset, accuracy_dataset, test07_dataset, trust_pickle, trust_remote_code,
    user_conf, min_duration, target_qps, techniques.pruned, techniques.speculation, techniques.retraining, techniques.quantisation,
    system_id, scorer, scorer_python, system.status, system.system_type, system.system_name, system.number_of_nodes,
    system.host_processor_model_name, system.host_processors_per_node, system.host_processor_core_count, system.host_memory_capacity,
    system.host_memory_configuration, system.host_storage_capacity, system.host_storage_type, system.host_networking,
    system.host_network_card_count, system.host_networking_topology, system.accelerators_per_node, system.accelerator_model_name,
    system.accelerator_memory_capacity, system.accelerator_memory_configuration, system.accelerator_host_interconnect,
    system.accelerator_interconnect, system.cooling, system.framework, system.operating_system, system.other_software_stack,
    system.system_type_detail, system.host_processor_frequency, system.host_processor_caches, system.host_processor_interconnect,
    system.accelerator_frequency, system.accelerator_interconnect_topology, system.accelerator_on-chip_memories,
    system.hw_notes, system.sw_notes, suite, revision, livecodebench, hardware.draft, hardware.block_size, hardware.sut_option,
    hardware.launch, hardware.engine_args, hardware.protocol, hardware.stream_interval, techniques.weight_dtype,
    per_scenario.*.hardware, per_scenario.*.techniques, bandwidth.nics, bandwidth.data_path, bandwidth.evidence]
  endpoints: [client, seeds.id, seeds.scheduler_rng_seed, seeds.sample_index_rng_seed, seeds.model_seed, target_cohort,
    min_concurrency, max_concurrency, concurrencies, min_passes, client_settings, client_timeout, serving.max_model_len,
    serving.max_new_tokens, serving.tpot, point, power.watts, power.source, power.source_type, system_power]
names:
  sut: [run, check, tune, sweep, bench, generate, serve, score, explain, compare, write_report, submit, run_compliance,
    verify_compliance, RunOptions, GenerateOptions, BenchOptions, SweepOptions, ServeOptions, RunResult, Tuning,
    Check, Explanation, Comparison, InputError, Watcher, SUT, Inbox, Request, StopRules]
  qsl: [Columns, load_dataset, load_references, InputError]
  accuracy: [Bound, score_log, read_accuracy_txt, missed_bounds]
