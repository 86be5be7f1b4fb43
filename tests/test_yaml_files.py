import pytest

from qsl import InputError
from sut.submission.inference.definition import Definition

TEXT = "submitter: Example\ndivision: open\nbenchmark: demo\n"
# Each line stands for ten of the line before.
MULTIPLIED = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(12))


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "a.yaml").write_bytes(text.encode(encoding))
        return Definition.read(tmp_path / "a.yaml")

    return read


def test_as_people_save_it(read):
    assert read("\ufeff---\r\n" + TEXT.replace("\n", " \r\n\r\n").rstrip()) == read(TEXT)
    with pytest.raises(InputError, match="line 4 is not UTF-8"):
        read(TEXT + "system: {cooling: café}", "cp1252")


def test_values_mean_what_was_typed(read):
    system = "system: {framework: 2.10, hw_notes: 2026-13-01, sw_notes: 1:30}\n"
    found = read(
        f"{TEXT}{system}min_duration: 0600\nround: 6.0\nhardware: {{threads: 010, endpoint: []}}\nmodel:"
    )
    assert found.system == {"framework": "2.10", "hw_notes": "2026-13-01", "sw_notes": "1:30"}
    assert (found.min_duration, found.round, found.hardware.threads, found.model) == (600, "v6.0", 10, None)


def test_aliases_and_merges_within_the_limits(read):
    found = read(f"{TEXT}target_qps: &rates {{Offline: 2, Server: 1}}\nsystem: {{<<: *rates, Server: x}}")
    assert found.system == {"Offline": "2", "Server": "x"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hardware: {}\n\nhardware: {}", "line 6: hardware is already set on line 4"),
        ("hardware:\n  dtype: int8\n  threads: many", "line 6, hardware.threads: .* integer"),
        ("scenarios:\n- Offline\n- Batch", r"line 6, scenarios\.1: .*'Batch' is not one of"),
        ("Model: mine", "line 4, Model: Extra inputs"),
        ("system:\n\tcooling: air", r"line 5: found character '\\t'"),
        ("model: 'open\n\n", "line 4: while scanning a quoted scalar"),
        ("model: !!int x", "cannot be read: invalid literal"),
        ("model: " + "[" * 31 + "]" * 31, "line 4, model: Input should be a valid string"),
        ("model: " + "[" * 5000, "line 4: it is nested deeper than the limit of 32"),
        ("model: &own [*own]", "line 4: it has more than the limit of 20,000 values"),
        (MULTIPLIED, "line 8: it has more than the limit of 20,000 values"),
        (MULTIPLIED.replace("[", "{<<: [").replace("]", "]}"), "line 8: it has more than the limit"),
    ],
    ids=range(12),
)
def test_a_fault_is_named_with_its_line(read, text, message):
    with pytest.raises(InputError, match=rf"a\.yaml.*{message}"):
        read(TEXT + text)


def test_a_folder_for_the_file(tmp_path):
    with pytest.raises(InputError, match="is a folder"):
        Definition.read(tmp_path)


def test_no_means_what_its_field_needs(read):
    stated = read(TEXT + "techniques: {pruned: no, retraining: no}\nsystem: {accelerator_interconnect: no}")
    assert (stated.techniques.pruned, stated.techniques.retraining) == (False, "")
    assert stated.system == {"accelerator_interconnect": "no"}
    with pytest.raises(InputError, match=r"line 4, hardware\.threads"):
        read(TEXT + "hardware: {threads: yes}")
