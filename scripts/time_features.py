"""Times each feature on a small and a large input, beside its peer or its floor. See docs/methods.md."""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

from tokenizers import Tokenizer

import sut

PYTHON, SCRIPTS = sys.executable, Path(__file__).absolute().parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAD = "| Row | Input | Wall, s | CPU, s | Peak, MB | Python, s | Peer or floor, s | Growth: time, memory |"
SLOW_SECONDS = 3  # a large input that takes longer is not repeated through Python
# A child inherits its parent's peak memory, so a small parent stands between.
METER = """import resource, subprocess, sys, time
start, code = time.perf_counter(), subprocess.call(sys.argv[1:], stdout=2)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6)
sys.exit(code)"""


class Echo(sut.SUT):
    """Answers at once with a stretch of the prompt, and imports no torch. That leaves only the harness."""

    def generate(self, batch: list[sut.Request]) -> None:
        for request in batch:
            most = request.rules.max_new_tokens
            request.extend(request.prompt[32 : 32 + most].tolist() or [1000] * most)


class Cost(NamedTuple):
    seconds: float
    processor: float  # seconds
    megabytes: float  # the peak of the largest process


def cost_of(*words: str) -> Cost:
    done = subprocess.run([PYTHON, "-Sc", METER, PYTHON, *words], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(words)}\n{done.stderr[-3000:]}")
    return Cost(*map(float, done.stdout.split()))


@cache
def prose() -> str:
    """Python's language reference."""
    return " ".join(re.findall(r"[A-Za-z]+[,.]?", " ".join(topics.values())))


def write_rows(count: int) -> None:
    starts = random.Random(0).choices(range(len(prose()) - 1500), k=count)
    rows = ({"text": prose()[at : at + 1500], "output": prose()[at + 400 : at + 1000]} for at in starts)
    Path(f"{count}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_settings(count: int) -> None:
    lines = f"min_query_count = {count}", "min_duration = 0", "target_qps = 1"
    Path(f"{count}.conf").write_text("".join(f"*.*.{line}\n" for line in lines))
    keys = {"submitter": "Example", "division": "open", "benchmark": "llama3.1-8b", "scenarios": ["Offline"]}
    keys |= {"model": "model", "dataset": f"{count}.pkl"}
    Path(f"{count}.yaml").write_text(json.dumps(keys | {"hardware": {"device": "time_features:Echo"}}))
    for earlier in ("own", "tree"):
        shutil.rmtree(earlier, ignore_errors=True)


def write_download(megabytes: int) -> None:
    (file := Path(f"data.example/{megabytes}.bin")).parent.mkdir(exist_ok=True)
    file.write_bytes(data := os.urandom(10**6) * megabytes)
    download = {"url": f"https://{file}", "md5": hashlib.md5(data).hexdigest()}
    keys = {"name": "own", "scoring": {"graders": {"*": "gsm8k"}}, "downloads": {"dataset": download}}
    Path(f"download-{megabytes}.yaml").write_text(json.dumps(keys))
    shutil.rmtree("cache/llm-sut/downloads", ignore_errors=True)


def write_server_log(megabytes: int) -> None:
    line = (
        "(APIServer pid=71) INFO 01-02 10:00:00 [logger.py:47] Received request cmpl-{0:x}: params: "
        "SamplingParams(n=1, temperature=0.0, max_tokens=128)\n"
        'INFO: 127.0.0.1:{0} - "POST /v1/completions" 200 OK\n'
    )
    lines = map(line.format, range(megabytes * 10**6 // len(line)))
    Path(f"{megabytes}.log").write_text("Started with --api-key 4f9Xk2-not-a-real-key\n" + "".join(lines))


def write_checkpoint(layers: int) -> None:
    """Llama-3.1-8B's shape, with a file for each tensor so that writing it takes little memory."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM, LlamaConfig

    shutil.rmtree("8b", ignore_errors=True)
    shape = json.loads((SCRIPTS / "shapes/llama-3.1-8b.json").read_text()) | {"num_hidden_layers": layers}
    Path("8b").mkdir()
    Path("8b/config.json").write_text(json.dumps(shape))
    with torch.device("meta"):
        tensors = AutoModelForCausalLM.from_config(LlamaConfig(**shape)).state_dict()
    values = (0.02 * torch.randn(10**6)).bfloat16().repeat(tensors["lm_head.weight"].numel() // 10**6 + 1)
    files = {name: f"{name}.safetensors" for name in tensors}
    for name, tensor in tensors.items():
        save_file({name: values[: tensor.numel()].view(tensor.shape)}, f"8b/{files[name]}")
    Path("8b/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def prose_tokens(count: int) -> tuple[Tokenizer, list[int]]:
    tokenizer = Tokenizer.from_file("model/tokenizer.json")
    return tokenizer, tokenizer.encode(prose()).ids[:count]


def write_chat(tokens: int) -> None:
    tokenizer, ids = prose_tokens(tokens)
    turns = [tokenizer.decode(ids[at : at + 295]) for at in range(0, tokens, 300)]  # the template adds 5
    messages = [
        {"role": ("assistant", "user")[(len(turns) - at) % 2], "content": text}
        for at, text in enumerate(turns)
    ]
    Path("request.json").write_text(json.dumps({"messages": messages, "max_tokens": 1}))


def write_completion(tokens: int, **keys: object) -> None:
    ids = prose_tokens(tokens)[1]
    Path("request.json").write_text(json.dumps({"prompt": ids} | keys))
    Path("prompt.jsonl").write_text(json.dumps({"tok_input": ids}))


def http_cost(command: str, with_request: bool) -> Cost:
    """Of request.json to a server that is already up, or else of getting it up."""
    from measure_serving import server

    start, used = time.perf_counter(), 0.0
    with server([PYTHON, "-m", "sut", *command.split()]) as (url, process):
        processes = [process, *process.children(recursive=True)]
        if with_request:
            body = Path("request.json").read_bytes()
            route = "chat/completions" if "messages" in json.loads(body) else "completions"
            start, used = time.perf_counter(), sum(sum(each.cpu_times()[:2]) for each in processes)
            urllib.request.urlopen(f"{url}/v1/{route}", body).read()
        seconds = time.perf_counter() - start
        used = sum(sum(each.cpu_times()[:2]) for each in processes) - used
        status = "".join(Path(f"/proc/{each.pid}/status").read_text() for each in processes)
    return Cost(seconds, used, max(map(int, re.findall(r"VmHWM:\s*(\d+)", status))) * 1024 / 1e6)


# In the programs and commands below, $N stands for the size, and $PWD for the scratch folder.
TOKENIZER = "import tokenizers; t = tokenizers.Tokenizer.from_file('model/tokenizer.json')\n"
READ = "for name in glob.glob('{}'):\n file = open(name, 'rb')\n while file.read(2**20): pass".format
DECODE = f"""{TOKENIZER}import array
log = sorted(json.load(open("accuracy-$N/mlperf_log_accuracy.json")), key=lambda each: each["qsl_idx"])
answers = t.decode_batch([array.array("i", bytes.fromhex(each["data"])).tolist() for each in log])"""
# Each is a program. If it sets `seconds`, that counts in place of its whole time.
FLOORS = {
    "Python alone": "",
    "tokenising": TOKENIZER + "t.encode_batch_fast([json.loads(line)['text'] for line in open('$N.jsonl')])",
    "tokenising it": f"""{TOKENIZER}start = time.perf_counter()
t.encode("".join(each["content"] for each in json.load(open("request.json"))["messages"]))
seconds = time.perf_counter() - start""",
    "unpickling": "import pickle; pickle.load(open('$N.pkl', 'rb'))",
    "decoding": DECODE,
    "reading the logs": READ("run-$N/mlperf*"),
    "reading the log": READ("$N.log"),
    "reading the weights": READ("8b/*"),
    "parsing one run": "list(map(json.loads, open('run-$N/requests.jsonl')))",
    "parsing one set": "list(map(json.loads, open('accuracy-$N/answers.jsonl')))",
    "rouge_score": f"""{DECODE}\nimport multiprocessing, nltk, rouge_score.rouge_scorer as peer
references = [json.loads(line)["output"] for line in open("$N.jsonl")]
texts = [["\\n".join(nltk.sent_tokenize(text.strip())) for text in each] for each in (references, answers)]
scorer = peer.RougeScorer(["rouge1", "rouge2", "rougeL", "rougeLsum"], use_stemmer=True)
scores = multiprocessing.get_context("fork").Pool().starmap(scorer.score, zip(*texts))
ours = json.load(open("accuracy-$N/result.json"))["scores"]
for name in scores[0]:
    assert abs(100 * sum(each[name].fmeasure for each in scores) / $N - ours[name]) < 1e-4, name""",
    "LoadGen alone": """import array, mlperf_loadgen as lg
test, logs, tokens = lg.TestSettings(), lg.LogSettings(), array.array("i", range(128))
test.scenario, test.min_query_count, test.min_duration_ms = lg.TestScenario.Offline, $N, 0
logs.enable_trace = False
def issue(samples):
    for each in samples:
        lg.QuerySamplesComplete([lg.QuerySampleResponse(each.id, tokens.buffer_info()[0], 512, 128)])
lg.StartTestWithLogSettings(lg.ConstructSUT(issue, int), lg.ConstructQSL(16, 16, len, len), test, logs)""",
    "urllib and MD5": """import hashlib, urllib.request
open("copy", "wb").write(data := urllib.request.urlopen("$URL/data.example/$N.bin").read())
hashlib.md5(data)""",
    "the engine alone": """import sut
shape = dict(input_tokens=$N, max_new_tokens=1, iterations=1)
bench = sut.bench(sut.BenchOptions(model="long", dtype="int8", random_weights=True, **shape))
seconds = bench.timings[0].prefill_ms.median / 1000""",
    "generating": """import sut
rows = dict(model="model", dataset="prompt.jsonl", max_new_tokens=64, dtype="int8", draft="ngram")
seconds = sut.generate(sut.GenerateOptions(**rows))[1].seconds""",
    "its batches": "seconds = json.load(open('own/bench.json'))['timings'][0]['result']['seconds']",
    "its probes": "seconds = sum(each['seconds'] for each in json.load(open('own/tune.json'))['probes'])",
    "its point": "seconds = json.load(open('own/sweep.json'))['answer']['point']['seconds']",
    "its runs": """results = [json.load(open(name)) for name in glob.glob("tree/runs/*/result.json")]
seconds = sum(each["seconds"] for each in results)""",
    "generating in both": """import sut
rows = dict(model="model", dataset="2458.pkl", samples=$N, max_new_tokens=16)
for dtype in ("float32", "int8"):
    seconds += sut.generate(sut.GenerateOptions(dtype=dtype, **rows))[1].seconds""",
}
OPTIONS = dict.fromkeys(["run", "check", "tune"], "Run")
OPTIONS |= {name: name.title() for name in ("generate", "bench", "fidelity", "sweep")}
# The calls that do not follow from the command's words. An empty one is not timed.
CALLS = {
    "start": "sut.run",
    "prepare": "import qsl, transformers\ntokenizer = transformers.AutoTokenizer.from_pretrained('model')\n"
    "qsl.prepare('$N.jsonl', 'a$N.pkl', tokenizer, prompt='{text}', reference=None, chat_template=False)",
    "report": "sut.write_report(['run-$N'], 'page.html')",
    "server-log": "import pathlib, sut.redaction; sut.redaction.redact_file(pathlib.Path('$N.log'))",
    "compliance": "rows = dict(benchmark='llama3.1-8b', model='model', dataset='$N.pkl')\n"
    "sut.run_compliance('TEST06', sut.RunOptions(device='time_features:Echo', out='own', **rows))",
    "serve-start": "options = sut.ServeOptions(model='model', device='time_features:Echo', port=0)\n"
    "with sut.serve(options): pass",
} | dict.fromkeys(["benchmarks", "first-prepare", "reload", "http", "serve", "logprobs", "draft"], "")


class Row(NamedTuple):
    sizes: str  # and their unit
    command: str  # after `sut`
    floor: str
    needs: str = ""  # the row whose files it reads, as NAME:SIZE
    write: Callable[[int], None] = write_settings


ROWS, SAMPLES, CHAT = "2458 24576 rows", "24576 245760 samples", "3000 30000 tokens"
ECHO = "--device time_features:Echo"
OWN, FIXED = f"--model model {ECHO} --dataset $N.pkl", "--model model --dataset 2458.pkl"
PREPARE = "prepare $N.jsonl --model model --prompt {text} --raw --out $N.pkl --overwrite"
RUN = f"run {FIXED} {ECHO} --user-conf $N.conf --out run-$N --overwrite"
FIDELITY = f"fidelity {FIXED} --samples $N --max-new-tokens 16 --dtype int8"
LOAD = "bench --model 8b --dtype int8 --input-tokens 8 --max-new-tokens 1 --iterations 1"
STEPPER = f"{FIXED} --device tests.simulated:Stepper --out own"
LIMITS = "--scenario Server --ttft 50 --tpot 20"
TUNE = f"tune {STEPPER} {LIMITS} --batch-size 24 --max-new-tokens 2 --user-conf $N.conf"
SWEEP = f"sweep {STEPPER} --max-new-tokens 16 --concurrency $N --batch-size $N --min-duration 1"
BENCH = "bench --model model --dtype int8 --random-weights --max-new-tokens 8 --iterations $N --out own"
COMPLIANCE = f"compliance TEST06 --benchmark llama3.1-8b {OWN} --out own"
REHEARSE = "submit $N.yaml --rehearsal --min-duration 1 --out tree"
LONG = "serve --model $PWD/long --dtype int8 --random-weights"
DRAFT = "serve --model $PWD/model --dtype int8 --draft ngram"
write_drafted = partial(write_completion, max_tokens=64)
write_scored = partial(write_completion, max_tokens=0, echo=True, logprobs=5)
TABLE = {
    "start": Row("1 call", "--help", "Python alone"),
    "benchmarks": Row("1 call", "benchmarks", "Python alone"),
    "prepare": Row(ROWS, PREPARE, "tokenising", write=write_rows),
    "first-prepare": Row(
        "2458 rows", PREPARE.replace("model model", "model long"), "tokenising", write=write_rows
    ),
    "check": Row(ROWS, f"check {OWN}", "unpickling", "prepare:$N"),
    "trial": Row("16 samples", f"run {FIXED} {ECHO} --samples $N", "LoadGen alone", "prepare:2458"),
    "run": Row(SAMPLES, RUN, "LoadGen alone", "prepare:2458"),
    "explain": Row(SAMPLES, "explain run-$N", "reading the logs", "run:$N"),
    "report": Row(SAMPLES, "report run-$N", "parsing one run", "run:$N"),
    "compare": Row(SAMPLES, "compare run-$N run-$N", "parsing one run", "run:$N"),
    "accuracy": Row(ROWS, f"run {OWN} --accuracy --out accuracy-$N --overwrite", "decoding", "prepare:$N"),
    "score": Row(ROWS, "score accuracy-$N", "rouge_score", "accuracy:$N"),
    "compare-answers": Row(ROWS, "compare accuracy-$N accuracy-$N", "parsing one set", "accuracy:$N"),
    "generate": Row(ROWS, f"generate {OWN}", "decoding", "accuracy:$N"),
    "bench": Row("3 30 iterations", BENCH, "its batches"),
    "tune": Row("500 5000 samples", TUNE, "its probes", "prepare:2458"),
    "sweep": Row("32 320 users", SWEEP, "its point", "prepare:2458"),
    "compliance": Row(ROWS, COMPLIANCE, "unpickling", "prepare:$N"),
    "dry-run": Row(ROWS, "submit $N.yaml --rehearsal --dry-run", "unpickling", "prepare:$N"),
    "submit": Row("246 2458 rows", REHEARSE, "its runs", "prepare:$N"),
    "fetch": Row("50 500 MB", "fetch download-$N.yaml --mirror $URL", "urllib and MD5", write=write_download),
    "server-log": Row("5 50 MB", "", "reading the log", write=write_server_log),
    "fidelity": Row("2 20 rows", FIDELITY, "generating in both", "prepare:2458"),
    "load": Row("1 4 of-32-layers", LOAD, "reading the weights", write=write_checkpoint),
    "reload": Row("4 of-32-layers", LOAD, "reading the weights", "load:$N"),  # with smoothing's scales cached
    "serve-start": Row("1 call", f"serve --model $PWD/model {ECHO}", "Python alone"),
    "http": Row(
        CHAT, f"serve --model $PWD/long {ECHO} --max-new-tokens 16", "tokenising it", write=write_chat
    ),
    "serve": Row(CHAT, LONG, "the engine alone", write=write_chat),
    # Its floor lacks what only a scored prompt needs: the last layer and lm_head, for every token.
    "logprobs": Row(CHAT, LONG, "the engine alone", write=write_scored),
    "draft": Row("400 4000 tokens", DRAFT, "generating", write=write_drafted),
}


def call_of(command: str) -> str:
    """The same through the Python API."""
    head, *flags = command.split(" --")
    function, *paths = head.split()
    given = list(map(repr, paths))
    for key, _, value in (flag.partition(" ") for flag in flags):
        given.append(f"{key.replace('-', '_')}={value if value.isdigit() else repr(value or True)}")
    listed = (
        f"sut.{OPTIONS[function]}Options({', '.join(given)})" if function in OPTIONS else ", ".join(given)
    )
    outcome = f"sut.{function}({listed})" + "[1]" * (function in ("generate", "tune"))
    return f"raise SystemExit(getattr({outcome}, 'exit_code', 0))"


class Timer:
    def __init__(self, url: str) -> None:
        self.url, self.done = url, set[str]()
        self.floor = cache(self.time_floor)  # several rows share one

    def filled(self, text: str, size: int) -> str:
        return text.replace("$N", str(size)).replace("$URL", self.url).replace("$PWD", str(Path.cwd()))

    def ours(self, name: str, size: int, by_call: bool = False) -> Cost:
        command, needs = (self.filled(text, size) for text in (TABLE[name].command, TABLE[name].needs))
        if needs and needs not in self.done:
            self.ours(needs.split(":")[0], int(needs.split(":")[1]))
        self.done.add(f"{name}:{size}")
        TABLE[name].write(size)
        if by_call or not command:
            return cost_of("-c", f"import sut\n{self.filled(CALLS.get(name) or call_of(command), size)}")
        if command.startswith("serve"):
            return http_cost(command, with_request=name != "serve-start")
        return cost_of("-m", "sut", *command.split())

    def time_floor(self, name: str, size: int) -> float:
        code = f"import glob, json, time\nseconds = 0\n{self.filled(FLOORS[name], size)}"
        whole = cost_of("-c", f"{code}\nprint(seconds, file=open('seconds', 'w'))").seconds
        return float(Path("seconds").read_text()) or whole

    def show(self, name: str) -> None:
        row = TABLE[name]
        small: Cost | None = None
        *sizes, unit = row.sizes.split()
        for size in map(int, sizes):
            cost, call, growth = self.ours(name, size), "", ""
            if small:
                growth = f"{cost.seconds / small.seconds:.1f}x, {cost.megabytes / small.megabytes:.1f}x"
            takes_minutes = small and row.floor == "rouge_score"
            floor = "not run" if takes_minutes else f"{self.floor(row.floor, size):.3f}"
            if row.command and CALLS.get(name) != "":
                repeats_too_much = small and cost.seconds > SLOW_SECONDS
                call = "not run" if repeats_too_much else f"{self.ours(name, size, by_call=True).seconds:.2f}"
            figures = "{:.2f} | {:.2f} | {:,.0f}".format(*cost)
            print(
                f"| {name} | {size:,} {unit} | {figures} | {call} | {floor}, {row.floor} | {growth} |",
                flush=True,
            )
            small = cost


def set_up() -> None:
    """In the current folder: `model`, and `long`, which is four of its layers with room for the chat."""
    from accuracy.sentences import nltk_environment
    from sut.model_files import ModelFiles
    from sut.model_files.tokenizer import load_tokenizer

    Path("model").symlink_to(ModelFiles(MODEL).weight_files[0].parent)
    shutil.copytree("model", "long", ignore=lambda _, names: [name for name in names if "token" not in name])
    shape = json.loads(Path("model/config.json").read_text())
    Path("long/config.json").write_text(
        json.dumps(shape | {"num_hidden_layers": 4, "max_position_embeddings": 2**15})
    )
    # Without NLTK's own sentence data, both scorers split with the tests' untrained data.
    sentences = os.pathsep.join([nltk_environment()["NLTK_DATA"], str(SCRIPTS.parent / "tests/nltk_data")])
    os.environ.update(NLTK_DATA=sentences, XDG_CACHE_HOME=str(Path("cache").absolute()))
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, (SCRIPTS, SCRIPTS.parent)))
    for folder in (Path("model"), Path("model").absolute(), Path("long").absolute()):
        load_tokenizer(folder, False)  # so that only `first-prepare` pays for a tokenizer's first use


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="ROW", help=f"Default: all of {', '.join(TABLE)}")
    parser.add_argument("--whole-8b", action="store_true", help="load 32 layers, not 4, with 16 GB of disk")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(TABLE):
        parser.error(f"there is no row {min(unknown)}")
    if arguments.whole_8b:
        TABLE["load"] = TABLE["load"]._replace(sizes="4 32 of-32-layers")
        TABLE["reload"] = TABLE["reload"]._replace(sizes="32 of-32-layers")
    SimpleHTTPRequestHandler.log_message = lambda *_: None  # type: ignore[method-assign]
    mirror = ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler)
    threading.Thread(target=mirror.serve_forever, daemon=True).start()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        set_up()
        timer = Timer(f"http://127.0.0.1:{mirror.server_port}")
        print(HEAD, "|---" * 8 + "|", sep="\n")
        for name in arguments.names or TABLE:
            timer.show(name)


if __name__ == "__main__":
    main()
