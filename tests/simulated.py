"""For `--device tests.simulated:Class`: servers whose capacity is known, since they only keep a timetable."""

import time

from sut import SUT, InputError

WORD = 100  # text by itself in the tiny and the demo model, so that a server sends an event for each
STEP_SECONDS = {"auto": 0.004, "bfloat16": 0.006, "int8": 0.004}


class Stepper(SUT):
    """Continuous batching. Each step gives every sequence a token, so capacity is batch size over step."""

    batch_size = 8

    def load(self):
        self.dtype = self.setup.options.dtype
        if self.dtype not in STEP_SECONDS:
            raise InputError(f"There is no {self.dtype}.")
        self.step = STEP_SECONDS[self.dtype]

    def serve(self, inbox):
        running = []
        while inbox.wait():
            due = time.perf_counter()  # by a timetable, so that a late wake-up costs no capacity
            while running := running + self.admitted(inbox, running):
                self.wait_until(due := due + self.step)
                self.advance(running)
                running = [request for request in running if not request.done]

    def wait_until(self, due):
        time.sleep(max(0, due - time.perf_counter()))

    def admitted(self, inbox, running):
        return inbox.take(self.batch_size - len(running))

    def advance(self, running):
        for request in running:
            request.add(WORD)


class Clocked(Stepper):
    """Its steps are its process's clock, so a busy machine moves no figure of users who wait for answers."""

    def load(self):
        super().load()
        self.now = time.perf_counter()
        time.perf_counter = lambda: self.now

    def wait_until(self, due):
        time.sleep(1e-4)  # for the thread that ends a point
        self.now = due


class Leisurely(Stepper):
    """320 tokens/s, which any client keeps up with. It is for scripts/compare_guidellm.py."""

    def load(self):
        self.step = 0.025


class Quantised(Stepper):
    """It chooses its own precision, and is fast."""

    def load(self):
        self.dtype, self.step = "int8", 0.0005


class StaticBatches(Clocked):
    def admitted(self, inbox, running):
        return [] if running else inbox.take(self.batch_size)


class Starves(Stepper):
    """One at a time and the newest first, so that under load the others never get their turn."""

    def advance(self, running):
        running[-1].add(WORD)


class RunsOutOfMemory(Stepper):
    def advance(self, running):
        if len(running) > 2:
            raise MemoryError("the card is full")
        super().advance(running)


class DeclaresReuse(RunsOutOfMemory):
    def describe(self):
        return {"kv_reuse": True}


class DeclaresReuseLate(Stepper):
    has_run = False

    def advance(self, running):
        self.has_run = True
        super().advance(running)

    def describe(self):
        return {"kv_reuse": self.has_run}


class Remembers(Stepper):
    """A prefix cache that ignores salts and forgets nothing."""

    def load(self):
        super().load()
        self.step, self.seen = 0.001, {}

    def admitted(self, inbox, running):
        for request in (requests := super().admitted(inbox, running)):
            if self.setup.options.prefix_cache:
                node, request.cached_tokens = self.seen, 0
                for token in request.prompt.tolist():
                    request.cached_tokens += token in node
                    node = node.setdefault(token, {})
        return requests


class LosesOne(Stepper):
    def admitted(self, inbox, running):
        return [request for request in super().admitted(inbox, running) if request.index != 1]
