"""What the client's scorers need. The client finds out only after a point's runs, which are then lost."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator

from qsl import InputError
from sut.submission.endpoints.config import Json
from sut.submission.endpoints.tools import Client

LCB_PORT = 13835
CONNECT_SECONDS = 5
_ROUGE = """
import evaluate, nltk
evaluate.load("rouge").compute(predictions=nltk.sent_tokenize("One."), references=["One."], use_stemmer=True)
"""
_DEEPSEEK = """
import json, shutil, sys
from inference_endpoint.evaluation.scoring import LegacyMLPerfDeepSeekR1Scorer as scorer
extras = json.loads(sys.argv[1])
project = scorer._resolve_project_path(extras.get("deepseek_eval_project_path"))
if not shutil.which(uv := extras.get("uv_executable", "uv")):
    sys.exit(f"{uv} is not installed")
if not (project / "mlperf_eval/submodules/prm800k").is_dir():
    sys.exit(f"{project} is not set up")
"""
_BFCL = "import bfcl_eval.eval_checker.ast_eval.ast_checker"
_SWE_BENCH = """
import json, sys
from inference_endpoint.config.utils import resolve_env_var_string as resolved
from inference_endpoint.evaluation.swe_bench_scorer import SWEBenchScorer
extras = json.loads(sys.argv[1]).items()
SWEBenchScorer.preflight({key: resolved(each) if isinstance(each, str) else each for key, each in extras})
"""
# By the client's name of each scorer: a trial in its environment, and the remedy.
_TRIALS = {
    "rouge": (
        _ROUGE,
        "Install nltk, evaluate and rouge_score beside the client, and run `sut fetch llama3.1-8b`.",
    ),
    "legacy_mlperf_deepseek_r1": (
        _DEEPSEEK,
        "Install uv, and run `uv sync` and setup_eval.sh in its folder.",
    ),
    "bfcl_v4": (_BFCL, "Install the client with its extra: `pip install -e 'endpoints[bfcl]'`."),
    "swe_bench_scorer": (
        _SWE_BENCH,
        "Start the client's swebench_service. If it is elsewhere, give `swebench_service_url` under "
        "`scorer_settings:`. Its token goes in SWEBENCH_SERVICE_AUTH_TOKEN.",
    ),
}
_RUN_CODE = ("code_bench_scorer", "legacy_mlperf_deepseek_r1")


def missing_scorers(client: Client, datasets: list[Json]) -> Iterator[str]:
    for scoring in filter(None, (each.get("accuracy_config") for each in datasets)):
        method, extras = scoring.get("eval_method"), scoring.get("extras") or {}
        if method in _TRIALS:
            script, remedy = _TRIALS[method]
            if cause := client.failure_of(script, extras):
                yield f"The client's scorer {method} does not work: {cause}. {remedy}"
        port = extras.get("lcb_websocket_port", LCB_PORT)
        falls_back = os.environ.get("ALLOW_LCB_LOCAL_EVAL", "").lower() in ("true", "1", "yes")
        needs_service = method in _RUN_CODE and port and not (falls_back and method == "code_bench_scorer")
        if needs_service and not _is_open(port):
            yield (
                f"The client scores LiveCodeBench through its lcb-service container, and nothing listens at "
                f"port {port}. Start it as the client's examples show."
            )


def require_one_url(datasets: list[Json], urls: list[str]) -> None:
    methods = {(each.get("accuracy_config") or {}).get("eval_method") for each in datasets}
    if len(urls) > 1 and "swe_bench_scorer" in methods:
        raise InputError(
            "SWE-bench's agent talks to one URL. Put a router before the servers, and give that."
        )


def _is_open(port: int) -> bool:
    try:
        socket.create_connection(("localhost", port), CONNECT_SECONDS).close()
    except OSError:
        return False
    return True
