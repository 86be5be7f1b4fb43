"""A GGUF file as a model. llama.cpp runs its weights, and the client needs its config and tokenizer."""

import hashlib
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

from qsl import InputError

HOW_TO_RUN = "A GGUF file runs with --engine llama.cpp --model FILE.gguf."


def unpacked(file: Path) -> Path:
    """A folder in the cache with the file's config.json and tokenizer, and a link to it."""
    status = file.stat()
    key = hashlib.sha256(f"{file} {status.st_size} {status.st_mtime_ns}".encode(errors="replace"))
    folder = platformdirs.user_cache_path("llm-sut") / "gguf" / key.hexdigest()[:16]
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            _unpack(file, whole := Path(scratch, "model"))
            with suppress(OSError):  # another process has made it meanwhile
                whole.rename(folder)
    return folder


def _unpack(file: Path, folder: Path) -> None:
    from transformers import AutoConfig, AutoTokenizer

    try:
        for part in (AutoConfig, AutoTokenizer):
            part.from_pretrained(file.parent, gguf_file=file.name).save_pretrained(folder)
    except Exception as error:
        raise InputError(
            f"transformers cannot read a config and a tokenizer from {file}: {str(error).strip()[:200]}\n"
            "Give --model the folder or hub id of the model that this GGUF file was made from, and add "
            f"--engine llama.cpp --engine-args '--model {file}'."
        ) from error
    (folder / file.name).symlink_to(file)  # so that a fingerprint of the folder covers the weights
