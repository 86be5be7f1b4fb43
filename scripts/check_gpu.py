"""Checks and times the CUDA path on this machine's GPU, from a bare clone and without a network.

Run it again to go on where it stopped. docs/gpu-check.md describes it.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import time
from dataclasses import fields
from pathlib import Path

# These two need only the standard library, since the rest may have yet to be installed.
from gpu_check import wheels
from gpu_check.plan import PARTS, ROOT, UNUSABLE, CheckSettings


def positive(text: str) -> float:
    if not 0 < (number := float(text)) < 1e9:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return number


def count(text: str) -> int:
    positive(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"run these, even again: {', '.join(PARTS)}")
    add("--gather", nargs="?", const="3.12", metavar="PYTHON", help="only fetch wheels for that version")
    add("--wheels", type=Path, default=ROOT / ".wheels", help="where --gather puts them")
    add("--minutes", type=positive, default=9, help="the time budget")
    add("--patience", type=positive, default=1, help="multiplies each part's own time limit")
    add("--out", type=Path, default=Path("results/check-gpu"))
    add("--archive", type=Path, help="default: beside --out")
    add("--device")
    add("--model", help="a config.json")
    add("--cpu-model", help="the config.json of the CPU's scaling table")
    add("--samples", type=count, help="in Offline; slower parts take a share")
    add("--input-tokens", type=count)
    add("--max-new-tokens", type=count)
    add("--step-tokens", type=count, help="the rows of a full step, in logits and steps")
    add("--kv-memory", type=positive, metavar="GIB", help="a cap on the KV cache")
    add("--server-seconds", type=positive)
    add("--target-qps", type=positive, help="for server; default: 85%% of the best Offline rate")
    parser.set_defaults(**vars(CheckSettings()))
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"{min(unknown)} is none of {', '.join(PARTS)}")
    return arguments


def main() -> int:
    started, arguments = time.monotonic(), parse_arguments()
    out = arguments.out.expanduser().resolve()
    try:
        if arguments.gather:
            wheels.gather(arguments.wheels, arguments.gather)
            return 0
        sys.path[:0] = map(str, [*wheels.install(arguments.wheels, out / "site"), ROOT])
        from gpu_check.session import GpuCheck

        from sut import InputError
    except subprocess.CalledProcessError:
        print(f"pip failed. The wheels in {arguments.wheels} must suit this host's Python.", file=sys.stderr)
        return UNUSABLE
    except ModuleNotFoundError as error:
        advice = f"Where there is a network, run this with --gather, and bring {arguments.wheels} along."
        print(f"{error}. {advice}", file=sys.stderr)
        return UNUSABLE

    settings = CheckSettings(
        **{field.name: getattr(arguments, field.name) for field in fields(CheckSettings)}
    )
    try:
        session = GpuCheck(out, settings, arguments.archive or out.with_name(f"{out.name}.tar.gz"))
        return session.run(arguments.parts, started + 60 * arguments.minutes, arguments.patience)
    except InputError as error:
        print(error, file=sys.stderr)
        return UNUSABLE
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        return 130


if __name__ == "__main__":
    sys.exit(main())
