name: qwen3.6-27b
description: Replays a coding agent's conversations on edge systems. Accuracy is measured on BFCL's function calls.
official: true
model: Qwen/Qwen3.6-27B
revision: 6a9e13bd6fc8f0983b9b99948120bc37f49c13e9
model_shape:
  {model_type: qwen3_5, num_hidden_layers: 64, hidden_size: 5120, intermediate_size: 17408, vocab_size: 248320}
downloads:
  dataset:
    url: https://inference.mlcommons-storage.org/edge_agentic_perf/agentic_coding_2.5h.jsonl
    md5: 56a086796fb9b331dbf7055030427d06
  calibration:
    url: https://inference.mlcommons-storage.org/edge_agentic_calibration/bfcl_calib.jsonl
    md5: c83555dfa686b8efc86bf9187a78e47b
  licence:
    url: https://inference.mlcommons-storage.org/edge_agentic_perf/SWE-bench%20(Verified%20subset)%20LICENSE.txt
    md5: 88ec6182de947a60e2c1aa6071180767
  notice:
    url: https://inference.mlcommons-storage.org/edge_agentic_perf/SWE-bench%20(Verified%20subset)%20NOTICE-4
    md5: f3701d82b9d6c89266bdb67ad5bba42f
  calibration_licence:
    url: https://inference.mlcommons-storage.org/edge_agentic_calibration/Berkeley%20Function%20Calling%20Leaderboard%20LICENSE.txt
    md5: b3c0e1d7237b12da8ee241c46745315c
  calibration_notice:
    url: https://inference.mlcommons-storage.org/edge_agentic_calibration/Berkeley%20Function%20Calling%20Leaderboard%20NOTICE-4
    md5: e61324a644af4215259ff3088f18dd10
conversations: 20
samples: 1007
accuracy_samples: 995
kv_reuse: true  # from any earlier request, as in published closed results
generation:
  max_new_tokens: 1024
bounds:  # 97% of the reference's scores. The checker lists 99% of the first, and never applies it
  overall_accuracy: {minimum: 83.64}
  normalized_single_turn_score: {minimum: 85.32}
system_type: edge
closed_scenarios: [[SingleStream]]
closed_speculation: {SingleStream: mtp}
closed_draft_tokens: null
closed_draft_precision: any
