import subprocess
import sys
from pathlib import Path

import pytest

from sut.backends.gaudi.ranks import RankFailed, Ranks
from tests.waiting import wait_until, wait_until_ended

TARGET = "tests.backends.gaudi.rank_targets:Target"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (["fail_while_the_other_hangs", "exit"], "rank 1 died: it exited with code 7"),
        (["fail_while_the_other_hangs", "raise"], "rank 1 raised MemoryError: no room"),
        (["disagree"], "rank 1 and rank 0 chose different tokens"),
    ],
)
def test_a_failure_names_its_rank_and_ends_them_all(call, message):
    ranks = Ranks(TARGET, [{"RANK": "0"}, {"RANK": "1"}])
    pids = ranks.call("pid")
    with pytest.raises(RankFailed, match=message):
        ranks.call(*call, answer=bool)
    wait_until_ended(pids)


def test_ranks_log_between_replies_outlast_a_librarys_thread_and_exit_in_order(caplog, tmp_path):
    ranks = Ranks(TARGET, [{"RANK": "0"}, {"RANK": "1"}])
    ranks.call("leave_a_note_at_exit", tmp_path)
    ranks.call("lose_a_thread")
    assert ranks.call("log_and_ask", answer=lambda value: 2 * value) == [40, 41]
    assert sorted(caplog.messages) == ["rank 0 is here", "rank 1 is here"]
    ranks.close()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]


def test_a_rank_that_holds_the_gil_ends_when_its_parent_is_killed(tmp_path):
    note = tmp_path / "pid"
    ranks = f"Ranks({TARGET!r}, [dict(RANK='0')])"
    code = f"from {Ranks.__module__} import Ranks; {ranks}.call('hang', {str(note)!r})"
    with subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parents[3]) as parent:
        try:
            wait_until(lambda: note.exists() and note.read_text())
        finally:
            parent.kill()
    wait_until_ended([int(note.read_text())])
