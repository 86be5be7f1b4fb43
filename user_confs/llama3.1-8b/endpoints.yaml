# The benchmark in MLPerf Endpoints. Lengths, sampling and sizes are those of benchmark.yaml.
model_name: llama3_1-8b
dataset: cnn_dailymail
dataset_link: https://huggingface.co/datasets/abisee/cnn_dailymail
context: 2668  # prompts have up to 2,540 tokens
sends_template: true
client:
  datasets:
    - {name: "cnn_dailymail::llama3_8b", type: performance}
    - name: cnn_dailymail::llama3_8b
      type: accuracy
      accuracy_config: {eval_method: rouge, ground_truth: highlights, extractor: identity_extractor}
