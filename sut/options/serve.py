"""What a user asks of `sut serve`."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

from qsl import InputError
from sut.options.flag import Flag
from sut.options.needs import Needs
from sut.options.run import MAX_TOKENS, OwnLoadOptions

_serving = partial(Flag, panel="Serving")
_plumbing = partial(_serving, changes_result=False)
OF_A_DATASET = ("dataset", "samples", "input_tokens", "output_tokens", "trust_pickle")  # a server has none


@dataclass(kw_only=True)
class ServeOptions(OwnLoadOptions):
    scenario: str = "Server"  # what a SUT should prepare for: requests that come at any time
    host: Annotated[str, _plumbing("The address to listen on. 0.0.0.0 is every one.")] = "127.0.0.1"
    port: Annotated[int, _plumbing("0 takes a free one.", within=(0, 65535))] = 8000
    served_model_name: Annotated[str | None, _plumbing("Default: the model's own.")] = None
    max_model_len: Annotated[
        int | None,
        _serving(
            "The most tokens of a prompt with its answer. Default: the model's.", within=(2, MAX_TOKENS)
        ),
    ] = None
    max_new_tokens: Annotated[
        int | None, _serving("The most that a request may ask for.", within=(1, MAX_TOKENS))
    ] = None
    max_requests: Annotated[
        int, _plumbing("The most that run or wait. Further ones get HTTP 429.", within=(1, 10**6))
    ] = 4096
    tpot: Annotated[
        float | None,
        _serving("Hold prefill back to keep to this time per token.", metavar="MS", within=(1e-3, 10**9)),
    ] = None
    allow_chat_template: Annotated[bool, _plumbing("Let a request bring its own chat template.")] = False
    drain_timeout: Annotated[
        float, _plumbing("How long SIGTERM waits for open requests.", metavar="SECONDS", within=(0, math.inf))
    ] = 300

    needs: ClassVar = Needs(
        every_token=True,
        streams=True,
        reads_answers=True,
        may_sample=True,
        takes_clients=True,
        no_kv_reuse=False,
    )
    mode: ClassVar = "serve"
    length_flags: ClassVar = "--max-model-len"

    def _check_combination(self) -> None:
        super()._check_combination()
        if given := [name for name in OF_A_DATASET if getattr(self, name)]:
            raise InputError(f"A server takes its prompts from its clients, so {given[0]} does not apply.")
        if not self.host.strip():  # which would mean every address
            raise InputError("--host is empty. Give an address, such as 127.0.0.1.")
