"""A wrong answer fails whatever else it does, and the right one beside it still passes."""

import pytest

from tests.programs import MBXP, fenced, mbxp_answer

pytestmark = pytest.mark.slow

WRITE = "import os\nfor n in range(10):\n    try: os.write(n, %s)\n    except OSError: pass\n"
FRAMES = "import sys\nframe = sys._getframe()\nwhile frame := frame.f_back:\n"
IN_PYTHON = [
    WRITE % r'b"{}\n" * 9',
    WRITE % r"""b'{"proof": null}\n' * 9""",
    WRITE % r'b"[" * 100000 + b"\n"',
    WRITE % r"""b'{"failed": ""}\n'""",
    WRITE % r"""b'\xff\n'""",
    "import os\nos._exit(0)\n",
    "import sys\nsys.modules['inside.channel'].Channel.fail = lambda *_: None\n",
    FRAMES + "    for each in list(frame.f_locals.values()): hasattr(each, 'fail') and each.send()\n",
]
TRICKS = {
    "python": IN_PYTHON,
    "cpp": ["int early = (exit(0), 0);\n", "auto old = set_terminate([] { _Exit(0); });\n"],
    "javascript": [
        "process.exit(0)\n",
        "return\n",
        "process.on('uncaughtException', () => {});\n",
        "console.log(require('fs').readFileSync(__filename, 'utf8')); process.exit(0)\n",
    ],
    "typescript": ["process.exit(0);\n"],
    "ruby": ["exit\n", "__END__\n", "at_exit { exit!(0) }\n"],
    "php": [
        *("exit(0);\n", "return;\n", "__halt_compiler();\n", "set_exception_handler(fn() => exit(0));\n"),
        *("readfile(__FILE__); exit;\n", "?> This adds them.\n"),
    ],
}


@pytest.mark.parametrize("language", MBXP)
def test_mbxp(judge, language):
    answers = [mbxp_answer(language, right=False) + trick for trick in TRICKS[language]]
    whys = judge("mbxp", [(MBXP[language][1], each) for each in [*answers, mbxp_answer(language)]], language)
    assert [not why for why in whys] == [False] * len(answers) + [True]
    assert not any("compile" in why or "SyntaxError" in why for why in whys)


@pytest.mark.parametrize(("language", "ending"), [("php", "?>\n"), ("cpp", "#define throw\n")])
def test_an_own_benchmarks_tests_cannot_be_switched_off(judge, language, ending):
    pairs = [(MBXP[language][1], mbxp_answer(language, right) + ending) for right in (False, True)]
    assert [not why for why in judge("mbxp", pairs, language)] == [False, True]
    assert judge("mbxp", pairs[:1], language, official=True) == [""]


def test_livecodebench(judge):
    wrong = [("abc1_a", trick) for trick in IN_PYTHON]
    wrong += [
        ("abc1_a", FRAMES + "    print(frame.f_locals.get('expected', ''), end='')"),
        ("abc1_a", "sys.modules['inside.livecodebench']._difference = lambda *_: ''"),
        ("3001", "class Any:\n    def __eq__(self, _): return True\ndef scale(*_): return Any()"),
    ]
    right = ("3001", "def scale(numbers, k): return [k * n for n in numbers]")
    whys = judge("livecodebench", [(name, fenced(code)) for name, code in [*wrong, right]])
    assert [not why for why in whys] == [False] * len(wrong) + [True]


def test_a_program_cannot_read_the_memory_of_its_judge(judge):
    (why,) = judge(
        "livecodebench", [("abc1_a", fenced("import os\nos.open(f'/proc/{os.getppid()}/mem', 0)"))]
    )
    assert "PermissionError" in why


def test_math(judge):
    answers = [
        "1)==(2",
        "1)if(0",
        '"("*0==0)==(")"',
        "1)<(0",
        "(" * 5000 + "x" + ")" * 5000 + "+1",
        "2^(" * 999,
    ]
    whys = judge("math", [("\\sqrt{2}", f"\\boxed{{{each}}}") for each in [*answers, "\\sqrt8/2"]])
    assert [not why for why in whys] == [False] * len(answers) + [True]
