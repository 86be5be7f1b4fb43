"""What a user asks of `sut sweep`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

from qsl import InputError
from sut.options.flag import Flag
from sut.options.needs import Needs
from sut.options.run import RunOptions

MOST_CONCURRENCY = 2**16
LEAST_SECONDS = 10  # for which a point is held, unless a flag says otherwise
PROOF_TIMES = 60  # as long as that may the best point be held
_DAY = 24 * 3600
_sizing = partial(Flag, panel="Sizing")
_limit = partial(_sizing, metavar="MS", within=(1e-3, 1000 * _DAY))
_duration = partial(_sizing, metavar="SECONDS", within=(0.01, _DAY))


@dataclass(kw_only=True)
class SweepOptions(RunOptions):
    scenario: str = "Server"  # so that every backend streams, and schedules for latency
    concurrency: Sequence[int] = ()  # empty: the sweep chooses
    ttft: Annotated[float | None, _limit("Limit on the p99 time to first token.")] = None
    tpot: Annotated[float | None, _limit("Limit on the p99 time per output token.")] = None
    target_qps: Annotated[
        float | None, _sizing("The requests per second to count machines for.", within=(1e-6, 1e9))
    ] = None
    price_per_hour: Annotated[
        float | None, _sizing("Of the machine, in any currency.", metavar="PRICE", within=(1e-6, 1e12))
    ] = None
    min_duration: Annotated[
        float | None, _duration(f"Measure each point at least this long. Default: {LEAST_SECONDS}.")
    ] = None
    max_duration: Annotated[
        float | None,
        _duration(
            f"Hold no point longer. Default: twice the minimum, and {PROOF_TIMES} times for the best point."
        ),
    ] = None

    uses_loadgen: ClassVar = False
    needs: ClassVar = Needs(every_token=True)
    mode: ClassVar = "sweep"

    @property
    def sends_new_prompts(self) -> bool:
        return bool(self.input_tokens)

    @property
    def durations(self) -> tuple[float, float]:
        """The least and the most seconds of a point."""
        least = self.min_duration or min(LEAST_SECONDS, self.max_duration or LEAST_SECONDS)
        return least, self.max_duration or 2 * least

    @property
    def proof_seconds(self) -> float:
        """The most for the point that the sweep would recommend."""
        return self.max_duration or PROOF_TIMES * self.durations[0]

    def _check_combination(self) -> None:
        if self.accuracy or self.audit_conf or self.samples or self.scenario != "Server":
            raise InputError("Scenarios, trials, accuracy mode and audit.config are for `sut run`.")
        self._check_traffic()
        listed = [self.concurrency] if isinstance(self.concurrency, int) else self.concurrency
        for users in listed:
            if not (isinstance(users, int) and 1 <= users <= MOST_CONCURRENCY):
                raise InputError(f"--concurrency must be from 1 to {MOST_CONCURRENCY:,}, not {users!r}.")
        self.concurrency = sorted(set(listed))
        if self.durations[0] > self.durations[1]:
            raise InputError("--max-duration cannot be less than --min-duration.")
