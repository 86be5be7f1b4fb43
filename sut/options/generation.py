"""What a user asks of `sut generate` and `sut bench`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, ClassVar

from qsl import InputError
from sut.options.flag import Flag
from sut.options.needs import Needs
from sut.options.run import MAX_TOKENS, OwnLoadOptions, length_flag

LOG_DTYPES = ("int32", "int64")
# Panels of --help. Each flag under SAMPLING sets the field of `Decoding` with its name.
PROMPTS, SAMPLING = "Prompts", "Sampling"
_prompts = partial(Flag, panel=PROMPTS)
_sampling = partial(Flag, panel=SAMPLING)


@dataclass(kw_only=True)
class GenerateOptions(OwnLoadOptions):
    max_new_tokens: Annotated[int | None, Flag("Overrides the benchmark's.", within=(1, MAX_TOKENS))] = None
    prompts: Sequence[str | Sequence[str]] = ()  # each a text, or the user's turns of a chat
    prompts_file: Annotated[
        Path | None, _prompts("A prompt on each line, or a table with prompts or `turns`.")
    ] = None
    raw: Annotated[bool, _prompts("Continue the text: no chat template.")] = False
    thinking: Annotated[bool | None, _prompts("The chat template's `enable_thinking` switch.")] = None
    temperature: Annotated[float | None, _sampling("0 is greedy.", within=(0, 100))] = None
    top_k: Annotated[int | None, _sampling("Keep this many of the likeliest tokens.", within=(0, 10**8))] = (
        None
    )
    top_p: Annotated[
        float | None, _sampling("Keep the likeliest tokens, up to this probability.", within=(1e-9, 1))
    ] = None
    repetition_penalty: Annotated[float | None, _sampling("1 is no penalty.", within=(1e-3, 1e3))] = None
    seed: Annotated[int | None, _sampling("Default: 0.", within=(0, 2**31 - 1))] = None
    max_input_tokens: Annotated[
        int | None, _prompts("Keep only a prompt's first tokens.", within=(1, MAX_TOKENS))
    ] = None
    ignore_eos: bool = False
    in_batches: bool = False
    log_dtype: Annotated[str, Flag("The accuracy log's tokens.", choices=LOG_DTYPES)] = "int32"
    speed_up: Annotated[bool, Flag("With --draft: answer again at block size 1, and compare.")] = False

    needs: ClassVar = Needs(every_token=True, reads_answers=True, no_kv_reuse=False)
    mode: ClassVar = "generate"

    @property
    def length_flags(self) -> str:
        return "--max-input-tokens or " + ("--output-tokens" if self.output_tokens else "--max-new-tokens")

    @property
    def has_text(self) -> bool:
        return bool(self.prompts or self.prompts_file)

    def _check_combination(self) -> None:
        super()._check_combination()
        self.prompts = [self.prompts] if isinstance(self.prompts, str) else list(self.prompts)
        if sum(map(bool, (self.prompts, self.prompts_file, self.dataset))) > 1:
            raise InputError("Give prompts as arguments, or --prompts-file, or --dataset, but only one.")
        if not self.has_text and (self.raw or self.thinking is not None):
            raise InputError("--raw and --thinking act on prompts given as arguments or in --prompts-file.")
        if self.raw and self.thinking is not None:
            raise InputError("--thinking is a switch of the chat template, which --raw leaves out.")
        if self.speed_up and not self.draft:
            raise InputError("--speed-up compares speculation with plain decoding. Add --draft.")
        if self.random_weights:
            raise InputError("--random-weights gives meaningless answers. To time them, use `sut bench`.")


@dataclass(kw_only=True)
class BenchOptions(OwnLoadOptions):
    input_tokens: Annotated[int | str, length_flag("The prompts' length, such as 500 or 500+-150.")] = 128
    max_new_tokens: Annotated[
        int, Flag("The length of every answer. 1 times prefill alone.", within=(1, MAX_TOKENS))
    ] = 128
    batch_size: int = 1
    iterations: Annotated[int, Flag("Timed batches.", within=(1, 10**6))] = 10
    warmup: Annotated[int, Flag("Untimed batches before them.", within=(0, 10**6))] = 2
    text: Annotated[Path | None, Flag("Prompts are windows of this text file. Default: random tokens.")] = (
        None
    )

    needs: ClassVar = Needs(every_token=True, prefill_apart=True)
    mode: ClassVar = "bench"

    def _check_combination(self) -> None:
        super()._check_combination()
        if self.output_tokens:
            self._check_traffic()
