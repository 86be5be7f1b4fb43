import atexit
import ctypes
import logging
import os
import threading
import time
from pathlib import Path


class Target:
    def __init__(self, ask):
        self.ask, self.rank = ask, int(os.environ["RANK"])

    def pid(self):
        return os.getpid()

    def log_and_ask(self):
        logging.getLogger("sut.tested").warning("rank %d is here", self.rank)
        return self.ask(20) + self.rank

    def lose_a_thread(self):
        (thread := threading.Thread(target=lambda: 1 / 0)).start()
        thread.join()

    def disagree(self):
        self.ask([self.rank])

    def fail_while_the_other_hangs(self, how):
        if self.rank == 0:
            time.sleep(600)
        if how == "exit":
            os._exit(7)
        raise MemoryError("no room")

    def leave_a_note_at_exit(self, folder):
        atexit.register(Path(folder, str(self.rank)).touch)

    def hang(self, path):
        Path(path).write_text(str(os.getpid()))
        ctypes.PyDLL(None).sleep(600)  # with the GIL
