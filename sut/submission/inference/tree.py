"""The folder tree that the checker reads since v6.0. It is made of copies, so the runs stay whole."""

from __future__ import annotations

import os
import shutil
from functools import partial
from pathlib import Path

from accuracy.log import LOG_NAME
from qsl import InputError
from qsl.files import sha256_of
from sut.records.measurements import MEASUREMENTS_FILE, Measurements
from sut.records.storage import json_text, read_json, write_whole
from sut.submission.documents import MARKER, REHEARSAL, rehearsal_marker
from sut.submission.inference import bandwidth, documents
from sut.submission.inference.compliance import TEXT_LOGS, files_of
from sut.submission.inference.definition import Definition
from sut.submission.inference.runs import Measured
from sut.submission.source import NAME_PATTERN, Source
from sut.submission.upload import Upload, copy_files

KEPT_BYTES = 4096  # of each end of an accuracy log


def truncate(log: Path, copy: Path) -> None:
    with log.open("rb") as file:
        head = file.read(KEPT_BYTES)
        if len(head) == KEPT_BYTES:
            file.seek(-KEPT_BYTES, os.SEEK_END)
            head += b"\n\n...\n\n" + file.read()
    copy.write_bytes(head)


class Tree:
    def __init__(self, upload: Upload, definition: Definition, rehearsal: bool) -> None:
        self._upload, self._definition, self._rehearsal, root = upload, definition, rehearsal, upload.path
        self.folder = root / definition.division / definition.submitter
        if rehearsal != (root / MARKER).exists() and any(root.glob("*/*/results")):
            held = "a real submission" if rehearsal else "a rehearsal"
            raise InputError(f"{root} holds {held}, and the two may not mix. Choose another --out.")

    def mark(self, deviations: list[str]) -> None:
        """Marks a rehearsal as one. It comes before any result is added, so that none is ever unmarked."""
        for folder in (self._upload.path, self.folder):
            if self._rehearsal:
                self._upload.place_text(folder / MARKER, rehearsal_marker(deviations))
            else:
                self._upload.remove(folder / MARKER)

    def add_system(self, system_id: str, system: dict[str, str]) -> None:
        notes = f"{REHEARSAL} {system['sw_notes']}".strip() if self._rehearsal else system["sw_notes"]
        self._upload.place_json(self.folder / "systems" / f"{system_id}.json", system | {"sw_notes": notes})

    def add_mapping(self, model_name: str, checker_name: str) -> None:
        path = self.folder / "model_mapping.json"
        earlier = read_json(path, dict[str, str]) if path.exists() else {}
        self._upload.place_json(path, earlier | {model_name: checker_name})

    def add_source(self, checker_name: str, source: Source) -> str:
        """Returns its folder, from the submitter's."""
        place = f"src/{checker_name}/{source.name}"
        fill = partial(source.copy_to, further="Each result's README has its commands.")
        self._upload.place(self.folder / place, fill)
        return place

    def drop_unused_source(self) -> None:
        """Code that we put here for results that have since been replaced."""
        readmes = b"".join(path.read_bytes() for path in self.folder.glob("results/*/*/*/README.md"))
        for pattern in (f"src/*/{NAME_PATTERN}/", "src/llm-sut/"):  # the second is an earlier release's
            for folder in list(self.folder.glob(pattern)):
                if os.fsencode(f"`{folder.relative_to(self.folder)}`") not in readmes:
                    self._upload.remove(folder)

    def add_result(
        self, system_id: str, model_name: str, measured: Measured, measurements: Measurements, source: str
    ) -> Path:
        def fill(folder: Path) -> None:
            for place, run in (("performance/run_1", measured.performance), ("accuracy", measured.accuracy)):
                copy_files({name: Path(run.out, name) for name in TEXT_LOGS}, folder / place)
            _add_answers(Path(measured.accuracy.out, LOG_NAME), measured.accuracy_txt.encode(), folder)
            for test in measured.compliance:
                copy_files({name: Path(test.folder).parent / name for name in files_of(test.test)}, folder)
                if test.test != "TEST06":  # TEST06's log of a hundred answers is submitted whole
                    _add_answers(Path(test.folder, "accuracy", LOG_NAME), b"", folder / test.test)
            shutil.copyfile(measured.user_conf, folder / "user.conf")
            readme = documents.result_readme(definition, measured, source, self._rehearsal)
            _describe(folder, measurements, readme)

        definition = self._definition.for_scenario(measured.performance.scenario)
        folder = self.folder / "results" / system_id / model_name / measured.performance.scenario
        self._upload.place(folder, fill)
        return folder

    def add_files(self, place: Path, files: dict[str, Path], measurements: Measurements, readme: str) -> Path:
        """A result that the Endpoints client measured. `files` are its own, by their names in the tree."""

        def fill(folder: Path) -> None:
            copy_files(files, folder)
            _describe(folder, measurements, readme)

        self._upload.place(result := self.folder / "results" / place, fill)
        return result

    def add_calibration(self) -> None:
        """calibration.md covers every result in the tree, also those that other YAML files put there."""
        paths = sorted(self.folder.glob(f"results/*/*/*/{MEASUREMENTS_FILE}"))
        results = {_title(path.parent): read_json(path, Measurements) for path in paths}
        self._upload.place_text(self.folder / "documentation/calibration.md", documents.calibration(results))

    def add_bandwidth(self, sections: dict[Path, str]) -> None:
        """`sections` go by the result's folder. Those that other YAML files wrote are kept."""
        path = self.folder / "documentation/bandwidth.md"
        earlier = path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
        titled = {_title(folder): text for folder, text in sections.items()}
        self._upload.place_text(path, bandwidth.document(earlier, titled))


def _describe(result: Path, measurements: Measurements, readme: str) -> None:
    write_whole(result / MEASUREMENTS_FILE, json_text(measurements) + "\n")
    write_whole(result / "README.md", readme)


def _title(result: Path) -> str:
    """Its system, model and scenario."""
    return " / ".join(result.parts[-3:])


def _add_answers(log: Path, scores: bytes, folder: Path) -> None:
    (folder / "accuracy").mkdir(exist_ok=True)
    (folder / "accuracy/accuracy.txt").write_bytes(scores + f"\nhash={sha256_of(log)}\n".encode())
    truncate(log, folder / "accuracy" / LOG_NAME)
