import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from rouge_score.rouge_scorer import RougeScorer

from accuracy import Scheme
from accuracy.graders import GRADERS, ROUGE_METRICS
from accuracy.grades import GradingTask, grade_all
from accuracy.rouge import rouge
from accuracy.sentences import sentence_splitter
from accuracy.totals import Row, totals
from qsl.cpus import affinity, within_quota

ORACLE = RougeScorer(ROUGE_METRICS, use_stemmer=True)

# Few words, so that common subsequences tie often; stems that merge; letters that lower-case oddly.
WORDS = [
    "a",
    "the",
    "run",
    "running",
    "Runs",
    "dying",
    "was",
    "1990s",
    "naïve",
    "İt",
    "x_y",
    "—",
    "\n",
    "end.\n",
]


def random_pairs(count):
    rng = random.Random(0)
    lengths = [0, 1, 2, 5, 20, 90]
    return [tuple(" ".join(rng.choices(WORDS, k=rng.choice(lengths))) for _ in "ra") for _ in range(count)]


def test_every_figure_equals_rouge_scores_exactly():
    for reference, answer in random_pairs(600):
        expected = ORACLE.score(reference, answer)
        assert rouge(reference, answer) == tuple(expected[metric].fmeasure for metric in ROUGE_METRICS)


def test_means_over_several_chunks_follow_the_reference_method():
    pairs = random_pairs(300)
    splitter = sentence_splitter()
    split = [["\n".join(splitter.tokenize(text.strip())) for text in pair] for pair in pairs]
    scores = [ORACLE.score(*pair) for pair in split]
    expected = {
        name: round(np.mean([score[name].fmeasure for score in scores]) * 100, 4) for name in ROUGE_METRICS
    }
    steps = []
    tasks = [GradingTask("rouge", *pair, row) for row, pair in enumerate(pairs)]
    grades = grade_all(tasks, splitter, steps.append)
    rows = [Row("*", "", GRADERS["rouge"], grade, 1) for grade in grades]
    result, *_ = totals(rows, len(rows), Scheme(counts=("gen_len",)))
    assert result == {**expected, "gen_len": sum(len(answer) for _, answer in split)}
    assert steps == [256, 300]


UNGUARDED_SCRIPT = """
import resource
from accuracy import grades as module

print("started")
pairs = [(f"Dr. Who counts {n}. Then stops.", f"Who counts {n % 7}? Dr. No.") for n in range(600)]
tasks = [module.GradingTask("rouge", *pair, row) for row, pair in enumerate(pairs)]
from accuracy.sentences import sentence_splitter
splitter = sentence_splitter()
serial = module.grade_all(tasks, splitter, lambda _: None)
before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
module._CHARACTERS_PER_WORKER = 1
print("same" if module.grade_all(tasks, splitter, lambda _: None) == serial else "different")
print("in workers" if resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime > before + 0.05 else "alone")
"""


def test_workers_give_the_same_figures_and_do_not_rerun_the_script(tmp_path):
    if within_quota(len(affinity()) or os.cpu_count()) < 2:
        pytest.skip("needs two cores")
    script = tmp_path / "script.py"
    script.write_text(UNGUARDED_SCRIPT)
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    output = subprocess.check_output([sys.executable, script], env=environment, text=True, timeout=60)
    assert output.splitlines() == ["started", "same", "in workers"]
