import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sut
from tests import tiny


def hexadecimal(tokens, dtype="<i4"):
    return np.array(tokens, dtype).tobytes().hex().upper()


@pytest.fixture
def verify(tiny_llama, tmp_path):
    def verify(test, answers, changes=(), **options):
        entries = [
            {"seq_id": row, "qsl_idx": row, "data": hexadecimal(tokens), "token_count": len(tokens)}
            | {"token_data": hexadecimal(tokens[:1])}
            | dict(changes)
            for row, tokens in enumerate(answers)
        ]
        (tmp_path / "mlperf_log_accuracy.json").write_text(json.dumps(entries))
        options = sut.RunOptions(**{"model": tiny_llama, "scenario": "Server"} | options)
        verdict = sut.verify_compliance(test, tmp_path, options)
        assert next(Path(verdict.folder).glob("verify_*.txt")).read_text().splitlines() == verdict.findings
        return verdict

    return verify


@pytest.mark.parametrize(
    ("answer", "changes", "check", "reason"),
    [
        ([10, 20, 7, 7], {}, "EOS", "more than one EOS"),  # 7 and 11 are EOS ids of this model too
        ([10, 20, 11, 2], {}, "EOS", "more than one EOS"),
        ([10, 20, 2], {"token_count": 4}, "Sample length", "claims 4 tokens and holds 3"),
        ([10, 20, 2], {"token_data": "00002041"}, "First token", "as a float"),
        ([10, 20, 2], {"token_data": hexadecimal([10], "<i8")}, "First token", "as int64"),
        ([10, 20, 2], {"token_data": hexadecimal([10], "<i2")}, "First token", "as int16"),
        ([10, 20, 2], {"token_data": hexadecimal([20])}, "First token", "is not the answer's first"),
        ([10, 20, 2], {"token_data": ""}, "First token", "has no token_data"),
    ],
)
def test_test06_names_each_fault(verify, answer, changes, check, reason):
    verdict = verify("TEST06", [answer], changes)
    assert not verdict.passed
    assert [line for line in verdict.findings if line.endswith("False")] == [f"{check} check pass: False"]
    assert reason in verdict.reasons[0]


def test_test06_fails_an_empty_log(verify):
    verdict = verify("TEST06", [])
    assert (verdict.passed, verdict.findings) == (False, ["TEST06 verification failed"])


def test_test06_skips_the_first_token_in_offline(verify):
    assert verify("test06", [[10, 2]], {"token_data": ""}, scenario="Offline").findings == [
        "First token check pass: Skipped",
        "EOS check pass: True",
        "Sample length check pass: True",
        "TEST06 verification complete",
    ]


@pytest.mark.parametrize(
    ("lengths", "passed"), [([1150, 1151], True), ([1150], False), ([1406, 1407], False)]
)
def test_test09_holds_the_mean_length_to_its_range(verify, lengths, passed):
    verdict = verify("TEST09", [[20] * length for length in lengths], benchmark="gpt-oss-120b")
    assert (verdict.passed, verdict.findings[-1]) == (passed, "TEST PASS" if passed else "TEST FAIL")


@pytest.mark.parametrize(("right", "passed"), [(7, True), (6, False)])
def test_test07_holds_the_score_to_its_threshold(verify, smol, tmp_path, right, passed):
    rows = [{"tok_input": [20], "dataset": "gpqa_diamond", "ground_truth": "B"}] * 10
    (tmp_path / "gpqa.json").write_text(json.dumps(rows))
    answers = [smol.tokenizer.encode(f"Answer: {letter}") for letter in "B" * right + "C" * (10 - right)]
    verdict = verify(
        "TEST07", answers, benchmark="gpt-oss-120b", model=smol.name, dataset=tmp_path / "gpqa.json"
    )
    assert (verdict.passed, verdict.findings[0]) == (passed, f"Accuracy score: {10.0 * right}")


def test_test07_finds_its_tokenizer_as_the_options_say(verify, tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    (model / "own.py").write_text(
        "from transformers import PreTrainedTokenizerFast\nclass Own(PreTrainedTokenizerFast):\n    pass\n"
    )
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    rows = tmp_path / "gpqa.json"
    rows.write_text(json.dumps([{"tok_input": [20], "dataset": "gpqa_diamond", "ground_truth": "B"}]))
    options = {"benchmark": "gpt-oss-120b", "model": model, "dataset": rows}

    with pytest.raises(sut.InputError, match="add --trust-remote-code"):
        verify("TEST07", [[20]], **options)
    with pytest.raises(sut.InputError, match="--revision is for a model on the hub"):
        verify("TEST07", [[20]], **options, revision="main")
    assert verify("TEST07", [[20]], **options, trust_remote_code=True).findings[0] == "Accuracy score: 0.0"


def test_a_test_that_the_benchmark_lacks_is_refused(verify):
    with pytest.raises(sut.InputError, match=r"llama3\.1-8b has no TEST09"):
        verify("TEST09", [[10, 2]], benchmark="llama3.1-8b")


@pytest.mark.parametrize("scenario", ["Offline", "Server"])
def test_the_official_test06_agrees_on_a_real_run(official, tiny_llama, tiny_dataset, tmp_path, scenario):
    options = sut.RunOptions(
        model=tiny_llama, dataset=tiny_dataset, scenario=scenario, target_qps=100, out=tmp_path / "run"
    )
    verdict = sut.verify_compliance("TEST06", sut.run_compliance("TEST06", options).out, options)
    script = official / "compliance/TEST06/run_verification.py"
    subprocess.run([sys.executable, script, "-c", options.out, "-o", tmp_path, "-s", scenario], check=True)
    assert verdict.passed
    assert (tmp_path / "TEST06/verify_accuracy.txt").read_text().splitlines() == verdict.findings


@pytest.mark.slow
def test_test09_runs_each_row_once_and_logs_it(tiny_llama, tiny_dataset, tmp_path):
    inputs = {"benchmark": "gpt-oss-120b", "model": tiny_llama, "dataset": tiny_dataset, "max_new_tokens": 20}
    options = sut.RunOptions(**inputs, device="tests.suts:Samples", out=tmp_path)
    verdict = sut.verify_compliance("TEST09", sut.run_compliance("TEST09", options).out, options)
    mean = np.mean([min(len(prompt), 6) + 1 for prompt in tiny.prompts(24)])
    assert verdict.findings[:2] == ["Samples: 24", f"Mean output tokens: {mean:.2f}"]
    assert (tmp_path / "TEST09/performance/run_1/mlperf_log_detail.txt").exists()
