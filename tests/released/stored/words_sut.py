"""The user's own SUT that made the stored runs."""

import time

from sut import SUT

EOS = 2


class FirstWords(SUT):
    """Answers with the start of the prompt, 400 times a second."""

    decodings = ("greedy", "sampling")
    engine, dtype = "words", "float32"

    def serve(self, inbox):
        free_at = 0
        while inbox.wait():
            free_at = max(free_at, time.perf_counter())
            while inbox.peek():
                free_at += 1 / 400
                time.sleep(max(0, free_at - time.perf_counter()))
                (request,) = inbox.take(1)
                request.extend([*request.prompt[:6], EOS])
