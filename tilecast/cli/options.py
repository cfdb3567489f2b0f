"""The options that several commands take."""

from __future__ import annotations

from typing import Annotated

import typer

from tilecast import Hardware

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda:N or replay:TABLE.")]
Override = Annotated[
    str | None, typer.Option(help="A description to use in place of the detected one.")
]
ModelFile = Annotated[
    str | None,
    typer.Option(metavar="FILE|none", help="A trained model, or none for the analytical one."),
]


def present_devices() -> dict[str, Hardware]:
    from tilecast import devices

    return devices.present_devices()


def named_or_present(hardware: str | None) -> str | Hardware:
    return hardware or next(iter(present_devices().values()))
