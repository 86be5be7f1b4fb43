"""The `sut` command: argument parsing and printing only."""

import importlib
import signal
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from qsl import InputError
from sut.cli.bench import bench
from sut.cli.benchmarks import benchmarks
from sut.cli.check import check
from sut.cli.comma_lists import with_switch_values
from sut.cli.compare import compare
from sut.cli.compliance import compliance
from sut.cli.explain import explain
from sut.cli.fetch import fetch
from sut.cli.fidelity import fidelity
from sut.cli.generate import generate
from sut.cli.prepare import prepare
from sut.cli.report import report
from sut.cli.run import run
from sut.cli.score import score
from sut.cli.serve import serve
from sut.cli.submit import submit
from sut.cli.sweep import sweep
from sut.cli.tune import tune
from sut.cli.verbose import Verbose, debug_logging, with_verbose
from sut.system.streams import print_error


class _PlainSwitches:
    """typer's help would show `--accuracy <bool>`, as if a switch took a value."""

    def get_params(self, context: Any) -> list[Any]:
        params = super().get_params(context)  # type: ignore[misc]
        for each in params:
            if getattr(each, "is_flag", False):
                each.metavar = ""
        return params


class _Command(_PlainSwitches, TyperCommand): ...


class _Group(_PlainSwitches, TyperGroup): ...


app = typer.Typer(
    cls=_Group,
    help="Run a language model under MLPerf Inference's LoadGen, and score it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda flag: flag.replace("_", "-"),
    },
)
_WITH_LOADGEN = (run, check, tune, submit, compliance)
_WITHOUT_LOADGEN = (sweep, serve, generate, bench, fidelity)
_WITHOUT_A_MODEL = (explain, compare, report, score, prepare, fetch, benchmarks)
for command in (*_WITH_LOADGEN, *_WITHOUT_LOADGEN, *_WITHOUT_A_MODEL):
    app.command(cls=_Command)(with_verbose(command))


def _print_version(asked: bool) -> None:
    if asked:
        from sut.system import host  # here, since --help needs no psutil

        print("llm-sut", host.versions().get("llm-sut", "(not installed)"))
        raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", help="Print the version and exit.", callback=_print_version, is_eager=True),
    ] = False,
    verbose: Verbose = False,
) -> None:
    if verbose:
        context.with_resource(debug_logging())
    # Ctrl-C waits for this import, since numpy's extension module may turn it into an ImportError.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        importlib.import_module("numpy")
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def main(arguments: list[str] | None = None) -> None:
    # An exception, unlike the default sudden death, lets a run end the processes that it started.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        app(with_switch_values(sys.argv[1:] if arguments is None else arguments), prog_name="sut")
    except (InputError, OSError) as error:
        print_error(f"Error: {error}")
        sys.exit(2)
