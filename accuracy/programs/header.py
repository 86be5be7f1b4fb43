"""A precompiled <bits/stdc++.h>. MBXP's C++ programs include it, and parsing it is most of their time."""

from __future__ import annotations

import hashlib
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from threading import Event, Lock

import platformdirs

from accuracy.programs.sandbox import START_SECONDS, Invocation, NotPassed, Sandbox
from accuracy.programs.tools import identity

_building = Lock()
_given_up: set[Path] = set()


def header_folder(compiler: Invocation, cancelled: Event) -> Path | None:
    """For -I. g++ itself takes the precompiled file only where that means the same as the header."""
    name = hashlib.sha256(identity(compiler).encode()).hexdigest()[:16]
    folder = platformdirs.user_cache_path("llm-sut") / f"header-{name}"
    with _building:
        if not folder.exists() and folder not in _given_up:
            with suppress(OSError, NotPassed):  # without it the verdicts are the same, and only slower
                _build(folder, compiler, cancelled)
            if not folder.exists():
                _given_up.add(folder)
    return folder if folder.exists() else None


def _build(folder: Path, compiler: Invocation, cancelled: Event) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (bits := Path(scratch, "whole/bits")).mkdir(parents=True)
        (bits / "stdc++.h").write_text("#include_next <bits/stdc++.h>\n")
        words = [*compiler.words, "all.hpp", "-o", "/out/stdc++.h.gch"]
        files = {"all.hpp": "#include <bits/stdc++.h>\n"}
        with Sandbox(replace(compiler, words=words, files=files, out=bits), cancelled) as box:
            box.finish(START_SECONDS)
        bits.parent.rename(folder)
