name: deepseek-r1
description: Reasons through GPQA, MMLU-Pro, MATH-500, AIME and LiveCodeBench problems.
official: true
model: deepseek-ai/DeepSeek-R1
revision: 56d4cbbb4d29f4355bab4b9a39ccb717a14ad5ad
model_shape:
  {model_type: deepseek_v3, num_hidden_layers: 61, hidden_size: 7168, n_routed_experts: 256, vocab_size: 129280}
model_source: on Hugging Face
dataset:
  kind: dataset
downloads:
  dataset:
    url: https://inference.mlcommons-storage.org/deepseek_r1/datasets/mlperf_deepseek_r1_dataset_4388_fp8_eval.pkl
    md5: 994a30e4787831b8c8f6e44da7de67fe
  calibration:
    url: https://inference.mlcommons-storage.org/deepseek_r1/datasets/mlperf_deepseek_r1_calibration_dataset_500_fp8_eval.pkl
    md5: 3f652e0b96b9342ebfe98c00593a5a4e
  license:
    url: https://inference.mlcommons-storage.org/deepseek_r1/datasets/LICENSE.txt
    md5: 975c63cb457db705262a638cfbdf191f
samples: 4388
generation:
  max_new_tokens: 20000
latency:
  Server: {ttft_ms: 2000, tpot_ms: 80}
  Interactive: {ttft_ms: 1500, tpot_ms: 15}
scoring:
  graders: {gpqa: choice_of_4, mmlu_pro: choice_of_10, math500: math, aime: aime, livecodebench: livecodebench}
  livecodebench_release: 1
  counts: [tokens_per_sample, num-samples]
  decimals: {}
official_scorer:  # it always reads int32, with the hub's tokenizer
  script: language/deepseek-r1/eval_accuracy.py
  arguments: [--input-file, "{log}", --dataset-file, "{dataset}", --output-file, "{folder}/log_evaluated.pkl"]
bounds:  # 99% of the reference's scores, and 90% to 110% of its length
  exact_match: {minimum: 80.544618}
  tokens_per_sample: {minimum: 3497.60466, maximum: 4274.85014}
ingress_tokens: 3136
closed_scenarios: [[Offline], [Server, Interactive]]
closed_speculation: {Interactive: mtp}  # the model's own head
closed_draft_tokens: 3
closed_draft_precision: stored
compliance: [TEST06]
user_conf: user.conf
