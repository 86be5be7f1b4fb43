"""Times the scoring of answers that are run, and can save its rows for the official scorer."""

from __future__ import annotations

import argparse
import base64
import json
import os
import pickle
import random
import re
import tempfile
import time
import zlib
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

from accuracy.executor import Executor
from accuracy.grades import GradingTask
from accuracy.programs.extraction import last_box

Row = tuple[str, str, str]  # its id, its reference and the answer

STEMS = {"cpp": "mbcpp", "javascript": "mbjsp", "php": "mbphp", "python": "mbpp", "ruby": "mbrbp"}
STEMS |= {"typescript": "mbtsp"}
# Right programs, in the ways that models read their input. Each gives running sums, or the largest of them.
PROGRAMS = {
    "words": "data = sys.stdin.read().split()\nprint(max(accumulate(map(int, data[1:]))))",
    "lines": "total = 0\nfor _ in range(int(input())):\n    total += int(input())\n    print(total)",
    "list": "class Solution:\n    def solve(self, numbers):\n        return list(accumulate(numbers))",
    "number": "class Solution:\n    def solve(self, numbers):\n        best = total = 0\n"
    "        for each in numbers:\n            total += each\n            best = max(best, total)\n"
    "        return best",
}


def mbxp_rows(clone: Path, count: int) -> Iterator[Row]:
    """Like Mixtral's, an answer repeats its prompt."""
    data = clone / "data/mbxp"
    for language, stem in STEMS.items():
        (release,) = data.glob(f"{stem}_release_*.jsonl")
        problems = {one["task_id"]: one for one in map(json.loads, release.read_bytes().splitlines())}
        samples = (data / "examples" / f"{stem}_samples.jsonl").read_bytes().splitlines()
        for sample in map(json.loads, random.Random(0).sample(samples, count // len(STEMS))):
            problem = problems[sample["task_id"]]
            name, answer = f"{language}_{problem['entry_point']}", problem["prompt"] + sample["completion"]
            yield name, problem["test"], answer


def math_rows(file: Path, count: int) -> Iterator[Row]:
    """Of ten answers, one is wrong in a digit, and two are right in another spelling."""
    for row, line in enumerate(file.read_bytes().splitlines()[:count]):
        problem = json.loads(line)
        answer = reference = last_box(problem.get("solution") or problem["answer"])
        if row % 10 == 0:
            answer = re.sub(r"\d", lambda digit: str(int(digit[0]) % 9 + 1), answer, count=1)
        elif row % 10 < 3:
            answer = " + ".join(reversed(answer.replace("\\frac", "\\dfrac").split("+")))
        yield "", reference, f"So it is \\boxed{{{answer}}}."


def livecodebench_rows(file: Path, count: int) -> Iterator[Row]:
    """Writes the problems. In a third, 5 of the 20 tests are large. A fifth of the answers are wrong."""
    with file.open("w") as out:
        for row in range(count):
            kind, chance = list(PROGRAMS)[row % len(PROGRAMS)], random.Random(row)
            sizes = [20] * 15 + [100_000 if row % 3 == 0 else 100] * 5
            tests = [_test(kind, chance.choices(range(10**9), k=size)) for size in sizes]
            private = base64.b64encode(zlib.compress(pickle.dumps(json.dumps(tests[3:])))).decode()
            problem = {
                "question_id": str(row),
                "public_test_cases": json.dumps(tests[:3]),
                "private_test_cases": private,
                "metadata": json.dumps({"func_name": "solve"} if kind in ("list", "number") else {}),
            }
            out.write(json.dumps(problem) + "\n")
            program = PROGRAMS[kind]
            if row % 5 == 0:
                program = program.replace("+=", "-=").replace("accumulate", "list")
            yield "", str(row), f"```python\n{program}\n```"


def _test(kind: str, numbers: list[int]) -> dict[str, str]:
    sums = list(accumulate(numbers))
    if kind in ("list", "number"):
        printed = json.dumps(sums if kind == "list" else sums[-1])
        return {"input": json.dumps(numbers), "output": printed, "testtype": "functional"}
    given, printed = (
        "".join(f"{number}\n" for number in each)
        for each in ([len(numbers), *numbers], sums if kind == "lines" else sums[-1:])
    )
    return {"input": given, "output": printed, "testtype": "stdin"}


def main() -> None:
    makers = {"mbxp": mbxp_rows, "math": math_rows, "livecodebench": livecodebench_rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("grader", choices=makers)
    parser.add_argument(
        "path",
        type=Path,
        help="a clone of amazon-science/mxeval, MATH-500's test.jsonl, or a new file for made-up problems",
    )
    parser.add_argument("rows", type=int)
    parser.add_argument("--save", type=Path, help="write each row's id, reference and answer here")
    arguments = parser.parse_args()
    if arguments.grader == "livecodebench" and arguments.path.exists():
        parser.error(f"{arguments.path} would be overwritten")
    rows = list(makers[arguments.grader](arguments.path, arguments.rows))
    if arguments.save:
        arguments.save.write_text(json.dumps(rows))
    tasks = [GradingTask(arguments.grader, *row[1:], number) for number, row in enumerate(rows)]
    executor = Executor(tasks, [row[0] for row in rows], arguments.path, 6)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache  # so that precompiling C++'s header is timed too
        start = time.perf_counter()
        grades = executor.grades(None, lambda _: None)
        seconds = time.perf_counter() - start
    if needs := {grade.needs for grade in grades} - {""}:
        raise SystemExit(f"Some rows need {', and '.join(needs)}.")
    print(f"{sum(not grade.why for grade in grades)} of {len(rows)} passed, in {seconds:.1f} s")


if __name__ == "__main__":
    main()
