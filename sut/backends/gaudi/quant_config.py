"""Neural Compressor's JSON file, checked before minutes are spent on loading."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qsl import InputError
from sut.options import RunOptions


@dataclass(frozen=True)
class QuantConfig:
    path: Path
    settings: dict[str, Any]

    @property
    def measures(self) -> bool:
        return self.settings["mode"] == "MEASURE"

    @classmethod
    def of(cls, options: RunOptions) -> QuantConfig | None:
        path = options.quant_config
        if path is None:
            if os.environ.get("QUANT_CONFIG"):
                raise InputError("QUANT_CONFIG is set. Give that file as --quant-config, or unset it.")
            if options.dtype == "fp8":
                raise InputError("On a Gaudi, --dtype fp8 needs a --quant-config whose mode is QUANTIZE.")
            return None
        try:
            settings = json.loads(path.read_text(encoding="utf-8"))  # as Neural Compressor will
        except (OSError, ValueError) as error:
            raise InputError(f"--quant-config {path} cannot be read as JSON in UTF-8: {error}") from error
        # With any other spelling Neural Compressor does neither, and says nothing.
        if not isinstance(settings, dict) or settings.get("mode") not in ("MEASURE", "QUANTIZE"):
            raise InputError(f'{path} must be an object whose "mode" is "MEASURE" or "QUANTIZE".')
        config = cls(path, settings)
        if options.dtype not in ("auto", dtype := "bfloat16" if config.measures else "fp8"):
            raise InputError(f"With {path} the model runs in {dtype}. Drop --dtype {options.dtype}.")
        if not config.measures:
            config._require_measurements()
        elif not options.samples:
            raise InputError(
                f"{path} measures for FP8. Add --samples N, to run N calibration rows once each."
            )
        elif (options.replica_count or 1) > 1:
            raise InputError(f"{path} measures for FP8, and replicas would write over each other's files.")
        return config

    def _require_measurements(self) -> None:
        method, stem = self.settings.get("scale_method", "maxabs_hw"), self.settings.get("dump_stats_path")
        if not stem or "maxabs" not in str(method).lower() or "dynamic_quantization" in self.settings:
            return  # it may need none
        prefix = Path(f"{stem}_hooks_").absolute()
        if not any(path.name.startswith(prefix.name) for path in prefix.parent.glob("*")):
            raise InputError(
                f"{self.path} needs the measurements {prefix}*, and there are none. First run with a "
                "--quant-config whose mode is MEASURE and whose dump_stats_path is the same."
            )
