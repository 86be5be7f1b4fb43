"""Its clock is made up: each request takes a second, however many overlap, up to 16."""

import json
import os
import sys
import time
import urllib.request
from pathlib import Path

import yaml

config = yaml.safe_load(Path(sys.argv[sys.argv.index("--config") + 1]).read_text())
settings, model, out = config["settings"], config["model_params"], Path(config["report_dir"])
concurrency, (timed, *scored) = settings["load_pattern"]["target_concurrency"], config["datasets"]


def read(dataset):
    return [json.loads(line) for line in Path(dataset["path"]).read_text().splitlines()]


rows = read(timed)
if agentic := timed.get("agentic_inference"):
    passes = agentic["num_trajectories_to_issue"] // len({row["conversation_id"] for row in rows})
    rows = [{"prompt": row["content"]} for row in rows if row["role"] == "user"]
samples = passes * len(rows) if agentic else settings["runtime"]["n_samples_to_issue"]
tracked = samples - (concurrency - 1) * bool(agentic)  # the last users' turns are not timed
if os.environ.get("STAND_IN_LOSES") == str(samples):
    print("WARNING - turn error on conv=c1 dropped 1 remaining client turn(s)", flush=True)
    time.sleep(600)


def tokens_of(row):
    body = {
        "model": model["name"],
        "messages": [{"role": "user", "content": row["prompt"]}],
        "chat_template": row.get("chat_template"),
        "max_completion_tokens": model["max_new_tokens"],
        "seed": model.get("seed"),
        **json.loads(os.environ.get("STAND_IN_FIELDS", "{}")),
    }
    url = f"{config['endpoint_config']['endpoints'][0]}/v1/chat/completions"
    try:
        with urllib.request.urlopen(url, json.dumps(body).encode()) as reply:
            return json.load(reply)["usage"]["completion_tokens"]
    except OSError:
        return 1  # as the real one does with some failures, it takes no notice


def write(name, content):
    (out / name).parent.mkdir(parents=True, exist_ok=True)
    (out / name).write_text(json.dumps(content))


tokens = sum(map(tokens_of, rows)) * tracked // len(rows)
write("config.yaml", config)
write("events.jsonl", {"event_type": "session.started"})
write("sample_idx_map.json", {"performance": {f"id{each}": each % len(rows) for each in range(samples)}})
write(
    "performance/result_summary.json",
    {
        **dict.fromkeys(["n_samples_issued", "n_samples_completed"], tracked),
        "n_samples_failed": 0,
        "duration_ns": 1e9 * tracked / min(concurrency, 16),
        "ttft": {"percentiles": {"90.0": 1e6 * concurrency}},
        "tpot": {"percentiles": {"90.0": 2e7}},
        "output_sequence_lengths": {"total": tokens},
        "finish_reason_counts": {"stop": tracked},
        "latency": {"total": 1e9 * tracked, "avg": 1e9},
        "steady_state": json.loads(os.environ.get("STAND_IN_VERDICT", "null")),
    },
)
scores = [{"dataset_name": each["name"], "score": 0.5, "total_samples": len(read(each))} for each in scored]
if agentic:
    write("scores.json", {"turns": {"missing": 0}})
    inline = {"dataset_name": "performance", "dataset_type": "performance", "score": 0.25}
    scores.append(inline | {"total_samples": samples})
if scores:
    write("accuracy/accuracy_results.json", {"accuracy_scores": scores})
