"""Writing a record as JSON, and reading it back against its schema, which is a dataclass or a type."""

from __future__ import annotations

import codecs
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any, TypeVar

from qsl import InputError
from qsl.files import open_bytes, read_text, reading
from sut.redaction import redact, redact_record

Record = TypeVar("Record")


def write_whole(path: Path, text: str) -> None:
    """A full disk, or a process killed meanwhile, leaves the file as it was. Secrets are left out."""
    unfinished = path.with_name(f".{path.name}.sut-part")
    try:
        # A model may write half a surrogate pair, which UTF-8 cannot hold.
        unfinished.write_text(redact(text), encoding="utf-8", errors="replace")
        unfinished.replace(path)
    except OSError as error:
        unfinished.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from error  # a failed write names no file


def plain(value: Any) -> Any:
    """In the types that JSON has. NaN and infinity, which it lacks, become None, and other objects text."""
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)


def json_text(record: Any) -> str:
    return json.dumps(redact_record(plain(record)), indent=2)


def json_line(record: Any) -> str:
    return json.dumps(redact_record(plain(record))) + "\n"


def read_json(path: Path, schema: type[Record], file_format: int | None = None) -> Record:
    """With `file_format`, the file's `format` key must have that value. Unknown keys are passed over."""
    with reading(path):
        stored = _parse(read_text(path), path)
        if file_format is not None:
            if not isinstance(stored, dict) or "format" not in stored:
                raise InputError(f"{path} is no result of llm-sut: it has no format key.")
            if (found := stored["format"]) != file_format:
                raise InputError(f"{path}: format {found!r} is unknown. This release reads {file_format}.")
            stored = redact_record(stored)  # an earlier release stored secrets, which a page would show
        return _validator(schema)(stored, path)


def read_json_lines(path: Path, schema: type[Record]) -> Iterator[Record]:
    """A missing file holds no records."""
    if not path.exists():
        return
    from pydantic import TypeAdapter

    validate, validate_json = _validator(schema), TypeAdapter(schema).validator.validate_json
    with open_bytes(path) as stream:
        for number, line in enumerate(stream, start=1):
            try:
                yield validate_json(line)
            except ValueError:  # Python's slower parser takes half a surrogate pair, and words the error
                if text := line.removeprefix(codecs.BOM_UTF8).decode().strip():
                    where = f"{path}, line {number}"
                    yield validate(_parse(text, where), where)


def _parse(text: str, where: object) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f" on line {error.lineno}" if "\n" in text else ""
        raise InputError(f"{where} is not JSON{place}: {error.msg}.") from None


def _validator(schema: type[Record]) -> Callable[[Any, object], Record]:
    from pydantic import TypeAdapter, ValidationError  # slow to import, and a writer does not need it

    adapter = TypeAdapter(schema)

    def validate(stored: Any, where: object) -> Record:
        try:
            return adapter.validate_python(stored)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))
            raise InputError(": ".join(filter(None, [str(where), key, first["msg"]])) + ".") from None

    return validate
