"""What every command does with results and errors."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import typer

from autotune.errors import AutotuneError, InputError, out_of_memory, without_passwords

T = TypeVar("T")

_INTERRUPTED = 130


@contextmanager
def handled() -> Iterator[None]:
    """Turn the errors that users see into one message and an exit status."""
    try:
        yield
    except (AutotuneError, OSError) as error:  # such as a full disk, or a read-only folder
        print_notes(without_passwords(f"Error: {error}"))
        raise typer.Exit(getattr(error, "exit_status", InputError.exit_status)) from None
    except MemoryError as error:
        print_notes(f"Error: {out_of_memory(error)}")
        raise typer.Exit(InputError.exit_status) from None
    except KeyboardInterrupt as interrupt:
        print_notes(f"\n{str(interrupt) or 'Interrupted.'}")
        raise typer.Exit(_INTERRUPTED) from None


def print_json(result: object) -> None:
    """Print models, dataclasses and plain data as one JSON document."""
    from pydantic_core import to_jsonable_python

    print(json.dumps(to_jsonable_python(result), indent=2))


def print_result(result: T, for_people: Callable[[T], object], *, json: bool) -> None:
    """Print a command's result as JSON, or else as a person reads it."""
    (print_json if json else for_people)(result)


def print_notes(*lines: str) -> None:
    """Print on standard error, which leaves standard output to the result."""
    for line in lines:
        print(line, file=sys.stderr, flush=True)


def print_table(title: str, rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    """Print aligned rows. Cells are plain text, whatever a model's names contain."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console(width=None if sys.stdout.isatty() else 160)
    table = Table(box=None, show_header=bool(header), padding=(0, 0, 0, 2))
    cells = [[Text(str(cell)) for cell in row] for row in rows]
    for name in header or [""] * max(map(len, cells), default=0):
        table.add_column(name, overflow="fold")
    for row in cells:
        table.add_row(*row)
    if cells:
        if title:
            console.print(Text(f"\n{title}", "bold"))
        with console.capture() as capture:
            console.print(table)
        print("\n".join(line.rstrip() for line in capture.get().splitlines()))


def duration(seconds: float) -> str:
    """Write a latency with three digits."""
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def size(count: int) -> str:
    """Write a number of bytes."""
    return f"{count / 1e6:.1f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"
