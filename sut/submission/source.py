"""The code that ran, as a project that installs: llm-sut, and the submitter's own SUT."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import yaml

from qsl import InputError
from qsl.files import sha256_of
from sut.backends import SUT
from sut.options.run import DEMO
from sut.records.result import RunResult
from sut.records.storage import write_whole
from sut.redaction import redact_source
from sut.workloads.rounds import Round, bundled_rounds

PACKAGES = ("sut", "qsl", "accuracy", "user_confs")
OWN_FOLDER = "own_sut"
NAME_PATTERN = "llm-sut-" + "[0-9a-f]" * 8
_BUILD_FILES = ("setup.py", "pyproject.toml", "MANIFEST.in", "LICENSE")
_CODE = ("*.py", "*.pyi", "py.typed", "*.cpp", "*.h", "*.inl", "*.js", "templates/*.html", "templates/*.css")
_CODE_AS_DATA = ("serving/families.yaml",)
_OF_A_BENCHMARK = ("benchmark.yaml", "endpoints.yaml", "user.conf")
_ROUNDS = Path("user_confs/rounds")
_IN_A_WHEEL = Path(__file__).with_name("build-files")  # setup.py puts them there


def is_own(sut_class: type[SUT]) -> bool:
    return sut_class.__module__.partition(".")[0] not in PACKAGES


def build_files() -> dict[Path, Path]:
    """Each one's place in the project, and where it is now."""
    folder = _IN_A_WHEEL if _IN_A_WHEEL.is_dir() else Path(__file__).parents[2]
    if missing := [name for name in _BUILD_FILES if not (folder / name).is_file()]:
        raise InputError(
            f"A submission must hold code that installs, and {folder} lacks {', '.join(missing)}. "
            "Install llm-sut again, with pip."
        )
    return {Path(name): folder / name for name in _BUILD_FILES}


def _package_files(benchmarks: set[str]) -> dict[Path, Path]:
    """The code, and the definitions of `benchmarks`. Whatever else lies in a clone may be private."""
    definitions = [f"user_confs/{name}/{file}" for name in benchmarks for file in _OF_A_BENCHMARK]
    definitions += [f"{_ROUNDS}/{name}.yaml" for name in bundled_rounds()]
    files = {}
    for package in PACKAGES:
        folder = Path(str(resources.files(package)))
        wanted = (
            ("user_confs/__init__.py", *definitions) if package == "user_confs" else _CODE + _CODE_AS_DATA
        )
        for path in folder.rglob("*"):
            place = package / path.relative_to(folder)
            importable = all(part.isidentifier() for part in place.parent.parts) and path.name[0] != "."
            if path.is_file() and any(map(place.match, wanted)) and (importable or package == "user_confs"):
                files[place] = path
    return files


def _place_of(module: str, path: Path) -> Path:
    """Where below an import root the file has this module's name."""
    parts = [part for part in module.split(".") if part.isidentifier()]
    return Path(*(parts if path.name.startswith("__init__.") else parts[:-1]), path.name)


def _own_files(run: RunResult) -> dict[Path, Path]:
    """Its modules, and the code that it loaded by a path from its import root, such as a shared library."""
    files = {_place_of(name, Path(file)): Path(file) for name, file in run.own_modules.items()}
    main = run.device.partition(":")[0]
    if run.fingerprint and main in run.own_modules:
        path = Path(run.own_modules[main])
        root = path.parents[len(_place_of(main, path).parts) - 1]
        places = [Path(name) for name in run.fingerprint.own_code if name.startswith("./")]
        files |= {place: root / place for place in places if ".." not in place.parts}
    return files


@dataclass(frozen=True)
class Source:
    files: dict[Path, Path]  # each one's place in the project, and where it is now
    versions: dict[str, str]  # of the libraries that it ran with
    texts: dict[Path, str]  # further files, by their places

    @classmethod
    def of(cls, runs: Sequence[RunResult], round: Round | None = None) -> Source:
        """A `round` of the user's own joins the bundled ones, so that the copy knows it by its name."""
        own = {place: path for run in runs for place, path in _own_files(run).items()}
        packages = _package_files({DEMO, *(run.benchmark for run in runs)})
        files = build_files() | packages | {OWN_FOLDER / place: own[place] for place in own}
        texts = {}
        if round and round.name not in bundled_rounds():
            texts[_ROUNDS / f"{round.name}.yaml"] = yaml.safe_dump(round.model_dump())
        return cls(files, runs[0].versions, texts)

    @property
    def name(self) -> str:
        """It follows the content, so that results of different code in one tree each keep their own."""
        digests = sorted((str(place), sha256_of(path)) for place, path in self.files.items())
        digests += [(str(place), text) for place, text in self.texts.items()]
        return f"llm-sut-{hashlib.sha256(repr(digests).encode()).hexdigest()[:8]}"

    def copy_to(self, folder: Path, further: str) -> None:
        """With a README, which `further` ends."""
        for place, path in self.files.items():
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            content = path.read_bytes()
            if place.parts[0] == OWN_FOLDER and b"\0" not in content:  # a binary must keep its offsets
                text = content.decode(errors="surrogateescape")
                content = redact_source(text).encode(errors="surrogateescape")
            (folder / place).write_bytes(content)
        for place, text in self.texts.items():
            write_whole(folder / place, text)
        rows = "".join(f"- {name} {version}\n" for name, version in self.versions.items())
        own = f"`{OWN_FOLDER}/` holds the submitter's own SUT. Put it on `PYTHONPATH`.\n\n"
        write_whole(
            folder / "README.md",
            "# llm-sut\n\nThis is the code that ran, copied from its installation. `pip install .` installs "
            f"it, and needs a C++17 compiler for the native engine.\n\n{own * (folder / OWN_FOLDER).exists()}"
            f"It ran with:\n\n{rows}\n{further}\n",
        )
