# The interface of 82d8c5a, written by that commit. Never regenerate it: see README.md.
exports:
  sut: [SUT, Answer, Bench, BenchOptions, Check, Compliance, CpuSUT, CudaSUT, Explanation, GenerateOptions,
    Inbox, InputError, Request, RunOptions, RunResult, Setup, StopRules, Submission, Tuning, Watcher, bench,
    check, explain, generate, run, run_compliance, score, submit, tune, verify_compliance, write_report]
  qsl: [Columns, Dataset, InputError, Tokenizer, load_answer_key, load_dataset, load_references, prepare,
    tokenise, write_dataset]
  accuracy: [Answer, Bound, Scheme, Score, missed_bounds, read_accuracy_txt, score_log]
  sut.report: [ProgressDisplay, bench_summary, bound_text, check_summary, compliance_summary, explanation_summary,
    generate_summary, run_summary, score_summary, submit_summary, table, tune_summary]
  sut.hardware: [SUT, CpuSUT, CudaSUT, Setup, choose_sut, find_sut]
  sut.hardware.endpoint: [EndpointSUT]
objects:
  sut.SUT:
    also: [sut.hardware.SUT, sut.hardware.base.SUT]
    call:
      positional: [setup]
    attributes: [accelerator, batch_size, decodings, dtype, engine, flags, needs_weights, sorts_by_length]
    methods:
      close: {}
      describe: {}
      generate:
        positional: [batch]
      load: {}
      serve:
        positional: [inbox]
  sut.Answer:
    also: [sut.generation.commands.Answer]
    call:
      positional: [qsl_idx, turn, prompt, text, input_tokens, output_tokens, seconds, tokens_per_second]
    fields: [qsl_idx, turn, prompt, text, input_tokens, output_tokens, seconds, tokens_per_second]
    traits: [hashable]
  sut.Bench:
    also: [sut.generation.commands.Bench]
    call:
      keyword_only: [format=1, out, 'timings=[]']
    fields: [format, out, timings]
    attributes: [exit_code]
    methods:
      to_json: {}
    traits: [assignable]
  sut.BenchOptions:
    also: [sut.generation.options.BenchOptions]
    call:
      positional: [benchmark='demo', model=None, dataset=None, scenario='Offline', accuracy=False, device='auto',
        engine='auto', dtype='auto', user_conf=None, audit_conf=None, round=None, target_qps=None, min_duration=None,
        ttft=None, tpot=None, samples=None, total_sample_count=None, batch_size=1, max_new_tokens=128, threads=None,
        kv_dtype='auto', kv_memory=None, random_weights=False, input_tokens=128, trust_pickle=False, timeout=120,
        load_timeout=1800, out=None, overwrite=False, endpoint=(), api_model_name=None, replicas=None, ray_address=None,
        tensor_parallel=None, quant_config=None, profile=False, draft=None, block_size=None, trust_remote_code=False,
        iterations=10, warmup=2, text=None]
    fields: [benchmark, model, dataset, scenario, accuracy, device, engine, dtype, user_conf, audit_conf,
      round, target_qps, min_duration, ttft, tpot, samples, total_sample_count, batch_size, max_new_tokens,
      threads, kv_dtype, kv_memory, random_weights, input_tokens, trust_pickle, timeout, load_timeout, out,
      overwrite, endpoint, api_model_name, replicas, ray_address, tensor_parallel, quant_config, profile,
      draft, block_size, trust_remote_code, iterations, warmup, text]
    attributes: [mode]
    traits: [assignable]
    bases: [sut.RunOptions]
  sut.Check:
    also: [sut.harness.checking.Check]
    call:
      positional: [benchmark, scenario, mode, model, device, rows, settings, samples, exact, seconds, plan,
        can_be_valid, condition, obstacles, ignored_lines]
    fields: [benchmark, scenario, mode, model, device, rows, settings, samples, exact, seconds, plan, can_be_valid,
      condition, obstacles, ignored_lines]
    attributes: [exit_code]
    traits: [hashable]
  sut.Compliance:
    also: [sut.submission.compliance.Compliance]
    call:
      positional: [test, passed, reasons, findings, folder]
    fields: [test, passed, reasons, findings, folder]
    traits: [hashable]
  sut.CpuSUT:
    also: [sut.hardware.CpuSUT, sut.hardware.cpu.CpuSUT]
    call:
      positional: [setup]
    attributes: [accelerator, batch_size, decodings, dtype, engine, flags, needs_weights, sorts_by_length]
    methods:
      close: {}
      describe: {}
      generate:
        positional: [batch]
      load: {}
      serve:
        positional: [inbox]
    bases: [sut.SUT]
  sut.CudaSUT:
    also: [sut.hardware.CudaSUT, sut.hardware.cuda.CudaSUT]
    call:
      positional: [setup]
    attributes: [accelerator, batch_size, decodings, dtype, engine, flags, needs_weights, sorts_by_length]
    methods:
      close: {}
      describe: {}
      generate:
        positional: [batch]
      load: {}
      serve:
        positional: [inbox]
    bases: [sut.SUT]
  sut.Explanation:
    also: [sut.harness.explain.Explanation]
    call:
      keyword_only: [valid=None, scenario=None, mode=None, tokens_per_second=None, samples_per_second=None,
        'latency_ms={}', 'limits_ms={}', 'findings=[]', rerun=None, accuracy_log=None, 'notes=[]', 'files=[]']
    fields: [valid, scenario, mode, tokens_per_second, samples_per_second, latency_ms, limits_ms, findings,
      rerun, accuracy_log, notes, files]
    attributes: [exit_code, reasons]
    traits: [assignable]
  sut.GenerateOptions:
    also: [sut.generation.options.GenerateOptions]
    call:
      positional: [benchmark='demo', model=None, dataset=None, scenario='Offline', accuracy=False, device='auto',
        engine='auto', dtype='auto', user_conf=None, audit_conf=None, round=None, target_qps=None, min_duration=None,
        ttft=None, tpot=None, samples=None, total_sample_count=None, batch_size=None, max_new_tokens=None,
        threads=None, kv_dtype='auto', kv_memory=None, random_weights=False, input_tokens=None, trust_pickle=False,
        timeout=120, load_timeout=1800, out=None, overwrite=False, endpoint=(), api_model_name=None, replicas=None,
        ray_address=None, tensor_parallel=None, quant_config=None, profile=False, draft=None, block_size=None,
        trust_remote_code=False, prompts=(), prompts_file=None, raw=False, thinking=None, temperature=None,
        top_k=None, top_p=None, repetition_penalty=None, seed=None, max_input_tokens=None, ignore_eos=False,
        in_batches=False, log_dtype='int32', speed_up=False]
    fields: [benchmark, model, dataset, scenario, accuracy, device, engine, dtype, user_conf, audit_conf,
      round, target_qps, min_duration, ttft, tpot, samples, total_sample_count, batch_size, max_new_tokens,
      threads, kv_dtype, kv_memory, random_weights, input_tokens, trust_pickle, timeout, load_timeout, out,
      overwrite, endpoint, api_model_name, replicas, ray_address, tensor_parallel, quant_config, profile,
      draft, block_size, trust_remote_code, prompts, prompts_file, raw, thinking, temperature, top_k, top_p,
      repetition_penalty, seed, max_input_tokens, ignore_eos, in_batches, log_dtype, speed_up]
    attributes: [has_text, mode]
    traits: [assignable]
    bases: [sut.RunOptions]
  sut.Inbox:
    also: [sut.request.Inbox]
    call:
      positional: [listener=None]
    methods:
      alive: {}
      close: {}
      holding:
        on_class: true
        positional: [requests]
      peek: {}
      put:
        positional: [requests]
      take:
        positional: [limit]
      wait: {}
  sut.InputError:
    also: [qsl.InputError, qsl.errors.InputError]
    call:
      variadic: ['*']
    attributes: [args]
    bases: [builtins.ValueError, builtins.Exception, builtins.BaseException]
  sut.Request:
    also: [sut.request.Request]
    call:
      positional: [index, prompt, rules, listener=None]
    attributes: [done, first_token_at, index, may_stop, output, prompt, rules]
    methods:
      add:
        positional: [token]
      alive: {}
      extend:
        positional: [tokens]
      finish: {}
  sut.RunOptions:
    also: [sut.options.RunOptions]
    call:
      positional: [benchmark='demo', model=None, dataset=None, scenario='Offline', accuracy=False, device='auto',
        engine='auto', dtype='auto', user_conf=None, audit_conf=None, round=None, target_qps=None, min_duration=None,
        ttft=None, tpot=None, samples=None, total_sample_count=None, batch_size=None, max_new_tokens=None,
        threads=None, kv_dtype='auto', kv_memory=None, random_weights=False, input_tokens=None, trust_pickle=False,
        timeout=120, load_timeout=1800, out=None, overwrite=False, endpoint=(), api_model_name=None, replicas=None,
        ray_address=None, tensor_parallel=None, quant_config=None, profile=False, draft=None, block_size=None,
        trust_remote_code=False]
    fields: [benchmark, model, dataset, scenario, accuracy, device, engine, dtype, user_conf, audit_conf,
      round, target_qps, min_duration, ttft, tpot, samples, total_sample_count, batch_size, max_new_tokens,
      threads, kv_dtype, kv_memory, random_weights, input_tokens, trust_pickle, timeout, load_timeout, out,
      overwrite, endpoint, api_model_name, replicas, ray_address, tensor_parallel, quant_config, profile,
      draft, block_size, trust_remote_code]
    attributes: [mode]
    traits: [assignable]
  sut.RunResult:
    also: [sut.result.RunResult]
    call:
      keyword_only: [format=1, status='failed', 'reasons=[''The run did not finish.'']', 'notes=[]', submittable=False,
        random_weights=False, benchmark, model=None, scenario, mode, engine=None, device, dtype=None, samples=0,
        input_tokens=0, output_tokens=0, tokens_per_second=None, samples_per_second=None, seconds=None, load_seconds=None,
        'latency_ms={}', scores=None, 'approximate_scores=[]', 'bounds={}', 'unscored={}', peak_memory_bytes=None,
        out, started, 'options={}', 'settings={}', 'dataset={}', 'backend={}', 'hardware={}', 'versions={}']
    fields: [format, status, reasons, notes, submittable, random_weights, benchmark, model, scenario, mode,
      engine, device, dtype, samples, input_tokens, output_tokens, tokens_per_second, samples_per_second,
      seconds, load_seconds, latency_ms, scores, approximate_scores, bounds, unscored, peak_memory_bytes,
      out, started, options, settings, dataset, backend, hardware, versions]
    attributes: [exit_code]
    methods:
      add_sample:
        positional: [input_tokens, output_tokens]
      load:
        on_class: true
        positional: [folder]
      save: {}
      to_json: {}
    traits: [assignable]
  sut.Setup:
    also: [sut.hardware.Setup, sut.hardware.base.Setup]
    call:
      positional: [options, model, rules, prompt_lengths, tpot=None, watcher=Watcher(), ttft=None, out=None]
    fields: [options, model, rules, prompt_lengths, tpot, watcher, ttft, out]
    traits: [hashable]
  sut.StopRules:
    also: [sut.request.StopRules]
    call:
      positional: [max_new_tokens, min_new_tokens=1, eos=frozenset(), stop_sequences=(), decoding=Decoding()]
    fields: [max_new_tokens, min_new_tokens, eos, stop_sequences, decoding]
    methods:
      ends:
        positional: [output]
    traits: [hashable]
  sut.Submission:
    also: [sut.submission.outcome.Submission]
    call:
      keyword_only: [status='done', 'reasons=[]', 'notes=[]', rehearsal, checked=None, 'results=[]', out]
    fields: [status, reasons, notes, rehearsal, checked, results, out]
    attributes: [exit_code]
    methods:
      add:
        positional: [measured, folder]
      note_approximate:
        positional: [approximate_scores]
    traits: [assignable]
  sut.Tuning:
    also: [sut.harness.tuning.Tuning]
    call:
      keyword_only: [format=1, benchmark, scenario, target_qps=None, tokens_per_second=None, binding='', ttft_ms=None,
        tpot_ms=None, 'probes=[]', out]
    fields: [format, benchmark, scenario, target_qps, tokens_per_second, binding, ttft_ms, tpot_ms, probes,
      out]
    methods:
      add:
        positional: [probe]
      save: {}
    traits: [assignable]
  sut.Watcher:
    also: [sut.progress.Watcher]
    call: {}
    methods:
      inform:
        positional: [message]
      notice:
        positional: [message]
      progress:
        positional: [stage, done=0, total=None, detail='']
  sut.bench:
    also: [sut.generation.commands.bench]
    call:
      positional: [options, sweep=None, watcher=None]
  sut.check:
    also: [sut.harness.checking.check]
    call:
      positional: [options=None, watcher=None]
  sut.explain:
    also: [sut.harness.explain.explain]
    call:
      positional: [path]
  sut.generate:
    also: [sut.generation.commands.generate]
    call:
      positional: [options, watcher=None]
  sut.run:
    also: [sut.harness.supervisor.run]
    call:
      positional: [options=None, watcher=None]
  sut.run_compliance:
    also: [sut.submission.compliance.run_compliance]
    call:
      positional: [test, options, watcher=None]
  sut.score:
    also: [sut.harness.scoring.score]
    call:
      positional: [log]
      keyword_only: [dataset=None, model=None, benchmark=None, token_dtype=None, samples=None, trust_pickle=False,
        trust_remote_code=False, watcher=None]
  sut.submit:
    also: [sut.submission.submitting.submit]
    call:
      positional: [path, out=None]
      keyword_only: [rehearsal=False, checker=None, min_duration=None, ask=None, watcher=None]
  sut.tune:
    also: [sut.harness.tuning.tune]
    call:
      positional: [options=None, watcher=None]
  sut.verify_compliance:
    also: [sut.submission.compliance.verify_compliance]
    call:
      positional: [test, logs, options, watcher=None]
  sut.write_report:
    also: [sut.report.page.write_report]
    call:
      positional: [folders, out]
  qsl.Columns:
    also: [qsl.loading.Columns]
    call:
      positional: [tokens=None, text=None, reference=None, kind=None, prompt=None]
    fields: [tokens, text, reference, kind, prompt]
    traits: [hashable]
  qsl.Dataset:
    also: [qsl.dataset.Dataset]
    call:
      positional: [path, sha256, tokens, offsets, references, reference_fault='there is no reference column',
        kinds=None]
    fields: [path, sha256, tokens, offsets, references, reference_fault, kinds]
    attributes: [lengths]
    methods:
      __len__: {}
      check:
        keyword_only: [vocab_size, context, max_new_tokens]
      head:
        positional: [n]
      holding:
        on_class: true
        positional: [source, prompts]
      prompt:
        positional: [row]
      require_references: {}
    traits: [hashable]
  qsl.Tokenizer:
    also: [qsl.tokenising.Tokenizer]
    methods:
      __call__:
        positional: [text]
        variadic: ['**']
      __len__: {}
      apply_chat_template:
        positional: [conversation]
        variadic: ['**']
      batch_decode:
        positional: [sequences]
        variadic: ['**']
  qsl.load_answer_key:
    also: [qsl.loading.load_answer_key]
    call:
      positional: [path, columns=Columns()]
      keyword_only: [trust_pickle=False]
  qsl.load_dataset:
    also: [qsl.loading.load_dataset]
    call:
      positional: [path, columns=Columns()]
      keyword_only: [tokenizer=None, chat_template=False, max_prompt_tokens=None, trust_pickle=False]
  qsl.load_references:
    also: [qsl.loading.load_references]
    call:
      positional: [path, columns=Columns()]
      keyword_only: [trust_pickle=False]
  qsl.prepare:
    also: [qsl.preparing.prepare]
    call:
      positional: [source, out, tokenizer]
      keyword_only: [prompt, reference, chat_template=True, split=None, subset=None, samples=None, overwrite=False,
        trust_pickle=False, progress=None]
  qsl.tokenise:
    also: [qsl.tokenising.tokenise]
    call:
      positional: [texts, tokenizer]
      keyword_only: [chat_template, progress=None]
  qsl.write_dataset:
    also: [qsl.preparing.write_dataset]
    call:
      positional: [path, prompts, references, tokenizer]
      keyword_only: [chat_template, progress=None]
  accuracy.Answer:
    also: [accuracy.result.Answer]
    call:
      positional: [qsl_idx, metric, score, answer, reference]
    fields: [qsl_idx, metric, score, answer, reference]
    traits: [hashable]
  accuracy.Bound:
    also: [accuracy.result.Bound]
    call:
      positional: [minimum=None, maximum=None]
    fields: [minimum, maximum]
    traits: [hashable]
  accuracy.Scheme:
    also: [accuracy.scheme.Scheme]
    call:
      positional: ['graders={''*'': ''rouge''}', 'counts=(''gen_len'', ''gen_num'', ''gen_tok_len'', ''tokens_per_sample'')',
        'decimals={''rouge1'': 4, ''rouge2'': 4, ''rougeL'': 4, ''rougeLsum'': 4, ''tokens_per_sample'': 1}',
        'repeats={}', duplicates='dropped', special_tokens=False, form='dict']
    fields: [graders, counts, decimals, repeats, duplicates, special_tokens, form]
    attributes: [graded_metrics, metrics]
    methods:
      keys_for:
        positional: [kinds, rows]
    traits: [hashable]
  accuracy.Score:
    also: [accuracy.result.Score]
    call:
      positional: [scores, token_dtype, passed, failures, approximate, warnings, 'bounds={}', 'unscored={}',
        'answers=[]', form='dict']
    fields: [scores, token_dtype, passed, failures, approximate, warnings, bounds, unscored, answers, form]
    methods:
      accuracy_txt: {}
    traits: [hashable]
  accuracy.missed_bounds:
    also: [accuracy.result.missed_bounds]
    call:
      positional: [scores, bounds]
  accuracy.read_accuracy_txt:
    also: [accuracy.result.read_accuracy_txt]
    call:
      positional: [path]
  accuracy.score_log:
    also: [accuracy.scoring.score_log]
    call:
      positional: [log, references, tokenizer]
      keyword_only: [scheme=None, kinds=None, token_dtype=None, vocab_size=0, expected_samples=None, bounds=None,
        remedy='', progress=None]
  sut.report.ProgressDisplay:
    also: [sut.report.progress.ProgressDisplay]
    call: {}
    methods:
      __enter__: {}
      __exit__:
        variadic: ['*']
      ask:
        positional: [question]
      inform:
        positional: [message]
      notice:
        positional: [message]
      progress:
        positional: [stage, done=0, total=None, detail='']
    bases: [sut.Watcher]
  sut.report.bench_summary:
    also: [sut.report.bench.bench_summary]
    call:
      positional: [bench]
  sut.report.bound_text:
    also: [sut.report.scores.bound_text]
    call:
      positional: [bound]
  sut.report.check_summary:
    also: [sut.report.summaries.check_summary]
    call:
      positional: [check]
  sut.report.compliance_summary:
    also: [sut.report.summaries.compliance_summary]
    call:
      positional: [verdict]
  sut.report.explanation_summary:
    also: [sut.report.terminal.explanation_summary]
    call:
      positional: [explanation]
  sut.report.generate_summary:
    also: [sut.report.summaries.generate_summary]
    call:
      positional: [answers, result]
  sut.report.run_summary:
    also: [sut.report.terminal.run_summary]
    call:
      positional: [result]
  sut.report.score_summary:
    also: [sut.report.scores.score_summary]
    call:
      positional: [score]
  sut.report.submit_summary:
    also: [sut.report.summaries.submit_summary]
    call:
      positional: [outcome]
  sut.report.table:
    also: [sut.report.terminal.table]
    call:
      positional: [title, rows]
  sut.report.tune_summary:
    also: [sut.report.summaries.tune_summary]
    call:
      positional: [tuning, result]
  sut.hardware.choose_sut:
    call:
      positional: [options]
  sut.hardware.find_sut:
    call:
      positional: [device]
  sut.hardware.endpoint.EndpointSUT:
    call:
      positional: [setup]
    attributes: [accelerator, batch_size, decodings, dtype, engine, flags, needs_weights, sorts_by_length]
    methods:
      close: {}
      describe: {}
      generate:
        positional: [batch]
      load: {}
      serve:
        positional: [inbox]
    bases: [sut.SUT]
  sut.hardware.gaudi.GaudiSUT:
    call:
      positional: [setup]
    attributes: [accelerator, batch_size, decodings, dtype, engine, flags, needs_weights, sorts_by_length]
    methods:
      close: {}
      describe: {}
      generate:
        positional: [batch]
      load: {}
      serve:
        positional: [inbox]
    bases: [sut.SUT]
  sut.cli.main:
    call:
      positional: [arguments=None]
  sut.request.Decoding:
    call:
      positional: [beams=1, temperature=0, top_p=1, top_k=None, seed=0, repetition_penalty=1]
    fields: [beams, temperature, top_p, top_k, seed, repetition_penalty]
    attributes: [method, needs]
    methods:
      seed_for:
        positional: [row]
    traits: [hashable]
  sut.request.Listener:
    call: {}
    methods:
      alive: {}
      finished:
        positional: [request]
      first_token:
        positional: [request]
      taken:
        positional: [request]
      token: {}
      tokens:
        positional: [count]
  sut.model_files.ModelFiles:
    call:
      positional: [name, revision=None, trust_remote_code=False]
    attributes: [config, context, eos, has_chat_template, has_tokenizer, stored_dtype, tokenizer, vocab_size,
      weight_files]
named_in_docs: [accuracy.Bound, accuracy.score_log, qsl.Columns, qsl.InputError, qsl.load_dataset, qsl.load_references,
  sut.BenchOptions, sut.GenerateOptions, sut.InputError, sut.RunOptions, sut.RunResult, sut.SUT, sut.Watcher,
  sut.bench, sut.check, sut.explain, sut.generate, sut.run, sut.run_compliance, sut.score, sut.submit, sut.tune,
  sut.verify_compliance, sut.write_report]
imported_by_scripts: [accuracy.graders.ROUGE_METRICS, accuracy.grading.sentence_splitter, accuracy.log.LOG_NAME,
  accuracy.score_log, qsl.Tokenizer, sut.CpuSUT, sut.Inbox, sut.InputError, sut.Request, sut.RunOptions, sut.RunResult,
  sut.SUT, sut.StopRules, sut.cli.main, sut.engine.architecture.Architecture, sut.engine.kernels.cpu.CpuKernels,
  sut.engine.kernels.cpu.VALUE_BYTES, sut.engine.kernels.cpu.chosen_isa, sut.engine.padded.load_model, sut.hardware.find_sut,
  sut.harness.benchmark.load_benchmark, sut.harness.workload.Workload, sut.harness.workload.load_workload,
  sut.host, sut.model_files.ModelFiles, sut.report.progress.ProgressDisplay, sut.report.summaries.generate_summary,
  sut.run]
commands:
  run:
    arguments: []
    flags: {--json: switch=False, --benchmark --lg-model-name: value='demo', --model --model-path: value=None,
      --dataset --dataset-path: value=None, --scenario: value='Offline', --accuracy: switch=False, --samples: value=None,
      --max-new-tokens: value=None, --random-weights: switch=False, --input-tokens: value=None, --trust-pickle: switch=False,
      --out --output-log-dir: value=None, --overwrite: switch=False, --user-conf: value=None, --audit-conf: value=None,
      --round: value=None, --target-qps: value=None, --min-duration: value=None, --ttft: value=None, --tpot: value=None,
      --total-sample-count: value=None, --device: value='auto', --engine: value='auto', --dtype: value='auto',
      --batch-size: value=None, --threads: value=None, --kv-dtype: value='auto', --kv-memory: value=None,
      --timeout: value=120, --load-timeout: value=1800, --replicas: value=None, --ray-address: value=None,
      --endpoint --api-server: values=None, --api-model-name: value=None, --vllm: switch=False, --tensor-parallel: value=None,
      --quant-config: value=None, --profile: switch=False, --draft: value=None, --block-size: value=None,
      --trust-remote-code: switch=False}
  check:
    arguments: []
    flags: {--json: switch=False, --benchmark --lg-model-name: value='demo', --model --model-path: value=None,
      --dataset --dataset-path: value=None, --scenario: value='Offline', --accuracy: switch=False, --samples: value=None,
      --max-new-tokens: value=None, --random-weights: switch=False, --input-tokens: value=None, --trust-pickle: switch=False,
      --out --output-log-dir: value=None, --overwrite: switch=False, --user-conf: value=None, --audit-conf: value=None,
      --round: value=None, --target-qps: value=None, --min-duration: value=None, --ttft: value=None, --tpot: value=None,
      --total-sample-count: value=None, --device: value='auto', --engine: value='auto', --dtype: value='auto',
      --batch-size: value=None, --threads: value=None, --kv-dtype: value='auto', --kv-memory: value=None,
      --timeout: value=120, --load-timeout: value=1800, --replicas: value=None, --ray-address: value=None,
      --endpoint --api-server: values=None, --api-model-name: value=None, --vllm: switch=False, --tensor-parallel: value=None,
      --quant-config: value=None, --profile: switch=False, --draft: value=None, --block-size: value=None,
      --trust-remote-code: switch=False}
  tune:
    arguments: []
    flags: {--json: switch=False, --benchmark --lg-model-name: value='demo', --model --model-path: value=None,
      --dataset --dataset-path: value=None, --scenario: value='Offline', --max-new-tokens: value=None, --random-weights: switch=False,
      --input-tokens: value=None, --trust-pickle: switch=False, --out --output-log-dir: value=None, --overwrite: switch=False,
      --user-conf: value=None, --round: value=None, --target-qps: value=None, --min-duration: value=None,
      --ttft: value=None, --tpot: value=None, --total-sample-count: value=None, --device: value='auto', --engine: value='auto',
      --dtype: value='auto', --batch-size: value=None, --threads: value=None, --kv-dtype: value='auto', --kv-memory: value=None,
      --timeout: value=120, --load-timeout: value=1800, --replicas: value=None, --ray-address: value=None,
      --endpoint --api-server: values=None, --api-model-name: value=None, --vllm: switch=False, --tensor-parallel: value=None,
      --quant-config: value=None, --profile: switch=False, --draft: value=None, --block-size: value=None,
      --trust-remote-code: switch=False}
  submit:
    arguments: [value]
    flags: {--out: value=None, --rehearsal: switch=False, --min-duration: value=None, --checker: value=None,
      --json: switch=False}
  compliance:
    arguments: [value]
    flags: {--logs: value=None, --json: switch=False, --benchmark --lg-model-name: value='demo', --model --model-path: value=None,
      --dataset --dataset-path: value=None, --scenario: value='Offline', --max-new-tokens: value=None, --random-weights: switch=False,
      --input-tokens: value=None, --trust-pickle: switch=False, --out --output-log-dir: value=None, --overwrite: switch=False,
      --user-conf: value=None, --round: value=None, --target-qps: value=None, --min-duration: value=None,
      --ttft: value=None, --tpot: value=None, --total-sample-count: value=None, --device: value='auto', --engine: value='auto',
      --dtype: value='auto', --batch-size: value=None, --threads: value=None, --kv-dtype: value='auto', --kv-memory: value=None,
      --timeout: value=120, --load-timeout: value=1800, --replicas: value=None, --ray-address: value=None,
      --endpoint --api-server: values=None, --api-model-name: value=None, --vllm: switch=False, --tensor-parallel: value=None,
      --quant-config: value=None, --profile: switch=False, --draft: value=None, --block-size: value=None,
      --trust-remote-code: switch=False}
  generate:
    arguments: [values=None]
    flags: {--prompts-file: value=None, --chat: switch=False, --raw: switch=False, --thinking --no-thinking: switch=None,
      --max-input-tokens: value=None, --temperature: value=None, --top-k: value=None, --top-p: value=None,
      --repetition-penalty: value=None, --seed: value=None, --log-dtype: value='int32', --speed-up: switch=False,
      --json: switch=False, --benchmark --lg-model-name: value='demo', --model --model-path: value=None, --dataset --dataset-path: value=None,
      --samples: value=None, --max-new-tokens: value=None, --trust-pickle: switch=False, --out --output-log-dir: value=None,
      --overwrite: switch=False, --device: value='auto', --engine: value='auto', --dtype: value='auto', --batch-size: value=None,
      --threads: value=None, --kv-dtype: value='auto', --kv-memory: value=None, --timeout: value=120, --load-timeout: value=1800,
      --replicas: value=None, --ray-address: value=None, --endpoint --api-server: values=None, --api-model-name: value=None,
      --vllm: switch=False, --tensor-parallel: value=None, --quant-config: value=None, --profile: switch=False,
      --draft: value=None, --block-size: value=None, --trust-remote-code: switch=False}
  bench:
    arguments: []
    flags: {--input-tokens: value=128, --max-new-tokens: value=128, --iterations: value=10, --warmup: value=2,
      --text: value=None, --batch-size: value='1', --dtype: value='auto', --engine: value='auto', --block-size: value=None,
      --json: switch=False, --benchmark --lg-model-name: value='demo', --model --model-path: value=None, --samples: value=None,
      --random-weights: switch=False, --out --output-log-dir: value=None, --overwrite: switch=False, --device: value='auto',
      --threads: value=None, --kv-dtype: value='auto', --kv-memory: value=None, --timeout: value=120, --load-timeout: value=1800,
      --replicas: value=None, --ray-address: value=None, --endpoint --api-server: values=None, --api-model-name: value=None,
      --vllm: switch=False, --tensor-parallel: value=None, --quant-config: value=None, --profile: switch=False,
      --draft: value=None, --trust-remote-code: switch=False}
  explain:
    arguments: [value]
    flags: {--json: switch=False}
  report:
    arguments: [values]
    flags: {--out: value=None, --json: switch=False}
  score:
    arguments: [value]
    flags: {--dataset --dataset-path: value=None, --model --model-path: value=None, --benchmark --lg-model-name: value=None,
      --dtype: value='auto', --samples: value=None, --trust-pickle: switch=False, --trust-remote-code: switch=False,
      --json: switch=False}
  prepare:
    arguments: [value]
    flags: {--model --model-path: value, --out: value, --prompt: value=None, --reference: value=None, --raw: switch=False,
      --split: value=None, --subset: value=None, --samples: value=None, --overwrite: switch=False, --trust-pickle: switch=False,
      --trust-remote-code: switch=False, --json: switch=False}
  benchmarks:
    arguments: [value=None]
    flags: {--json: switch=False}
yaml_keys:
  benchmark: [name, description, loadgen_name, checker_name, official, model, model_source, dataset.path,
    dataset.builtin, dataset.source, dataset.tokens, dataset.text, dataset.reference, dataset.kind, dataset.prompt,
    dataset.max_prompt_tokens, dataset.chat_template, samples, accuracy_samples, generation.max_new_tokens,
    generation.min_new_tokens, generation.stop_sequences, generation.stop_sequences_by_kind, generation.beams,
    generation.sampling.temperature, generation.sampling.top_p, generation.sampling.top_k, generation.sampling.seed,
    accuracy_mode.dataset.path, accuracy_mode.dataset.builtin, accuracy_mode.dataset.source, accuracy_mode.dataset.tokens,
    accuracy_mode.dataset.text, accuracy_mode.dataset.reference, accuracy_mode.dataset.kind, accuracy_mode.dataset.prompt,
    accuracy_mode.dataset.max_prompt_tokens, accuracy_mode.dataset.chat_template, accuracy_mode.generation.max_new_tokens,
    accuracy_mode.generation.min_new_tokens, accuracy_mode.generation.stop_sequences, accuracy_mode.generation.stop_sequences_by_kind,
    accuracy_mode.generation.beams, accuracy_mode.generation.sampling.temperature, accuracy_mode.generation.sampling.top_p,
    accuracy_mode.generation.sampling.top_k, accuracy_mode.generation.sampling.seed, token_latencies, latency.*.ttft_ms,
    latency.*.tpot_ms, scoring.graders, scoring.counts, scoring.decimals, scoring.repeats, scoring.duplicates,
    scoring.special_tokens, scoring.form, official_scorer.script, official_scorer.arguments, bounds.*.minimum,
    bounds.*.maximum, variants.*.*.minimum, variants.*.*.maximum, rounds, system_type, closed_scenarios, closed_speculation,
    compliance, compliance_settings, user_conf]
  submission: [submitter, division, round, benchmark, scenarios, hardware.device, hardware.engine, hardware.dtype,
    hardware.kv_dtype, hardware.kv_memory, hardware.batch_size, hardware.threads, hardware.timeout, hardware.load_timeout,
    hardware.endpoint, hardware.api_model_name, hardware.replicas, hardware.ray_address, hardware.tensor_parallel,
    hardware.quant_config, model, model_name, dataset, accuracy_dataset, test07_dataset, trust_pickle, trust_remote_code,
    user_conf, min_duration, target_qps, techniques.pruned, techniques.speculation, techniques.retraining,
    techniques.quantisation, system_id, scorer, scorer_python, system.status, system.system_type, system.system_name,
    system.number_of_nodes, system.host_processor_model_name, system.host_processors_per_node, system.host_processor_core_count,
    system.host_memory_capacity, system.host_memory_configuration, system.host_storage_capacity, system.host_storage_type,
    system.host_networking, system.host_network_card_count, system.host_networking_topology, system.accelerators_per_node,
    system.accelerator_model_name, system.accelerator_memory_capacity, system.accelerator_memory_configuration,
    system.accelerator_host_interconnect, system.accelerator_interconnect, system.cooling, system.framework,
    system.operating_system, system.other_software_stack, system.system_type_detail, system.host_processor_frequency,
    system.host_processor_caches, system.host_processor_interconnect, system.accelerator_frequency, system.accelerator_interconnect_topology,
    system.accelerator_on-chip_memories, system.hw_notes, system.sw_notes]
