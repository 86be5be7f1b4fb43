import qsl

from .backends import SUT as SUT
from .backends import Setup as Setup
from .commands.both import Answer as Answer
from .commands.both import Bench as Bench
from .commands.both import bench as bench
from .commands.both import generate as generate
from .commands.compare import compare as compare
from .commands.sweep.command import sweep as sweep
from .commands.tune import Tuning as Tuning
from .commands.tune import tune as tune
from .comparison.outcome import Comparison as Comparison
from .harness.inputs import Check as Check
from .harness.inputs import check as check
from .harness.job import run as run
from .harness.scores import score as score
from .loadgen.logs.explain import Explanation as Explanation
from .loadgen.logs.explain import explain as explain
from .options import RunOptions as RunOptions
from .options.generation import BenchOptions as BenchOptions
from .options.generation import GenerateOptions as GenerateOptions
from .options.serve import ServeOptions as ServeOptions
from .options.sweep import SweepOptions as SweepOptions
from .progress import Watcher as Watcher
from .records.result import RunResult as RunResult
from .records.sweep import Sweep as Sweep
from .report.html.page import write_report as write_report
from .request import Inbox as Inbox
from .request import Request as Request
from .request import StopRules as StopRules
from .serving.server import Server as Server
from .serving.server import serve as serve
from .submission.compliance import Compliance as Compliance
from .submission.compliance import run_compliance as run_compliance
from .submission.compliance import verify_compliance as verify_compliance
from .submission.outcome import Submission as Submission
from .submission.submitting import submit as submit

InputError = qsl.InputError  # lazy_loader takes only relative imports from a stub
