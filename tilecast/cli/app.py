"""The command line, and its commands that rank and tune."""

from __future__ import annotations

import re
import sys
import warnings
from typing import Annotated, Any, Literal, NoReturn

import typer

import tilecast
from tilecast import Gemm, InvalidInputError, Selector, TilecastError, UnavailableError
from tilecast.cli import documents, learning, text
from tilecast.cli.options import (
    AsJson,
    Device,
    ModelFile,
    Override,
    named_or_present,
    present_devices,
)
from tilecast.cli.output import emit, say, working

app = typer.Typer(add_completion=False, help=tilecast.__doc__, rich_markup_mode=None)
store_app = typer.Typer(help="Look at the stored results, or freeze them for deployment.")
app.add_typer(store_app, name="store")

Shape = Annotated[str, typer.Argument(metavar="MxNxK", help="C[M,N] = A[M,K] @ B[K,N].")]
Dtype = Annotated[
    str | None, typer.Option(help="fp16, bf16, fp32 or tf32. Default: bf16, and fp32 on a CPU.")
]
Layout = Annotated[str, typer.Option(help="NN, NT, TN or TT. NT stores B as [N,K].")]
Batch = Annotated[int, typer.Option(help="How many such products at once.")]
Alpha = Annotated[float, typer.Option(help="Scales the product.")]
Beta = Annotated[float, typer.Option(help="Adds this much of the old C.")]
StoreFolder = Annotated[
    str | None, typer.Option("--store", metavar="DIR", help="Default: TILECAST_STORE, or yours.")
]
# So that a negative size reaches our own message, and is not taken for an option.
_TAKES_SHAPE = {"ignore_unknown_options": True, "allow_extra_args": True}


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


@app.command(context_settings=_TAKES_SHAPE)
def rank(
    context: typer.Context,
    shape: Shape,
    hardware: Annotated[
        str | None, typer.Option(help="A GPU's name, cpu, or a TOML file. Default: this machine's.")
    ] = None,
    k: Annotated[int, typer.Option("-k", help="How many to list.")] = 5,
    dtype: Dtype = None,
    layout: Layout = "NT",
    batch: Batch = 1,
    alpha: Alpha = 1.0,
    beta: Beta = 0.0,
    cus: Annotated[int, typer.Option(help="A budget of compute units; 0 means all.")] = 0,
    model: ModelFile = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Show the model's terms and each rejection.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Rank the kernels for a problem, with no device."""
    problem = Gemm(*_sizes(shape, context.args), dtype, layout, batch, alpha, beta)
    selector = Selector(named_or_present(hardware), cus=cus, model=model)
    emit(documents.ranking(selector, problem, k, explain), text.ranking, as_json)


@app.command(context_settings=_TAKES_SHAPE)
def tune(
    context: typer.Context,
    shape: Shape,
    device: Device = "auto",
    k: Annotated[
        str,
        typer.Option("-k", metavar="N|auto", help="How many to time; auto: all that could win."),
    ] = "5",
    mode: Annotated[str, typer.Option(help="guided, full or predict.")] = "guided",
    dtype: Dtype = None,
    layout: Layout = "NT",
    batch: Batch = 1,
    alpha: Alpha = 1.0,
    beta: Beta = 0.0,
    store: StoreFolder = None,
    frozen: Annotated[
        str | None, typer.Option(metavar="FILE", help="Frozen winners, under the store.")
    ] = None,
    refresh: Annotated[
        bool, typer.Option("--refresh", help="Measure again, even if the store has an answer.")
    ] = False,
    hardware: Override = None,
    model: ModelFile = None,
    refine: Annotated[
        bool,
        typer.Option(envvar="TILECAST_REFINE", help="Refit the model once enough trials are new."),
    ] = True,
    as_json: AsJson = False,
) -> None:
    """Time the model's top k on a device, and keep the winner."""
    problem = Gemm(*_sizes(shape, context.args), dtype, layout, batch, alpha, beta)
    with working(f"Tuning {problem}"):
        selector = Selector.for_device(device, store, frozen, hardware=hardware, model=model)
        document = documents.tuning(
            selector, selector.tune(problem, _count(k), mode, refresh=refresh)
        )
    if refine and model is None and document["source"] == "measured" and selector._refit_is_due():
        with working("Refining the model on the store's trials"):
            document["refinement"] = documents.refinement(selector.refine())
    emit(document, text.tuning, as_json)


for _command in (learning.sweep, learning.train, learning.predict, learning.evaluate):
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


@store_app.command("list")
def list_store(store: StoreFolder = None, as_json: AsJson = False) -> None:
    """List the latest winner for each problem and device."""
    emit(documents.stored(store), text.stored, as_json)


@store_app.command()
def freeze(
    output: Annotated[str, typer.Option("-o", "--output", metavar="FILE", help="A JSON file.")],
    store: StoreFolder = None,
    as_json: AsJson = False,
) -> None:
    """Write the winners to a file for `tune --frozen`, keeping the file's other entries."""
    emit(documents.freeze(store, output), text.frozen, as_json)


def _count(k: str) -> int | Literal["auto"]:
    if k.strip().lower() == "auto":
        return "auto"
    if not re.fullmatch(r"\s*[-+]?[0-9]{1,99}\s*", k):
        raise InvalidInputError(f"k is {k[:60]!r}; ask for a whole number of 1 or more, or auto")
    return int(k)


def _sizes(shape: str, extra: list[str]) -> tuple[int, int, int]:
    if unknown := [word for word in (shape, *extra) if re.match("-[-a-zA-Z]", word)]:
        raise InvalidInputError(f"there is no option {unknown[0]}; see --help")
    shape = " ".join((shape, *extra))
    parts = re.split("[xX\N{MULTIPLICATION SIGN}]", shape)
    if len(parts) != 3 or not all(re.fullmatch(r"\s*-?[0-9]{1,99}\s*", part) for part in parts):
        raise InvalidInputError(f"{shape[:60]!r} is not a shape; write MxNxK, like 512x512x64")
    m, n, k = map(int, parts)
    return m, n, k


def _show_warning(message: object, *_: Any, **__: Any) -> None:
    say("warning", message)


def main(arguments: list[str] | None = None) -> NoReturn:
    """Exit status: 0 done, 1 failed, 2 bad input."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = app(arguments, prog_name="tilecast", standalone_mode=False)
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
