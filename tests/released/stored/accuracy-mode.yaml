name: modes
generation: {sampling: {}}
accuracy_mode:
  dataset:
    path: questions.jsonl
    builtin: stdlib-docstrings
    source: made up
    tokens: ids
    text: start
    reference: wanted
    kind: task
    prompt: "{start} {end}"
    max_prompt_tokens: 7
    chat_template: true
  generation:
    max_new_tokens: 24
    min_new_tokens: 3
    stop_sequences: [[205]]
    stop_sequences_by_kind: {code: [[206, 207]]}
    beams: 1
    sampling: {temperature: 0.5, top_p: 0.8, top_k: 20, seed: 6}
