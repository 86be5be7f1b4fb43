"""A SUT class per hardware. A vendor's library is imported only once its hardware is chosen."""

import importlib
import importlib.util
import inspect
import shutil
import sys
from pathlib import Path

from qsl import InputError
from sut.backends import cuda
from sut.backends.base import SPECIAL_FLAGS, SUT, Setup
from sut.backends.cpu import CpuSUT
from sut.backends.cuda import CudaSUT
from sut.options import RunOptions

__all__ = ["SUT", "CpuSUT", "CudaSUT", "Setup", "choose_sut", "find_sut", "is_ours"]


def choose_sut(options: RunOptions) -> tuple[str, type[SUT]]:
    """As `find_sut`, and refuses a flag that this hardware would ignore."""
    device, sut_class = find_sut(options.device)
    for name in SPECIAL_FLAGS:
        if getattr(options, name) and name not in sut_class.flags:
            raise InputError(f"--{name.replace('_', '-')} does not apply to --device {device}.")
    if options.sut_option:
        _check_own_options(options, device, sut_class)
    return device, sut_class


def is_ours(sut_class: type[SUT]) -> bool:
    return sut_class.__module__.startswith(f"{__name__}.")


def _check_own_options(options: RunOptions, device: str, sut_class: type[SUT]) -> None:
    if is_ours(sut_class):
        raise InputError(f"--sut-option is for your own SUT class, and does not apply to --device {device}.")
    known = sut_class.option_keys
    if known is not None and (unknown := [key for key in options.sut_option or () if key not in known]):
        raise InputError(
            f"--sut-option: {device} has no {unknown[0]!r}. It has {', '.join(known) or 'none'}."
        )


def _best_device() -> str:
    if importlib.util.find_spec("habana_frameworks") and shutil.which("hl-smi"):
        return "hpu"
    return "cuda" if cuda.has_driver() and not cuda.unusable() else "cpu"


def find_sut(device: str) -> tuple[str, type[SUT]]:
    """The name that results give `--device`, and its class."""
    if device.lower() == "auto":
        device = _best_device()
    if device.lower() == "cpu":
        return "cpu", CpuSUT
    if cuda.DEVICE.fullmatch(device):
        cuda.require_gpu(device)
        return device.lower(), CudaSUT
    if device.lower() == "hpu":
        from sut.backends.gaudi import GaudiSUT

        return "hpu", GaudiSUT
    if device.lower() == "endpoint":
        from sut.backends.endpoint import EndpointSUT

        return "endpoint", EndpointSUT
    module_name, _, class_name = device.partition(":")
    if not class_name.isidentifier() or not all(part.isidentifier() for part in module_name.split(".")):
        raise InputError(f"--device must be auto, cpu, cuda, cuda:N, hpu or module:Class, not {device!r}.")
    sys.path.append(str(Path.cwd()))  # last, so that a file there shadows no library
    try:
        found = getattr(importlib.import_module(module_name), class_name, None)
    except (ImportError, SyntaxError) as error:
        raise InputError(f"--device {device} cannot be imported: {error}") from error
    if not (isinstance(found, type) and issubclass(found, SUT)):
        raise InputError(f"--device {device}: {module_name} has no subclass of sut.SUT named {class_name}.")
    if inspect.isgeneratorfunction(found.generate) or inspect.isasyncgenfunction(found.generate):
        raise InputError(f"--device {device}: generate() yields. It must hand each token to request.add.")
    return device, found
