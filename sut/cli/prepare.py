from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import qsl
from qsl.wording import counted
from sut.cli import flags
from sut.model_files import ModelFiles
from sut.records.storage import json_text
from sut.report.progress import ProgressDisplay


def prepare(
    source: Annotated[str, Argument(help="A JSONL, JSON, CSV or Parquet file, or a hub dataset's id.")],
    model: Annotated[
        str, Option("--model", "--model-path", help="Whose tokenizer to use: hub id or folder.")
    ],
    out: Annotated[Path, Option(help="The pickle to write.")],
    prompt: Annotated[
        str | None, Option(help=r"Column names in braces, such as '{context}\n\n{instruction}'.")
    ] = None,
    reference: Annotated[
        str | None, Option(help="The column of reference answers.", metavar="COLUMN")
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Tokenise the text as it is, with no chat template.")] = False,
    split: Annotated[str | None, Option(help="A hub dataset's split.")] = None,
    subset: Annotated[str | None, Option(help="A hub dataset's configuration.")] = None,
    samples: Annotated[int | None, Option(help="Keep only the first N rows.", metavar="N")] = None,
    overwrite: flags.Overwrite = False,
    trust_pickle: flags.TrustPickle = False,
    trust_remote_code: flags.TrustRemoteCode = False,
    revision: flags.Revision = None,
    json: flags.Json = False,
) -> None:
    """Turn rows of text into a tokenised pickle."""
    with ProgressDisplay() as display:
        display.progress("Loading the tokenizer")
        dataset = qsl.prepare(
            source,
            out,
            ModelFiles(model, revision, trust_remote_code).tokenizer,
            prompt=prompt,
            reference=reference,
            chat_template=not raw,
            split=split,
            subset=subset,
            samples=samples,
            overwrite=overwrite,
            trust_pickle=trust_pickle,
            progress=partial(display.progress, "Tokenising"),
        )
        for note in dataset.notes:
            display.notice(note)
    rows, tokens, lengths = len(dataset), len(dataset.tokens), dataset.lengths
    facts = {"path": str(dataset.path), "sha256": dataset.sha256, "samples": rows, "input_tokens": tokens}
    summary = (
        f"Wrote {out}: {counted(rows, 'row')}, {counted(tokens, 'token')}, "
        f"prompts of {lengths.min():,} to {lengths.max():,}."
    )
    print(json_text(facts) if json else summary)
