"""What a record's writer stores, its reader gives back."""

import json
import math
from dataclasses import replace

import pytest

from sut import InputError, RunResult
from sut.records.declarations import Declarations
from sut.records.generation import Bench, Spread, Timing
from sut.records.samples import RequestRecord
from sut.records.storage import json_line, read_json_lines
from sut.records.tune import Probe, Tuning


@pytest.fixture
def result(tmp_path):
    return RunResult(
        benchmark="demo", scenario="Offline", mode="accuracy", device="cpu", out=str(tmp_path), started=""
    )


def test_a_result_is_saved_again_as_it_was_read(result, tmp_path):
    replace(result, scores={"rouge1": 40.0, "gen_len": 1101}, backend={"own": [1, None]}).save()
    stored = (tmp_path / "result.json").read_bytes()
    RunResult.load(tmp_path).save()
    assert (tmp_path / "result.json").read_bytes() == stored


@pytest.mark.parametrize(
    ("changes", "message"), [({"format": 2}, "format 2 is unknown"), ({"samples": "few"}, "json: samples: ")]
)
def test_a_result_that_is_not_as_written_is_refused(result, tmp_path, changes, message):
    replace(result, **changes).save()
    with pytest.raises(InputError, match=message):
        RunResult.load(tmp_path)


def test_a_probe_keeps_the_latency_of_the_whole_answer(tmp_path):
    outcome = {"missed": None, "abandoned": False, "confirmation": False, "passed": True}
    p99_ms = {"ttft_p99_ms": None, "tpot_p99_ms": None, "latency_p99_ms": 9.5}
    probe = Probe(target_qps=2.5, samples=9, seconds=4, tokens_per_second=7, **outcome, **p99_ms)
    Tuning(probes=[probe], out=str(tmp_path)).save()
    assert Tuning.load(tmp_path).probes == [probe]


def test_a_sweep_is_read_with_its_results(result, tmp_path):
    bench = Bench(out=str(tmp_path), timings=[Timing("batch size 1", Spread.of([1, 2]), None, result)])
    bench.save()
    assert Bench.load(tmp_path) == bench


@pytest.mark.parametrize(("tpot_ms", "written"), [(0.5, "0.500"), (None, "null")])
def test_a_request_is_one_line_of_json_in_microseconds(tmp_path, tpot_ms, written):
    record = RequestRecord(
        qsl_idx=3, input_tokens=9, output_tokens=2, issued_s=1.5, queue_ms=0, ttft_ms=12.25, tpot_ms=tpot_ms
    )
    assert record.to_line() == (
        '{"qsl_idx": 3, "input_tokens": 9, "output_tokens": 2, "issued_s": 1.500000, "queue_ms": 0.000, '
        f'"ttft_ms": 12.250, "tpot_ms": {written}}}\n'
    )
    (path := tmp_path / "requests.jsonl").write_text(record.to_line())
    assert list(read_json_lines(path, RequestRecord)) == [record]


def test_a_sut_declares_its_techniques_with_any_true_value(result):
    backend = {"pruned": 0.5, "retraining": "LoRA", "speculation": "ngram", "kv_reuse": 1, "gpus_used": 2}
    declared = replace(result, backend=backend)
    assert declared.declarations == Declarations(
        pruned=True, retraining=True, speculation="ngram", kv_reuse=True, gpus_used=2
    )
    assert json.loads(declared.to_json())["backend"] == backend
    assert replace(result, backend=dict.fromkeys(backend)).declarations == Declarations()


def test_nan_is_never_written_and_an_old_file_with_it_opens(result, tmp_path):
    old = json.loads(result.to_json()) | {
        "scores": {"rouge1": math.nan, "gen_len": 7},
        "latency_ms": {"ttft_p99": math.inf},
        "tokens_per_second": math.inf,
        "backend": {"watts": [-math.inf, "NaN"]},
    }
    (tmp_path / "result.json").write_text(json.dumps(old))
    opened = RunResult.load(tmp_path)
    assert math.isnan(opened.scores["rouge1"])
    opened.save()
    expected = replace(result, scores={"gen_len": 7}, backend={"watts": [None, "NaN"]})
    assert RunResult.load(tmp_path) == expected
    assert json_line(Spread(math.nan, 1, 2, 3)).startswith('{"mean": null,')


def test_lines_may_have_a_mark_a_gap_and_half_a_surrogate_pair_and_a_bad_one_is_named(tmp_path):
    (path := tmp_path / "lines.jsonl").write_bytes(b'\xef\xbb\xbf"a"\r\n\n"\\ud83d"\n"b"\n7\n')
    lines = read_json_lines(path, str)
    assert [next(lines) for _ in range(3)] == ["a", "\ud83d", "b"]
    with pytest.raises(InputError, match="line 5: Input should be a valid string"):
        next(lines)
