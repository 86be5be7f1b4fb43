import qsl

from .backends import SUT as SUT
from .backends import Setup as Setup
from .commands.bench import bench as bench
from .commands.check import Check as Check
from .commands.check import check as check
from .commands.compare import compare as compare
from .commands.fetch import Fetched as Fetched
from .commands.fetch import fetch as fetch
from .commands.fidelity import Fidelity as Fidelity
from .commands.fidelity import fidelity as fidelity
from .commands.generate import generate as generate
from .commands.run import run as run
from .commands.score import score as score
from .commands.sweep.command import sweep as sweep
from .commands.tune.command import tune as tune
from .comparison.outcome import Comparison as Comparison
from .loadgen.logs.explain import Explanation as Explanation
from .loadgen.logs.explain import explain as explain
from .options import RunOptions as RunOptions
from .options.fidelity import FidelityOptions as FidelityOptions
from .options.generation import BenchOptions as BenchOptions
from .options.generation import GenerateOptions as GenerateOptions
from .options.serve import ServeOptions as ServeOptions
from .options.sweep import SweepOptions as SweepOptions
from .progress import Watcher as Watcher
from .records.generation import Answer as Answer
from .records.generation import Bench as Bench
from .records.result import RunResult as RunResult
from .records.sweep import Sweep as Sweep
from .records.tune import Tuning as Tuning
from .report.html import write_report as write_report
from .request import Inbox as Inbox
from .request import Logprobs as Logprobs
from .request import Request as Request
from .request import StopRules as StopRules
from .serving.server import Server as Server
from .serving.server import serve as serve
from .submission.inference.compliance import Compliance as Compliance
from .submission.inference.compliance import run_compliance as run_compliance
from .submission.inference.compliance import verify_compliance as verify_compliance
from .submission.outcome import Submission as Submission
from .submission.submit import submit as submit

InputError = qsl.InputError  # lazy_loader takes only relative imports from a stub
