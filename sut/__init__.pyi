import qsl

from .comparison.outcome import Comparison as Comparison
from .generation.commands import Answer as Answer
from .generation.commands import Bench as Bench
from .generation.commands import bench as bench
from .generation.commands import generate as generate
from .generation.sweeping.command import sweep as sweep
from .hardware import SUT as SUT
from .hardware import Setup as Setup
from .harness.logs.explain import Explanation as Explanation
from .harness.logs.explain import explain as explain
from .harness.runs.checking import Check as Check
from .harness.runs.checking import check as check
from .harness.runs.comparing import compare as compare
from .harness.runs.running import run as run
from .harness.runs.scoring import score as score
from .harness.tuning import Tuning as Tuning
from .harness.tuning import tune as tune
from .options import RunOptions as RunOptions
from .options.generation import BenchOptions as BenchOptions
from .options.generation import GenerateOptions as GenerateOptions
from .options.serving import ServeOptions as ServeOptions
from .options.sweep import SweepOptions as SweepOptions
from .pages.page import write_report as write_report
from .progress import Watcher as Watcher
from .records.result import RunResult as RunResult
from .records.sweep import Sweep as Sweep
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
