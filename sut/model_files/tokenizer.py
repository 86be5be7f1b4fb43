"""A model's tokenizer, as transformers loads it."""

import hashlib
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

_AUTO = "transformers.models.auto.tokenization_auto"


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    """AutoTokenizer only chooses a class, but imports torch to do so. Its choice is therefore cached."""
    import transformers

    if trust_remote_code:  # the model's own code may do more than choose
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    # The choice depends on the folder's name, its JSON files, and which packages are installed.
    paths = [*sorted(filter(Path.is_file, folder.glob("*.json"))), Path(transformers.__file__).parents[1]]
    stamps = [(path.resolve(), path.stat().st_size, path.stat().st_ctime_ns) for path in paths]
    key = hashlib.sha256(repr((folder, transformers.__version__, stamps)).encode())
    entry = platformdirs.user_cache_path("llm-sut") / "tokenizer-classes" / key.hexdigest()[:32]
    chosen = None
    with suppress(OSError, ValueError, AttributeError):
        chosen = getattr(transformers, entry.read_text())
    if chosen and _AUTO not in sys.modules:  # whoever imported that may have registered a class with it
        return chosen.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    name = type(tokenizer).__name__
    if type(tokenizer) is getattr(transformers, name, None):  # and so is no registered one
        with suppress(OSError):  # a cache that cannot be written costs only time
            entry.parent.mkdir(parents=True, exist_ok=True)
            entry.write_text(name)
    return tokenizer
