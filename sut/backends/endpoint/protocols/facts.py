"""What a server says of itself. Only these fields are kept, since its pages may also hold its API key."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import PurePath

UNNAMED = "a draft that the server does not name"


@dataclass(frozen=True)
class Speculation:
    name: str = UNNAMED  # the draft model, "mtp" for the model's own head, or else the method
    tokens: int | None = None  # how many it drafts in a row
    top_k: int | None = None
    traits: tuple[str, ...] = ()  # the further keys of `Declarations` that are true of it

    @property
    def is_named(self) -> bool:
        """A folder's name does not tell which draft it holds."""
        path = PurePath(self.name)
        return self.name != UNNAMED and not (path.is_absolute() or self.name.startswith("."))


@dataclass(frozen=True)
class Facts:
    version: str | None = None
    context: int | None = None
    slots: int | None = None  # it must not be sent more requests than this
    capacity: int | None = None  # how many requests it works on at once
    engines: int = 1  # data-parallel copies of the model
    dtype: str | None = None
    quantisation: str | None = None
    bits_per_weight: float | None = None
    kv_dtype: str | None = None
    has_prefix_cache: bool = False
    speculation: Speculation | None = None
    hides_speculation: bool = False  # neither its pages nor its replies would show any


def stated(setting: object) -> str | None:
    """A precision in our spelling. None if the server leaves it to the checkpoint."""
    name = str(setting).removeprefix("torch.")
    spellings = {"half": "float16", "float": "float32", "bf16": "bfloat16"}
    return None if name in ("None", "auto") else spellings.get(name, name)
