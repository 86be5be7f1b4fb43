"""Rehearses again and again, with kill -9 just before each rename that no earlier attempt has reached.

Every file or folder that counts appears by a rename, so these are all the states that it can be left in.
"""

import multiprocessing
import os
import re
import signal
import sys
from pathlib import Path

from sut import submit
from sut.model_files import ModelFiles
from sut.report.progress import ProgressDisplay


def attempt(definition, out, reached):
    def kill_at_a_new_rename(event, about):
        if event != "os.rename" or re.search(r"\.partial-|\.sut-record", str(about[1])):
            return
        target = re.sub(r"(/runs/.+)-\d{3}/", r"\1/", str(about[1]))  # each attempt has a new folder
        if target not in reached.read_text().split("\n"):
            with reached.open("a") as file:
                file.write(f"{target}\n")
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(kill_at_a_new_rename)
    sys.exit(submit(definition, out, rehearsal=True, watcher=ProgressDisplay()).exit_code)


if __name__ == "__main__":
    model, definition, out, reached = map(Path, sys.argv[1:])
    sys.dont_write_bytecode = True  # which renames too
    ModelFiles(str(model)).tokenizer  # noqa: B018  Imports once what each attempt would import again.
    reached.touch()
    code = -signal.SIGKILL
    while code == -signal.SIGKILL:
        process = multiprocessing.get_context("fork").Process(target=attempt, args=(definition, out, reached))
        process.start()
        process.join()
        code = process.exitcode
    sys.exit(code)
