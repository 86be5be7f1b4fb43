"""The GPU that the settings name, and what can run on it."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from sut import SUT, InputError, RunOptions
from sut.backends import CudaSUT, find_sut

from .plan import UNUSABLE, CheckSettings, Findings, Skipped

if TYPE_CHECKING:
    from sut.engine.devices.cuda import Cuda


def require_device(settings: CheckSettings, findings: Findings) -> type[SUT]:
    """Ends the whole check if it cannot be used."""
    try:
        return find_sut(settings.device)[1]
    except InputError as error:
        findings.add(str(error))
        sys.exit(UNUSABLE)


def open_gpu(settings: CheckSettings, findings: Findings) -> Cuda:
    if not issubclass(sut_class := require_device(settings, findings), CudaSUT):
        raise Skipped(f"{settings.device} is no GPU.")
    device = sut_class._device(RunOptions(device=settings.device))
    device.select()
    return device


@contextmanager
def going_on(findings: Findings, name: str) -> Iterator[None]:
    """Records a failure, so that the variants after this one still run."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        findings.add(f"{name}: {type(error).__name__}: {str(error)[:400]}", passed=False)
