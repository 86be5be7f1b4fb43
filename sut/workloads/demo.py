"""The demo dataset: functions of the running Python's standard library, and their docstrings."""

import ast
import hashlib
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from qsl import InputError, write_dataset
from sut.model_files import ModelFiles

ROWS = 512
CACHE_VERSION = 2  # raised when a check is added that files in the cache have not passed
INSTRUCTION = "```python\n{}\n```\n\nIn two or three sentences, what does this function do?"
# In characters, so that every tokenizer gets the same rows. They make prompts of about 100 to 1,000 tokens.
SOURCE_LENGTHS = range(300, 3200)
DOCSTRING_LENGTHS = range(60, 800)
PACKAGES = ("asyncio", "collections", "concurrent/futures", "email", "http", "json", "logging", "urllib")


def _documented_functions(path: Path) -> Iterator[tuple[str, str]]:
    text = path.read_text(encoding="utf-8")
    lines = text.split("\n")
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.FunctionDef) and (docstring := ast.get_docstring(node)):
            doc = node.body[0]
            kept = lines[node.lineno - 1 : doc.lineno - 1] + lines[doc.end_lineno : node.end_lineno]
            source = textwrap.dedent("\n".join(kept))
            if len(source) in SOURCE_LENGTHS and len(docstring) in DOCSTRING_LENGTHS:
                yield INSTRUCTION.format(source), docstring


def demo_rows() -> list[tuple[str, str]]:
    """Prompts and references. Ordering by hash mixes the modules, the same way on every machine."""
    library = Path(sysconfig.get_path("stdlib"))
    modules = [path for path in library.glob("*.py") if path.stem in sys.stdlib_module_names]
    modules += [path for package in PACKAGES for path in (library / package).glob("*.py")]
    rows = dict(row for path in sorted(modules) for row in _documented_functions(path))
    if len(rows) < ROWS:
        raise InputError(
            f"The demo needs the standard library's source, which {library} lacks. Give --dataset."
        )
    return sorted(rows.items(), key=lambda row: hashlib.sha256(row[0].encode()).digest())[:ROWS]


def demo_dataset(model: ModelFiles) -> Path:
    """The demo tokenised for this model: a pickle in the user's cache, made on first use."""
    recipe = (CACHE_VERSION, sys.version, ROWS, INSTRUCTION, SOURCE_LENGTHS, DOCSTRING_LENGTHS)
    key = hashlib.sha256(repr(recipe).encode())
    for pattern in ("tokenizer*", "chat_template*", "vocab.json", "merges.txt"):
        for path in sorted(path for path in model.folder.glob(pattern) if path.is_file()):
            key.update(path.read_bytes())
    path = platformdirs.user_cache_path("llm-sut") / f"demo-{key.hexdigest()[:16]}.pkl"
    if not path.exists():
        prompts, references = zip(*demo_rows(), strict=True)
        write_dataset(
            path, list(prompts), list(references), model.tokenizer, chat_template=model.has_chat_template
        )
    return path
