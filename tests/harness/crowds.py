"""Backends that finish nothing until 50 queries are open at once."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

from tests.suts import EOS, Echo

QUERIES = 50


class Crowded(Echo):
    def serve(self, inbox):
        crowd = []
        while inbox.wait():
            [request] = inbox.take(1)
            if not (self.setup.out / "result.json").exists():  # the warm-up
                self.answer(request)
                continue
            request.add(10)
            crowd.append(request)
            if len(crowd) == QUERIES:
                self.finish(random.Random(0).sample(crowd, QUERIES))

    def finish(self, crowd):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda request: request.extend([1, 5, 3, EOS, EOS]), crowd))


class KilledAtTheThird(Crowded):
    def finish(self, crowd):
        super().finish(crowd[:2])
        os.kill(os.getpid(), signal.SIGKILL)
