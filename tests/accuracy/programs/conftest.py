import pytest

from accuracy.executor import Executor
from accuracy.grades import GradingTask
from tests import programs


@pytest.fixture
def judge(tmp_path):
    """Why each pair of a reference and an answer fails, or "" if it passes."""

    def judge(grader, pairs, language="python", journal=None, progress=lambda _: None, official=False):
        tasks = [GradingTask(grader, *pair, row, official) for row, pair in enumerate(pairs)]
        executor = Executor(tasks, [f"{language}_add"] * len(tasks), programs.write_problems(tmp_path), 6)
        grades = executor.grades(journal, progress)
        assert [grade.needs for grade in grades if grade.needs] == []
        assert [list(grade.figures.values()) for grade in grades] == [[0 if g.why else 100] for g in grades]
        return [grade.why for grade in grades]

    return judge
