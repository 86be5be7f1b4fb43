"""All that decides a run, in named parts, so that a difference between two runs can be named."""

from __future__ import annotations

from dataclasses import dataclass, field

_TITLES = {
    "code": "llm-sut's code",
    "own_code": "your code",
    "settings": "the settings",
    "libraries": "the libraries",
    "hardware": "the hardware",
    "weights": "the weights",
    "data": "the data",
    "files": "the files that options name",
    "backend": "what the backend reports",
}
_DIGESTS = ("code", "own_code", "weights", "data", "files")  # their values mean nothing to a reader
_AS_NEEDED = ("own_code", "libraries", "backend")  # one run may load what another never needs
_MOST_NAMED = 5


@dataclass(frozen=True, kw_only=True)
class Fingerprint:
    """docs/results.md describes each part."""

    code: dict[str, str] = field(default_factory=dict)
    own_code: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    libraries: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, str] = field(default_factory=dict)
    weights: dict[str, str] = field(default_factory=dict)
    data: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    backend: dict[str, str] = field(default_factory=dict)

    def differences(self, later: Fingerprint) -> list[str]:
        """A phrase for each part that differs, such as `your code (my_sut.py)`."""
        phrases = []
        for part, title in _TITLES.items():
            old, new = getattr(self, part), getattr(later, part)
            names = old.keys() & new.keys() if part in _AS_NEEDED else old.keys() | new.keys()
            changed = [
                name if part in _DIGESTS else f"{name}: {old.get(name, 'unset')} -> {new.get(name, 'unset')}"
                for name in sorted(names)
                if old.get(name) != new.get(name)
            ]
            if len(changed) > _MOST_NAMED:
                changed[_MOST_NAMED:] = [f"and {len(changed) - _MOST_NAMED} more"]
            if changed:
                phrases.append(f"{title} ({', '.join(changed)})")
        return phrases
