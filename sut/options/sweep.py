"""What a user asks of `sut sweep`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

from qsl import InputError
from sut.options.flag import Flag
from sut.options.needs import Needs
from sut.options.run import RunOptions

MOST_CONCURRENCY = 2**16
LEAST_RATE, MOST_RATE = 0.001, 100_000
LEAST_SECONDS = 10  # for which a point is held, unless a flag says otherwise
PROOF_TIMES = 60  # as long as that may the best point be held
LEAST_SECONDS_BEFORE_A_SEARCH = 3  # that curve only shows at which rate to begin
# A trial may take this share of a proof's time, or so many requests. Those grow as the square of the
# machines, up to so many, since the rates of one count and the next come closer and closer.
TRIAL_SHARE, TRIAL_REQUESTS, MANY_MACHINES = 0.4, 1000, 20
TRIAL_PROOFS = 36  # times a proof's time is the longest trial
TRIAL_ANSWERS = 100  # or as long as so many answers in a row, since a wide batch settles slowly
# A whole count may take a day, but from so many to so many times its longest trial.
FEWEST_IN_A_COUNT, MOST_IN_A_COUNT = 4, 12
DAY = 24 * 3600
_sizing = partial(Flag, panel="Sizing")
_limit = partial(_sizing, metavar="MS", within=(1e-3, 1000 * DAY))
_duration = partial(_sizing, metavar="SECONDS", within=(0.01, DAY))


@dataclass(kw_only=True)
class SweepOptions(RunOptions):
    scenario: str = "Server"  # so that every backend streams, and schedules for latency
    concurrency: Sequence[int] = ()  # empty: the sweep chooses
    rate: Sequence[float] = ()  # of random arrivals, in requests per second
    ttft: Annotated[float | None, _limit("Limit on the p99 time to first token.")] = None
    tpot: Annotated[float | None, _limit("Limit on the p99 time per output token.")] = None
    target_qps: Annotated[
        float | None, _sizing("The requests per second to count machines for.", within=(1e-6, 1e9))
    ] = None
    min_agreement: Annotated[
        float | None,
        _sizing("Rule out precisions below this share of 1, as in 0.97.", metavar="SHARE", within=(0, 1)),
    ] = None
    shared_prefix: Annotated[
        int,
        Flag(
            "With --input-tokens: so many tokens before them, the same in all.",
            metavar="N",
            within=(0, 10**6),
        ),
    ] = 0
    price_per_hour: Annotated[
        float | None, _sizing("Of the machine, in any currency.", metavar="PRICE", within=(1e-6, 1e12))
    ] = None
    min_duration: Annotated[
        float | None,
        _duration(
            f"Measure each point at least this long. Default: {LEAST_SECONDS}, or 3 to count machines."
        ),
    ] = None
    max_duration: Annotated[
        float | None,
        _duration(
            f"Hold no point longer. Default: twice the minimum, and {PROOF_TIMES} times for the best point."
        ),
    ] = None

    uses_loadgen: ClassVar = False
    needs: ClassVar = Needs(every_token=True, early_facts=True)
    mode: ClassVar = "sweep"

    @property
    def sends_new_prompts(self) -> bool:
        return bool(self.input_tokens) and not self.shared_prefix

    @property
    def counts_machines(self) -> bool:
        """Under random arrivals. Without limits, a machine is simply as good as its throughput."""
        return bool(self.target_qps and self.limits_ms)

    @property
    def durations(self) -> tuple[float, float]:
        """The least and the most seconds of a point."""
        usual = LEAST_SECONDS_BEFORE_A_SEARCH if self.counts_machines else LEAST_SECONDS
        least = self.min_duration or min(usual, self.max_duration or usual)
        most = self.max_duration or 2 * least
        return least, min(most, 2 * least) if self.counts_machines else most

    @property
    def proof_seconds(self) -> float:
        """The most for the point that the sweep would recommend."""
        return self.max_duration or PROOF_TIMES * (self.min_duration or LEAST_SECONDS)

    @property
    def first_trial(self) -> float:
        """The most early in a search. A larger --max-duration is for close calls, not for every trial."""
        return min(self.proof_seconds, PROOF_TIMES * (self.min_duration or LEAST_SECONDS))

    @property
    def longest_trial(self) -> float:
        return self.max_duration or TRIAL_PROOFS * self.proof_seconds

    @property
    def counting_seconds(self) -> float:
        """The most for all the trials of one configuration."""
        return min(max(DAY, FEWEST_IN_A_COUNT * self.longest_trial), MOST_IN_A_COUNT * self.longest_trial)

    def trial_seconds(self, rate: float, answer_seconds: float) -> float:
        """The most for a proof under random arrivals. Few machines need the rate only roughly."""
        machines = min(math.ceil((self.target_qps or rate) / rate), MANY_MACHINES)
        requests = TRIAL_REQUESTS * max(machines, machines**2 / 2)
        wanted = max(TRIAL_SHARE * self.proof_seconds, requests / rate, TRIAL_ANSWERS * answer_seconds)
        return self.max_duration or min(wanted, self.longest_trial)

    def _check_combination(self) -> None:
        if self.accuracy or self.audit_conf or self.samples or self.scenario != "Server":
            raise InputError("Scenarios, trials, accuracy mode and audit.config are for `sut run`.")
        self._check_traffic()
        listed = [self.concurrency] if isinstance(self.concurrency, int) else self.concurrency
        for users in listed:
            if not (isinstance(users, int) and 1 <= users <= MOST_CONCURRENCY):
                raise InputError(f"--concurrency must be from 1 to {MOST_CONCURRENCY:,}, not {users!r}.")
        self.concurrency = sorted(set(listed))
        rates = [self.rate] if isinstance(self.rate, int | float) else self.rate
        for rate in rates:
            if not (isinstance(rate, int | float) and LEAST_RATE <= rate <= MOST_RATE):
                raise InputError(f"--rate must be from {LEAST_RATE} to {MOST_RATE:,}, not {rate!r}.")
        self.rate = sorted(set(map(float, rates)))
        if self.shared_prefix and not self.input_tokens:
            raise InputError("--shared-prefix goes before made-up prompts. Add --input-tokens.")
        if self.durations[0] > self.durations[1]:
            raise InputError("--max-duration cannot be less than --min-duration.")
