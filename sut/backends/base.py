"""The System Under Test: what a vendor subclasses to add hardware."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from qsl import InputError
from sut.backends.coroutines import OverlappingCalls, complete, is_async
from sut.model_files import ModelFiles
from sut.options import RunOptions, flags_of
from sut.options.needs import Needs
from sut.progress import Watcher
from sut.request import Inbox, Request, StopRules, serve_in_batches

WARM_UP_SAMPLES = 2  # for each replica, and every replica gets them before any gets more
SPECIAL_FLAGS = tuple(flag.name for flag in flags_of(RunOptions) if flag.special)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What the hardware may know before the first request."""

    options: RunOptions
    model: ModelFiles
    rules: StopRules  # a request's own may add stop sequences
    prompt_lengths: np.ndarray  # of every row
    ttft: float | None = None  # the Server limit, in seconds
    tpot: float | None = None  # the Server limit, in seconds
    watcher: Watcher = field(default_factory=Watcher)
    out: Path | None = None  # the run's folder. It is not the run's own until after `load`
    logs_answers: bool = False  # whether LoadGen keeps any answer's tokens, in its accuracy log

    @property
    def needs(self) -> Needs:
        return self.options.needs


class SUT:
    """Write `load` and `generate`. An engine that batches continuously writes `serve` instead.

    Queueing, first-token reports, stop rules, token counts, logging, the watchdog and failure are handled
    outside the subclass, alike for all hardware. Any of `load`, `generate`, `serve`, `describe` and `close`
    may be `async def`, so callers go through `complete`.
    """

    needs_weights = False  # if true, the checkpoint is fetched and checked before `load`
    sorts_by_length = True  # Offline hands over each pass of the dataset longest first
    batch_size = 16  # unless --batch-size says otherwise
    decodings: tuple[str, ...] = ("greedy",)  # add those of DECODINGS that it follows `rules.decoding` in
    flags: tuple[str, ...] = ()  # those of SPECIAL_FLAGS that it follows; the others are refused
    option_keys: tuple[str, ...] | None = None  # if it lists its keys of --sut-option, others are refused
    accelerator: str | None = None  # "cuda" or "hpu", if each replica needs such a card
    # What really runs, for the result. `load` may set them.
    engine = "custom"
    dtype = "unknown"

    def __init__(self, setup: Setup) -> None:
        _require_decodings(self, setup.rules)
        self.setup = setup
        self.batch_size = setup.options.batch_size or self.batch_size

    @classmethod
    def check_setup(cls, setup: Setup) -> None:
        """Raise InputError for what `load` would refuse, as far as that is known without the weights.

        `sut check` calls this, and so does a run, before it downloads anything large.
        """
        if cls.__init__ is SUT.__init__:  # a constructor of its own may yet set `decodings`
            _require_decodings(cls, setup.rules)

    @classmethod
    def probe_setup(cls, setup: Setup) -> None:
        """As `check_setup`, for slow checks that `load` makes anyway, such as asking a server.

        `sut check` calls this. A run does so only if it is about to fetch weights from the hub.
        """

    def load(self) -> None:
        """Load the model and compile whatever needs it. Untimed. Raise InputError for a user's mistake."""

    def generate(self, batch: list[Request]) -> None:
        """Give each request its tokens, through `request.add`, as they come to exist."""
        raise NotImplementedError(f"{type(self).__name__} defines neither generate nor serve")

    def serve(self, inbox: Inbox) -> None:
        """Answer requests until the inbox closes. Runs on a thread of its own."""
        if is_async(self.generate):
            OverlappingCalls(self.generate, self.batch_size).serve(inbox)
        else:
            serve_in_batches(inbox, self.batch_size, partial(complete, self.generate))

    def describe(self) -> dict[str, Any]:
        """Facts for the `backend` key of result.json, asked for after the run, and before a sweep too."""
        return {"batch_size": self.batch_size}

    def close(self) -> None:
        """Release the hardware. Not called after a failure, when the process is ended instead."""


def _require_decodings(sut: SUT | type[SUT], rules: StopRules) -> None:
    """Greedy answers would be quicker than the benchmark's, and nothing later could tell."""
    if lacking := [need for need in rules.decoding.needs if need not in sut.decodings]:
        name = (sut if isinstance(sut, type) else type(sut)).__name__
        raise InputError(
            f"This run decodes with {lacking[0]}, which {name} does not do. A SUT that follows "
            f"request.rules.decoding says so by listing {lacking[0]!r} in its `decodings`."
        )
