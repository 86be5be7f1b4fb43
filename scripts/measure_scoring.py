"""Times ROUGE scoring against the method of MLCommons' scorer, on answers cut from any long text."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from rouge_score.rouge_scorer import RougeScorer

from accuracy import score_log
from accuracy.graders import ROUGE_METRICS
from accuracy.sentences import NEED, sentence_splitter
from qsl import Tokenizer
from sut.model_files import ModelFiles

TOKENS = 300  # of each answer and each reference


def write_log(log: Path, text: np.ndarray, samples: int, tokenizer: Tokenizer) -> list[str]:
    """Returns the references. Each is a random stretch of the text, and its answer begins within it."""
    generator = np.random.default_rng(0)
    starts = generator.integers(len(text) - 2 * TOKENS, size=samples)
    answers = (text[start : start + TOKENS] for start in starts + generator.integers(TOKENS, size=samples))
    entries = [{"qsl_idx": row, "data": answer.tobytes().hex()} for row, answer in enumerate(answers)]
    log.write_text(json.dumps(entries))
    return tokenizer.batch_decode([text[start : start + TOKENS].tolist() for start in starts])


def our_method(log: Path, references: list[str], tokenizer: Tokenizer) -> Mapping[str, float]:
    return score_log(log, references, tokenizer).scores


def reference_method(log: Path, references: list[str], tokenizer: Tokenizer) -> Mapping[str, float]:
    """Decode, split into sentences, and call rouge_score for each answer, here on every core."""
    entries = json.loads(log.read_text())
    outputs = [np.frombuffer(bytes.fromhex(entry["data"]), np.int32).tolist() for entry in entries]
    if not (splitter := sentence_splitter()):
        raise SystemExit(f"This needs {NEED}.")
    references, answers = (
        ["\n".join(splitter.tokenize(text.strip())) for text in texts]
        for texts in (references, tokenizer.batch_decode(outputs, skip_special_tokens=True))
    )
    with multiprocessing.get_context("fork").Pool() as pool:
        scorer = RougeScorer(ROUGE_METRICS, use_stemmer=True)
        scores = pool.starmap(scorer.score, zip(references, answers, strict=True))
    means = {name: np.mean([score[name].fmeasure for score in scores]) for name in ROUGE_METRICS}
    return {name: round(100 * mean, 4) for name, mean in means.items()} | {"gen_len": sum(map(len, answers))}


def timed(title: str, samples: int, score: Callable[[], Mapping[str, float]]) -> Mapping[str, float]:
    cpu, start = sum(os.times()[:4]), time.perf_counter()
    scores = score()
    cpu, seconds = sum(os.times()[:4]) - cpu, time.perf_counter() - start
    print(
        f"{title}, {samples:,} answers: {seconds:.1f} s, {1000 * seconds / samples:.2f} ms each, "
        f"{cpu / seconds:.1f} cores busy",
        flush=True,
    )
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a long English text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer")
    parser.add_argument("--samples", type=int, nargs="+", default=[24_576])
    parser.add_argument("--reference-samples", type=int, default=2048, help="both methods score this many")
    arguments = parser.parse_args()
    tokenizer = ModelFiles(arguments.model).tokenizer
    text = np.array(tokenizer.encode(arguments.text.read_text(encoding="utf-8"), verbose=False), np.int32)
    with tempfile.TemporaryDirectory() as scratch:
        log, samples = Path(scratch, "log.json"), arguments.reference_samples
        inputs = log, write_log(log, text, samples, tokenizer), tokenizer
        theirs = timed("reference", samples, partial(reference_method, *inputs))
        ours = timed("llm-sut", samples, partial(our_method, *inputs))
        if not theirs.items() <= ours.items():
            raise SystemExit(f"The figures differ: {ours} against {theirs}")
        print(f"equal figures: { {name: ours[name] for name in theirs} }")
        for samples in arguments.samples:
            inputs = log, write_log(log, text, samples, tokenizer), tokenizer
            timed("llm-sut", samples, partial(our_method, *inputs))


if __name__ == "__main__":
    main()
