"""For `--device tests.suts:Class`. Each answers with the start of its prompt, or fails in one way."""

import ctypes
import logging
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sut import SUT

EOS = 2
FATAL_ROW = 9  # warm-up does not reach it

# With torch in reach, loading a tokenizer takes transformers longer than all the rest of such a run.
if sys.argv[0] == "-c" and "pytest" not in sys.modules:  # a run's own process
    sys.modules.setdefault("torch", None)


class Echo(SUT):
    batch_size = 1

    def generate(self, batch):
        for request in batch:
            self.answer(request)

    def answer(self, request):
        request.extend([*request.prompt[:6], EOS, EOS, 0, 0])


class Samples(Echo):
    decodings = ("greedy", "sampling")


class InHalves(Echo):
    dtype = "torch.float16"


class Calibrates(Echo):
    def describe(self):
        return {"calibrating": True}


class Endless(Echo):
    def answer(self, request):
        request.extend([EOS] * request.rules.max_new_tokens)


class NeedsACard(Echo):
    needs_weights, accelerator = True, "cuda"


class Chatty(Echo):
    def answer(self, request):
        print("a line from the backend")
        super().answer(request)


class Paced(Echo):
    """The first token takes 2 ms and the rest 6 ms, however many requests overlap."""

    def serve(self, inbox):
        threads = []
        while inbox.wait():
            for request in inbox.take(100):
                threads.append(threading.Thread(target=self.answer, args=[request]))
                threads[-1].start()
        for thread in threads:  # a test may close the inbox before the last answer
            thread.join()

    def answer(self, request):
        time.sleep(0.002)
        request.add(20)
        time.sleep(0.006)
        request.extend([21, EOS])


class HoldsBack(Paced):
    """Each token takes 5 ms, and none is handed over before the last."""

    def answer(self, request):
        time.sleep(0.005 * request.rules.max_new_tokens)
        while not request.done:
            request.add(20)


class Staggered(Echo):
    """Each answer but the last is nearly whole by the end of the prefill. A step takes 5 ms."""

    def generate(self, batch):
        *early, last = sorted(batch, key=lambda request: -request.rules.max_new_tokens)
        for request in early:
            request.extend([20] * (request.rules.max_new_tokens - 1))
        while not last.done:
            time.sleep(0.005)
            for request in (last, *early):
                request.add(20)


class FasterAfterWarmUp(Echo):
    def answer(self, request):
        time.sleep(0.002 if (self.setup.options.out / "result.json").exists() else 0.02)
        super().answer(request)


class OneToken(Echo):
    def answer(self, request):
        request.add(20)
        request.cancel()  # past the harness's own check, so that LoadGen is the one to object

    def describe(self):
        return {"a vendor's own type": Echo}


class _Faulty(Echo):
    def answer(self, request):
        if request.index == FATAL_ROW:
            self.fault(request)
        else:
            super().answer(request)


class Raises(_Faulty):
    def fault(self, request):
        raise OSError("the card fell off the bus")


class RaisesInItsOwnThread(Paced, Raises):
    answer = _Faulty.answer


class Segfaults(_Faulty):
    def fault(self, request):
        ctypes.string_at(0)


class IsKilled(_Faulty):
    def fault(self, request):
        os.kill(os.getpid(), signal.SIGKILL)


class Exits(_Faulty):
    def fault(self, request):
        os._exit(0)


class HoldsTheGil(_Faulty):
    def fault(self, request):
        ctypes.PyDLL(None).sleep(600)


class HangsWithTheGil(HoldsTheGil):
    """Leaves its own and a helper's process id in the output folder."""

    def fault(self, request):
        helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        pids = Path(self.setup.options.out, "pids.part")
        pids.write_text(f"{os.getpid()} {helper.pid}")
        pids.rename(pids.with_suffix(""))
        super().fault(request)


class FillsTheDisk(_Faulty):
    """From its fatal row on, no file may grow beyond ROOM bytes."""

    def fault(self, request):
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(os.environ["ROOM"]),) * 2)
        Echo.answer(self, request)


class LosesOne(Paced, _Faulty):
    answer = _Faulty.answer

    def fault(self, request):
        pass


class LosesOneAndLooksBusy(LosesOne):
    def serve(self, inbox):
        while True:
            self.generate(inbox.take(1))
            inbox.alive()
            time.sleep(0.01)


class AnswersOnlyEos(_Faulty):
    def fault(self, request):
        request.add(EOS)


class CutsShort(_Faulty):
    def fault(self, request):
        request.extend([20, 21, 22])


class AnswersNothing(_Faulty):
    def fault(self, request):
        pass


class AnswersOutsideTheVocabulary(_Faulty):
    def fault(self, request):
        request.extend([20, -1, EOS])


class HangsWhileLoading(Echo):
    def load(self):
        time.sleep(600)


class StopsServing(Echo):
    def serve(self, inbox):
        pass


class Counter(Echo):
    """One queue, served at `rate` samples/s. It keeps to a timetable, so a late wake-up costs no capacity."""

    rate = 400

    def serve(self, inbox):
        free_at = 0
        while inbox.wait():
            free_at = max(free_at, time.perf_counter())
            while inbox.peek():
                free_at += 1 / self.rate
                time.sleep(max(0, free_at - time.perf_counter()))
                self.generate(inbox.take(1))


class Replay(Counter):
    """Gives back the whole prompt, which the dataset also has as the answer."""

    rate = float(os.environ.get("REPLAY_RATE", 2000))

    def answer(self, request):
        request.extend([*request.prompt.tolist(), EOS])


class ReplaysAnyDecoding(Replay):
    decodings = ("greedy", "sampling")


class Speculates(Replay):
    def describe(self):
        return {"speculation": "ngram"}


class ReusesKv(Echo):
    def describe(self):
        return {"kv_reuse": True}


class CannotClose(Echo):
    def close(self):
        raise OSError("the driver is busy")


class CrashesWhileClosing(Echo):
    def close(self):
        ctypes.string_at(0)


class HangsWhileClosing(Echo):
    def close(self):
        time.sleep(600)


class CannotDescribe(Echo):
    def describe(self):
        raise OSError("the driver is busy")


class Garbles(Echo):
    """Says what a terminal would obey, and what JSON or the summary cannot hold."""

    ESCAPES = "\x1b[2J\x9b1m\x07"

    def load(self):
        self.engine = self.ESCAPES
        for tell in (self.setup.watcher.notice, self.setup.watcher.inform, self.setup.watcher.progress):
            tell(f"loading {self.ESCAPES}")
        logging.getLogger("sut.vendor").debug(self.ESCAPES)

    def describe(self):
        return {"isa": self.ESCAPES, "watts": [float("nan"), float("inf")], "acceptance_length": "high"}

    def close(self):
        raise OSError(self.ESCAPES)


class FailsInACallback(Echo):
    """A future swallows what its function raises. Other samples stay open, so the oldest is not the cause."""

    def serve(self, inbox):
        pool = ThreadPoolExecutor(1)
        while inbox.wait():
            for request in inbox.take(100):
                pool.submit(self.answer, request)

    def answer(self, request):
        if request.index == FATAL_ROW:
            request.fail(OSError("the card fell off the bus"))
        elif not (self.setup.options.out / "result.json").exists():  # in warm-up
            super().answer(request)


class RaisesInACoroutine(Raises):
    async def generate(self, batch):
        super().generate(batch)
