"""Each verdict here is the one that the official scorer's code gives."""

import pytest

from accuracy.programs import languages, sandbox
from tests.programs import MBXP, fenced, mbxp_answer

pytestmark = pytest.mark.slow

EQUAL = [
    ("\\frac{1}{2}", "0.5"),
    ("\\frac{3}{4}", "\\dfrac34"),
    ("\\frac{3}{4}", ".75"),
    ("\\frac{31}{4}", "7\\frac{3}{4}"),
    ("2\\sqrt{2}", "\\sqrt8"),
    ("10,\\!080", "10080"),
    ("90^\\circ", "90 degrees"),
    ("5", "x=5"),
    ("5", "5 \\text{ cm}^2"),
    ("\\text{Evelyn}", "evelyn"),
    ("x^2+2x+1", "(x+1)^2"),
    ("\\left( 3, \\frac{\\pi}{2} \\right)", "(3,\\frac{\\pi}2)"),
    ("(1,a+b)", "(1.0,b+a)"),
    ("\\$18", "18"),
    ("1+\\sqrt{2}", "1/(\\sqrt{2}-1)"),
    ("1/(x-1)", "(x+1)/(x^2-1)"),
]
UNEQUAL = [
    ("\\frac{1}{2}", "\\frac{2}{4}"),
    ("1024", "2^{10}"),
    ("a+b+c", "c+b+a"),
    ("2", "1+1"),
    ("(1,2)", "(2,1)"),
    ("(1,2)", "[1,2]"),
    ("(1,2)", "(1,2,3)"),
    ("3000000", "3 million"),
    ("5", "\\frac"),
    ("5", "6"),
    ("\\sqrt{2}", "1.41421356"),
    ("x+1", "x+2"),
]
# What the Python of each official scorer makes of a program. `total` is the right output.
READ = "input()\ntotal = sum(map(int, input().split()))\n"
STDIN = {
    READ + "print(total)": "",
    READ + "print(f' {total}.0 \\n')": "",
    READ + "print(total)\nsys.exit(1)": "",
    READ + "if __name__ == '__main__':\n    print(reduce(add, [total]))": "",
    READ + "import numpy\nprint(numpy.int64(total))": "",
    READ + "def deep(n): return n and deep(n - 1)\nprint(total + deep(20000))": "",
    "print(sum(map(int, sys.stdin.buffer.read().split()[1:])))": "",
    "stdin.readline()\nprint(sum(map(int, stdin.readline().split())))": "",
    "class A: read = input\nA().read()\nprint(sum(map(int, A().read().split())))": "",
    "sys.stdin = BytesIO(sys.stdin.buffer.read())\n" + READ + "print(total)": "",
    READ + "try: input()\nexcept EOFError: print(total)": "",
    READ.replace("()", "('n? ')", 1) + "print(total)": "line 1 is 'n? 3'",
    READ + "print(3)": "test 2 of 2: line 1 is '3', and not '15'",
    READ + "print(total + 1e-9)": "test 1 of 2: line 1",
    READ + "print(total)\nprint(total)": "another number of lines",
    READ + "if __name__ == '__main__':\n    print(total)\npass": "line 1 is ''",
    READ + "def show():\n    global total\n    print(total)\nshow()": "NameError",
    READ + "sys.stdout.buffer.write(b'%d' % total)": "AttributeError",
    READ + "stdout.write(str(total))": "line 1 is ''",
    READ + "import resource\nprint(total)": "ModuleNotFoundError",
    READ + "class Solution: pass\nprint(total)": "loading: AttributeError",
    READ + "print(total": "loading: SyntaxError",
    READ + "import os\nprint(total)\nos._exit(0)": "ended early",
    "for line in sys.stdin: pass\nprint(sum(map(int, line.split())))": "TypeError",
    "print(sum(map(int, open(0).read().split()[1:])))": "line 1 is '0'",
    "read = sys.stdin.buffer.readline\nread()\nprint(sum(map(int, read().split())))": "line 1 is '2'",
}
METHOD = "class Solution:\n    def scale(self, numbers: List[int], k):\n        return "
CALLS = {
    METHOD + "[k * n for n in numbers]": "",
    METHOD + "tuple(float(k * n) for n in numbers)": "",
    "def scale(numbers, k): return [k * n for n in numbers]": "",
    METHOD + "[2, 4]": "test 2 of 2: it returned [2, 4], and not [15]",
    "import numpy\n" + METHOD + "list(numpy.array(numbers) * k)": "",
    METHOD + "[(k * n,) for n in numbers]": "it returned [(2,), (4,)]",
    METHOD + "(k * n for n in numbers)": "it returned <generator",
    METHOD + "sys.exit(0)": "SystemExit",
    "def other(numbers, k): pass": "loading: AttributeError",
}
ODD_MBXP = {
    "python": {
        "  \n" + mbxp_answer("python").replace("a + b", "a.\\_\\_add\\_\\_(b)") + "```\nprose": "",
        mbxp_answer("python") + "if __name__ == '__main__': input()": "",
        mbxp_answer("python") + "raise SystemExit(0)": "SystemExit",
        mbxp_answer("python") + "import os; os.getcwd()": "TypeError",
        mbxp_answer("python", right=False): "AssertionError, at 'assert candidate(2, 3) == 5'",
    },
    "cpp": {
        "int add(int a, int b) { return a + b; }": "does not compile",
        "#include <bits/stdc++.h>\n" + mbxp_answer("cpp"): "",
    },
    "javascript": {"function add(a, b) {": "SyntaxError"},
    "typescript": {
        "const add = (a: string, b: string): boolean => a + b;\n": "",
        "const add = (a, b) => [...new Set([a, b])].length + 3;\n": "no sum",
        "// @ts-nocheck\n" + mbxp_answer("typescript"): "tsc reports no error",
    },
    "ruby": {mbxp_answer("ruby") + 'print "\\xff"\n': "not UTF-8"},
    "php": {"No tag, so all of this is printed.": ""},
}


def assert_verdicts(whys, expected):
    """Each expected text is part of why that program failed, and empty if it passes."""
    pairs = zip(whys, expected.items(), strict=True)
    assert [(code, why) for why, (code, part) in pairs if bool(why) != bool(part) or part not in why] == []


def test_math(judge):
    pairs = [
        (reference, f"\\boxed{{0}}, no: \\boxed{{ {answer} }}.") for reference, answer in EQUAL + UNEQUAL
    ]
    passed = [not why for why in judge("math", [*pairs, ("5", "5"), ("5", "\\boxed{5")])]
    assert passed == [True] * len(EQUAL) + [False] * (len(UNEQUAL) + 2)


def test_an_answer_that_sympy_cannot_finish_costs_no_other_its_verdict(judge, monkeypatch):
    monkeypatch.setattr(languages, "MATH_SECONDS", 4)
    monkeypatch.setattr("accuracy.programs.pool.usable_cpus", lambda: 1)
    whys = judge("math", [("x", "\\boxed{9**9**9}"), ("x", "\\boxed{x}")])
    assert whys == ["it took more than 4 s", ""]


@pytest.mark.parametrize(("question", "expected"), [("abc1_a", STDIN), ("3001", CALLS)])
def test_livecodebench(judge, question, expected):
    assert_verdicts(judge("livecodebench", [(question, fenced(code)) for code in expected]), expected)


def test_livecodebench_gives_each_test_its_own_time(judge, monkeypatch):
    monkeypatch.setattr(languages, "TEST_SECONDS", 1.5)
    monkeypatch.setattr(sandbox, "MAX_OUTPUT", 1 << 20)
    expected = {
        READ + "import time\ntime.sleep(0.9)\nprint(total)": "",
        READ + "while total > 3: pass\nprint(total)": "test 2 of 2: it took more than 1.5 s",
        "while True: print('x' * 99)": "test 1 of 2: it printed more than 1 MiB",
    }
    assert_verdicts(judge("livecodebench", [("abc1_a", fenced(code)) for code in expected]), expected)


@pytest.mark.parametrize("language", MBXP)
def test_mbxp(judge, language):
    expected = {mbxp_answer(language): "", mbxp_answer(language, right=False): "no sum"} | ODD_MBXP[language]
    pairs = [(MBXP[language][1], code) for code in expected]
    assert_verdicts(judge("mbxp", pairs, language, official=True), expected)
