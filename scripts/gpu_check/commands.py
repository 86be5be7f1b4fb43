"""The parts that run another of the project's commands."""

from __future__ import annotations

import subprocess
import sys
import tempfile

from sut.engine.kernels import cpu

from .devices import require_device
from .plan import ROOT, CheckSettings, Findings, Skipped

SCALING_SECONDS = 100
# A traceback would push the compiler's error out of the summary.
_NAME_ISAS = """
from sut.engine.kernels import cpu
if obstacle := cpu.missing():
    raise SystemExit(f"The native engine cannot run: {obstacle}.")
print("The C++ kernels run", *cpu.supported_isas())
"""


def build_kernels(settings: CheckSettings, findings: Findings) -> None:
    if cpu.missing():
        with tempfile.TemporaryDirectory() as folder:
            places = ["--build-temp", folder, "--build-lib", folder]
            subprocess.check_call([sys.executable, "setup.py", "build_ext", "--inplace", *places], cwd=ROOT)
    # In another process, since this one has already looked for them. The build itself never fails.
    _python(findings, "-c", _NAME_ISAS)


def measure_scaling(settings: CheckSettings, findings: Findings) -> None:
    _require_kernels()
    options = ["--seconds", str(SCALING_SECONDS), "--out", str(findings.folder / "scaling.json")]
    _python(findings, str(ROOT / "scripts/measure_scaling.py"), "--model", settings.cpu_model, *options)


def test_cpu_kernels(settings: CheckSettings, findings: Findings) -> None:
    _require_kernels()
    _pytest(
        findings,
        "tests/engine/test_kernels.py",
        "tests/engine/test_matmul_kernels.py",
        "tests/engine/test_attention_kernels.py",
        "tests/engine/test_expert_kernels.py",
    )


def test_cuda_kernels(settings: CheckSettings, findings: Findings) -> None:
    require_device(settings, findings)
    _pytest(findings, "-m", "", "tests/engine/test_cuda_kernels.py")


def test_cuda_engine(settings: CheckSettings, findings: Findings) -> None:
    require_device(settings, findings)
    _require_kernels()  # some compare with the CPU's
    _pytest(findings, "-m", "", "tests/backends/test_cuda.py")


def _require_kernels() -> None:
    if cpu.missing():
        raise Skipped("It needs the C++ kernels, which the part cpu-build makes.")


def _pytest(findings: Findings, *arguments: str) -> None:
    """Each test is named as it starts, so the log shows which one hangs."""
    command = [sys.executable, "-m", "pytest", "--verbose", "--tb=short", "--durations=5", *arguments]
    code = subprocess.call(command, cwd=ROOT)
    findings.add(
        f"pytest exited with {code} on {' '.join(arguments).removeprefix('-m').strip()}", passed=not code
    )


def _python(findings: Findings, *arguments: str) -> None:
    """Its output becomes the findings."""
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            findings.add(line.rstrip())
    if process.returncode:
        findings.add(f"It exited with {process.returncode}.", passed=False)
