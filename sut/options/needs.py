"""What a command needs of the hardware, so that no backend or engine asks which command is running."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Needs:
    """The defaults are those of a LoadGen test, which times only an answer's first and last tokens."""

    every_token: bool = False  # a server must not hold tokens back to send several at once
    streams: bool = False  # clients read each token as it comes
    reads_answers: bool = False  # they are not only timed
    may_sample: bool = False  # a request may ask for it, although the setup's rules are greedy
    takes_clients: bool = False  # who may bring a grammar, and ask how busy the hardware is
    reads_logits: bool = False  # those from which the engine would sample
    prefill_apart: bool = False  # a batch's prefill is timed apart from its decoding
    other_client: bool = False  # another program sends a server its requests, and repeats prompts
    early_facts: bool = False  # figures are stored along the way, so the SUT describes itself before them too
    no_kv_reuse: bool = True  # reuse changes no answer, so it does harm only where speed is measured
