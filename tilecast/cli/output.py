"""Results go to stdout, and everything else to stderr."""

from __future__ import annotations

import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterator

from tilecast.cli.documents import Document
from tilecast.hardware_models.errors import printable

_SECONDS_BETWEEN_LINES = 5


def emit(document: Document, render: Callable[[Document], str], as_json: bool) -> None:
    if as_json:
        print(json.dumps(document, indent=2))
        return
    output = "\n".join(map(printable, render(document).split("\n")))
    # A name from a user's file may not fit the terminal's encoding.
    encoding = sys.stdout.encoding or "utf-8"
    print(output.encode(encoding, "backslashreplace").decode(encoding))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def say(kind: str, message: object) -> None:
    print(f"tilecast: {kind}: {printable(' '.join(str(message).splitlines()))}", file=sys.stderr)


@contextlib.contextmanager
def working(message: str) -> Iterator[Callable[[str], None]]:
    """Shows a spinner on a terminal. Yields a way to report progress, which a log gets too."""
    # Triton prints its compiler's errors, and stdout is for the result alone.
    with contextlib.redirect_stdout(sys.stderr):
        if not sys.stderr.isatty():
            yield _logger()
            return
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status(Text(message)) as status:
            yield lambda line: status.update(Text(line))


def _logger() -> Callable[[str], None]:
    lines, due = 0, 0.0

    def log(line: str) -> None:
        nonlocal lines, due
        # The second line is the first with an estimate.
        if lines < 2 or time.monotonic() >= due:
            say("progress", line)
            lines, due = lines + 1, time.monotonic() + _SECONDS_BETWEEN_LINES

    return log
