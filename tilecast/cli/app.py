"""The command line: its commands, and how it ends."""

from __future__ import annotations

import signal
import sys
import warnings
from typing import Annotated, Any, NoReturn

import typer

import tilecast
from tilecast import InvalidInputError, TilecastError, UnavailableError
from tilecast.cli import doctor, documents, learning, store, text, tuning, workload
from tilecast.cli.options import TAKES_SHAPE, AsJson, present_devices
from tilecast.cli.output import emit, say

# typer turns Ctrl-C into this.
_INTERRUPTED = 130

app = typer.Typer(add_completion=False, help=tilecast.__doc__, rich_markup_mode=None)
app.add_typer(store.app, name="store")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tilecast {tilecast.__version__}")
        raise typer.Exit


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    if context.invoked_subcommand is None:
        print(context.get_help())


for _name, _on_shape in {
    "rank": tuning.rank,
    "tune": tuning.tune,
    "compile": tuning.compile_top,
}.items():
    app.command(_name, context_settings=TAKES_SHAPE)(_on_shape)  # type: ignore[type-var]
for _command in (
    learning.sweep,
    learning.train,
    learning.predict,
    learning.evaluate,
    workload.workload,
    doctor.doctor,
):
    app.command()(_command)


@app.command("hardware")
def list_hardware(
    name: Annotated[
        str | None, typer.Argument(help="Show this one's figures and their sources.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the described GPUs, and the devices that are present."""
    if name:
        emit(documents.figures(tilecast.load_hardware(name)), text.figures, as_json)
    else:
        emit(documents.devices(present_devices()), text.devices, as_json)


def _show_warning(message: object, *_: Any, **__: Any) -> None:
    say("warning", message)


def run() -> NoReturn:
    # A scheduler's request to stop then keeps what Ctrl-C keeps.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main()


def main(arguments: list[str] | None = None) -> NoReturn:
    """Exit status: 0 done, 1 failed, 2 bad input, 130 interrupted."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = app(arguments, prog_name="tilecast", standalone_mode=False)
        if status == _INTERRUPTED:
            say("error", "interrupted; what was finished is kept, and a rerun carries on")
    except TilecastError as error:
        say("error", error)
        status = 2 if isinstance(error, InvalidInputError | UnavailableError) else 1
    except MemoryError:
        say("error", "out of memory; close other programs, or use a smaller problem")
        status = 1
    except Exception as error:
        # A usage error. Its class is click's or typer's own copy, depending on the version.
        if not hasattr(error, "format_message"):
            raise
        say("error", f"{error.format_message().rstrip('.')}; see --help")
        status = 2
    sys.exit(status or 0)
