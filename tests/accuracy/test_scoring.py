import ast
import pickle
import random
import re

import pytest

from accuracy import Bound, Scheme, score_log
from qsl import InputError

REFERENCES = ["the cat sat on the mat", "dogs bark"]
ANSWERS = ["the cat sat", "dog barking"]
# Row 0 has precision 1 and recall 3/6 in words and 2/5 in bigrams. Row 1 matches once stemmed.
SCORES = {
    "rouge1": 83.3333,
    "rouge2": 78.5714,
    "rougeL": 83.3333,
    "rougeLsum": 83.3333,
    "gen_len": 22,
    "gen_num": 2,
    "gen_tok_len": 7,
    "tokens_per_sample": 3.5,
}


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("counts", [True, False])
def test_scores_are_alike_in_both_types(write_log, tokenizer, dtype, counts):
    log = write_log(ANSWERS[::-1], dtype, counts, rows=[1, 0])
    score = score_log(log.parent, REFERENCES, tokenizer)
    assert (score.scores, score.token_dtype, score.passed) == (SCORES, dtype, None)
    assert score.warnings == []
    assert pickle.loads(pickle.dumps(score)) == score


def test_accuracy_txt_is_what_the_checker_parses(write_log, tokenizer):
    text = score_log(write_log(ANSWERS), REFERENCES, tokenizer).accuracy_txt()
    assert text.startswith("\nResults\n\n")
    assert ast.literal_eval(text.splitlines()[-1]) == SCORES
    assert {name: float(value) for name, value in re.findall(r"'(\w+)':\s([\d.]+)", text)} == SCORES


def test_only_a_samples_first_entry_counts(write_log, tokenizer):
    score = score_log(write_log([*ANSWERS, "wrong"], rows=[0, 1, 0]), REFERENCES, tokenizer)
    assert score.scores == SCORES
    assert score.warnings == ["1 of 3 entries repeat a sample; each sample's first is scored."]


@pytest.mark.parametrize(("outputs", "tokens"), [([[], []], 0), ([[], [2]], 1)])
def test_empty_answers_score_zero(write_log, tokenizer, outputs, tokens):
    scores = score_log(write_log(outputs), REFERENCES, tokenizer).scores
    assert list(scores.values()) == [0, 0, 0, 0, 0, 2, tokens, tokens / 2]


def test_without_sentence_data_what_needs_it_is_left_out(write_log, tokenizer, request):
    arguments = write_log(["Smith met Dr.  Jones. He left"]), ["Jones met Smith"], tokenizer
    whole = score_log(*arguments).scores
    request.getfixturevalue("no_sentence_data")
    score = score_log(*arguments, bounds={"rouge1": Bound(1)})
    assert (whole.pop("gen_len"), whole.pop("rougeLsum")) == (29, 22.2222)
    assert (score.scores, score.passed) == (whole, True)
    assert score.accuracy_txt().startswith("Not scored: rougeLsum, gen_len\n")
    (failure,) = score_log(*arguments, bounds={"rougeLsum": Bound(1)}).failures
    assert "python -m nltk.downloader punkt_tab" in failure


def test_without_sentence_data_only_the_rows_that_need_none_get_a_figure(
    write_log, tokenizer, no_sentence_data
):
    uuid = "12345678-1234-1234-1234-123456789012"
    scheme = Scheme({"niah": "needles", "qa": "short_answer"}, counts=())
    score = score_log(
        write_log([uuid, "Answer: x"]), [uuid, "x"], tokenizer, scheme=scheme, kinds=["niah", "qa"]
    )
    assert (score.scores, list(score.unscored)) == ({"niah": 100}, ["exact_match"])
    assert [answer.score for answer in score.answers] == [100, None]


def test_bounds_are_inclusive(write_log, tokenizer):
    log = write_log(ANSWERS)
    met = score_log(log, REFERENCES, tokenizer, bounds={"rouge1": Bound(83.3333), "gen_len": Bound(22, 22)})
    assert (met.passed, met.failures) == (True, [])
    missed = score_log(log, REFERENCES, tokenizer, bounds={"rouge1": Bound(83.3334), "gen_len": Bound(0, 21)})
    assert missed.passed is False
    assert missed.failures == [
        "rouge1 is 83.3333, below the minimum of 83.3334",
        "gen_len is 22, above the maximum of 21",
    ]
    with pytest.raises(InputError, match="bound on 'bleu'"):
        score_log(log, REFERENCES, tokenizer, bounds={"bleu": Bound(1)})


def test_a_partial_log_is_scored_but_never_passes(write_log, tokenizer):
    log, references, bounds = write_log(ANSWERS), [*REFERENCES, "third"], {"rouge1": Bound(1)}
    score = score_log(log, references, tokenizer, bounds=bounds)
    assert (score.scores, score.passed) == (SCORES, False)
    assert "partial: it covers 2 of 3 samples" in score.warnings[0]
    assert score_log(log, references, tokenizer, bounds=bounds, expected_samples=2).passed is True


def test_a_log_from_another_dataset_of_the_same_size(write_log, tokenizer):
    rng = random.Random(0)
    vocabulary = [f"w{number}" for number in range(100)]
    own, *others = ([" ".join(rng.choices(vocabulary, k=12)) for _ in range(64)] for _ in range(21))
    log = write_log([" ".join(text.split()[:2] + rng.choices(vocabulary, k=10)) for text in own])
    assert score_log(log, own, tokenizer).warnings == []
    refused = 0
    for other in others:
        try:
            score_log(log, other, tokenizer)
        except InputError as error:
            refused += "another dataset" in str(error)
    assert refused >= 18  # the test is statistical, and lets about one unrelated dataset in 40 through
    assert "ignores its prompts" in score_log(log, others[0], tokenizer, proven=True).warnings[0]
