"""Graders for a user's data, and what is reported beside a score."""

import copy
import json
import random
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import sut
from accuracy import Scheme, matchers, score_log, stated
from accuracy.log import LOG_NAME, log_text
from accuracy.readiness import unreadable_references
from accuracy.stats import score_interval
from qsl import InputError
from sut.cli import main
from sut.workloads.benchmark import load_benchmark
from tests import tiny
from tests.conftest import SHARED_DATA


@pytest.fixture
def benchmark(tmp_path, tiny_llama, monkeypatch):
    """The options of an accuracy run in which each answer is its prompt."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(grader, rows):
        lines = [json.dumps({"tok_input": prompt, "output": reference}) for prompt, reference in rows]
        (tmp_path / "rows.jsonl").write_text("\n".join(lines))
        definition = {"name": "mine", "model": str(tiny_llama), "dataset": {"path": "rows.jsonl"}}
        definition |= {"scoring": {"graders": {"*": grader}}, "generation": {"max_new_tokens": 4}}
        (path := tmp_path / "mine.yaml").write_text(json.dumps(definition))
        return sut.RunOptions(
            benchmark=str(path), accuracy=True, device="tests.suts:Replay", out=tmp_path / "out"
        )

    return write


@pytest.mark.parametrize(
    ("grader", "reference", "answer", "score"),
    [
        (matchers.gsm8k, "3 * 5 = <<3*5=15>>15\n#### 2,125", "The answer is $2125.", 100),
        (matchers.gsm8k, "#### -10\r\n", "so -10", 100),
        (matchers.gsm8k, "15 apples\n#### 2,125", "15", 0),
        (matchers.gsm8k, "7", "," * 300_000 + " 7 -" + "," * 300_000, 100),
        (matchers.exact, "Paris ", "\nParis", 100),
        (matchers.exact, "Paris", "Paris.", 0),
        (matchers.contains, "Paris\n", "It is Paris.", 100),
        (matchers.contains, "Paris", "paris", 0),
    ],
    ids=range(8),
)
def test_a_grader(grader, reference, answer, score):
    assert grader(reference, answer) == score


@pytest.mark.parametrize(
    ("answer", "letter"),
    [
        ("The answer is B.", "B"),
        ("Answer: **C**", "C"),
        ("**Answer:** D", "D"),
        ("The correct answer is (A).", "A"),
        ("The answer to this question is option C, since A is wrong.", "C"),
        ("The answer is A because B fails.", "A"),
        ("Answer: A. No, wait. Final answer:\n$\\boxed{\\text{D}}$", "D"),
        ("answer: b", "B"),
        ("The correct option is B", "B"),
        ("The answer is B. Note that answer (A) is wrong, and D the incorrect choice.", "B"),
        ("Answer: B is right, as is clear.", "B"),
        ("I'm sure that the answer is a hard one. So \\boxed{C}", "C"),
        ("Answer: C. I hope that this answer is a help.", "C"),
        ("B", "B"),
        (" (D) Paris", "D"),
        ("The answer is Canada.", None),
        ("The answer is a guess, I think.", None),
        ("", None),
    ],
)
def test_the_chosen_letter_is_read(answer, letter):
    for grade in (stated.choice_of_4, stated.choice_of_10, stated.harmony_choice_of_4):
        assert [each for each in "ABCDI" if grade(each, answer)] == [letter] * bool(letter)


def test_only_an_official_benchmark_keeps_its_scorers_oddities(write_log, tokenizer):
    rows = {
        "choice_of_4": ("B", "The answer is B."),
        "aime": ("42", "Answer: 42."),
        "short_answer": ("x", ""),
    }
    references, answers = zip(*rows.values(), strict=True)

    def scores(**keys):
        scheme = Scheme({name: name for name in rows}, **keys)
        scored = score_log(write_log(answers), list(references), tokenizer, scheme=scheme, kinds=list(rows))
        return [answer.score for answer in scored.answers]

    assert (scores(), scores(as_official=True)) == ([100, 100, 0], [0, 0, 100])
    assert [load_benchmark(name).scoring.as_official for name in ("deepseek-r1", "demo")] == [True, False]


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    ("opens", "closes"),
    [
        ("<think>", "</think>"),
        ("[THINK]", "[/THINK]"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_reasoning_is_not_graded(opens, closes, special, write_log, tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_tokens(re.findall(r"<.*?>|\[.*?]", opens + closes), special_tokens=special)

    def scored(*answers, as_official=False, **known):
        log = write_log([tokenizer.encode(answer) for answer in answers])
        scheme = Scheme({"*": "contains"}, as_official=as_official)
        return [
            each.score
            for each in score_log(log, ["7"] * len(answers), tokenizer, scheme=scheme, **known).answers
        ]

    end = tokenizer.eos_token
    whole = [f"{opens}8{closes}7{end}", f"{opens}7{closes}8{end}", f"{opens}7, or", "7, or"]
    assert scored(*whole) == [100, 0, 0, 100]
    assert scored(*whole, as_official=True) == [100] * 4
    assert scored(f"8{closes}7{end}", f"7{closes}8{end}", "7, or") == [100, 0, 0]
    assert scored("7, or", f"7{end}", reasoning_opened=True) == [0, 100]
    log = write_log([tokenizer.encode(whole[0])])
    assert score_log(log, ["7"], tokenizer, scheme=Scheme({"*": "exact"})).scores["exact_match"] == 100


def rename_token(model, word, name):
    path = model / "tokenizer.json"
    path.write_text(path.read_text().replace(f'"{word}"', f'"{name}"'))


def test_a_run_knows_that_its_prompts_open_the_reasoning(benchmark, tiny_llama, tmp_path):
    rename_token(model := shutil.copytree(tiny_llama, tmp_path / "model"), "w30", "<think>")
    result = sut.run(replace(benchmark("contains", [([20, 21, 22, 23, 30], "w21")]), model=str(model)))
    (answer,) = sut.score(result.out).answers
    assert (result.scores["exact_match"], answer.why) == (0, "its reasoning never ended")


def test_a_log_is_scored_only_with_its_runs_data_and_tokenizer(benchmark, tiny_llama, tmp_path):
    out = Path(sut.run(benchmark("contains", [([20], "w20"), ([21], "w21")])).out)
    model, rows = shutil.copytree(tiny_llama, tmp_path / "model"), tmp_path / "rows.jsonl"
    moved = shutil.copy(rows, tmp_path / "moved.jsonl")
    rows.write_text("\n".join(reversed(rows.read_text().splitlines())))
    with pytest.raises(InputError, match="of another dataset"):
        sut.score(out)
    assert sut.score(out, dataset=moved, model=str(model)).scores["exact_match"] == 100
    rename_token(model, "w20", "other")
    with pytest.raises(InputError, match="of another tokenizer"):
        sut.score(out, dataset=moved, model=str(model))
    (out / LOG_NAME).write_text(log_text({0: bytes([22, 0, 0, 0])}))
    with pytest.raises(InputError, match="is of the run that wrote it"):
        sut.score(out)


def test_a_run_whose_bounds_need_the_sentence_data_is_refused(
    tiny_llama, tiny_dataset, tmp_path, no_sentence_data
):
    options = sut.RunOptions(
        benchmark="llama3.1-8b",
        model=str(tiny_llama),
        dataset=tiny_dataset,
        accuracy=True,
        device="tests.suts:Replay",
        out=tmp_path / "out",
    )
    for command in (sut.run, sut.check):
        with pytest.raises(InputError, match=r"rougeLsum and gen_len .* -m nltk\.downloader punkt_tab"):
            command(options)
    assert not options.out.exists()
    assert sut.check(replace(options, samples=4)).obstacles == []
    assert sut.check(replace(options, benchmark="llama2-70b", max_new_tokens=8)).obstacles == []


def test_numbers_are_found_as_by_the_official_pattern():
    rng = random.Random(0)
    for text in ("".join(rng.choices("12,,.- ", k=12)) for _ in range(5000)):
        assert matchers._numbers(text) == re.findall(r"-?[\d,]*\.?\d+", text)


def test_the_published_gsm8k_solutions_are_all_right():
    if not (path := SHARED_DATA / "gsm8k-test.jsonl").exists():
        pytest.skip(f"{path} is absent")
    solutions = [json.loads(line)["answer"] for line in path.read_bytes().splitlines()]
    assert {matchers.gsm8k(each, each) for each in solutions} == {100}


@pytest.mark.parametrize(
    ("grader", "readable", "unreadable"),
    [
        ("gsm8k", "12.5", ["twelve", "2,125", "#### 2,5", "nan"]),
        ("aime", "7.0", ["1000", "-1", "7.5"]),
        ("choice_of_4", "b", ["E", "(A)", "1", "A "]),
        ("choice_of_10", "J", ["K"]),
        ("contains", "x", [" "]),
        ("needles", "12345678-1234-1234-1234-123456789012", ["12345678"]),
    ],
)
def test_a_reference_that_no_answer_could_match_is_found(grader, readable, unreadable):
    fault = unreadable_references(Scheme({"*": grader}), [readable, *unreadable], None)
    assert fault.startswith(f"Row 1 has the reference {unreadable[0]!r}")
    assert f"{len(unreadable)} of {len(unreadable) + 1}" in fault


def test_an_unreadable_reference_is_refused_before_the_run(benchmark):
    options = benchmark("gsm8k", [([20], "#### 20"), ([21], "w21")])
    with pytest.raises(InputError, match=r"Row 1 has the reference 'w21'.*gsm8k reads only a number"):
        sut.run(options)
    assert not options.out.exists()


def test_a_run_with_ones_own_grader(benchmark, tmp_path, capsys):
    (tmp_path / "my_graders.py").write_text("def starts(wanted, given): return given.startswith(wanted)")
    prompts = [[20, 21], [22, 23, 24], [25, 26, 27, 28, 29], [30]]
    result = sut.run(benchmark("my_graders:starts", zip(prompts, ["w20", "w22", "w25", "w9"], strict=True)))
    assert (result.status, result.scores["starts"], result.at_token_limit) == ("valid", 75, 1)
    assert result.intervals == sut.RunResult.load(result.out).intervals == {"starts": (30.06, 95.44)}
    assert "30.06" not in (tmp_path / "out/accuracy.txt").read_text()
    assert "95% interval 30.06 to 95.44" in (tmp_path / "out/report.html").read_text()

    with pytest.raises(SystemExit, match="0"):
        main(
            [
                "score",
                result.out,
                "--benchmark",
                str(tmp_path / "mine.yaml"),
                "--answers",
                str(tmp_path / "again.jsonl"),
            ]
        )
    shown = " ".join(capsys.readouterr().err.split())
    assert "starts 75.0 (95% interval 30.06 to 95.44)" in shown
    assert "1 answer hit the token limit" in shown
    lines = (tmp_path / "again.jsonl").read_text().splitlines()
    assert [json.loads(line)["answer"] for line in lines] == [tiny.text(each[:4]) for each in prompts]
    with pytest.raises(InputError, match="must name a new file"):
        sut.score(result.out, answers=tmp_path / "rows.jsonl")


@pytest.mark.parametrize("grader", ["absent_module:f", "json:absent", "json:dumps"])
def test_a_grader_that_cannot_be_called_is_refused_before_the_run(benchmark, grader):
    with pytest.raises(InputError, match=f"The grader {grader} cannot be used"):
        sut.check(benchmark(grader, [([20], "w20")]))


def test_what_ones_own_grader_gives_is_checked(write_log, tokenizer, tmp_path, monkeypatch):
    (tmp_path / "number_grader.py").write_text("def value(reference, answer): return float(answer)")
    monkeypatch.syspath_prepend(tmp_path)

    def score(*answers):
        return score_log(write_log(answers), ["", ""], tokenizer, scheme=Scheme({"*": "number_grader:value"}))

    assert (score("20", "50").scores["value"], score("20", "50").warnings) == (35, [])
    assert "no score above 1" in score("1", "0").warnings[0]
    for answer, message in [("101", "gave 101.0"), ("nan", "gave nan"), ("x", "raised ValueError")]:
        with pytest.raises(InputError, match=f"On row 1, the grader number_grader:value {message}"):
            score("1", answer)


@pytest.mark.parametrize(
    ("scores", "weight", "expected"),
    [
        ([100] * 81 + [0] * 182, 1, (25.53, 36.62)),  # Newcombe's example of Wilson's interval
        ([100] * 162 + [0] * 364, 0.5, (25.53, 36.62)),
        ([0] * 20, 1, (0, 16.11)),
        ([30, 40, 50, 60, 70], 1, (30.37, 69.63)),
        ([30], 1, None),
    ],
)
def test_an_interval(scores, weight, expected):
    assert score_interval(scores, [weight] * len(scores)) == (expected and pytest.approx(expected, abs=0.05))
