"""From a request's decoding to the draws that the kernels follow."""

from hashlib import blake2b

from sut.engine.kernels import SamplingParams
from sut.request import Request

MOST_TOP_K = 2**31 - 1  # more than any vocabulary, and what the kernels' integers hold
NOTHING_ALLOWED = "its mask allows no token that has a finite logit"


def sampling_params(request: Request, position: int, count: int = 1) -> list[SamplingParams]:
    """For `count` tokens from that position on. There are none where the best logit is simply taken.

    A draw depends only on the seed, the dataset's row and the position, so neither batching nor speculation
    moves it. A mask is that of the token after the request's output.
    """
    decoding, mask = request.rules.decoding, request.allowed_tokens() if count else None
    penalties = decoding.presence_penalty, decoding.frequency_penalty
    is_adjusted = decoding.repetition_penalty != 1 or any(penalties) or decoding.logit_bias
    if not (decoding.temperature or is_adjusted) and mask is None:
        return []
    top_k, seed = min(decoding.top_k or 0, MOST_TOP_K), decoding.seed_for(request.index)
    temperature = decoding.temperature and _within_float32(decoding.temperature)
    settings = temperature, top_k, decoding.top_p, _within_float32(decoding.repetition_penalty)
    rest = decoding.min_p, *penalties, len(request.prompt), decoding.logit_bias, mask
    return [
        SamplingParams._make((*settings, _uniform(seed, at), *rest))
        for at in range(position, position + count)
    ]


def _uniform(seed: int, position: int) -> float:
    """A hash, since seeding a generator would take longer than the kernel's draw."""
    bits = int.from_bytes(blake2b(b"%d %d" % (seed, position), digest_size=8).digest(), "little")
    return (bits >> 11) / 2**53


def _within_float32(setting: float) -> float:
    return 1e-30 if setting < 1e-30 else 1e30 if setting > 1e30 else setting
