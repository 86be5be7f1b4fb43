"""The client may show a key in its log and in its report. Every key here is made up."""

import pytest

import sut

KEY = "made-up-0f8e2b7d"


@pytest.mark.slow
def test_no_file_of_a_curve_holds_a_key(curve, tmp_path, monkeypatch):
    monkeypatch.setenv("VENDOR_TOKEN", KEY)
    with (tmp_path / "clone/src/inference_endpoint/main.py").open("a") as client:
        client.write('print(key := os.environ["VENDOR_TOKEN"])\nwrite("config.yaml", config | {"a": key})\n')
        client.write("sys.exit(1)")  # one point is enough
    hardware = {"device": "tests.serving.backends:Parrot", "sut_option": {"password": KEY[::-1]}}
    path = curve(hardware=hardware, min_duration=0)
    assert sut.submit(path, tmp_path / "out", rehearsal=True).status == "failed"
    files = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}
    assert [path for path, data in files.items() if KEY.encode() in data or KEY[::-1].encode() in data] == []
    assert {"client.log", "config.yaml"} <= {p.name for p in files if b"REDACTED" in files[p]}


def test_a_key_for_the_client_must_come_from_the_environment(curve, tmp_path):
    path = curve(client_settings={"endpoint_config": {"api_key": KEY}})
    with pytest.raises(sut.InputError, match="holds a key or password"):
        sut.submit(path, tmp_path / "out", rehearsal=True)
