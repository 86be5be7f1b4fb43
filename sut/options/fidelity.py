"""What a user asks of `sut fidelity`."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from sut.options.flag import Flag
from sut.options.generation import GenerateOptions
from sut.options.needs import Needs
from sut.options.run import DTYPES, SHORT_DTYPES


@dataclass(kw_only=True)
class FidelityOptions(GenerateOptions):
    against: Annotated[
        str | None,
        Flag(
            "The reference precision. Default: float32, or bfloat16 if that does not fit.",
            choices=DTYPES,
            short_forms=SHORT_DTYPES,
        ),
    ] = None
    # The reference answers greedily, whatever the benchmark says.
    temperature: float | None = 0
    repetition_penalty: float | None = 1

    mode: ClassVar = "fidelity"
    needs: ClassVar = Needs(may_sample=True, reads_logits=True)
