import json
import random
from html.parser import HTMLParser

import pytest

from sut import InputError, write_report
from sut.cli import main

MARKUP = "</pre></title><script>alert(1)</script><img src=x onerror='y'> {{ 7 * 7 }} &amp; \"é\u2028"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.parts, self.tags, self.attributes = path.read_text(encoding="utf-8"), [], [], set()
        self.feed(self.source)
        self.text = " ".join(" ".join(self.parts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        if self.lasttag != "style":
            self.parts.append(data)


@pytest.fixture
def page(tmp_path):
    def page(*folders):
        write_report(folders, tmp_path / "page.html")
        return Page(tmp_path / "page.html")

    return page


def tuning(target_qps):
    usual = {"abandoned": False, "confirmation": False, "samples": 50, "seconds": 9, "tokens_per_second": 70}
    probes = [
        usual
        | {"target_qps": 80, "passed": False, "abandoned": True, "ttft_p99_ms": None, "tpot_p99_ms": None},
        usual | {"target_qps": 8, "passed": False, "ttft_p99_ms": 900, "tpot_p99_ms": 30},
        usual | {"target_qps": 4.5, "passed": bool(target_qps), "ttft_p99_ms": 340, "tpot_p99_ms": 20},
    ]
    limits = {"binding": "TTFT of 350 ms", "ttft_ms": 350, "tpot_ms": None}
    return {"format": 1, "target_qps": target_qps, "probes": probes} | limits


def test_a_server_run_is_shown_against_its_limits(folder, page):
    shown = page(folder(status="invalid", reasons=["TTFT is late."], notes=["It was warm."]))
    for text in ("INVALID", "TTFT is late.", "It was warm.", "Tokens/s 1,234.5", "limit 350", "p99 400"):
        assert text in shown.text
    assert "slowest 400 ms, 1 of 4 over the limit" in shown.text
    assert "slowest 10 ms, 0 of 4 over the limit" in shown.text
    assert shown.tags.count("figure") == 5


def test_an_accuracy_run_is_held_to_its_bounds_and_to_no_latency_limit(folder, page):
    scores = {"rouge1": 38.4, "rouge2": 15.7, "gen_len": 1101, "gen_num": 4}
    bounds = {
        "rouge1": {"minimum": 38.4, "maximum": None},
        "rouge2": {"minimum": 15.7484, "maximum": None},
        "gen_len": {"minimum": 900, "maximum": 1100},
        "mbxp": {"minimum": 59, "maximum": None},
    }
    text = page(
        folder(mode="accuracy", scores=scores, bounds=bounds, unscored={"mbxp": "It runs code."})
    ).text
    assert "rouge1 38.4 passed at least 38.4" in text
    assert "rouge2 15.7 failed at least 15.7484" in text
    assert "gen_len 1101 failed 900 to 1100" in text
    assert "gen_num 4 mbxp not scored failed at least 59. It runs code." in text
    assert "limit 350" not in text


def test_a_failed_run_has_its_cause_and_no_figure(folder, page):
    out = folder(status="failed", reasons=["The backend died."])
    (out / "requests.jsonl").write_text('{"qsl_idx": 3, "inp')
    shown = page(out)
    assert "FAILED" in shown.text
    assert "The backend died." in shown.text
    assert "tokens/s" not in shown.text.lower()
    assert "figure" not in shown.tags


@pytest.mark.parametrize("official", [True, False])
def test_random_weights_and_unofficial_results_are_marked(folder, page, official):
    text = page(folder(submittable=official, random_weights=not official)).text
    assert ("Random weights" in text) == ("No official MLPerf result" in text) == (not official)


def test_a_page_says_what_its_verdict_and_reasons_are_about(folder, page):
    unofficial = {"division_reasons": ["It is short.", "It is small."], "dtype": "unknown"}
    text = page(
        folder(options={"audit_conf": "audit.config"}, peak_memory_bytes=2 * 10**9, **unofficial)
    ).text
    assert "VALID is not the test's verdict" in text
    assert "Why it is not official: It is short. It is small." in text
    assert "a-model · unknown precision · cpu" in text
    assert "Peak memory 2 GB" in text
    text = page(folder("open", division="open", **unofficial)).text
    assert "Why it is not for the closed division: It is short." in text
    assert "compliance" not in text


def test_the_clients_machine_is_not_given_as_a_servers(folder, page):
    text = page(folder(device="endpoint", hardware={"processor": "Zen"}, peak_memory_bytes=10**9)).text
    assert "Client's processor Zen" in text
    assert "Client's peak memory 1 GB" in text


@pytest.mark.parametrize(("rate", "anchor"), [(1.234, "end"), (7.654, "start")])
def test_a_limits_label_is_on_the_side_away_from_the_tuned_rates(folder, page, rate, anchor):
    source = page(folder(tuning=tuning(rate))).source
    assert f'dy="-5" text-anchor="{anchor}">limit 350<' in source
    assert f">{rate} QPS</text>" in source


def test_the_best_and_worst_answers_of_each_metric_are_shown(folder, page):
    scores = [50, 90, 10, None, 70, 0, 100, 30, 60]
    answers = [{"score": score} for score in scores] + [{"score": 100, "metric": "gsm8k"}]
    parts = page(folder(answers=answers)).parts
    assert [int(part.split()[1]) for part in parts if part.startswith("sample ")] == [6, 1, 4, 5, 2, 7, 9]


def test_text_stays_text_and_the_page_needs_nothing_else(folder, page):
    answers = [{"score": 1, "metric": MARKUP, "prompt": MARKUP, "answer": MARKUP, "reference": "\ud83d"}]
    marked = {"reasons": [MARKUP], "notes": [MARKUP], "model": MARKUP, "backend": {MARKUP: [MARKUP]}}
    out = folder(
        "<img>", answers=answers, tuning=tuning(4.5) | {"binding": MARKUP}, benchmark=MARKUP, **marked
    )
    for shown in (page(out), page(out, out)):
        assert shown.parts.count(MARKUP) >= 5
        assert not {"script", "img", "link"} & set(shown.tags)
        assert not {"src", "href", "onerror"} & shown.attributes
        assert "url(" not in shown.source


def test_a_tune_adds_latency_against_load(folder, page):
    text = page(folder(tuning=tuning(4.5))).text
    for expected in ("Tuned to 4.5 QPS", "TTFT of 350 ms", "8 QPS: 900 ms, failed", "abandoned 80 – – 70"):  # noqa: RUF001
        assert expected in text


def test_a_tune_in_which_no_rate_passes_needs_no_logs(folder, page):
    out = folder(tuning=tuning(None), status="invalid", tokens_per_second=None, latency_ms={}, samples=0)
    (out / "requests.jsonl").unlink()
    shown = page(out)
    assert "No rate passes" in shown.text
    assert shown.tags.count("figure") == 2


def test_runs_are_compared_by_ratio_only_when_they_did_the_same_work(folder, page):
    first, second = folder("a/out"), folder("b/out", tokens_per_second=2469)
    text = page(first, second, folder("c", status="failed")).text
    assert "a/out b/out c Tokens/s 1,234.5 2,469.0 2.00" in text
    text = page(first, folder("d", tokens_per_second=2469, dataset={"sha256": "other"})).text
    assert "differ in dataset" in text
    assert "2.00" not in text


def test_a_large_run_gives_a_small_page(folder, page):
    draw = random.Random(0).expovariate
    requests = [{"issued_s": row / 100, "ttft_ms": 50 + draw(0.01)} for row in range(20_000)]
    shown = page(folder(requests=requests, answers=[{"score": 5, "prompt": "x" * 500_000 + " Why?"}]))
    assert len(shown.source) < 50_000
    assert "Why?" in shown.text


def test_a_single_instant_answer_of_one_token_is_drawn(folder, page):
    shown = page(folder(requests=[{"output_tokens": 1, "queue_ms": 0, "ttft_ms": 0, "tpot_ms": None}]))
    assert shown.tags.count("figure") == 4
    assert "nan" not in shown.source


def test_files_saved_on_windows_give_the_same_page(folder, page):
    out = folder(answers=[{"score": 5}], tuning=tuning(4.5))
    clean = page(out).source
    for path in out.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip())
    assert page(out).source == clean


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("requests.jsonl", '\n{"output_tokens": 2', r"requests.jsonl, line 2 is not JSON"),
        ("requests.jsonl", '{"output_tokens": "many"}', r"line 1: output_tokens"),
        ("answers.jsonl", "[]", r"answers.jsonl, line 1"),
        ("tune.json", '{"format": 2}', r"tune.json: format"),
        ("result.json", "{}", r"no result of llm-sut"),
    ],
)
def test_a_damaged_file_is_named(folder, page, name, content, message):
    out = folder()
    (out / name).write_text(content)
    with pytest.raises(InputError, match=message):
        page(out)


def test_the_command(folder, tmp_path, monkeypatch, capfd):
    def report(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(["report", *map(str, arguments)])
        return ended.value.code, *capfd.readouterr()

    monkeypatch.chdir(tmp_path)
    first, second = folder("first"), folder("second")
    assert report(first)[:2] == (0, f"{first / 'report.html'}\n")
    assert json.loads(report("first", second, "--json")[1]) == {"out": "comparison.html"}
    assert "2 runs compared" in Page(tmp_path / "comparison.html").text
    for arguments, message in [
        ([tmp_path], "sut explain"),
        ([first, "--out", first / "result.json"], ".html"),
        ([first, "--out", first / "result.json" / "page.html"], "Cannot write"),
    ]:
        code, _, stderr = report(*arguments)
        assert code == 2
        assert message in stderr
