"""`sut fetch`, against a mirror on loopback."""

import asyncio
import hashlib
import io
import json
import os
import random
import threading
import time
import zipfile
from pathlib import Path

import pytest
import yaml
from aiohttp import web

import sut
from accuracy.sentences import INDEX_URL, PACKAGE_URL, sentence_splitter
from sut.cli import main
from sut.workloads import downloads
from sut.workloads.benchmark import bundled_benchmarks, load_benchmark
from sut.workloads.downloads import place_of
from sut.workloads.workload import find_dataset
from tests.conftest import SENTENCE_DATA

URL = "https://data.example/eval%20set/rows.jsonl"
ROWS = "".join(json.dumps({"tok_input": [3, 4, 5 + row], "output": "a"}) + "\n" for row in range(8)).encode()


def md5(data):
    return hashlib.md5(data).hexdigest()


class Mirror:
    """Serves a folder, with ranges. `cut` drops the next connection after so many bytes."""

    def __init__(self, folder):
        self.folder, self.ranges, self.cut, self.honours_ranges = folder, [], None, True

    def put(self, url, data):
        (path := self.folder / place_of(url).replace("%20", " ")).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)

    async def answer(self, request):
        self.ranges.append(request.headers.get("Range"))
        path = self.folder / request.match_info["path"]
        if self.cut:
            response = web.StreamResponse(headers={"Content-Length": str(path.stat().st_size)})
            await response.prepare(request)
            await response.write(path.read_bytes()[: self.cut])
            self.cut = None
            request.transport.close()
            return response
        return web.FileResponse(path) if self.honours_ranges else web.Response(body=path.read_bytes())


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    served, app, loop = Mirror(tmp_path / "mirror"), web.Application(), asyncio.new_event_loop()
    app.router.add_get("/{path:.*}", served.answer)
    loop.run_until_complete((runner := web.AppRunner(app, shutdown_timeout=0.01)).setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    served.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    (thread := threading.Thread(target=loop.run_forever)).start()
    yield served
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()


@pytest.fixture
def benchmark(tmp_path, mirror):
    def write(data=ROWS, url=URL, **changes):
        mirror.put(URL, data)
        content = {"name": "mine", "downloads": {"dataset": {"url": url, "md5": md5(data)}}}
        content |= {"scoring": {"graders": {"*": "aime"}, "counts": []}} | changes
        (path := tmp_path / "mine.yaml").write_text(yaml.safe_dump(content))
        return str(path)

    return write


def part_of(file):
    path = load_benchmark(file).downloads["dataset"].path
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f"{path.name}.part")


def test_a_run_names_the_command_and_then_uses_what_it_fetched(
    benchmark, mirror, tiny_llama, tmp_path, capsys
):
    file = benchmark(model=str(tiny_llama))
    options = sut.RunOptions(benchmark=file, device="tests.suts:Replay", samples=4, out=tmp_path / "run")
    with pytest.raises(sut.InputError, match=r"rows\.jsonl has not been fetched\. Run `sut fetch"):
        sut.run(options)
    for _ in range(2):
        with pytest.raises(SystemExit, match="0"):
            main(["fetch", file, "--mirror", mirror.url, "--json"])
        path = json.loads(capsys.readouterr().out)["files"]["dataset"]
    assert Path(path).read_bytes() == ROWS and mirror.ranges == [None]
    assert sut.run(options).dataset["path"] == path


@pytest.mark.parametrize(
    ("left", "honours_ranges", "ranges"),
    [
        (ROWS[:100], True, ["bytes=100-"]),
        (ROWS[:100], False, ["bytes=100-"]),
        (ROWS, True, [f"bytes={len(ROWS)}-"]),
        (b"x" * 100, True, ["bytes=100-", None]),
        (ROWS + b"x", True, [f"bytes={len(ROWS) + 1}-", None]),
    ],
    ids=["cut", "no ranges", "whole", "wrong", "too long"],
)
def test_it_goes_on_from_what_an_earlier_attempt_left(benchmark, mirror, left, honours_ranges, ranges):
    file, mirror.honours_ranges = benchmark(), honours_ranges
    part_of(file).write_bytes(left)
    with pytest.raises(sut.InputError, match="has not been fetched"):
        load_benchmark(file).fetched("dataset")
    assert sut.fetch(file, mirror=mirror.url).files["dataset"].read_bytes() == ROWS
    assert mirror.ranges == ranges and not part_of(file).exists()


def test_a_dropped_connection_is_resumed_with_progress(benchmark, mirror):
    data, watcher, shown = random.Random(0).randbytes(24 << 20), sut.Watcher(), []
    file, mirror.cut = benchmark(data), 15 << 20
    watcher.progress = lambda stage, detail="": shown.append(detail)
    assert sut.fetch(file, mirror=mirror.url, watcher=watcher).files["dataset"].read_bytes() == data
    assert mirror.ranges[0] is None and int(mirror.ranges[1].strip("bytes=-")) > 0
    assert shown[-1] == "24 MiB"


def test_a_corrupt_or_missing_file_is_not_kept(benchmark, mirror, tmp_path):
    file = benchmark()
    mirror.put(URL, ROWS.replace(b"3", b"4"))
    with pytest.raises(sut.InputError, match="does not have the published checksum"):
        sut.fetch(file, mirror=mirror.url)
    assert not list((tmp_path / "cache").rglob("rows*"))
    with pytest.raises(sut.InputError, match="the server answers 404"):
        sut.fetch(file, mirror=f"{mirror.url}/elsewhere")


def test_a_fetched_file_is_hashed_once_until_it_changes(benchmark, mirror, monkeypatch):
    path, hashed = sut.fetch(file := benchmark(), mirror=mirror.url).files["dataset"], []
    monkeypatch.setattr(
        downloads, "md5_of", lambda each, md5=downloads.md5_of: hashed.append(each) or md5(each)
    )
    monkeypatch.setattr(downloads, "CLOCK_STEP", 0.05)
    time.sleep(0.06)
    assert [load_benchmark(file).fetched("dataset") for _ in range(3)] == [path] * 3 and hashed == [path]
    before = path.stat()
    path.write_bytes(ROWS.replace(b"3", b"4"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    for wait in (0, 0.06):
        time.sleep(wait)
        with pytest.raises(sut.InputError, match="is not the published file"):
            load_benchmark(file).fetched("dataset")


def test_a_file_that_changed_in_the_cache_is_neither_used_nor_lost(benchmark, mirror):
    path = sut.fetch(file := benchmark(), mirror=mirror.url).files["dataset"]
    path.write_bytes(ROWS[:-9])
    with pytest.raises(sut.InputError, match="is not the published file"):
        load_benchmark(file).fetched("dataset")
    sut.fetch(file, mirror=mirror.url)
    assert sorted(each.read_bytes() for each in path.parent.iterdir()) == [ROWS[:-9], ROWS]


def test_the_scorer_finds_the_fetched_sentence_data(mirror, no_sentence_data):
    with zipfile.ZipFile(package := io.BytesIO(), "w") as archive:
        for path in (folder := Path(SENTENCE_DATA, "tokenizers")).rglob("*"):
            archive.write(path, path.relative_to(folder))
    mirror.put(PACKAGE_URL, package.getvalue())
    mirror.put(INDEX_URL, b"<html>Please log in")
    with pytest.raises(sut.InputError, match="is no index"):
        sut.fetch("demo", mirror=mirror.url)
    assert sentence_splitter() is None
    entry = f'<package id="punkt_tab" checksum="{md5(package.getvalue())}"/>'
    mirror.put(INDEX_URL, f"<nltk_data><packages>{entry}</packages></nltk_data>".encode())
    sut.fetch("demo", mirror=mirror.url).files["sentence_data"].write_bytes(package.getvalue()[:200])
    assert sentence_splitter() is None
    sut.fetch("demo", mirror=mirror.url)
    assert sentence_splitter().tokenize("Dr. Who came. He left.") == ["Dr. Who came.", "He left."]


def test_gated_weights_come_with_their_steps(benchmark, mirror):
    steps = sut.fetch(benchmark(model="a/b", revision="c", gated=True), mirror=mirror.url).model
    assert "https://huggingface.co/a/b" in steps and "hf auth login" in steps
    assert "hf download a/b --revision c" in steps


@pytest.mark.parametrize("url", ["https://a.example/../b", "https://a.example/%2e%2e/b", "file:///b"])
def test_a_url_cannot_leave_the_cache(benchmark, url):
    with pytest.raises(sut.InputError, match=r"downloads\.dataset\.url"):
        load_benchmark(benchmark(url=url))


def test_a_mirrors_password_is_not_repeated(benchmark, mirror):
    with pytest.raises(sut.InputError, match="no user, password") as refused:
        sut.fetch(benchmark(), mirror=mirror.url.replace("//", "//me:hunter2@"))
    assert "hunter2" not in str(refused.value)


def test_each_mode_of_an_official_benchmark_asks_for_its_own_file():
    with pytest.raises(sut.InputError, match=r"acc_eval_ref\.parquet .* `sut fetch gpt-oss-120b`"):
        find_dataset(load_benchmark("gpt-oss-120b").for_mode(accuracy=True), None, None)
    with pytest.raises(sut.InputError, match=r"acc_eval_compliance_gpqa\.parquet"):
        sut.run_compliance("TEST07", sut.RunOptions(benchmark="gpt-oss-120b"))
    assert all("dataset" in each.downloads for each in bundled_benchmarks() if each.rounds)
