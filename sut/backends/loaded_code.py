"""The user's own code and the libraries that a backend's process has loaded, and where they are now."""

from __future__ import annotations

import importlib.metadata
import os
import re
import site
import sys
import sysconfig
import time
from collections.abc import Collection, Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from qsl.files import sha256_of
from sut.system import host

ABSENT = "absent"
MISSED = "import "  # starts the name under which an import that found nothing is recorded
OWN_CLASS = re.compile(r"[\w.]+:(?!\d)\w+")  # a --device such as module:Class
_OURS = ("sut", "qsl", "accuracy", "user_confs")
_GENERATED = ("__main__", "transformers_modules", "_remote_module_non_scriptable")  # and not by the user
_INSTALLED = {"site-packages", "dist-packages"}


class LoadedCode(NamedTuple):
    modules: dict[str, str]  # the user's own, each with its absolute path
    # Of those and of the user's shared libraries, by their place below the import root. Also missed imports.
    digests: dict[str, str]
    libraries: dict[str, str]  # each distribution's version


def digest_of(path: Path | None) -> str:
    try:
        return sha256_of(path)[:16] if path else ABSENT
    except OSError:
        return ABSENT


def _file_name(module: str, path: str) -> str:
    """The module's file as it lies below its import root, so that it does not depend on where that is."""
    file = Path(path)
    package = file.name.startswith("__init__.")
    return module.replace(".", "/") + (f"/{file.name}" if package else file.suffix)


class ImportWatch:
    """Hashes the user's modules as they are imported. A file edited later is not what runs."""

    def __init__(self, device: str) -> None:
        self._module = device.partition(":")[0] if OWN_CLASS.fullmatch(device) else ""
        self._digests: dict[str, str] = {}
        self._missed: set[str] = set()
        self._system = (*map(sysconfig.get_path, ("stdlib", "platstdlib")), *site.getsitepackages())
        self._import_path, self._started = _import_path(), time.time()
        if self._module:
            sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        specs = (finder.find_spec(name, path, target) for finder in _finders())
        spec = next(filter(None, specs), None)
        if spec and spec.has_location and spec.origin and self._is_own(name, spec.origin):
            self._digests.setdefault(spec.origin, digest_of(Path(spec.origin)))
        if not spec:
            self._missed.add(name)
        return spec

    def _is_own(self, name: str, file: str) -> bool:
        """The SUT's own package counts even if pip has installed it."""
        top = name.partition(".")[0]
        if top in _OURS or top in _GENERATED:
            return False
        if top == self._module.partition(".")[0]:
            return True
        return not file.startswith(self._system) and _INSTALLED.isdisjoint(Path(file).parts)

    def loaded(self) -> LoadedCode:
        # Not getattr, which makes a lazy module import what it stands for.
        files = {
            name: file
            for name, module in list(sys.modules.items())
            if issubclass(type(module), ModuleType)
            and isinstance(file := object.__getattribute__(module, "__dict__").get("__file__"), str)
        }
        code = LoadedCode({}, {}, _libraries(files, self._import_path))
        if self._module not in files:
            return code
        root = _import_root(self._module, files[self._module])
        for module, file in sorted(files.items()):
            top = module.partition(".")[0]  # a library may keep what it compiles under its own name
            own = self._is_own(module, file) and self._is_own(top, files.get(top, file))
            if own and (name := self._name(module, path := _normal(file), root)):
                code.modules[module] = str(path)
                code.digests[name] = self._digests.get(file) or digest_of(path)
        # Code often falls back when an import fails, so it is another run once that module is there.
        for module in sorted(self._missed - sys.modules.keys()):
            if not _find(module, self._import_path):
                code.digests[MISSED + module] = ABSENT
        root = root.resolve()
        for path in _shared_libraries(root) - {Path(file).resolve() for file in code.modules.values()}:
            place = path.relative_to(root)
            if self._is_own(place.parts[0], str(path)) and not _is_hidden(place):
                code.digests[_from_root(path, root)] = digest_of(path)
        return code

    def _name(self, module: str, path: Path, root: Path) -> str | None:
        """None for a file that the backend generated, or took from a cache."""
        if _locate(module, self._import_path) == path:
            return _file_name(module, str(path))
        if not path.is_file() or _is_hidden(Path(name := _from_root(path, root))):
            return None
        return name if path.is_relative_to(root) or path.stat().st_mtime < self._started else None


def own_code_now(device: str, modules: dict[str, str], names: Collection[str]) -> LoadedCode:
    """What an earlier run's `modules`, and the files of its digests' `names`, are today."""
    code, main, import_path = LoadedCode({}, {}, {}), device.partition(":")[0], _import_path()
    if main not in modules:
        return code
    importlib.invalidate_caches()
    old_root = _import_root(main, modules[main])
    root = _import_root(main, str(_locate(main, import_path) or modules[main]))  # it may have been moved
    for module, path in modules.items():
        if (name := _file_name(module, path)) in names:
            file = _locate(module, import_path)
        else:
            name = _from_root(Path(path), old_root)
            file = beside if (beside := _normal(root / name)).is_file() else Path(path)
        if name in names:  # a result may be another's, and its modules are uploaded
            code.modules[module], code.digests[name] = str(file or path), digest_of(file)
    for name in names:
        if name.startswith(MISSED):
            code.digests[name] = "found" if _find(name.removeprefix(MISSED), import_path) else ABSENT
        elif name not in code.digests:
            code.digests[name] = digest_of(root / name)
    return code


def versions_now(libraries: Collection[str], import_path: list[str] | None = None) -> dict[str, str]:
    return dict.fromkeys(libraries, ABSENT) | host.installed_versions(libraries, import_path)


def _libraries(modules: Iterable[str], import_path: list[str]) -> dict[str, str]:
    """Those that the modules belong to. `packages_distributions` would take longer than a short run does."""
    tops = {name.partition(".")[0] for name in modules if not name.startswith("_")} - set(_OURS)
    names = set()
    installed = [entry for entry in import_path if Path(entry).name in _INSTALLED]
    for distribution in importlib.metadata.distributions(path=installed):
        listing = distribution.read_text("top_level.txt") or distribution.read_text("RECORD") or ""
        if tops.intersection(re.findall(r"^\w+(?![\w-])", listing, re.MULTILINE)):
            names.add(str(distribution.metadata["Name"]).lower().replace("_", "-"))
    return versions_now(sorted(names), import_path)


def _import_path() -> list[str]:
    """As `--device` searches it, before the SUT adds anything."""
    return [*sys.path, str(Path.cwd())]


def _finders() -> list[Any]:
    return [
        each for each in sys.meta_path if hasattr(each, "find_spec") and not isinstance(each, ImportWatch)
    ]


def _find(module: str, import_path: list[str]) -> ModuleSpec | None:
    """What a new process would import. Nothing is imported, and `sys.modules` may be out of date."""
    top, *parts = module.split(".")
    specs = (finder.find_spec(top, import_path if finder is PathFinder else None) for finder in _finders())
    spec = next(filter(None, specs), None)
    # Each part is looked for by itself, since a namespace package's spec asks for its imported parent.
    for part in parts:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return spec


def _locate(module: str, import_path: list[str]) -> Path | None:
    spec = _find(module, import_path)
    return _normal(spec.origin) if spec and spec.has_location and spec.origin else None


def _normal(path: Path | str) -> Path:
    return Path(os.path.normpath(Path(path).absolute()))


def _import_root(module: str, path: str) -> Path:
    return _normal(path).parents[_file_name(module, path).count("/")]


def _from_root(path: Path, root: Path) -> str:
    """The name of a file that the SUT finds by its own means, and not through the import path."""
    return f"./{os.path.relpath(path, root)}"


def _is_hidden(place: Path) -> bool:
    return any(part.startswith(".") and part != ".." for part in place.parts)


def _shared_libraries(root: Path) -> set[Path]:
    """Those below `root`, but not of a Python that lies there. ctypes loads them without any module."""
    mapped = re.findall(r" (/.*\.so[.\d]*)$", host.read(host.ROOT / "proc/self/maps"), re.MULTILINE)
    python = Path(sys.base_prefix).resolve()
    return {
        path
        for path in map(Path, set(mapped))
        if path.is_relative_to(root) and (root.is_relative_to(python) or not path.is_relative_to(python))
    }
