"""Which text is run, what is asked for beforehand, and resuming."""

import codecs
import json
import pickle
import shutil
import zlib
from base64 import b64encode

import pytest

from accuracy import Scheme
from accuracy.executor import Executor
from accuracy.grades import GradingTask
from accuracy.programs import extraction, pool, sandbox, tools
from accuracy.programs.problems import FILES, REPOSITORY, NotDownloaded, load_problems
from accuracy.programs.sandbox import Lacking
from accuracy.readiness import program_needs
from qsl import InputError
from tests.programs import MBXP, PROBLEMS, fenced, mbxp_answer, write_problems

FINAL = "<|channel|>final<|message|>"
SCHEME = Scheme({"mbxp": "mbxp", "lcb": "livecodebench"})


@pytest.mark.parametrize(
    ("answer", "first", "last"),
    [
        ("```python\na\n``` then ```python\nb\n```", "a", "b"),
        ("```python\na\n``` then ```\nb\n```", "a", "a"),
        (f"```python\na\n```{FINAL}```Py\nb\n```<|return|>```python\nc\n```", "a", "b"),
        (f"```python\na\n```{FINAL}see above", "a", "a"),
        ("```python\nnever closed", "", ""),
    ],
)
def test_each_benchmark_takes_its_own_fence(answer, first, last):
    assert (extraction.first_fence(answer), extraction.last_fence(answer)) == (first, last)


@pytest.mark.parametrize(
    "saved",
    [lambda text: text, lambda text: codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n\r\n"), bytes.rstrip],
)
def test_tests_are_found_however_their_file_was_saved(tmp_path, saved):
    path = write_problems(tmp_path)
    path.write_bytes(saved(path.read_bytes()))
    for source in (path, tmp_path):
        problems = load_problems(source, 6)
        assert {name: json.loads(each.read()) for name, each in problems.items()} == {
            each["question_id"]: each for each in PROBLEMS
        }


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-40], "line 2 is no whole"),
        (lambda _: '{"a": 1}', "line 1"),
        (lambda text: text.replace("\n", "\r"), "line 1 is no whole"),
        (lambda _: "", "empty"),
    ],
)
def test_a_damaged_file_of_tests_is_refused(tmp_path, damage, message):
    path = write_problems(tmp_path)
    path.write_text(damage(path.read_text()))
    with pytest.raises(InputError, match=message):
        load_problems(path, 6)


def test_a_release_is_read_from_the_hubs_cache(tmp_path, monkeypatch):
    repository = tmp_path / f"datasets--{REPOSITORY.replace('/', '--')}"
    (snapshot := repository / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    write_problems(snapshot, PROBLEMS[1:]).rename(snapshot / FILES[1])
    write_problems(snapshot, PROBLEMS[:1])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert [list(load_problems(None, release)) for release in (1, 2)] == [["abc1_a"], ["abc1_a", "3001"]]
    with pytest.raises(Lacking, match="give that with --livecodebench"):
        load_problems(None, 6)
    with pytest.raises(NotDownloaded):
        load_problems(None, 6, download=False)


def test_without_a_sandbox_nothing_is_run(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    task = GradingTask("mbxp", MBXP["python"][1], f"open('{tmp_path}/marker', 'w')", 0)
    (grade,) = Executor([task], ["python_add"], None, 6).grades(None, lambda _: None)
    assert grade.figures == {}
    assert "sudo apt install bubblewrap" in grade.needs
    assert not (tmp_path / "marker").exists()


def test_another_typescript_is_not_taken(tmp_path, monkeypatch):
    for path in (tmp_path / "bin/node", tmp_path / "lib/node_modules/typescript/package.json"):
        path.parent.mkdir(parents=True)
        path.write_text('{"version": "7.1.0"}')
        path.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("NODE_PATH", "")
    monkeypatch.setattr(tools, "_SYSTEM_PACKAGES", ())
    with pytest.raises(Lacking, match=r"typescript 5, and not 7\.1\.0.*npm install"):
        tools.node_with("typescript")


@pytest.mark.slow
def test_all_that_is_missing_is_named_beforehand(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/bwrap").symlink_to(shutil.which("bwrap"))
    (tmp_path / "bin/ruby").symlink_to(shutil.which("false"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    ids, kinds = ["python_f", "php_f", "ruby_f", "go_f", "", ""], ["mbxp"] * 4 + ["lcb"] * 2
    tests = write_problems(tmp_path)
    (php, ruby, go, lcb), _ = program_needs(SCHEME, [*"tttt", "3001", "x"], kinds, ids, tests, True)
    assert php == "mbxp rows need php. To install it: `sudo apt install php-cli`"
    assert "a right program fails" in ruby
    assert "The languages are" in go
    assert "lack 1 problem of 2, such as 'x'" in lcb


@pytest.mark.slow
def test_private_tests_that_name_a_class_give_no_verdict(tmp_path):
    private = b64encode(zlib.compress(pickle.dumps(range(3)))).decode()
    tests = write_problems(tmp_path, [PROBLEMS[0] | {"private_test_cases": private}])
    task = GradingTask("livecodebench", "abc1_a", fenced("print(3)"), 0)
    (grade,) = Executor([task], None, tests, 6).grades(None, lambda _: None)
    assert grade.figures == {}
    assert "may hold only text" in grade.needs


@pytest.mark.slow
def test_interrupted_scoring_goes_on_where_it_was(judge, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "usable_cpus", lambda: 1)
    answers = [mbxp_answer("python", right=number < 6) + f"# {number}" for number in range(8)]
    pairs, journal, ran = [(MBXP["python"][1], answer) for answer in answers * 2], tmp_path / "journal", []

    def interrupt(done):
        if done >= 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        judge("mbxp", pairs, journal=journal, progress=interrupt)
    journal.write_text(journal.read_text() + "\n0f8e")
    real, counts = pool._judge, []
    monkeypatch.setattr(pool, "_judge", lambda program, *rest: ran.append(program) or real(program, *rest))
    whys = judge("mbxp", pairs, journal=journal, progress=counts.append)
    assert [not why for why in whys] == ([True] * 6 + [False] * 2) * 2
    assert (counts, len(ran)) == ([6, 8, 10, 12, 14, 16], 1 + 5)  # the first proves the tools
    other_tests = [("def check(candidate): assert 0", answer) for answer in answers[:2]]
    assert all(judge("mbxp", other_tests, journal=journal))


@pytest.mark.slow
def test_a_failure_does_not_outlive_the_limit_that_caused_it(judge, tmp_path, monkeypatch):
    pairs = [(MBXP["python"][1], "bytearray(200 << 20)\n" + mbxp_answer("python"))]
    with monkeypatch.context() as patch:
        patch.setattr(sandbox, "MAX_MEMORY", 100 << 20)
        assert "MemoryError" in judge("mbxp", pairs, journal=tmp_path / "journal")[0]
    assert judge("mbxp", pairs, journal=tmp_path / "journal") == [""]


def test_under_a_lower_ulimit_there_is_no_verdict(monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda _: (2**31, 2**31))
    task = GradingTask("mbxp", MBXP["python"][1], mbxp_answer("python"), 0)
    (grade,) = Executor([task], ["python_add"], None, 6).grades(None, lambda _: None)
    assert grade.figures == {}
    assert "`ulimit -d` allows less" in grade.needs
