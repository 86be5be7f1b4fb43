name: retired-words
retired: true
model: example/words
revision: main
model_shape: {model_type: llama, vocab_size: 211}
dataset: {path: ../rows.jsonl, file_names: [rows.jsonl]}
accuracy_mode:
  dataset: {file_names: [questions.jsonl]}
ingress_tokens: 9
