"""The Query Sample Library: dataset files in, token ids and reference answers out."""

from typing import TYPE_CHECKING

import lazy_loader

# Type checkers and import-linter read these. At run time each is imported on first use.
if TYPE_CHECKING:
    from qsl.dataset import Dataset
    from qsl.errors import InputError
    from qsl.loading import Columns, load_answer_key, load_dataset, load_references
    from qsl.preparing import prepare, write_dataset
    from qsl.tokenising import Tokenizer, tokenise

_EXPORTS = {
    "dataset": ("Dataset",),
    "errors": ("InputError",),
    "loading": ("Columns", "load_answer_key", "load_dataset", "load_references"),
    "preparing": ("prepare", "write_dataset"),
    "tokenising": ("Tokenizer", "tokenise"),
}
__getattr__, __dir__, _ = lazy_loader.attach(__name__, submod_attrs=_EXPORTS)

__all__ = [
    "Columns",
    "Dataset",
    "InputError",
    "Tokenizer",
    "load_answer_key",
    "load_dataset",
    "load_references",
    "prepare",
    "tokenise",
    "write_dataset",
]
