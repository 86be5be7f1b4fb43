"""`sut fetch`: a benchmark's official files, downloaded into the cache and verified."""

from __future__ import annotations

import fcntl
import io
import re
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from accuracy.sentences import INDEX_URL, PACKAGE_URL
from qsl import InputError
from qsl.files import MIB, downloads_folder
from sut.model_files import first_line, gated_steps
from sut.progress import Watcher
from sut.workloads.benchmark import Benchmark, load_benchmark
from sut.workloads.downloads import Download, place_of

RANGE_NOT_SATISFIABLE = 416


@dataclass(frozen=True)
class Fetched:
    benchmark: str
    files: dict[str, Path]  # by their keys under the benchmark's `downloads`, and `sentence_data`
    model: str  # how to get the weights


def fetch(benchmark: str | Path, *, mirror: str | None = None, watcher: Watcher | None = None) -> Fetched:
    """`mirror` is a URL below which each file lies as HOST/PATH."""
    definition, watcher = load_benchmark(str(benchmark)), watcher or Watcher()
    if mirror is not None and not re.fullmatch(r"https?://[^@?#\s]+", mirror):
        raise InputError("--mirror takes an http or https URL, with no user, password or query.")
    source = _Source(mirror, watcher)
    files = {name: source.get(download) for name, download in definition.downloads.items()}
    if definition.scoring.sentence_metrics and not definition.conversations:
        files["sentence_data"] = source.get(source.sentence_data())
    if "dataset" not in files and definition.dataset.source:
        watcher.notice(f"The dataset is not published as a file. It is {definition.dataset.source}.")
    return Fetched(definition.name, files, _model_steps(definition))


def _model_steps(benchmark: Benchmark) -> str:
    if not benchmark.model or Path(benchmark.model).exists():
        return benchmark.model or benchmark.model_source
    revision = f" --revision {benchmark.revision}" if benchmark.revision else ""
    steps = f"The first run downloads it, or `hf download {benchmark.model}{revision}` does so now."
    return f"{gated_steps(benchmark.model)} {steps}" if benchmark.gated else steps


class _Part(io.BufferedWriter):
    """A file being downloaded."""

    def __init__(self, path: Path, stage: str, watcher: Watcher) -> None:
        super().__init__(io.FileIO(path, "a"))
        self._stage, self._watcher = stage, watcher

    def write(self, data: bytes) -> int:  # type: ignore[override]
        written = super().write(data)
        self._watcher.progress(self._stage, detail=f"{self.tell() / MIB:,.0f} MiB")
        return written


@dataclass
class _Source:
    mirror: str | None
    watcher: Watcher

    def get(self, download: Download) -> Path:
        """A file takes its own name only once its checksum is right."""
        path, stage = download.path, f"Downloading {download.path.name}"
        self.watcher.progress(f"Checking {path.name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        with (downloads_folder() / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # another fetch may be adding to the same part
            if download.matches(path):
                return path
            part = path.with_name(f"{path.name}.part")
            self.watcher.progress(stage)
            # What an earlier attempt left may itself be wrong, so a resumed download gets a fresh try too.
            for resumed in (True, False) if part.exists() else (False,):
                with _Part(part, stage, self.watcher) as file:
                    self._receive(download.url, file, file.tell() if resumed else 0)
                if download.matches(part):
                    self._set_aside(path)
                    return part.replace(path)
                part.unlink()
        raise InputError(
            f"{self._address(download.url)} does not have the published checksum, MD5 {download.md5}, so it "
            "was not kept. Try again, or with another --mirror."
        )

    def sentence_data(self) -> Download:
        """NLTK replaces its packages in place, so only its index has the current checksum."""
        self.watcher.progress("Reading NLTK's index")
        self._receive(INDEX_URL, index := io.BytesIO(), 0)
        try:
            (package,) = ElementTree.fromstring(index.getvalue()).iterfind(".//package[@id='punkt_tab']")
            download = Download(url=PACKAGE_URL, md5=package.get("checksum", ""))
        except (ElementTree.ParseError, ValueError):
            raise InputError(f"{self._address(INDEX_URL)} is no index with punkt_tab's checksum.") from None
        (kept := downloads_folder() / place_of(INDEX_URL)).parent.mkdir(parents=True, exist_ok=True)
        kept.write_bytes(index.getvalue())  # for those who use this cache as a mirror
        return download

    def _address(self, url: str) -> str:
        return f"{self.mirror.rstrip('/')}/{place_of(url)}" if self.mirror else url

    def _receive(self, url: str, file: io.BytesIO | _Part, start: int) -> None:
        from huggingface_hub.file_download import http_get

        try:
            http_get(self._address(url), file, resume_size=start)
        except Exception as error:  # the hub's client has changed its HTTP library, and so its exceptions
            status = getattr(getattr(error, "response", None), "status_code", None)
            if not (start and status == RANGE_NOT_SATISFIABLE):  # then there is nothing more to get
                cause = f"the server answers {status}" if status else first_line(error)
                raise InputError(
                    f"{self._address(url)} could not be downloaded: {cause}. Repeat the command to go on "
                    f"from where it stopped, or name {'another' if self.mirror else 'a'} --mirror."
                ) from error

    def _set_aside(self, path: Path) -> None:
        """It may hold somebody's edits."""
        if path.exists():
            aside = path.rename(path.with_name(f"{path.name}.changed-{path.stat().st_mtime_ns}"))
            self.watcher.notice(f"{path.name} was not the published file. It is now {aside}.")
