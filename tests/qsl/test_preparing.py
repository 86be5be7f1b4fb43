import copy
import json
import pickletools
import sys

import pandas as pd
import pytest
from tokenizers.processors import TemplateProcessing

from qsl import InputError, prepare, tokenise, write_dataset

ROWS = [
    {"context": "Sky {x}", "question": "Colour?", "answer": "blue"},
    {"context": "", "question": 7, "answer": 8},
]


@pytest.fixture
def run(jsonl, tmp_path, tokenizer):
    def run(source=None, out="out.pkl", **options):
        options = {"prompt": r"{context}\n{{{question}}}", "reference": "answer", **options}
        return prepare(str(source or jsonl(*ROWS)), tmp_path / out, tokenizer, **options)

    return run


def test_prepare_writes_the_official_schema(run, tokenizer):
    steps = []
    dataset = run(out="new/out.pkl.gz", progress=lambda *step: steps.append(step))
    frame = pd.read_pickle(dataset.path)
    assert list(frame) == ["input", "tok_input", "tok_input_length", "output"]
    assert frame["input"].tolist() == ["Sky {x}\n{Colour?}", "\n{7}"]
    assert frame["output"].tolist() == dataset.references == ["blue", "8"]
    turn = [{"role": "user", "content": "\n{7}"}]
    expected = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=True)["input_ids"]
    assert frame["tok_input"][1] == dataset.prompt(1).tolist() == expected
    assert frame["tok_input_length"].tolist() == dataset.lengths.tolist()
    assert steps == [(2, 2)]


def test_defaults_raw_prompts_and_samples(run, jsonl):
    source = jsonl({"text": "Hello world", "output": "hi"}, {"text": None})
    dataset = run(source, prompt=None, reference=None, chat_template=False, samples=1)
    assert (dataset.tokens.tolist(), dataset.references) == ([19556, 905], ["hi"])


def test_the_file_names_no_internals_of_pandas_or_numpy(tmp_path, tokenizer):
    path = write_dataset(tmp_path / "a.pkl", ["Hello"], None, tokenizer, chat_template=False).path
    strings = {
        argument for _, argument, _ in pickletools.genops(path.read_bytes()) if isinstance(argument, str)
    }
    assert strings - {"pandas", "pandas.core.frame"} == {"DataFrame", "Hello", *pd.read_pickle(path)}


def test_an_existing_file_is_kept_unless_overwritten(run):
    first = run()
    with pytest.raises(InputError, match="--overwrite"):
        run(samples=1)
    assert len(pd.read_pickle(first.path)) == 2
    assert len(run(samples=1, overwrite=True)) == 1


def test_a_file_that_was_edited_or_is_anothers_is_never_written_over(run):
    path = run().path
    for change in (lambda: pd.read_pickle(path).head(1).to_pickle(path), lambda: path.write_text("mine")):
        change()
        before = path.read_bytes()
        with pytest.raises(InputError, match="no prepared dataset"):
            run(overwrite=True)
        assert path.read_bytes() == before


def test_the_source_is_never_written_over(run):
    path = run().path
    before = path.read_bytes()
    with pytest.raises(InputError, match="is the source"):
        run(path, overwrite=True)
    assert path.read_bytes() == before


def test_a_full_disk_leaves_the_old_file(run, tmp_path, monkeypatch):
    path = run().path
    before = path.read_bytes()

    def fill_disk(frame, partial, **options):
        partial.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(pd, "to_pickle", fill_disk)
    with pytest.raises(InputError, match="cannot be written: No space"):
        run(overwrite=True)
    assert path.read_bytes() == before
    assert sorted(file.name for file in tmp_path.iterdir()) == ["out.pkl", "rows.jsonl"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "{contxt}"}, r"no column 'contxt'; its columns are \['context'"),
        ({"prompt": "{context.upper}"}, r"no column 'context\.upper'"),
        ({"prompt": "{context!r}"}, "no column name"),
        ({"prompt": "{}"}, "no column name"),
        ({"prompt": "{context"}, "malformed"),
        ({"prompt": "context"}, "names no column"),
        ({"prompt": "{context}"}, r"rows\.jsonl: row 1 is an empty prompt"),
        ({"prompt": None}, "needs --prompt"),
        ({"reference": "reply"}, "no column 'reply'"),
        ({"samples": 3}, "it has 2 rows"),
        ({"samples": 0}, "at least 1"),
        ({"split": "test"}, "hub datasets only"),
        ({"out": "out.json"}, r"must end in \.pkl"),
        ({"source": "gone/rows.csv"}, "does not exist"),
    ],
)
def test_mistakes_are_named_and_write_nothing(run, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        run(**options)
    assert not list(tmp_path.glob("out*"))


def test_bos_comes_exactly_once(tokenizer):
    llama_like = copy.deepcopy(tokenizer)
    llama_like.backend_tokenizer.post_processor = TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    assert tokenise(["Hello", "<|im_start|>Hello"], llama_like, chat_template=False) == [[1, 19556]] * 2
    assert tokenise(["Hi"], llama_like, chat_template=True) == tokenise(["Hi"], tokenizer, chat_template=True)
    llama_like.chat_template = None
    with pytest.raises(InputError, match=r"no chat template.*--raw"):
        tokenise(["Hi"], llama_like, chat_template=True)


def test_a_dataset_folder_through_the_hub_library(run, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    folder = tmp_path / "quiz"
    folder.mkdir()
    for split in ("train", "test"):
        rows = [{"context": "c", "question": "q", "answer": f"{split} {row}"} for row in range(3)]
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert run(folder, split="test", samples=2).references == ["test 0", "test 1"]
    with pytest.raises(InputError, match="several splits; choose one of train, test with --split"):
        run(folder, overwrite=True)
    with pytest.raises(InputError, match="no split 'dev'"):
        run(folder, split="dev", overwrite=True)


def test_without_the_hub_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"\.\[hub\]"):
        run("openai/gsm8k")
