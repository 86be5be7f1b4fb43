"""For `--device tests.backends.replicas.backends:Class`: SUTs that differ, or fail, by replica."""

import ctypes
import json
import logging
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil

from sut import InputError
from sut.records.storage import write_whole
from sut.system import host
from tests.suts import FATAL_ROW, Echo


def number():
    return int(os.environ["SUT_REPLICA"])


class Tells(Echo):
    """Says what its process was given."""

    def load(self):
        self.setup.watcher.notice("Every replica says this.")
        threads = psutil.Process().threads() if sys.platform == "linux" else []
        self.cpus = sorted({cpu for thread in threads for cpu in os.sched_getaffinity(thread.id)})

    def describe(self):
        return {
            "pid": os.getpid(),
            "ancestors": [parent.pid for parent in psutil.Process().parents()],
            "cpus": self.cpus,
            "threads": self.setup.options.threads,
            "memory": host.available_memory(),
            "visible": [os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "HABANA_VISIBLE_MODULES")],
        }


class OnGpu(Tells):
    accelerator = "cuda"


class OnGaudi(Tells):
    accelerator = "hpu"
    flags = ("tensor_parallel",)


class OneIsStuck(Echo):
    """Whoever gets row 6 goes on only once the last row is answered, which must be by another replica."""

    def answer(self, request):
        gate = Path(self.setup.options.out, "gate")
        if request.index == 23:
            gate.touch()
        while request.index == 6 and not gate.exists():
            time.sleep(0.01)
        super().answer(request)


class OneOnlyLooks(Echo):
    """After warm-up replica 0 finds every request too large, and the other starts once it has seen one."""

    def serve(self, inbox):
        looked = self.setup.options.out / "looked"
        for _ in range(2):
            inbox.wait()
            self.generate(inbox.take(1))
        while number() == 0 and not inbox.closed:
            if (request := inbox.peek()) and request.index >= 4:
                looked.touch()
            time.sleep(0.01)
        while not looked.exists():
            time.sleep(0.01)
        super().serve(inbox)


class Streams(Echo):
    """Each token waits until the one before has been seen where LoadGen runs."""

    def answer(self, request):
        for count, token in enumerate([20, 21, 2]):
            while count and not Path(self.setup.options.out, str(count)).exists():
                time.sleep(0.01)
            request.add(token)


class Logs(Echo):
    def load(self):
        logging.getLogger("sut.tested").info("replica %d loads", number())


class LogsWhileStuck(Echo):
    def answer(self, request):
        while request.index == FATAL_ROW:
            logging.getLogger("sut.tested").warning("still here")
            time.sleep(0.01)
        super().answer(request)


class OneRefuses(Echo):
    def load(self):
        if number():
            raise InputError("The weights do not fit.")


class OneCrashesWhileLoading(Echo):
    def load(self):
        if number():
            os._exit(7)


class OneNeverLoads(Echo):
    def load(self):
        if number():
            self.setup.watcher.progress("Compiling")
            time.sleep(600)


class OneFallsBack(Echo):
    def load(self):
        self.dtype = "float32" if number() else "int8"


class Lingers(Echo):
    """Each replica has a helper process and lists both in the output folder. One then holds the GIL."""

    def load(self):
        helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        self.pids = [os.getpid(), helper.pid]

    def answer(self, request):
        out = self.setup.options.out
        out.mkdir(exist_ok=True)
        write_whole(out / f"{number()}.pids", json.dumps(self.pids))
        if request.index == FATAL_ROW:
            while len(list(out.glob("*.pids"))) < 2:
                time.sleep(0.01)
            self.fault(out)
        super().answer(request)

    def fault(self, out):
        (out / "stuck").touch()
        ctypes.PyDLL(None).sleep(600)


class LingersAndDies(Lingers):
    def fault(self, out):
        (out / "victim").write_text(str(number()))
        os.kill(os.getpid(), signal.SIGKILL)


class LosesTheOtherNode(Lingers):
    """Kills the raylet of the test cluster's second node. LoadGen's process is attached to the first."""

    def fault(self, out):
        replicas = [psutil.Process(json.loads(path.read_text())[0]) for path in out.glob("*.pids")]
        raylets = [replica.parent().parent() for replica in replicas]
        next(
            raylet for raylet in raylets if raylet.name() == "raylet" and "--head" not in raylet.cmdline()
        ).kill()
        time.sleep(600)


class MovesTheLimit(Echo):
    """As a client of a server of text does: down for an even row, once all its tokens have gone."""

    def answer(self, request):
        request.extend([20] * 3)
        time.sleep(0.15 * (request.index == 0))
        request.rules = replace(request.rules, max_new_tokens=30 if request.index % 2 else 3)
        request.extend([21] * 27 * (request.index % 2))


class GivesWhole(Echo):
    def answer(self, request):
        time.sleep(0.005)
        request.extend([20] * request.rules.max_new_tokens)
